"""A tape that does to grades whatever it does to values, and reports each access."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.addressing import Selection
from ktir.sim.affine import Set
from ktir.sim.check.footprint import Footprint
from ktir.sim.check.grades import (
    KNOWN,
    REAL,
    UNDEFINED,
    UNWRITTEN,
    grade_contraction,
    grade_reduction,
)
from ktir.sim.check.observer import Observer
from ktir.sim.decode import Op
from ktir.sim.elements import BYTE, DL16, Element, element_of
from ktir.sim.grid import Grid
from ktir.sim.memory import Allocation, Constant, Workspace
from ktir.sim.native.functions import Pointwise
from ktir.sim.pointers import Binding
from ktir.sim.tape import Site, Tape
from ktir.sim.tensors import Shape, Strided, Value, along, as_tensor

_REAL, _UNWRITTEN = np.asarray(REAL, np.int8), np.asarray(UNWRITTEN, np.int8)


class CheckedTape(Tape):
    """Grades have no grades of their own, so for them these methods are the plain ones."""

    def __init__(self, observer: Observer, workspace: Workspace, grid: Grid, op: Op) -> None:
        super().__init__(workspace, grid, op)
        self.observer = observer
        self._shadows: dict[tuple[Binding, int], Binding] = {}
        self._shares_lx = False
        self.record(partial(observer.enter, grid.cores))

    def finish(self) -> None:
        self.record(partial(self.observer.leave, self._shares_lx))

    def exchange(self, sources: Array) -> None:
        self.record(partial(self.observer.exchange, sources))

    def confine(self, value: Strided, cores: Array) -> Strided:
        if cores.all():
            return value
        grades = self.apply(np.where, [cores, value.grades or _REAL, _UNWRITTEN], BYTE)
        return self._graded(self._lazily(replace(value)), grades)

    def spread(self, value: Value, shape: Shape) -> Strided:
        return self._graded(super().spread(value, shape), _grades(value))

    def reshape(self, tensor: Strided, shape: Shape) -> Strided:
        grades = tensor.grades and self.reshape(tensor.grades, shape)
        return self._graded(super().reshape(tensor, shape), grades)

    def duplicate(self, tensor: Strided, element: Element) -> Strided:
        grades = self._broadcast(tensor.grades or _REAL, tensor.shape)
        return self._graded(super().duplicate(tensor, element), super().duplicate(grades, BYTE))

    def apply(self, function: Pointwise, operands: Sequence[Value], element: Element) -> Value:
        result, grades = super().apply(function, operands, element), list(map(_grades, operands))
        if function is np.where and (grades[1] or grades[2]):
            chosen = [operands[0], grades[1] or _REAL, grades[2] or _REAL]
            grades = [grades[0], as_tensor(super().apply(np.where, chosen, BYTE))]
        return self._graded(result, self._worst(grades)) if isinstance(result, Strided) else result

    def reduce(self, function: np.ufunc, tensor: Strided, axes: Shape) -> Strided:
        result = super().reduce(function, tensor, axes)
        if tensor.grades and prod(result.shape):
            out = self._fresh_grades(result, [tensor], axes)
            terms, total = _snapshot(tensor), _snapshot(result)
            self.record(partial(grade_reduction, function, terms, axes, total, out))
        return result

    def contract(self, left: Strided, right: Strided, axes: Shape) -> Strided:
        result = super().contract(left, right, axes)
        if left.grades or right.grades:
            out = self._fresh_grades(result, [left, right], axes)
            self.record(partial(grade_contraction, _snapshot(left), _snapshot(right), axes, out))
        return result

    def take(self, source: Strided, selection: Selection) -> Strided:
        result = super().take(source, selection)
        grades = [source.grades and super().take(source.grades, selection)]
        grades += [_grades(start) for start, _ in selection.subscripts]
        return self._graded(result, self._worst(grades))

    def put(self, target: Strided, selection: Selection, value: Strided) -> None:
        super().put(target, selection, value)
        if target.grades:
            grades = self._broadcast(value.grades or _REAL, value.shape)
            super().put(target.grades, selection, grades)

    def load(self, memory: Strided, selection: Selection, site: Site) -> Strided:
        if site[0] and prod(selection.shape):
            memory = self._watched(memory, selection, site[0], site[1])
        return self.take(memory, selection)

    def store(self, memory: Strided, selection: Selection, value: Strided, site: Site) -> None:
        view, tile = site
        if view is None or not prod(selection.shape):
            return
        if value.rounding is DL16:
            self._report_rounding(value, selection, tile)
        # A claim on the buffer resets its grades, so any that are still wanted must be read first.
        self._read_pending(self._shadow(memory).place)
        memory = self._watched(memory, selection, view, tile)
        grades = self._worst([value.grades, *(_grades(start) for start, _ in selection.subscripts)])
        if "ktir.real" in tile.attributes or "ktir.opfunc" not in self.op.attributes:
            grades = self._vetted(grades, selection, tile, value.shape)
        self.put(memory, selection, self._graded(self._lazily(replace(value)), grades))

    def _report_rounding(self, value: Strided, selection: Selection, tile: Op) -> None:
        observer, op = self.observer, self.op
        exact = self.settle(replace(value, rounding=None))
        graded = self.settle(replace(value.grades or as_tensor(_REAL)))
        numbers, grades = exact.array(), graded.array()
        real = self._real(tile, value.shape)
        inside, mask = real.array(), True if selection.mask is None else selection.mask
        self.record(lambda: observer.rounded(op, numbers, inside & mask & (grades == REAL)))

    def _real(self, tile: Op, shape: Shape) -> Strided:
        """Which elements of a store are not padding, on the trip that is running."""
        real, rank = tile.attributes.get("ktir.real"), len(shape) - len(self.grid.shape)
        if real is None:
            return as_tensor(np.asarray(True))
        if not isinstance(real, Set) or real.dims != rank or real.symbols not in (1, 2):
            raise Error(f"expects ktir.real to be a set of {rank} dims, a core and a trip")
        point = [*(along(n, shape[n], len(shape)) for n in range(rank)), self.grid.numbers]
        if not any(len(point) in constraint.inputs for constraint in real.constraints):
            return as_tensor(real.contains(point))
        tensor = self.allocate(shape, shape, (), element_of(np.dtype(bool)))
        array, observer = tensor.array(), self.observer
        self.record(lambda: np.copyto(array, real.contains([*point, observer.trip or 0])))
        return tensor

    def _vetted(
        self, grades: Strided | None, selection: Selection, tile: Op, shape: Shape
    ) -> Strided | None:
        """Refuse real elements that are spoiled, and give the grades that the store leaves."""
        observer, grid, real = self.observer, self.grid, self._real(tile, shape)
        inside, mask = real.array(), True if selection.mask is None else selection.mask
        if grades:
            array = self.settle(grades).array()

            def vet() -> None:
                if array.min() < KNOWN and (spoiled := (array < KNOWN) & inside & mask).any():
                    worst = np.where(spoiled, array, REAL).min()
                    raise observer.spoiled(worst, grid.where(spoiled))

            self.record(vet)
        if isinstance(real.place, Constant) and inside.all():
            return None
        # Release 0.1.0 wrote no trip, and called padding whatever is so on the last one.
        is_vague = tile.attributes["ktir.real"].symbols == 1

        def regrade(array: Array, real: Array) -> Array:
            best = REAL if is_vague and observer.trip is not None else KNOWN
            return np.where(real, _REAL, array.clip(UNDEFINED, best))

        return as_tensor(super().apply(regrade, [grades or as_tensor(_REAL), real], BYTE))

    def _watched(self, memory: Strided, selection: Selection, view: Op, tile: Op) -> Strided:
        """Report an access, and give the memory with its grades."""
        irregular = self.irregular
        elements, _ = self.locate(memory, selection)
        self.irregular = irregular
        self._shares_lx |= view.attributes["memory_space"][1] >= 0
        footprint = Footprint(elements, selection.mask, self.grid, (view, tile, self.op))
        self.record(partial(self.observer.access, footprint))
        return replace(memory, grades=self._shadow(memory))

    def _shadow(self, memory: Strided) -> Strided:
        binding, size, observer = memory.place, memory.element.size, self.observer
        assert isinstance(binding, Binding)

        def aim() -> tuple[Allocation, int]:
            buffer = binding.buffer
            return observer.shadow(buffer, size), (binding.offset - buffer.address) // size

        if (binding, size) not in self._shadows:
            shadow = self._shadows[binding, size] = Binding(*aim())
            self.record(lambda: shadow.aim(*aim()))
        return replace(memory, place=self._shadows[binding, size], element=BYTE)

    def _worst(self, grades: Sequence[Strided | None]) -> Strided | None:
        present = list(dict.fromkeys(filter(None, grades)))
        if not present:
            return None
        return reduce(lambda a, b: as_tensor(self.apply(np.minimum, [a, b], BYTE)), present)

    def _graded(self, tensor: Strided, grades: Value | None) -> Strided:
        tensor.grades = None if grades is None else self._broadcast(grades, tensor.shape)
        return tensor

    def _broadcast(self, grades: Value, shape: Shape) -> Strided:
        tensor = as_tensor(grades)
        if tensor.shape == shape:
            return tensor
        return self._lazily(tensor.viewed(shape, tensor.strides_in(shape)))

    def _fresh_grades(self, result: Strided, operands: Sequence[Strided], axes: Shape) -> Array:
        varied = [result, *(operand.grades for operand in operands if operand.grades)]
        moving = list(np.broadcast_shapes(*(tensor.extents for tensor in varied)))
        for axis in axes:
            moving[axis] = 1
        result.grades = self.allocate(result.shape, tuple(moving), result.order, BYTE)
        return result.grades.array()


def _grades(value: Value) -> Strided | None:
    return value.grades if isinstance(value, Strided) else None


def _snapshot(tensor: Strided) -> Strided:
    """The tensor as it lies now, for a step that is recorded now. It holds no lease."""
    return replace(tensor, lease=None, grades=tensor.grades and _snapshot(tensor.grades))
