"""Loops over strided arrays. Sizes and strides are data, so one kernel serves every shape."""

from collections.abc import Sequence

import numpy as np

from ktir.sim.native.jit import Kernel, advanced, fields
from ktir.sim.native.threads import THREADS
from ktir.sim.tensors import Shape
from ktir.support.memo import memoized

LANES = 16

_KERNEL = """
llvm.func internal @kernel(%loop: !llvm.ptr, {parameters}) {{
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %c2 = arith.constant 2 : i64
  %lanes = arith.constant {lanes} : i64
  {fields}
  {starts}
  %is_plane = arith.cmpi eq, %depth, %c2 : i64
  scf.for %r = %c0 to %rows step %c1 : i64 {{
    {rows}
    scf.if %is_plane {{
      {innermost}
    }} else {{
      llvm.call @kernel(%next_depth_at, {row_names}) : (!llvm.ptr, {types}) -> ()
    }}
  }}
  llvm.return
}}
"""


def compile_nest(arrays: int, innermost: str) -> Kernel:
    """A kernel that takes one of `nests`, and then an address for each array.

    `innermost` walks `%count` elements. Those of array 0 start at `%row0`, `%step0` bytes apart.
    """

    def each(pattern: str) -> list[str]:
        return [pattern.format(n) for n in range(arrays)]

    row = "%skip{0} = arith.muli %r, %pitch{0} : i64\n" + advanced(
        "%row{0}", "%start{0}", "%skip{0}"
    )
    outer = "depth", "rows", *each("pitch{}"), *each("offset{}")
    inner = "next_depth", "count", *each("step{}")
    text = _KERNEL.format(
        lanes=LANES,
        parameters=", ".join(each("%p{}: !llvm.ptr")),
        types=", ".join(each("!llvm.ptr")),
        fields=fields("%loop", [*outer, *inner]),
        rows="".join(each(row)),
        row_names=", ".join(each("%row{}")),
        innermost=innermost,
        starts="".join(each(advanced("%start{0}", "%p{0}", "%offset{0}"))),
    )
    return Kernel(text, pointers=1 + arrays)


@memoized
def nests(shape: Shape, strides: tuple[Shape, ...], sizes: Shape, parts: int) -> Sequence[bytes]:
    """At most so many tables, which between them walk arrays with these strides and element sizes.

    A table has a row of int64s for each loop, outermost first: the number of loops from there on,
    its size, each array's stride, and each array's offset, which is 0 after the first row. Offsets
    and strides are in bytes.
    """
    if 0 in shape:
        return [np.zeros((2, 2 + 2 * len(sizes)), np.int64).tobytes()]
    loops = np.column_stack([shape, np.array(strides, np.int64).T * sizes])
    if len(loops) < 2:
        loops = np.vstack([[1] + [0] * len(sizes), loops])
    cut = next((n for n, size in enumerate(loops[:, 0]) if size > 1), 0)
    total, unit = int(loops[cut, 0]), LANES if cut == len(loops) - 1 else 1
    tables, step = [], -(-total // (max(1, min(parts, THREADS)) * unit)) * unit
    depths, offsets = np.arange(len(loops), 0, -1), np.zeros_like(loops[:, 1:])
    for start in range(0, total, step):
        loops[cut, 0], offsets[0] = min(step, total - start), loops[cut, 1:] * start
        tables.append(np.column_stack([depths, loops, offsets]).tobytes())
    return tables
