"""Matrix products that read the right operand where it lies, a stick of columns at a time.

BLAS would want all of it widened first. A result does not depend on the number of threads.
"""

from collections.abc import Sequence
from functools import cache
from math import gcd, prod

import numpy as np

from ktir.layout import round_up
from ktir.machine.formats import Array
from ktir.sim.elements import DL16, F16, F32, FP8, WHOLE, Element
from ktir.sim.native import jit
from ktir.sim.native.jobs import Job, address_of
from ktir.sim.native.nests import LANES
from ktir.sim.native.threads import THREADS
from ktir.sim.steps import Aimed
from ktir.sim.tensors import Shape, Strided, innermost_run

LEAST_WORK = 1 << 17
_STICKS = 64, 32
"""The columns that lie side by side, which are fewer in a stick of float32."""
_STRIP, _LOW_STRIP = 6, 4
"""Rows whose sums fill the vector registers, and the fewest that keep the processor busy."""
_AHEAD = 4096
"""Bytes by which the matrix is fetched early."""
_FEW_ROWS, _BLOCK_ROWS = 3, 42 * _STRIP
_WORTH_A_THREAD = 1 << 18
_MOST_REARRANGED = 1 << 20
"""A matrix of up to this many elements is copied into sticks, if it does not lie in them."""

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
        and bool(stick_of(matrix.shape, columns))
        and (lies_in_sticks(matrix, depth, columns) or matrix.count <= _MOST_REARRANGED)
    )


def stick_of(shape: Shape, columns: Shape) -> Shape:
    """Gives the last axes of the columns, along which a kernel takes whole sticks."""
    return innermost_run(shape, columns, min(_STICKS))


def lies_in_sticks(matrix: Strided, depth: Shape, columns: Shape) -> bool:
    """Whether a kernel can read a matrix where it lies."""
    return can_read(matrix, columns, min(_STICKS), _interleaved(matrix, depth))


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
    """Whether the last of the axes lie in whole vectors of a type that compiled code knows."""
    in_vectors = tensor.is_dense_along(innermost_run(tensor.shape, axes, lanes), step)
    return bool(in_vectors and tensor.element.widen and not tensor.rounding)


def panel_of(*operands: Strided) -> int:
    """Gives the number of terms that are widened, and added in order, at a time.

    A longer run rounds more. That shows only in float32, where runs of 128 are as accurate as BLAS.
    """
    return 128 if any((each.rounding or each.element) is F32 for each in operands) else 384


def multiply_in_numpy(panel: int, left: Array, matrix: Array, out: Array) -> None:
    """Multiplies widened stacks to the native bits.

    Unlike BLAS, `einsum` adds terms in order, but only if its innermost loop is along the columns.
    So those must lie side by side, and a lone column is given a twin.
    """
    out[...], columns = 0, out.shape[-1]
    for first in range(0, left.shape[-1], panel):
        factors, terms = left[..., first : first + panel], matrix[..., first : first + panel, :]
        terms = np.ascontiguousarray(terms) if columns > 1 else terms.repeat(2, -1)
        out += np.einsum("...ik,...kj->...ij", factors, terms)[..., :columns]


def multiply(
    left: Strided,
    matrix: Strided,
    out: Strided,
    depth: Shape,
    rows: Shape,
    others: Shape,
    panel: int,
) -> Aimed:
    """`left` is dense scratch, unless we `can_read` it.

    `out` is dense along `rows`, and then the `stick_of` the `others`.
    """
    tensors, pitch = (matrix, left, out), prod(out.shape[n] for n in stick_of(out.shape, others))
    stick = next(size for size in _STICKS if pitch % size == 0)

    def offsets(tensor: Strided, axes: Sequence[int]) -> Array:
        found = np.zeros((), np.int64)
        for axis in axes:
            step = tensor.strides[axis] * tensor.element.size
            found = np.add.outer(found, np.arange(out.shape[axis]) * step)
        return found.ravel()

    tables = offsets(matrix, depth), offsets(left, depth)[::LANES], offsets(left, rows)
    terms, vectors, height = map(len, tables)
    shape = np.hstack([terms, vectors, pitch * out.element.size, *tables]).tobytes()
    runs = [offsets(each, others)[::stick] + each.offset * each.element.size for each in tensors]
    work = _work(len(runs[0]) * stick * terms, height)
    tile = (1, stick) if height <= _FEW_ROWS else (_strip(height), min(strip_width(), stick))
    # Blocks of rows are alike, and with few sticks they are what gives every thread as much to do.
    count = -(-height // _BLOCK_ROWS)
    if len(runs[0]) < 2 * THREADS and work >= _WORTH_A_THREAD * THREADS:
        count = round_up(count, THREADS // gcd(THREADS, len(runs[0])))
    tops = np.arange(0, height, block := round_up(-(-height // count), tile[0]))
    blocks = np.column_stack([tops, np.minimum(tops + block, height)])
    jobs = np.hstack(
        [np.repeat(np.column_stack(runs), len(tops), 0), np.tile(blocks, (len(runs[0]), 1))]
    )
    count = max(1, min(work // _WORTH_A_THREAD, 6 * THREADS, len(jobs)))
    parts = [np.hstack([len(part), part.ravel()]).tobytes() for part in np.array_split(jobs, count)]
    form = _interleaved(matrix, depth), panel, stick
    job = Job(_compile(left.element, matrix.element, *form, *tile), parts)
    a, b, c = (each.place for each in tensors)
    return Aimed(lambda: job.on(address_of(shape), a.address, b.address, c.address))


def _strip(height: int) -> int:
    """Takes 8 rows as two strips of 4, since two of 6 would do half as much work again."""
    return min(_STRIP, _LOW_STRIP, key=lambda strip: round_up(height, strip) * (1 + 1 / strip))


@cache
def strip_width() -> int:
    """AVX-512's registers hold four times what AVX2's do. NumPy has two names for it."""
    found = np.show_config("dicts")["SIMD Extensions"].get("found", ())
    return max(_STICKS) if {"X86_V4", "AVX512_SKX"} & {*found} else LANES


@cache
def _compile(
    left: Element,
    right: Element,
    interleaved: int,
    deepest: int,
    across: int,
    strip: int,
    width: int,
) -> jit.Kernel:
    """A strip of one row widens the matrix in registers, and taller ones share a widened panel.

    A panel has up to `deepest` terms of a stick of `across` columns, of which a strip takes `width`
    at a time. A strip that overhangs its block repeats the last row.
    """
    panel, rows, factors = jit.Code(across, "p"), jit.Code(width, "r"), jit.Code(LANES, "f")
    terms, add_up = jit.Code(width, "t"), jit.Code(width, "a")
    stick, floats = f"vector<{across}xf32>", terms.of("f32")

    def term(code: jit.Code) -> str:
        return code.op("arith.addi %first, %j : i64")

    def stick_of_matrix(code: jit.Code) -> str:
        # Interleaved terms are loaded together, as one integer, and ours is shifted out of it.
        offset, size = code.entry("%steps", term(code)), interleaved * right.size
        within = code.op(
            f"arith.andi {offset}, {code.op(f'arith.constant {size - 1} : i64')} : i64"
        )
        at = code.at("%matrix", code.op(f"arith.subi {offset}, {within} : i64"))
        for line in range(0, across * size, 64):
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
        widened = rows.at("%factors", number, f"!llvm.array<{deepest} x f32>")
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
        columns=across,
        width=width,
        strip=strip,
        panel=deepest,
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
