"""Pointwise ops on large tensors, gathered while tracing so that they run as one compiled step.

In `1 / (1 + exp(-x))`, each op's result has scratch space like any other value. But by the time
that the chain ends, the trace has dropped all except the last, and so only that one is written.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ktir.sim.elements import BOOL, F32, Element
from ktir.sim.memory import Lease, Place, Workspace
from ktir.sim.native import jit
from ktir.sim.native.formulas import Apply, Load, Store, compile_formula
from ktir.sim.native.functions import OURS, TEMPLATES, Pointwise
from ktir.sim.native.jobs import Job
from ktir.sim.native.nests import LANES, nests
from ktir.sim.pointers import Binding
from ktir.sim.steps import Action, Aimed
from ktir.sim.tensors import Shape, Strided, coalesce, dense_strides, innermost_run, is_injective
from ktir.sim.transfer import transfer

_MOST_TERMS = 24
_WORTH_A_THREAD = 1 << 15


def can_fuse(function: Pointwise, operands: Sequence[Strided], result: Element) -> bool:
    """Decides by types alone, since `exp` must give the same bits whether or not it is fused."""
    if not (function in TEMPLATES or function in OURS):
        return False
    numbers = operands[1:] if function is np.where else operands
    return (
        all(each.element.wide is F32 for each in numbers)
        and all(each.element.widen for each in operands)
        and all(each.rounding.narrow for each in operands if each.rounding)
        and result.wide in (F32, BOOL)
    )


class _Result(NamedTuple):
    tensor: Strided
    term: int
    lease: "weakref.ref[Lease]"


class Chain:
    """Functions of tensors that all have the extents `shape`, once broadcast."""

    def __init__(self, workspace: Workspace, shape: Shape) -> None:
        self._workspace, self._shape = workspace, shape
        self._terms: list[Strided | Apply] = []
        """The terms' tensors hold their leases, so nothing that is lent meanwhile overlaps them."""
        self._results: dict[Place, _Result] = {}
        self._target: tuple[Strided, int] | None = None

    def takes(self, operands: Sequence[Strided], shape: Shape) -> bool:
        """A fusion cannot read one of its own results in another order, or go on after a copy."""
        own = [each for each in operands if each.place in self._results]
        is_open = self._target is None and len(self._terms) < _MOST_TERMS
        return is_open and shape == self._shape and all(map(self._is_whole_result, own))

    def apply(self, function: Pointwise, operands: Sequence[Strided], to: Strided) -> None:
        self._terms.append(Apply(function, tuple(map(self._term, operands))))
        assert to.lease is not None
        bare = replace(self._fitted(to), lease=None)
        self._results[to.place] = _Result(bare, len(self._terms) - 1, weakref.ref(to.lease))

    def copy(self, source: Strided, target: Strided) -> bool:
        """End with this copy, if it is of a result and that is all there is to it."""
        loaded = [term.place for term in self._terms if isinstance(term, Strided)]
        if not (
            source.place in self._results
            and self.takes([source], target.extents)
            and target.element.narrow
            and (source.rounding or target.element).narrow
            and is_injective(target.extents, target.strides)
            and target.place not in self._results
            and (isinstance(target.place, Binding) or target.place not in loaded)
        ):
            return False
        rounding = None if source.rounding is target.element else source.rounding
        self._target = self._fitted(target), self._term(replace(source, rounding=rounding))
        return True

    def _is_whole_result(self, tensor: Strided) -> bool:
        made = self._results[tensor.place].tensor
        alike = (tensor.offset, tensor.element) == (0, made.element)
        return alike and self._fitted(tensor).strides == made.strides

    def _fitted(self, tensor: Strided) -> Strided:
        """A tensor as stored, in the chain's shape."""
        pairs = zip(tensor.strides_in(self._shape), self._shape, strict=True)
        strides = tuple(stride * (size > 1) for stride, size in pairs)
        return Strided(
            tensor.place, tensor.offset, self._shape, strides, tensor.element, None, tensor.lease
        )

    def _term(self, tensor: Strided) -> int:
        if tensor.place in self._results:
            term = self._results[tensor.place].term
        else:
            fitted = self._fitted(tensor)
            known = (n for n, each in enumerate(self._terms) if _is_same(each, fitted))
            if (term := next(known, len(self._terms))) == len(self._terms):
                self._terms.append(fitted)
        if tensor.rounding is None:
            return term
        self._terms.append(Apply(tensor.rounding, (term,)))
        return len(self._terms) - 1

    def steps(self) -> Iterator[Action]:
        """What a kernel cannot reach as it lies goes through scratch space, with a copy."""
        written = [self._target] if self._target else []
        written += [(each.tensor, each.term) for each in self._results.values() if each.lease()]
        if not written:
            return
        order = written[0][0].order
        run = innermost_run(self._shape, order, LANES)

        def stands_still(tensor: Strided) -> bool:
            return not any(tensor.strides[axis] for axis in run or order)

        def reachable(tensor: Strided) -> Strided:
            if tensor.is_dense_along(run):
                return tensor
            moving = list(tensor.extents)
            for axis in run or order:
                moving[axis] = self._shape[axis]
            lease = self._workspace.lease(prod(moving) * tensor.element.size)
            dense = dense_strides(tuple(moving), order)
            return Strided(lease.place, 0, self._shape, dense, tensor.element, None, lease)

        sources = [term for term in self._terms if isinstance(term, Strided)]
        inputs = [source if stands_still(source) else reachable(source) for source in sources]
        outputs = [reachable(target) for target, _ in written]
        repeats = map(stands_still, inputs)
        terms = tuple(
            Load(term.element, next(repeats)) if isinstance(term, Strided) else term
            for term in self._terms
        )
        kernel = compile_formula(terms, tuple(Store(t.element, term) for t, term in written))
        weight = 8 if any(isinstance(t, Apply) and t.function in OURS for t in terms) else 1
        threads = prod(self._shape) * weight // _WORTH_A_THREAD
        yield from (transfer(a, b) for a, b in zip(sources, inputs, strict=True) if a is not b)
        yield _guarded(kernel, inputs, outputs, threads)
        yield from (
            transfer(a, b) for a, (b, _) in zip(outputs, written, strict=True) if a is not b
        )


def _is_same(term: Strided | Apply, tensor: Strided) -> bool:
    return isinstance(term, Strided) and all(
        getattr(term, name) == getattr(tensor, name)
        for name in ("place", "offset", "strides", "element")
    )


def _step(
    kernel: jit.Kernel, inputs: Sequence[Strided], outputs: Sequence[Strided], threads: int
) -> Aimed:
    arrays, lead = [*inputs, *outputs], outputs[0]
    shape, _, *strides = coalesce(lead.shape, lead.strides, *(each.strides for each in arrays))
    parts = nests(shape, tuple(strides), tuple(each.element.size for each in arrays), threads)
    starts = [(each.place, each.offset * each.element.size) for each in arrays]
    job = Job(kernel, parts)
    return Aimed(lambda: job.on(*[place.address + skip for place, skip in starts]))


def _guarded(
    kernel: jit.Kernel, inputs: Sequence[Strided], outputs: Sequence[Strided], threads: int
) -> Action:
    """A store must not change what has yet to be read, wherever a launch aims the pointers."""
    direct, (target, *others) = _step(kernel, inputs, outputs, threads), outputs
    if not isinstance(target.place, Binding):
        return direct
    inputs, others = ([replace(each, lease=None) for each in some] for some in (inputs, others))
    in_memory = [each for each in inputs if isinstance(each.place, Binding)]

    def bind() -> Action:
        if not any(_clashes(source, target) for source in in_memory):
            return direct.bind()
        spare = Place.of(np.empty(target.count, target.element.storage))
        aside = Strided(
            spare, 0, target.shape, dense_strides(target.shape, target.order), target.element
        )
        steps = _step(kernel, inputs, [aside, *others], threads), transfer(aside, target)
        return partial(_in_turn, [step.bind() for step in steps], spare)

    return Aimed(bind)


def _in_turn(steps: Sequence[Action], alive: Place) -> None:
    for step in steps:
        step()


def _clashes(source: Strided, target: Strided) -> bool:
    """To write each element just where it was read is no clash."""
    read, written = source.place, target.place
    assert isinstance(read, Binding) and isinstance(written, Binding)
    if not read.overlaps(written):
        return False
    size = source.element.size
    return (read.address + source.offset * size, source.strides, size) != (
        written.address + target.offset * size,
        target.strides,
        target.element.size,
    )
