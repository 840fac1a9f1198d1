"""Evaluating constant matrices that are too large to hold, such as the mask of 131,072 tokens.

A mask changes only a few times along each row. So it is enough to find the columns at which it
could, and to evaluate it there.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, fx
from torch.fx.node import Argument, map_arg

MAX_ELEMENTS = 2**26
"""A tensor with more elements than this is never evaluated whole."""
MAX_CHANGES = 8

_VIEWS = {"expand", "unsqueeze", "view", "reshape", "slice", "clone", "contiguous", "alias"}
_ELEMENTWISE = {"to", "_to_copy", "where", "masked_fill", "__and__", "__or__", "rsub"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_TRIANGLES = {"tril": torch.gt, "triu": torch.lt}
"""Which side of its diagonal each one clears."""


class Opaque(Exception):
    """A constant is no matrix of a few runs in each row, or cannot be seen to be one."""


def stem_of(node: fx.Node) -> str:
    return str(node.target).removeprefix("aten.").partition(".")[0]


def last_two(node: fx.Node) -> tuple[int, ...]:
    return (1, 1, *node.meta["val"].shape)[-2:]


def constant_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on no argument and on no random numbers."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tags = getattr(node.target, "tags", None)
        if tags is None or not isinstance(node.meta.get("val"), Tensor):
            continue
        if torch.Tag.nondeterministic_seeded not in tags and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


class Matrices:
    """Constants that broadcast to `height` x `width`, and are the same along any other dim."""

    def __init__(self, height: int, width: int) -> None:
        self.rows, self.width = torch.arange(height, device="cpu")[:, None], width
        self._whole: dict[fx.Node, Tensor] = {}

    def at(self, node: fx.Node, columns: Tensor) -> Tensor:
        """A node's values at some columns of each row."""
        stem, operands = stem_of(node), node.all_input_nodes
        if not node.meta["val"].ndim:
            return self._value(node)
        if (fill := _fill(node)) is not None:
            return torch.full_like(columns, fill, dtype=node.meta["val"].dtype)
        if not _is_followed(node):
            return self._matrix(node).expand(len(self.rows), self.width).gather(1, columns)
        if stem in _TRIANGLES:
            cleared = _TRIANGLES[stem](columns, self._diagonal(node))
            return self.at(operands[0], columns).masked_fill(cleared, 0)
        if stem in _VIEWS:
            return self.at(operands[0], columns).expand(columns.shape)
        return _call(node, lambda operand: self.at(operand, columns))

    def cuts(self, node: fx.Node) -> list[Tensor]:
        """Columns for each row, such that the node is constant from each one up to the next."""
        stem, operands = stem_of(node), node.all_input_nodes
        if last_two(node)[1] == 1 or _fill(node) is not None:
            return []
        if not _is_followed(node):
            changes = (matrix := self._matrix(node))[:, 1:] != matrix[:, :-1]
            if (count := int(changes.sum(1).max())) > MAX_CHANGES:
                raise Opaque
            cuts = (changes.byte().topk(count).indices + 1).expand(len(self.rows), -1)
            return list(torch.split(cuts, 1, 1))
        varying = [each for each in operands if last_two(each)[1] > 1]
        if stem in _COMPARISONS and len(varying) == 1:
            ramp = varying[0].all_input_nodes[0] if stem_of(varying[0]) == "abs" else varying[0]
            if self._is_monotonic(ramp):
                return self._crossings(ramp, next(x for x in node.args if x is not varying[0]))
        own = [self._diagonal(node) + (stem == "tril")] if stem in _TRIANGLES else []
        return own + [cut for each in operands for cut in self.cuts(each)]

    def _is_monotonic(self, node: fx.Node) -> bool:
        """Whether it holds integers, which rise or fall all along each row."""
        if node.meta["val"].dtype != torch.int64:
            return False
        if not _is_followed(node):
            steps = self._matrix(node).diff()
            return bool((steps >= 0).all() or (steps <= 0).all())
        varying = [x for x in node.args if isinstance(x, fx.Node) and last_two(x)[1] > 1]
        is_shift = stem_of(node) in {"add", "sub", "rsub", "neg", *_VIEWS}
        return is_shift and len(varying) == 1 and self._is_monotonic(varying[0])

    def _crossings(self, ramp: fx.Node, other: Argument) -> list[Tensor]:
        """Finds by bisection where each row of `ramp` reaches and passes `other`, and `-other`."""
        start = torch.zeros_like(self.rows)
        level = self.at(other, start) if isinstance(other, fx.Node) else cast(float, other)
        levels = (start + level) * torch.tensor([1, 1, -1, -1], device="cpu")
        strict = torch.tensor([True, False] * 2, device="cpu")

        def side(columns: Tensor) -> Tensor:
            values = self.at(ramp, columns)
            return torch.where(strict, values < levels, values <= levels)

        last = start.expand(levels.shape)
        first = side(last)
        for bit in reversed(range(self.width.bit_length())):
            further = (last + (1 << bit)).clamp(max=self.width - 1)
            last = torch.where(side(further) == first, further, last)
        return list(torch.split(last + 1, 1, 1))

    def _diagonal(self, node: fx.Node) -> Tensor:
        offset = (*node.args, node.kwargs.get("diagonal", 0))[1]
        return self.rows + cast(int, offset)

    def _matrix(self, node: fx.Node) -> Tensor:
        stack = self._value(node).reshape(-1, *last_two(node))
        if len(stack) > 1 and not (stack == stack[0]).all():
            raise Opaque
        return stack[0]

    def _value(self, node: fx.Node) -> Tensor:
        if node not in self._whole:
            if node.meta["val"].numel() > MAX_ELEMENTS:
                raise Opaque
            self._whole[node] = _call(node, self._value)
        return self._whole[node]


def _is_followed(node: fx.Node) -> bool:
    """Whether it is a matrix, each of whose elements comes from that element of its operands."""
    stem, operands = stem_of(node), node.all_input_nodes
    if min(last_two(node)) == 1:
        return False
    if stem in _VIEWS:
        return stem == "expand" or last_two(operands[0]) == last_two(node)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or stem in _ELEMENTWISE or stem in _TRIANGLES


def _fill(node: fx.Node) -> float | None:
    """The one value of a tensor that an op such as `ones` makes."""
    name = stem_of(node).removeprefix("new_").removesuffix("_like")
    return cast(float, node.args[-1]) if name == "full" else {"ones": 1, "zeros": 0}.get(name)


def _call(node: fx.Node, value: Callable[[fx.Node], Tensor]) -> Tensor:
    args = map_arg(node.args, value)
    kwargs = map_arg(node.kwargs, value)
    on_cpu = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
    result: Tensor = node.target(*args, **on_cpu)  # type: ignore[operator]
    return result
