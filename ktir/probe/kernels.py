"""Kernel times, published or from `ktir probe`, each rebuilt as the device ops that were timed.

Tensors take Torch-Spyre's default layouts of July 2026. Where a row gives no split, it gets the
one that Torch-Spyre's work division makes.
"""

import csv
import re
from collections.abc import Iterator
from math import inf, prod
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ktir.compute import Access, Compute, Sizes, Subscript, plain_access
from ktir.cost import op_cost
from ktir.errors import Error
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Digits, Fold
from ktir.machine.formats import DL16
from ktir.machine.geometry import Geometry
from ktir.opfuncs import OPFUNCS, RESTICKIFY
from ktir.target import MAX_CORES, Calibration, Target

MEMORY_BOUND = "memory-bound ops"
MATMUL = "2-D matmuls"
BATCHED = "batched matmuls"
UNSTATED = "tiled matmuls, split assumed"
LAUNCH_GAP = "launch_gap"
"""The `op` of the row that has the gap between launches, and no kernel."""
COLUMNS = (
    *("op", "B", "M", "K", "N", "rows", "cols", "cores"),
    *("split_b", "split_m", "split_n", "split_k", "tiles", "lx", "kernel_us", "note"),
)

Row = dict[str, str]
Step = tuple[Geometry, tuple[bool, ...]]
"""An op, and which of its operands are in LX."""


class Kernel(NamedTuple):
    op: str
    group: str
    shape: Sizes
    split: Sizes
    """(b, m, n, k), for a matmul that states it."""
    swept: bool
    """Whether it is part of a sweep over every split of its shape."""
    steps: tuple[Step, ...]
    measured_us: float

    def modelled_us(self, calibration: Calibration) -> float:
        return sum(op_cost(*step, calibration).time_us for step in self.steps)


def read_timings(path: Path) -> tuple[list[Kernel], float | None]:
    """Gives a file's kernels, and the gap between launches in microseconds if it has that."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, skipinitialspace=True)
            rows = [(reader.line_num, row) for row in reader if any(row.values())]
    except (OSError, ValueError, csv.Error) as error:
        raise Error(f"{path} is not a file of kernel times: {error}") from None
    kernels, gaps = [], []
    for line, row in rows:
        try:
            if missing := [name for name in COLUMNS if name not in row]:
                raise Error(f"there is no column {missing[0]!r}; line 1 names them, with commas")
            if None in row or None in row.values():  # as when a time has a decimal comma
                raise Error("it must have one cell for each column")
            row = {name: row[name].strip().lower() for name in COLUMNS}
            if not set(row["lx"].split("+")) <= {"", "on", "off", "none", "a", "out"}:
                raise Error(f"lx must be on, off, none, a, out or a+out, but is {row['lx']!r}")
            time_us, is_gap = float(row["kernel_us"]), row["op"] == LAUNCH_GAP
            if not (0 < time_us < inf or (is_gap and time_us == 0)):
                raise Error(f"kernel_us must be a positive time, but is {time_us}")
            if is_gap:
                gaps.append(time_us)
            else:
                kernels.append(kernel_of(row))
        except (ValueError, Error) as error:
            raise Error(f"{path} is not a file of kernel times: line {line}: {error}") from None
    if not kernels:
        raise Error(f"{path} must list kernels, each with a positive time")
    return kernels, fmean(gaps) if gaps else None


def _count(row: Row, column: str, most: float = inf) -> int:
    """pandas writes 64 as 64.0 in a column that has empty cells."""
    whole = re.fullmatch(r"(\d+)(\.0)?", row[column])
    if not whole or (count := int(whole[1])) < 1:
        raise Error(f"{column} must be a positive integer, but is {row[column]!r}")
    if count > most:
        raise Error(f"{column} must be at most {most}, but is {row[column]}")
    return count


def kernel_of(row: Row) -> Kernel:
    return _matmul(row) if row["M"] else _vector(row)


def matmul(shape: Sizes, split: Sizes, tiles: int = 1, shared: bool = False) -> Geometry:
    """[B, M, K] @ [B, K, N] under a (b, m, n, k) split; `shared` drops the second B."""
    b, m, n, k = range(4)
    sizes = (shape[0], shape[1], shape[3], shape[2])
    batch = (b,) if shape[0] > 1 else ()
    loops = ((*batch, m, k), (k, n) if shared else (*batch, k, n), (*batch, m, n))
    left, right, result = map(plain_access, loops)
    compute = Compute(OPFUNCS["batchmatmul"], sizes, (left, right), result, reduced=(k,))
    layouts = tuple(Layout.of([sizes[loop] for loop in own], DL16) for own in loops)
    core = tuple((loop, split[loop]) for loop in (k, b, m, n))
    return Geometry(compute, layouts, Fold(core, ((m, tiles),) if tiles > 1 else ()))


def _matmul(row: Row) -> Kernel:
    shape = tuple(_count(row, dim) for dim in "BMKN")
    columns = [f"split_{dim}" for dim in "bmnk"]
    split = tuple(_count(row, x) for x in columns) if any(map(row.get, columns)) else ()
    if prod(split) > MAX_CORES:
        raise Error(f"the split takes {prod(split)} cores, but a card has {MAX_CORES}")
    group = BATCHED if shape[0] > 1 else MATMUL if split else UNSTATED
    geometry = matmul(shape, split or (1, 4, 8, 1), _count(row, "tiles"), row["op"] == "bmm_shared")
    resident = row["lx"].split("+")
    steps = ((geometry, ("a" in resident, False, "out" in resident)),)
    swept = row["note"] == "forced split"
    return Kernel(row["op"], group, shape, split, swept, steps, float(row["kernel_us"]))


class Value(NamedTuple):
    """A tensor, and how one op addresses it."""

    shape: Sizes
    access: Access
    temporary: bool = False
    order: Sizes | None = None


class Op(NamedTuple):
    opfunc: str
    operands: tuple[Value, ...]
    """The inputs, then the result."""
    reduced: Sizes = ()


def _vector(row: Row) -> Kernel:
    name, shape = row["op"], (_count(row, "rows"), _count(row, "cols"))
    cores = _count(row, "cores", MAX_CORES) if row["cores"] else MAX_CORES
    tiles = _count(row, "tiles")
    sizes = (*shape, 8) if name == "swap_outer" else shape
    fits = 2 * shape[0] * shape[1] // (cores * tiles) <= Target().lx_bytes
    use_lx = row["lx"] == "on" and fits
    steps = []
    for opfunc, operands, reduced in _ops(name, *shape, use_lx):
        *inputs, result = (value.access for value in operands)
        compute = Compute(OPFUNCS[opfunc], sizes, tuple(inputs), result, reduced)
        layouts = tuple(Layout.of(value.shape, DL16, value.order) for value in operands)
        time = ((0, tiles),) if tiles > 1 else ()
        core = _divide_work(Geometry(compute, layouts, Fold(time=time)), cores)
        in_lx = tuple(use_lx and value.temporary for value in operands)
        steps.append((Geometry(compute, layouts, Fold(core, time)), in_lx))
    group = {"cat0": "cat", "cat1": "cat", "outer_add": "outer_add"}.get(name, MEMORY_BOUND)
    return Kernel(name, group, shape, (), False, tuple(steps), float(row["kernel_us"]))


def _divide_work(geometry: Geometry, cores: int) -> Digits:
    """The longest parallel loop takes as many cores as divide it, and so on; then one reduced."""
    units = [size // grain for size, grain in zip(geometry.tile, geometry.grains, strict=True)]
    parallel, reduced = (
        sorted(loops, key=lambda loop: -units[loop])
        for loops in (geometry.compute.parallel, geometry.compute.reduced)
    )
    digits = []
    for loop in (*parallel, *reduced[:1]):
        factor = max(n for n in range(1, cores + 1) if units[loop] % n == 0)
        digits.append((loop, factor))
        cores //= factor
    return tuple(reversed(digits))


def _ops(name: str, rows: int, cols: int, use_lx: bool) -> Iterator[Op]:
    r, c, fixed = Subscript.of(0), Subscript.of(1), Subscript()
    x = Value((rows, cols), (r, c))
    t = x._replace(temporary=True)
    row, column = Value((1, cols), (fixed, c)), Value((rows, 1), (r, fixed))
    per_row = Value((rows,), (r,), order=(0, UNIT))
    match name.split("_"):
        case ["neg" | "exp"]:
            yield Op(name, (x, x))
        case ["gelu"]:
            yield Op("gelufwd", (x, x))
        case ["add" | "mul"]:
            yield Op(name, (x, x, x))
        case ["add" | "mul" as opfunc, other]:
            operand = {"row": row, "col": column, "scalar": Value((), ())}[other]
            yield Op(opfunc, (x, operand, x))
        case ["outer", "add"]:
            yield Op("add", (row, column, x))
        case ["add3" | "add4" | "add6"]:
            sums = [x, *[t] * (int(name[-1]) - 2), x]
            yield from (Op("add", (sums[n], x, sums[n + 1])) for n in range(len(sums) - 1))
        case [opfunc, "last"]:
            yield Op(opfunc.removeprefix("a"), (x, per_row), (1,))
        case ["sum", "first"]:
            yield Op("sum", (x, Value((cols,), (c,))), (0,))
        case ["sum", "all"]:
            yield Op("sum", (x, Value((), ())), (0, 1))
        case ["transpose"]:
            yield Op(RESTICKIFY.name, (x, Value((cols, rows), (c, r))))
        case ["swap", "outer"]:
            source = Value((rows, 8, cols), plain_access((0, 2, 1)))
            yield Op("identity", (source, Value((8, rows, cols), plain_access((2, 0, 1)))))
        case ["cat0"]:
            for start in (0, rows):
                yield Op("identity", (x, Value((2 * rows, cols), (r._replace(offset=start), c))))
        case ["cat1"]:
            for start in (0, cols):
                yield Op("identity", (x, Value((rows, 2 * cols), (r, c._replace(offset=start)))))
        case ["softmax"]:
            source, statistic = t if use_lx else x, per_row._replace(temporary=True)
            if use_lx:  # two ops read the input, so it is copied into LX
                yield Op("identity", (x, t))
            yield Op("max", (source, statistic), (1,))
            yield Op("sub", (source, statistic, t))
            yield Op("exp", (t, t))
            yield Op("sum", (t, statistic), (1,))
            yield Op("realdiv", (t, statistic, x))
        case _:
            raise Error(f"no description of the measured op {name!r}")
