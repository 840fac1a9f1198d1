"""Kernels written in upstream KTIR, run on the same engine as compiled models."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from functools import cache, partial
from numbers import Integral, Real
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch_mlir import ir

from ktir.dialect.bindings import attribute_of
from ktir.dialect.context import mlir_context
from ktir.dialect.syntax import argument_names, read_text, read_upstream
from ktir.dialect.upstream.ktdp import LX_ROW
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.check import CheckedTape, Observer
from ktir.sim.check.grades import REAL
from ktir.sim.decode import Op, Type, decode_function
from ktir.sim.elements import DL16, element_of
from ktir.sim.faults import Fault, NeedsDF16
from ktir.sim.function import Argument, CoreFunction
from ktir.sim.grid import MAX_GRID, grids
from ktir.sim.memory import Allocation, Memory, Place, Workspace
from ktir.sim.metering.meter import Meter
from ktir.sim.metering.report import KernelReport, report_of
from ktir.sim.ops.arith import stored_element
from ktir.sim.pointers import Pointer
from ktir.sim.tape import Tape
from ktir.target import MAX_CORES, Target

ABSOLUTE_DDR_BYTES = 1 << 32
LX_BYTES = 1 << 21

_KEEP_POINTERS = ("arith.addi", "arith.subi", "arith.index_cast", "arith.select", "affine.apply")

T = TypeVar("T")
Given = ArrayLike | Pointer[Allocation]


def load_kernel(source: str | os.PathLike[str], function: str | None = None) -> "LoadedKernel":
    """Read a kernel from a file or from text. Name the `function` if there are several."""
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a kernel must be a path or text, not {type(source).__name__}")
    is_text = isinstance(source, str) and ("\n" in source or "func.func" in source)
    text, filename = (str(source), "<text>") if is_text else (read_text(source), os.fspath(source))
    with mlir_context():
        module, defined = read_upstream(text, filename), {}

        def collect(op: ir.Operation) -> ir.WalkResult:
            if op.name == "func.func" and len(op.regions[0].blocks):
                defined[attribute_of(op, "sym_name")] = op
            return ir.WalkResult.ADVANCE if op.name == "builtin.module" else ir.WalkResult.SKIP

        module.operation.walk(collect, ir.WalkOrder.PRE_ORDER)
        decoded = {name: decode_function(op) for name, op in defined.items()}
        name = _choose(decoded, function, filename)
        return LoadedKernel(name, argument_names(defined[name]), decoded)


def _choose(functions: Mapping[str, Op], wanted: str | None, filename: str) -> str:
    called = {op.attributes.get("callee") for each in functions.values() for op in each.walk()}
    entries = [name for name in functions if name not in called] or list(functions)
    if wanted in functions or (wanted is None and len(entries) == 1):
        return wanted or entries[0]
    if not functions:
        raise Error(f"{filename} has no function with a body")
    names = ", ".join(f"@{name}" for name in entries)
    problem = f"has no function @{wanted}" if wanted else "has several functions"
    raise Error(f"{filename} {problem}; pass function= to choose among {names}")


class LoadedKernel:
    """One function of a module in upstream KTIR.

    Pointers count elements of the view's type, and dim 0 of the grid varies fastest.
    """

    def __init__(self, name: str, arguments: list[str], functions: Mapping[str, Op]) -> None:
        self.name, op = name, functions[name]
        self.arguments = dict(zip(arguments, op.blocks[0].types, strict=True))
        self._grid = next(grids(op.attributes.get("grid", ())))
        self._op = op
        self._function = CoreFunction(op, functions, MAX_GRID)
        self._observer, workspace = Observer(), Workspace()
        self._plain_tape = partial(Tape, workspace)
        self._checked_tape = partial(CheckedTape, self._observer, workspace)
        self._lock = threading.Lock()

    @property
    def grid(self) -> tuple[int, ...]:
        return self._grid.dims

    def run(self, /, **arguments: ArrayLike) -> dict[str, Array]:
        """Pass an array for each pointer and a number for each scalar.

        Returns what each array holds afterwards. The caller's arrays are left unchanged.
        An array that is viewed as DF16 holds floats, and returns as float32, or bits in uint16.
        """
        return self._launch(arguments, self._run)[0]

    def check(self, /, **arguments: ArrayLike) -> dict[str, Array]:
        """Runs the kernel. Raises `CheckError` at a race, or if unwritten memory is stored."""
        return self._launch(arguments, self._check)[0]

    def report(self, target: Target | None = None, /, **arguments: ArrayLike) -> KernelReport:
        """Gives the modelled time, traffic and LX use of a launch, and each core's share.

        The arguments are those of `run`, but a pointer may be left out, and then points to zeros.
        """
        if not isinstance(target := Target() if target is None else target, Target):
            raise Error(f"target must be a Target, not {type(target).__name__}")
        if self._grid.cores > target.cores:
            cores = f"{self._grid.cores} cores, but the target has {target.cores}"
            raise Error(f"@{self.name} has a grid of {cores}")
        given: dict[str, Given] = dict(arguments)
        used = {value for op in self._op.walk() for value in op.operands}
        used.update(value for op in self._op.walk() for own in op.blocks for value in own.yielded)
        for name, number in zip(self.arguments, self._op.blocks[0].arguments, strict=True):
            if name not in given and (view := next(self._views(name), None)):
                in_lx = view.attributes["memory_space"][0] == "ct_local"
                given[name] = Pointer(replace(self._scratch()(in_lx), label=f"%{name}"))
            elif name not in given and number not in used:
                given[name] = 0
        return self._launch(given, partial(self._meter, target))[1]

    def dtype_for(self, name: str, array: Array) -> np.dtype[np.generic]:
        """The dtype in which the kernel views this argument, if the array's own will not do."""
        for viewed in map(stored_element, self._views(name) if array.ndim else ()):
            holds_values = element_of(viewed.storage) is viewed  # and not a format's bits
            if holds_values and not element_of(array.dtype).carries(viewed):
                return viewed.storage
        return array.dtype

    def _views(self, name: str) -> Iterator[Op]:
        """The views that start at an argument, or at some distance from it."""
        numbers = zip(self.arguments, self._op.blocks[0].arguments, strict=True)
        pointers = {number for each, number in numbers if each == name}
        for op in self._op.walk():
            if op.name == "ktdp.construct_memory_view" and op.operands[0] in pointers:
                yield op
            elif op.name.startswith(_KEEP_POINTERS) and pointers & {*op.operands}:
                pointers.update(op.results)

    def _run(self, values: list[Argument]) -> None:
        self._function.launch(values, self._plain_tape, self._scratch())

    def _check(self, values: list[Argument]) -> None:
        try:
            for value in values:
                if isinstance(value, Pointer):
                    self._observer.grade(value.base, REAL)
            self._function.launch(values, self._checked_tape, self._scratch())
        finally:
            self._observer.forget()

    def _meter(self, target: Target, values: list[Argument]) -> KernelReport:
        def measured(stand_ins_are_lx: bool) -> KernelReport:
            kind = partial(Meter, stand_ins_are_lx=stand_ins_are_lx)
            tape = Tape(Workspace(), self._grid, self._op)
            _, meter = self._function.interpret(kind, values, tape, self._scratch())
            lx_peak_bytes = meter.finish()
            return report_of(self.name, meter.steps, self._grid.cores, lx_peak_bytes, target)

        report = measured(stand_ins_are_lx=True)
        if any(LX_ROW in op.attributes for op in self._op.walk()):
            return replace(report, spilled=measured(stand_ins_are_lx=False))
        return report

    def _launch(
        self, given: Mapping[str, Given], action: Callable[[list[Argument]], T]
    ) -> tuple[dict[str, Array], T]:
        """Gives the arrays as an action leaves them, and what the action returns."""
        missing = [f"{name} is missing" for name in self.arguments if name not in given]
        if wrong := missing + [f"got {name}" for name in given if name not in self.arguments]:
            takes = ", ".join(self.arguments) or "nothing"
            raise Error(f"@{self.name} takes {takes}, but {wrong[0]}")
        df16: dict[str, Array] = {}
        while True:
            try:
                arrays, result = self._attempt({**given, **df16}, df16.keys(), action)
            except NeedsDF16 as fault:
                name = fault.buffer.label.removeprefix("%")
                array = np.asarray(given[name])
                if array.dtype != DL16.storage and not _holds_floats(array):
                    raise fault.explain() from None
                df16[name] = DL16.encode(array) if _holds_floats(array) else array
            except Fault as fault:
                raise fault.explain() from None
            else:
                converted = (name for name in df16 if _holds_floats(np.asarray(given[name])))
                return arrays | {name: DL16.decode(arrays[name]) for name in converted}, result

    def _attempt(
        self, given: Mapping[str, Given], df16: Set[str], action: Callable[[list[Argument]], T]
    ) -> tuple[dict[str, Array], T]:
        """Act on copies of the arrays, of which those named in `df16` hold its bits."""
        arrays: dict[str, Array] = {}
        values = [
            _argument(name, given[name], type, arrays, name in df16)
            for name, type in self.arguments.items()
        ]
        with self._lock, np.errstate(all="ignore"):
            try:
                return arrays, action(values)
            except MemoryError:
                raise Error(f"this machine has too little memory to run @{self.name}") from None

    def _scratch(self) -> Callable[[bool], Allocation]:
        @cache
        def absolute(is_lx: bool) -> Allocation:
            size = LX_BYTES if is_lx else ABSOLUTE_DDR_BYTES
            return Allocation(
                Memory.lx(size, max(self._grid.cores, MAX_CORES)) if is_lx else Memory.ddr(size),
                0,
                size,
                None,
            )

        return absolute

    def __repr__(self) -> str:
        return f"<kernel @{self.name}({', '.join(self.arguments)}) on grid {list(self.grid)}>"


def _holds_floats(array: Array) -> bool:
    return element_of(array.dtype).compute.kind == "f"


def _argument(
    name: str, value: Given, type: Type, arrays: dict[str, Array], is_df16: bool
) -> Argument:
    """A pointer to a copy of an array, which is added to `arrays`, or else a scalar."""
    if isinstance(value, Pointer):
        return value
    compute = type.element.compute
    if type.shape is not None:
        raise Error(f"argument {name} has a shape, but a kernel takes only pointers and scalars")
    if isinstance(value, np.ndarray) and not value.ndim:  # a number, as `np.load` gives one
        value = value[()] if compute != np.int64 or value.dtype.kind in "iu" else value
    if isinstance(value, Real | np.generic):
        if compute.kind == "f":
            return type.element.round(np.float64(value))
        limit = 1 << 8 * compute.itemsize
        if not isinstance(value, Integral | np.bool_) or not -limit // 2 <= int(value) < limit:
            raise Error(f"argument {name} must be an integer that fits {type.element}, not {value}")
        return np.asarray(int(value) % limit, np.uint64).astype(compute)
    if not hasattr(value, "__array__") or compute != np.int64:
        expected = "an array or an integer" if compute == np.int64 else "a number"
        raise Error(f"argument {name} must be {expected}, not {value.__class__.__name__}")
    array = np.asarray(value)
    if array.dtype.kind in "OSUMmc":
        raise Error(f"argument {name} must hold real numbers, not {array.dtype}")
    arrays[name] = array = np.array(array, array.dtype.newbyteorder("="), order="C")
    element = DL16 if is_df16 else element_of(array.dtype)
    return Pointer(Allocation(Memory(Place.of(array)), 0, array.nbytes, element, f"%{name}"))
