"""Loops over strided arrays. Sizes and strides are data, so one kernel serves every shape."""

from collections.abc import Sequence

import numpy as np

from ktir.sim.native.jit import Routine, advanced, compiled, fields
from ktir.sim.native.threads import THREADS
from ktir.sim.tensors import Shape
from ktir.support.memo import memoized

LANES = 16

_KERNEL = """
llvm.func internal @nest(%loop: !llvm.ptr, %depth: i64, {parameters}) {{
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %c2 = arith.constant 2 : i64
  %lanes = arith.constant {lanes} : i64
  {fields}
  %is_plane = arith.cmpi eq, %depth, %c2 : i64
  scf.for %r = %c0 to %rows step %c1 : i64 {{
    {rows}
    scf.if %is_plane {{
      {innermost}
    }} else {{
      %deeper = arith.subi %depth, %c1 : i64
      llvm.call @nest(%count_at, %deeper, {row_names}) : (!llvm.ptr, i64, {types}) -> ()
    }}
  }}
  llvm.return
}}
llvm.func @kernel(%nest: !llvm.ptr, {parameters}) {{
  {header}
  {starts}
  %loop = llvm.getelementptr %nest[{header_length}] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.call @nest(%loop, %depth, {start_names}) : (!llvm.ptr, i64, {types}) -> ()
  llvm.return
}}
"""


def compile_nest(arrays: int, innermost: str) -> Routine:
    """A kernel that takes one of `nests`, and then an address for each array.

    `innermost` walks `%count` elements. Those of array 0 start at `%row0`, `%step0` bytes apart.
    """

    def each(pattern: str) -> list[str]:
        return [pattern.format(n) for n in range(arrays)]

    row = "%skip{0} = arith.muli %r, %pitch{0} : i64\n" + advanced("%row{0}", "%p{0}", "%skip{0}")
    text = _KERNEL.format(
        lanes=LANES,
        parameters=", ".join(each("%p{}: !llvm.ptr")),
        types=", ".join(each("!llvm.ptr")),
        fields=fields("%loop", ["rows", *each("pitch{}"), "count", *each("step{}")]),
        rows="".join(each(row)),
        row_names=", ".join(each("%row{}")),
        innermost=innermost,
        header=fields("%nest", ["depth", *each("offset{}")]),
        header_length=1 + arrays,
        starts="".join(each(advanced("%start{0}", "%p{0}", "%offset{0}"))),
        start_names=", ".join(each("%start{}")),
    )
    return compiled(text, pointers=1 + arrays)


@memoized
def nests(shape: Shape, strides: tuple[Shape, ...], sizes: Shape, parts: int) -> Sequence[bytes]:
    """At most so many tables, which between them walk arrays with these strides and element sizes.

    A table is int64s: the number of loops, each array's offset, and then for each loop, outermost
    first, its size and each array's stride. Offsets and strides are in bytes.
    """
    if 0 in shape:
        return [np.zeros(3 + 3 * len(sizes), np.int64).tobytes()]
    loops = np.column_stack([shape, np.array(strides, np.int64).T * sizes])
    if len(loops) < 2:
        loops = np.vstack([[1] + [0] * len(sizes), loops])
    cut = next((n for n, size in enumerate(loops[:, 0]) if size > 1), 0)
    total, unit = int(loops[cut, 0]), LANES if cut == len(loops) - 1 else 1
    tables, step = [], -(-total // (max(1, min(parts, THREADS)) * unit)) * unit
    for start in range(0, total, step):
        loops[cut, 0] = min(step, total - start)
        tables.append(np.hstack([len(loops), loops[cut, 1:] * start, loops.ravel()]).tobytes())
    return tables
