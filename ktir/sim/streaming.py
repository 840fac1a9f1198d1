"""Products of a few rows with a large 16-bit matrix, in one compiled pass over the matrix.

BLAS would want the matrix widened first, which takes longer than the product itself.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ktir.machine.formats import Array
from ktir.sim import native
from ktir.sim.elements import F32, Element
from ktir.sim.tensors import Shape, Strided
from ktir.sim.transfer import Action
from ktir.support.memo import memoized

_COLUMNS, _MOST_ROWS, _LEAST_ELEMENTS = 64, 4, 1 << 16

# A table holds its two lengths, then the matrix's offset for each term of a sum, and then three
# offsets for each run of columns: in the matrix, the row and the result.
_KERNEL = """
llvm.func @kernel(%table: !llvm.ptr, %matrix: !llvm.ptr, %rows: !llvm.ptr, %out: !llvm.ptr) {{
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %zeros = arith.constant dense<0.0> : vector<64xf32>
  %terms = llvm.load %table : !llvm.ptr -> i64
  %second = llvm.getelementptr %table[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %count = llvm.load %second : !llvm.ptr -> i64
  %steps = llvm.getelementptr %table[2] : (!llvm.ptr) -> !llvm.ptr, i64
  %runs = llvm.getelementptr %steps[%terms] : (!llvm.ptr, i64) -> !llvm.ptr, i64
  scf.for %run = %c0 to %count step %c1 : i64 {{
    {starts}
    %sums = scf.for %k = %c0 to %terms step %c1 iter_args(%sum = %zeros) -> vector<64xf32> : i64 {{
      %step_at = llvm.getelementptr %steps[%k] : (!llvm.ptr, i64) -> !llvm.ptr, i64
      %step = llvm.load %step_at : !llvm.ptr -> i64
      %at = llvm.getelementptr %matrix_start[%step] : (!llvm.ptr, i64) -> !llvm.ptr, i8
      %loaded = llvm.load %at {{alignment = 1}} : !llvm.ptr -> vector<64xi16>
      {widen}
      %factor_at = llvm.getelementptr %rows_start[%k] : (!llvm.ptr, i64) -> !llvm.ptr, f32
      %factor = llvm.load %factor_at : !llvm.ptr -> f32
      %lane = llvm.insertelement %factor, %zeros[%c0 : i64] : vector<64xf32>
      %factors = llvm.shufflevector %lane, %lane {broadcast} : vector<64xf32>
      %next = llvm.intr.fmuladd(%factors, {wide}, %sum)
        : (vector<64xf32>, vector<64xf32>, vector<64xf32>) -> vector<64xf32>
      scf.yield %next : vector<64xf32>
    }}
    llvm.store %sums, %out_start {{alignment = 1}} : vector<64xf32>, !llvm.ptr
  }}
  llvm.return
}}
"""
_START = """
%{0}_at = llvm.getelementptr %runs[%run, {1}] : (!llvm.ptr, i64) -> !llvm.ptr, !llvm.array<3 x i64>
%{0}_offset = llvm.load %{0}_at : !llvm.ptr -> i64
%{0}_start = llvm.getelementptr %{0}[%{0}_offset] : (!llvm.ptr, i64) -> !llvm.ptr, i8
"""


def can_stream(matrix: Strided, rows: int, columns: Shape) -> bool:
    """It goes by shapes alone, since the order of a sum must be the same on every run."""
    element, inner = matrix.element, columns[-1:]
    return (
        rows <= _MOST_ROWS
        and matrix.count >= _LEAST_ELEMENTS
        and matrix.rounding is None
        and matrix.order[-1:] == inner
        and matrix.strides[inner[0]] == 1
        and matrix.shape[inner[0]] % _COLUMNS == 0
        and (element.size, element.wide) == (2, F32)
        and native.is_wanted()
        and _compile(element) is not None
    )


def stream(left: Strided, matrix: Strided, out: Strided, depth: Shape, others: Shape) -> Action:
    """`left` is dense along `depth`, and `out` along the matrix's innermost axis."""
    inner, tensors = matrix.order[-1], (matrix, left, out)

    def offsets(tensor: Strided, axes: Sequence[int]) -> Array:
        found = np.zeros((), np.int64)
        for axis in axes:
            positions = np.arange(0, out.shape[axis], _COLUMNS if axis == inner else 1)
            found = np.add.outer(found, positions * tensor.strides[axis] * tensor.element.size)
        return found.ravel()

    runs = np.stack(
        [offsets(each, others) + each.offset * each.element.size for each in tensors], 1
    )
    lengths = prod(out.shape[axis] for axis in depth), len(runs)
    table = np.concatenate([lengths, offsets(matrix, depth), runs.ravel()]).tobytes()
    kernel, (a, b, c) = _compile(matrix.element), (each.place for each in tensors)
    assert kernel is not None
    return lambda: kernel(table, a.address, b.address, c.address)


@memoized
def _compile(element: Element) -> native.Routine | None:
    if element.widen is None:
        return None
    widen, wide = native.chained(((element.widen, 2, "stored", "wide"),), _COLUMNS)
    starts = (_START.format(name, n) for n, name in enumerate(("matrix", "rows", "out")))
    text = _KERNEL.format(starts="".join(starts), widen=widen, wide=wide, broadcast=[0] * _COLUMNS)
    return native.compiled(text, pointers=4)
