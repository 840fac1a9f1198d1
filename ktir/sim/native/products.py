"""Matrix products that read the right operand where it lies, a stick of 64 columns at a time.

BLAS would want all of it widened first. A result does not depend on the number of threads.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.elements import DL16, F16, F32, FP8, WHOLE, Element
from ktir.sim.native import jit
from ktir.sim.native.nests import LANES
from ktir.sim.native.threads import THREADS, Job, address_of
from ktir.sim.steps import Aimed
from ktir.sim.tensors import Shape, Strided

LEAST_WORK = 1 << 17
_COLUMNS = 64
_STRIP = 6
"""Rows whose sums fill the vector registers."""
_PANEL = 384
"""Terms that are widened at a time."""
_AHEAD = 4096
"""Bytes by which the matrix is fetched early."""
_FEW_ROWS, _BLOCK_ROWS = 3, 42 * _STRIP
_WORTH_A_THREAD = 1 << 18

# `%shape` holds three lengths, and then offsets: the matrix's for each term, the left operand's for
# each `LANES` terms, and its offset for each row. `%jobs` holds their number, and then for each a
# block of rows and a run of columns: three offsets, and the range of the rows.
_KERNEL = """
llvm.func internal @kernel(%jobs: !llvm.ptr, %shape: !llvm.ptr, %all_matrix: !llvm.ptr,
                           %all_left: !llvm.ptr, %all_out: !llvm.ptr) {{
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %lanes = arith.constant {lanes} : i64
  %columns = arith.constant {columns} : i64
  %width = arith.constant {width} : i64
  %strip = arith.constant {strip} : i64
  %deepest = arith.constant {panel} : i64
  %panel = llvm.alloca %deepest x vector<{columns}xf32> {{alignment = 64}} : (i64) -> !llvm.ptr
  %factors = llvm.alloca %strip x !llvm.array<{panel} x f32> {{alignment = 64}} : (i64) -> !llvm.ptr
  {lengths}
  %steps = llvm.getelementptr %shape[3] : (!llvm.ptr) -> !llvm.ptr, i64
  %left_steps = llvm.getelementptr %steps[%terms] : (!llvm.ptr, i64) -> !llvm.ptr, i64
  %left_rows = llvm.getelementptr %left_steps[%vectors] : (!llvm.ptr, i64) -> !llvm.ptr, i64
  %count = llvm.load %jobs : !llvm.ptr -> i64
  %first_job = llvm.getelementptr %jobs[1] : (!llvm.ptr) -> !llvm.ptr, i64
  scf.for %n = %c0 to %count step %c1 : i64 {{
    %job = llvm.getelementptr %first_job[%n] : (!llvm.ptr, i64) -> !llvm.ptr, !llvm.array<5 x i64>
    {job}
    scf.for %first = %c0 to %terms step %deepest : i64 {{
      %remaining = arith.subi %terms, %first : i64
      %depth = arith.minsi %remaining, %deepest : i64
      %is_first = arith.cmpi eq, %first, %c0 : i64
      scf.for %j = %c0 to %depth step %c1 : i64 {{
        {widen_panel}
      }}
      scf.for %top = %start to %stop step %strip : i64 {{
        {rows}
        scf.for %j = %c0 to %depth step %lanes : i64 {{
          {widen_strip}
        }}
        scf.for %column = %c0 to %columns step %width : i64 {{
          %sums:{strip} = scf.for %j = %c0 to %depth step %c1 iter_args({zeros})
              -> ({types}) : i64 {{
            {terms}
            scf.yield {sums} : {types}
          }}
          {add_up}
        }}
      }}
    }}
  }}
  llvm.return
}}
"""
_SHORT = (F16, DL16, FP8, WHOLE)
"""Types whose products are exact in float32, so fusing a multiply with its add changes no bit."""
_FUSED = "%r = llvm.intr.fmuladd(%a, %b, %c) : (!floats, !floats, !floats) -> !floats"
_APART = """
    %product = arith.mulf %a, %b : !floats
    %r = arith.addf %product, %c : !floats"""


def can_multiply(left: Strided, matrix: Strided, depth: Shape, rows: Shape, columns: Shape) -> bool:
    """Decides by shapes and layouts, since the order of a sum must be the same on every run."""
    return (
        _work(matrix.count, prod(left.shape[axis] for axis in rows)) >= LEAST_WORK
        and left.element.wide is matrix.element.wide is F32
        and can_read(matrix, columns, _COLUMNS, _interleaved(matrix, depth))
    )


def _interleaved(matrix: Strided, depth: Shape) -> int:
    """Counts the terms of one sum that lie side by side, as 2 do in a stick of int8 weights."""
    inner, *outer = matrix.order[::-1] or (0,)
    count = matrix.shape[inner] if inner in depth and matrix.strides[inner] == 1 else 1
    fits = count * matrix.element.size in (2, 4)
    return count if fits and all(matrix.strides[axis] % count == 0 for axis in outer) else 1


def _work(elements: int, rows: int) -> int:
    """In multiply-adds. To read the matrix costs about as much as a few rows do."""
    return elements * max(rows, _FEW_ROWS)


def can_read(tensor: Strided, axes: Shape, lanes: int = LANES, step: int = 1) -> bool:
    """Whether the last of the axes lies in whole vectors of a type that compiled code knows."""
    in_vectors = axes and tensor.strides[axes[-1]] == step and tensor.shape[axes[-1]] % lanes == 0
    return bool(in_vectors and tensor.element.widen and not tensor.rounding)


def multiply_in_numpy(left: Array, matrix: Array, out: Array) -> None:
    """Multiplies widened stacks to the native bits. Unlike BLAS, `einsum` adds terms in order."""
    out[...] = 0
    for first in range(0, left.shape[-1], _PANEL):
        panel = slice(first, first + _PANEL)
        out += np.einsum("...ik,...kj->...ij", left[..., panel], matrix[..., panel, :])


def multiply(
    left: Strided, matrix: Strided, out: Strided, depth: Shape, rows: Shape, others: Shape
) -> Aimed:
    """`left` is dense scratch, unless we `can_read` it.

    `out` is dense along `rows` and the last of `others`.
    """
    tensors, inner = (matrix, left, out), others[-1]

    def offsets(tensor: Strided, axes: Sequence[int], innermost_step: int = 1) -> Array:
        found = np.zeros((), np.int64)
        for axis in axes:
            positions = np.arange(0, out.shape[axis], innermost_step if axis == axes[-1] else 1)
            found = np.add.outer(found, positions * tensor.strides[axis] * tensor.element.size)
        return found.ravel()

    tables = offsets(matrix, depth), offsets(left, depth)[::LANES], offsets(left, rows)
    terms, vectors, height = map(len, tables)
    shape = np.hstack([terms, vectors, out.shape[inner] * out.element.size, *tables]).tobytes()
    runs = [offsets(each, others, _COLUMNS) + each.offset * each.element.size for each in tensors]
    tops = np.arange(0, height, _BLOCK_ROWS)
    blocks = np.column_stack([tops, np.minimum(tops + _BLOCK_ROWS, height)])
    jobs = np.hstack(
        [np.repeat(np.column_stack(runs), len(tops), 0), np.tile(blocks, (len(runs[0]), 1))]
    )
    work = _work(len(runs[0]) * _COLUMNS * terms, height)
    count = max(1, min(work // _WORTH_A_THREAD, 6 * THREADS, len(jobs)))
    parts = [np.hstack([len(part), part.ravel()]).tobytes() for part in np.array_split(jobs, count)]
    tile = (1, _COLUMNS) if height <= _FEW_ROWS else (_STRIP, strip_width())
    job = Job(_compile(left.element, matrix.element, _interleaved(matrix, depth), *tile), parts)
    a, b, c = (each.place for each in tensors)
    return Aimed(lambda: job.on(address_of(shape), a.address, b.address, c.address))


@cache
def strip_width() -> int:
    """AVX-512's registers hold four times what AVX2's do. NumPy has two names for it."""
    found = np.show_config("dicts")["SIMD Extensions"].get("found", ())
    return _COLUMNS if {"X86_V4", "AVX512_SKX"} & {*found} else LANES


@cache
def _compile(left: Element, right: Element, interleaved: int, strip: int, width: int) -> jit.Kernel:
    """A strip of one row widens the matrix in registers, and taller ones share a widened panel.

    A strip that overhangs its block repeats the last row.
    """
    panel, rows, factors = jit.Code(_COLUMNS, "p"), jit.Code(width, "r"), jit.Code(LANES, "f")
    terms, add_up = jit.Code(width, "t"), jit.Code(width, "a")
    stick, floats = f"vector<{_COLUMNS}xf32>", terms.of("f32")

    def term(code: jit.Code) -> str:
        return code.op("arith.addi %first, %j : i64")

    def stick_of_matrix(code: jit.Code) -> str:
        # Interleaved terms are loaded together, as one integer, and ours is shifted out of it.
        offset, size = code.entry("%steps", term(code)), interleaved * right.size
        within = code.op(
            f"arith.andi {offset}, {code.op(f'arith.constant {size - 1} : i64')} : i64"
        )
        at = code.at("%matrix", code.op(f"arith.subi {offset}, {within} : i64"))
        for line in range(0, _COLUMNS * size, 64):
            code.prefetch(at, _AHEAD + line)
        stored = code.load(at, whole := f"i{size * 8}")
        if interleaved > 1:
            narrow = code.op(f"arith.trunci {within} : i64 to {whole}")
            bits = code.op(
                f"arith.muli {narrow}, {code.op(f'arith.constant 8 : {whole}')} : {whole}"
            )
            stored = code.op(f"arith.shrui {stored}, {code.spread(bits, whole)} : {code.of(whole)}")
            one = code.of(f"i{right.size * 8}")
            stored = code.op(f"arith.trunci {stored} : {code.of(whole)} to {one}")
        return code.widen(right, stored)

    if strip == 1:
        columns = stick_of_matrix(terms)
    else:
        panel.store(stick_of_matrix(panel), panel.at("%panel", "%j", stick), "f32")
        columns = terms.load(terms.at(terms.at("%panel", "%column", "f32"), "%j", stick), "f32")
    step = factors.entry("%left_steps", factors.op(f"arith.divui {term(factors)}, %lanes : i64"))
    last = rows.op("arith.subi %stop, %c1 : i64")
    zeros = rows.op(f"arith.constant dense<0.0> : {floats}")
    sums, totals = [], []
    for n in range(strip):
        number = rows.op(f"arith.constant {n} : i64")
        row = rows.op(f"arith.minsi {rows.op(f'arith.addi %top, {number} : i64')}, {last} : i64")
        stored = factors.at(rows.at("%left", rows.entry("%left_rows", row)), step)
        widened = rows.at("%factors", number, f"!llvm.array<{_PANEL} x f32>")
        vector = factors.widen(left, factors.load(stored, f"i{left.size * 8}"))
        factors.store(vector, factors.at(widened, "%j", "f32"), "f32")
        factor = terms.repeat(terms.at(widened, "%j", "f32"), "f32")
        sums.append(
            terms.paste(
                _FUSED if left in _SHORT and right in _SHORT else _APART,
                a=factor,
                b=columns,
                c=f"%sum{n}",
            )
        )
        out = rows.at("%out", rows.op(f"arith.muli {row}, %out_pitch : i64"))
        out = add_up.at(out, "%column", "f32")
        so_far = add_up.op(f"arith.select %is_first, {zeros}, {add_up.load(out, 'f32')} : {floats}")
        totals.append((add_up.op(f"arith.addf {so_far}, %sums#{n} : {floats}"), out))
    for total, out in totals:
        add_up.store(total, out, "f32")
    job = jit.fields("%job", ("matrix_offset", "left_offset", "out_offset", "start", "stop"))
    for name in ("matrix", "left", "out"):
        job += "\n" + jit.advanced(f"%{name}", f"%all_{name}", f"%{name}_offset")
    text = _KERNEL.format(
        lanes=LANES,
        columns=_COLUMNS,
        width=width,
        strip=strip,
        panel=_PANEL,
        lengths=jit.fields("%shape", ("terms", "vectors", "out_pitch")),
        job=job,
        widen_panel=panel,
        rows=rows,
        widen_strip=factors,
        zeros=", ".join(f"%sum{n} = {zeros}" for n in range(strip)),
        types=", ".join([floats] * strip),
        terms=terms,
        sums=", ".join(sums),
        add_up=add_up,
    )
    return jit.Kernel(text, pointers=5)
