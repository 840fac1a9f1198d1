"""A call of an op with all but its tensors' addresses worked out, for when it comes again."""

import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ktir.errors import Error
from ktir.frontend.calling.places import extent
from ktir.frontend.tensors import NUMPY_DTYPES, to_numpy
from ktir.frontend.torch_private import OpOverload, fresh_dispatch, pytree
from ktir.integrations.device import buckets, memory, programs
from ktir.machine.formats import Array
from ktir.runtime.tracer import traced
from ktir.sim.device import Card
from ktir.sim.direct import Direct, Located
from ktir.sim.memory import Workspace
from ktir.sim.ports import Block, Operand, Piece, Result, Value
from ktir.sim.simulator import Simulator
from ktir.support.activity import announce, on_card

if TYPE_CHECKING:
    from ktir.program import Program

aten = torch.ops.aten

_CARD, _WORKSPACE = Card(), Workspace()
_TURN = threading.RLock()
"""All ops share the card's arena and LX. A fork waits its turn, so as not to inherit half a run."""
os.register_at_fork(
    before=_TURN.acquire, after_in_parent=_TURN.release, after_in_child=_TURN.release
)


class _Output(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int

    @classmethod
    def like(cls, layout: torch.Tensor) -> "_Output":
        shape, strides = tuple(layout.shape), torch.empty_like(layout).stride()
        return cls(layout.dtype, shape, strides, extent(shape, strides) * layout.itemsize)


class Prepared:
    """It raises `ktir.Error` for a call that needs more than one run of a plan on its operands."""

    def __init__(
        self,
        op: OpOverload,
        form: programs.Form,
        tensors: Sequence[torch.Tensor],
        writes_first: bool,
    ) -> None:
        """With `writes_first`, the result goes where the first tensor is."""
        layouts = programs.layouts(form, tuple(x.stride() for x in tensors))
        self._leaves, self._tree = pytree.tree_flatten(layouts)
        self._gives_one = isinstance(layouts, torch.Tensor)
        given = [leaf for leaf in self._leaves if leaf is not None]
        if not given or not all(isinstance(x, torch.Tensor) and x.numel() for x in given):
            raise Error("a result is empty, or is no tensor")
        self._outputs, self._writes_first = list(map(_Output.like, given)), writes_first
        if writes_first:
            self._outputs = [_in_place(self._outputs[0], tensors[0])]
        shapes, fill = [tuple(x.shape) for x in tensors], buckets.fill_for(op)
        padded = shapes if fill is None else buckets.padded(form.kind, shapes)
        if op is aten.embedding.default and padded[0] != shapes[0]:
            padded = shapes  # a longer table would take indices that are out of range
        with _TURN, on_card():
            try:
                self._program, self._direct = _loaded(form.resized(padded))
            except Error:
                padded, (self._program, self._direct) = shapes, _loaded(form)
        self._call = self._program, self._program.variant
        arguments, results = self._direct.arguments, self._direct.results
        dtypes = [x.dtype for x in tensors] + [x.dtype for x in self._outputs]
        _require_dtypes([*arguments, *results], dtypes)
        self._operands = [
            Operand(value, tuple(x.shape), x.stride(), fill, tiling)
            for value, x, tiling in zip(arguments, tensors, self._direct.tilings, strict=True)
        ]
        self._results = []
        for value, output in zip(results, self._outputs, strict=True):
            pieces = [Piece(output.shape)]
            if op is aten.cat.default:
                dim = next((n for n in form.constants if type(n) is int), 0)
                pieces = buckets.joined(dim, shapes, padded, output.strides, value.shape)
            elif padded == shapes and value.shape != output.shape:
                raise Error("the plan gives another shape")
            self._results.append(Result(value, output.strides, pieces))

    def __call__(self, operands: Sequence[torch.Tensor | float]) -> object:
        sources = [*map(_located, operands)]
        if self._writes_first:
            self._run(sources, sources[:1])
            return operands[0]
        made = [memory.fresh(*output) for output in self._outputs]
        self._run(sources, [(allocation, 0) for _, allocation in made])
        if self._gives_one:
            return made[0][0]
        tensors = (tensor for tensor, _ in made)
        leaves = [leaf if leaf is None else next(tensors) for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._tree)

    @np.errstate(all="ignore")
    def _run(self, sources: Sequence[Located], targets: Sequence[Located]) -> None:
        with _TURN:
            self._direct(self._operands, sources, self._results, targets)
        announce("call_on_card", self._call)


def _located(operand: torch.Tensor | float) -> Located:
    """A float, or a CPU tensor with no dims, is a number that goes with the launch."""
    if not isinstance(operand, torch.Tensor):
        operand = torch.tensor(operand, dtype=torch.float32, device=memory.CPU)
    elif not operand.is_cpu:
        return memory.allocation_of(operand), int(operand.storage_offset()) * operand.itemsize
    return Block(to_numpy(operand).reshape(1).view(np.uint8)), 0


def _in_place(output: _Output, tensor: torch.Tensor) -> _Output:
    is_expanded = any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if is_expanded or (output.dtype, output.shape) != (tensor.dtype, tensor.shape):
        raise Error("the result does not fit its operand")
    return output._replace(strides=tensor.stride())


def _require_dtypes(values: Sequence[Value], dtypes: Sequence[torch.dtype]) -> None:
    if [x.element.storage for x in values] != [NUMPY_DTYPES.get(dtype) for dtype in dtypes]:
        raise Error("the plan has other tensors than the op")


@lru_cache(maxsize=programs.KEPT_PROGRAMS)
def _loaded(form: programs.Form) -> tuple["Program", Direct]:
    variant = (program := programs.program_for(form)).variant
    signature, simulator = traced(variant.signature), variant.simulator
    assert isinstance(simulator, Simulator)
    is_new = all(place[:2] == ("new", n) for n, place in enumerate(signature.places))
    if signature.guards or signature.effects or simulator.written or not is_new:
        raise Error("the program does more than give new tensors")

    def host_call(name: str, arguments: Sequence[Array]) -> Sequence[Array]:
        with fresh_dispatch():
            return variant.host_call(name, arguments)

    named = enumerate(argument.name for argument in variant.arguments)
    constants = {n: variant.weights[name].array() for n, name in named if name in variant.weights}
    return program, Direct(simulator, host_call, constants, _CARD, _WORKSPACE)
