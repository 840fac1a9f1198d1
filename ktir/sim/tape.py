"""The few operations that every op comes down to, recorded as steps that can be run many times.

Shapes, addresses and scratch space are all settled here, while tracing. What is left for a step
is one call into NumPy, BLAS or compiled code.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from weakref import WeakSet

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.addressing import Located, Rows, Selection, locate
from ktir.sim.contraction import contract
from ktir.sim.decode import Op
from ktir.sim.elements import Element
from ktir.sim.fusion import Chain, can_fuse
from ktir.sim.grid import Grid
from ktir.sim.memory import Allocation, Constant, Place, Workspace
from ktir.sim.native import jit
from ktir.sim.native.functions import OURS, Pointwise
from ktir.sim.pointers import Binding
from ktir.sim.steps import Action, Aimed
from ktir.sim.tensors import (
    Shape,
    Strided,
    Value,
    as_tensor,
    broadcast,
    coalesce,
    dense_strides,
    extents,
    reshaped_strides,
)
from ktir.sim.transfer import transfer

Site = tuple[Op | None, Op]
"""The ops that made the view and the tile of a load or a store."""

_WORTH_FUSING = 1 << 14
_LONGEST = 1 << 17
_SHORT_RUN = 4
_MOST_TERMS = 1 << 33


class TooEarly(Exception):
    """A tape that is traced ahead of its launch has to run its steps in order to go on."""


class Tape:
    def __init__(self, workspace: Workspace, grid: Grid, op: Op, is_hot: bool = False) -> None:
        """A hot tape will be played so often that even its small ops are worth compiling."""
        self.workspace, self.grid = workspace, grid
        self._least_fused = 2 if is_hot else _WORTH_FUSING
        self.op = op
        """The op being traced."""
        self.steps: list[Action] = []
        self.is_whole = True
        """False once steps have been run and dropped, after which the tape cannot be replayed."""
        self.is_early = False
        """True while the launches before this one have yet to run."""
        self.irregular = 0
        """Elements whose known addresses were not linear."""
        self.has_small_ops = False
        self._unread: WeakSet[Strided] = WeakSet()
        self._chain: Chain | None = None

    def record(self, step: Action) -> None:
        self._end_chain()
        self.steps.append(step)
        if len(self.steps) > _LONGEST:
            self.catch_up()

    def _end_chain(self) -> None:
        if chain := self._chain:
            self._chain = None
            self.steps += chain.steps()

    def play(self) -> None:
        for step in self.steps:
            step()

    def catch_up(self) -> None:
        if self.is_early:
            raise TooEarly
        self._end_chain()
        self.play()
        self.steps, self.is_whole = [], False

    def known(self, value: Value) -> Array:
        """The numbers in a value, even if the steps so far must run to find them."""
        if not isinstance(value, Strided):
            return value
        if not isinstance(value.place, Constant):
            self.settle(value)
            self.catch_up()
        numbers = value.element.decode(value.array()).copy()
        return value.rounding.round(numbers) if value.rounding else numbers

    def allocate(self, shape: Shape, moving: Shape, order: Shape, element: Element) -> Strided:
        """Scratch space for a tensor that has the extents `moving`."""
        lease = self.workspace.lease(prod(moving) * element.size)
        return Strided(lease.place, 0, shape, dense_strides(moving, order), element, None, lease)

    def copy(self, source: Strided, target: Strided) -> None:
        if not (self._chain and self._chain.copy(source, target)):
            self.record(transfer(source, target))

    def settle(self, tensor: Strided, order: Shape | None = None) -> Strided:
        """Make a tensor one that NumPy can compute on, laid out in `order` if it must move."""
        if tensor.rounding or tensor.element.is_narrow or isinstance(tensor.place, Binding):
            self._rehouse(tensor, (tensor.rounding or tensor.element).wide, order)
        return tensor

    def _rehouse(self, tensor: Strided, element: Element, order: Shape | None = None) -> None:
        home = self.allocate(tensor.shape, tensor.extents, order or tensor.order, element)
        self.copy(tensor, home)
        tensor.place, tensor.offset, tensor.strides = home.place, 0, home.strides
        tensor.element, tensor.rounding, tensor.lease = element, None, home.lease
        self._unread.discard(tensor)

    def _lazily(self, tensor: Strided) -> Strided:
        """Note a value that is still in device memory, where a store could change it."""
        if isinstance(tensor.place, Binding):
            self._unread.add(tensor)
        return tensor

    def _read_pending(self, place: Place) -> None:
        """Before a store: copy out every live value that is still in the same memory."""
        assert isinstance(place, Binding)
        for tensor in list(self._unread):
            assert isinstance(tensor.place, Binding)
            if tensor.place.buffer.memory is place.buffer.memory:
                self._rehouse(tensor, tensor.rounding or tensor.element)

    def spread(self, value: Value, shape: Shape) -> Strided:
        """Broadcast to a tile's shape, on every core."""
        tensor, shape = as_tensor(value), shape + self.grid.shape
        if tensor.shape == shape:
            return tensor
        broadcast([tensor.shape, shape])
        return self._lazily(tensor.viewed(shape, tensor.strides_in(shape)))

    def reshape(self, tensor: Strided, shape: Shape) -> Strided:
        rank = len(tensor.shape) - len(self.grid.shape)
        strides = reshaped_strides(tensor.shape[:rank], tensor.strides[:rank], shape)
        if strides is None:
            moving, order = tensor.shape[:rank] + tensor.extents[rank:], tuple(range(rank))
            packed = self.allocate(tensor.shape, moving, order, tensor.rounding or tensor.element)
            self.copy(tensor, packed)
            tensor, strides = packed, dense_strides(shape, ())
        return self._lazily(tensor.viewed(shape + self.grid.shape, strides + tensor.strides[rank:]))

    def round(self, tensor: Strided, element: Element) -> Strided:
        """Round to a narrower float. A store of that type will do it on the way."""
        if element in (tensor.rounding, tensor.element) and tensor.rounding in (None, element):
            return tensor
        if tensor.rounding:
            self.settle(tensor)
        return self._lazily(replace(tensor, rounding=element))

    def reinterpret(self, tensor: Strided, element: Element) -> Strided:
        """Views a tensor's stored bits as another element type."""
        return self._lazily(replace(tensor, element=element))

    def apply(self, function: Pointwise, operands: Sequence[Value], element: Element) -> Value:
        """A NumPy function of corresponding elements, whose result is of type `element`."""
        if not any(isinstance(operand, Strided) for operand in operands):
            return element.round(function(*operands))
        tensors = [as_tensor(operand) for operand in operands]
        shape = broadcast(tensor.shape for tensor in tensors)
        order = max(tensors, key=lambda t: (t.count, not isinstance(t.place, Binding))).order
        moving = broadcast(extents(shape, tensor.strides_in(shape)) for tensor in tensors)
        result = self.allocate(shape, moving, order, element.wide)
        fuses = can_fuse(function, tensors, element)
        if fuses and prod(moving) >= self._least_fused and jit.is_on():
            if not (self._chain and self._chain.takes(tensors, moving)):
                self._end_chain()
            self._chain = self._chain or Chain(self.workspace, moving)
            self._chain.apply(function, tensors, result)
        else:
            self.has_small_ops |= fuses and jit.is_on()
            # A fused op leaves its operands' types and layouts, on which the order of a later sum
            # depends. So an op that another tape might fuse must leave them too.
            own = {tensor: replace(tensor) if fuses else tensor for tensor in tensors}
            settled = [self.settle(own[tensor], order) for tensor in tensors]
            self.record(
                _in_numpy(OURS.get(function, function) if fuses else function, settled, result)
            )
        result.rounding = element if element.is_narrow else None
        return result

    def reduce(self, function: np.ufunc, tensor: Strided, axes: Shape) -> Strided:
        """Combine along axes, numbered from the right. The result repeats along them."""
        # NumPy is quick along one long run, or across rows, but slow on many short runs.
        inner = bool(tensor.order) and tensor.order[-1] in axes
        self.settle(tensor, tuple(sorted(tensor.order, key=lambda axis: (axis in axes) == inner)))
        walked, kept = list(tensor.extents), list(tensor.extents)
        for axis in axes:
            walked[axis], kept[axis] = tensor.shape[axis], 1
        if prod(walked) > _MOST_TERMS:
            raise Error(f"has {prod(walked)} terms, which are too many to simulate")
        result = self.allocate(tensor.shape, tuple(kept), tensor.order, tensor.element)
        sizes, strides, steps = coalesce(tuple(walked), tensor.strides, result.strides)
        reduced = tuple(axis for axis, step in enumerate(steps) if not step)
        array, out = tensor.array(sizes, strides), result.array(extents(sizes, steps), steps)
        if len(reduced) > 1 and not steps[-1]:  # across rows first, which leaves fewer runs
            left = (*out.shape[:-1], sizes[-1])
            rows = self.allocate(left, left, (), tensor.element).array()
            self.record(partial(function.reduce, array, reduced[:-1], out=rows, keepdims=True))
            array, reduced = rows, reduced[-1:]
        others: list[Array] = []
        if reduced == (array.ndim - 1,) and 1 < sizes[-1] <= _SHORT_RUN:  # a term at a time
            array, *others = np.split(array, sizes[-1], -1)
        self.record(partial(function.reduce, array, reduced, out=out, keepdims=True))
        for term in others:
            self.record(partial(function, out, term, out=out))
        return result

    def contract(self, left: Strided, right: Strided, axes: Shape) -> Strided:
        """The sum of products along axes, numbered from the right."""
        return contract(self, left, right, axes)

    def take(self, source: Strided, selection: Selection) -> Strided:
        """A load, or a slice, transposition, broadcast or gather of a value."""
        found, _ = self.locate(source, selection)
        if isinstance(found, Strided):
            return self._lazily(found)
        rows, shape, axes = found, found.base.shape, found.axes + found.row_axes
        moving = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        result = self.allocate(shape, moving, axes, source.element)
        result.rounding, out = source.rounding, rows.arranged(result)

        def gather() -> None:
            window, starts = rows.find()
            if rows.mask is not None:
                out[...] = 0
            out[rows.chosen] = window[starts]

        self.record(_through(source.place, gather))
        return result

    def put(self, target: Strided, selection: Selection, value: Strided) -> None:
        """A store, or an insertion into a tensor that nothing else holds."""
        if isinstance(target.place, Binding):
            target.place.written = True
            self._read_pending(target.place)
        found, pinned = self.locate(target, selection)
        for axis, position in pinned.items():
            value = value.sliced(axis, position, position + 1)
        if isinstance(found, Strided):
            self.copy(value, found)
            return
        rows = found
        staged = self.allocate(
            value.shape, value.extents, rows.axes + rows.row_axes, target.element
        )
        self.copy(value, staged)
        array = rows.arranged(staged)

        def scatter() -> None:
            window, starts = rows.find()
            window[starts] = array[rows.chosen]

        self.record(_through(target.place, scatter))

    def locate(self, source: Strided, selection: Selection) -> Located:
        for start, _ in selection.subscripts:
            if isinstance(start, Strided):
                self.settle(start)
        located = locate(source, selection, self.grid, self.op)
        if isinstance(rows := located.elements, Rows) and not rows.indices:
            self.irregular += rows.base.count
        return located

    def duplicate(self, tensor: Strided, element: Element) -> Strided:
        """A copy with an element of its own at every position, to `put` into."""
        copy = self.allocate(tensor.shape, tensor.shape, tensor.order, element.wide)
        self.copy(tensor, copy)
        return copy

    def load(self, memory: Strided, selection: Selection, site: Site) -> Strided:
        return self.take(memory, selection)

    def store(self, memory: Strided, selection: Selection, value: Strided, site: Site) -> None:
        self.put(memory, selection, value)

    def exchange(self, sources: Array) -> None:
        """Each core `c` has now waited for every core `p` with `sources[c, p]`."""

    def confine(self, value: Strided, cores: Array) -> Strided:
        """A value that means nothing except on these cores."""
        return value

    def finish(self) -> None:
        """The function has returned."""
        self._end_chain()


def _through(place: Place, step: Action) -> Action:
    """For a step that looks up where a pointer is each time that it runs."""
    if not isinstance(place, Binding):
        return step

    def again(buffer: Allocation, offset: int) -> None:
        place.aim(buffer, offset)
        step()

    return Aimed(lambda: partial(again, *place.aimed_at))


def _in_numpy(function: Pointwise, tensors: Sequence[Strided], result: Strided) -> Action:
    strides = [tensor.strides_in(result.shape) for tensor in tensors]
    sizes, *steps = coalesce(result.extents, result.strides, *strides)
    out, *arrays = (t.array(sizes, s) for t, s in zip([result, *tensors], steps, strict=True))
    if isinstance(function, np.ufunc):
        if out.ndim > 1 and sizes[-1] <= _SHORT_RUN:  # NumPy would start a loop for each run
            out, *arrays = (np.moveaxis(each, -1, 0) for each in (out, *arrays))
            return partial(function, *arrays, out=out, order="C")
        return partial(function, *arrays, out=out)
    if function is np.where and arrays[1].dtype == arrays[2].dtype == out.dtype:
        bits = [array.view(f"i{out.itemsize}") for array in (out, *arrays[1:])]
        return partial(_blend, tensors[0].array(extents(sizes, steps[1]), steps[1]), *bits)
    return lambda: np.copyto(out, function(*arrays), "unsafe")


def _blend(condition: Array, out: Array, these: Array, those: Array) -> None:
    """`np.where` on the values' bits, which NumPy does with vector code."""
    np.bitwise_xor(these, those, out=out)
    out &= np.negative(condition, dtype=out.dtype)
    out ^= those
