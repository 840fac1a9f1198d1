"""Laying out the calls of `main`, so that each has its own buffers and launches to prepare."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

from ktir.dialect.layers import Renaming
from ktir.errors import Error
from ktir.sim.decode import Block, Op


def with_layers_inlined(main: Op, layers: Mapping[str, Op]) -> Op:
    """Replaces each call of a layer by the layer's ops. The values of `main` keep their numbers."""
    (block,) = main.blocks
    inner = (n for op in main.walk() for each in op.blocks for n in each.arguments)
    fresh = count(1 + max([0, *inner, *(n for op in main.walk() for n in op.results)]))
    ops: list[Op] = []
    for position, op in enumerate(block.ops):
        if op.name != "func.call" or (layer := layers.get(op.attributes["callee"])) is None:
            ops.append(op)
            continue
        if op.results or len(layer.blocks) != 1:
            raise Error(f"{op.source}: a layer needs a body, and returns nothing at stage loops")
        numbers = dict(zip(layer.blocks[0].arguments, op.operands, strict=True))
        call = _Call(position, Renaming.of(layer.location, op.location), numbers, fresh)
        ops += map(call.op, layer.blocks[0].ops)
    return replace(main, blocks=(replace(block, ops=ops),))


class _Call:
    def __init__(
        self, position: int, renaming: Renaming, numbers: dict[int, int], fresh: Iterator[int]
    ) -> None:
        self._position, self._renaming = position, renaming
        self._numbers, self._fresh = numbers, fresh

    def op(self, op: Op) -> Op:
        attributes = op.attributes
        if "kernel" in attributes:  # LX keeps nothing from one call to the next
            attributes = attributes | {"kernel": (self._position, attributes["kernel"])}
        operands, blocks = self._values(op.operands), tuple(map(self._block, op.blocks))
        own = op.name, operands, self._values(op.results), op.types, attributes, blocks
        return Op(*own, op.location, op.operand_types, renaming=self._renaming)

    def _block(self, block: Block) -> Block:
        return Block(self._values(block.arguments), block.types, [*map(self.op, block.ops)])

    def _values(self, values: tuple[int, ...]) -> tuple[int, ...]:
        for value in values:
            if value not in self._numbers:
                self._numbers[value] = next(self._fresh)
        return tuple(map(self._numbers.__getitem__, values))
