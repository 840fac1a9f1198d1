"""Strided copies that convert as they go, compiled for this CPU by MLIR's ExecutionEngine.

A kernel depends only on its element types. Sizes and strides are data, so a whole model needs a
handful of kernels.
"""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Callable

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from ktir.sim.elements import Element
from ktir.support.memo import memoized

Routine = Callable[..., None]
"""That of a copy takes a nest and the addresses of the source and target. A nest is int64s: the
number of loops, at least two, then each loop's size and two strides in bytes, outermost first."""
Stages = tuple[tuple[str, int, str, str], ...]
"""Pieces of MLIR to chain: the text, its bytes per stored element, its input and its output."""

WORTH_COMPILING = 1 << 21
_LANES = 16
_LOWERING = "builtin.module(convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts)"
_work: Counter[tuple[Element, Element | None, Element]] = Counter()
_engines: list[object] = []  # a kernel's code lives as long as its engine

_MODULE = """
llvm.func internal @nest(%loop: !llvm.ptr, %depth: i64, %from: !llvm.ptr, %to: !llvm.ptr) {{
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %c2 = arith.constant 2 : i64
  %lanes = arith.constant {lanes} : i64
  %from_size = arith.constant {from_size} : i64
  %to_size = arith.constant {to_size} : i64
  {fields}
  %is_plane = arith.cmpi eq, %depth, %c2 : i64
  %from_dense = arith.cmpi eq, %from_step, %from_size : i64
  %to_dense = arith.cmpi eq, %to_step, %to_size : i64
  %dense = arith.andi %from_dense, %to_dense : i1
  %ragged = arith.remui %count, %lanes : i64
  %whole = arith.subi %count, %ragged : i64
  %vectors_end = arith.select %dense, %whole, %c0 : i64
  scf.for %row = %c0 to %rows step %c1 : i64 {{
    {row_pointers}
    scf.if %is_plane {{
      scf.for %i = %c0 to %vectors_end step %lanes : i64 {{
        {vector_body}
      }}
      scf.for %i = %vectors_end to %count step %c1 : i64 {{
        {scalar_body}
      }}
    }} else {{
      %deeper = arith.subi %depth, %c1 : i64
      llvm.call @nest(%count_at, %deeper, %from_row, %to_row)
        : (!llvm.ptr, i64, !llvm.ptr, !llvm.ptr) -> ()
    }}
  }}
  llvm.return
}}
llvm.func @kernel(%nest: !llvm.ptr, %from: !llvm.ptr, %to: !llvm.ptr) {{
  %depth = llvm.load %nest : !llvm.ptr -> i64
  %loop = llvm.getelementptr %nest[1] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.call @nest(%loop, %depth, %from, %to) : (!llvm.ptr, i64, !llvm.ptr, !llvm.ptr) -> ()
  llvm.return
}}
"""
_LOCATE = """
llvm.func @locate(%answer: !llvm.ptr) {
  %kernel = llvm.mlir.addressof @kernel : !llvm.ptr
  llvm.store %kernel, %answer : !llvm.ptr, !llvm.ptr
  llvm.return
}
"""
_FIELDS = ("rows", "from_pitch", "to_pitch", "count", "from_step", "to_step")


def is_wanted() -> bool:
    return os.environ.get("KTIR_NATIVE") != "0"


def kernel_for(source: Element, via: Element | None, target: Element, work: int) -> Routine | None:
    """The copy from `source` to `target` that rounds to `via` on its way, or None to use NumPy.

    `work` is in elements. Until they add up to `WORTH_COMPILING`, NumPy is done sooner.
    """
    if not is_wanted():
        return None
    _work[source, via, target] += work
    if (
        _work[source, via, target] < WORTH_COMPILING
        or (stages := _stages(source, via, target)) is None
    ):
        return None
    return _compile(stages, source.size, target.size)


@memoized
def _stages(source: Element, via: Element | None, target: Element) -> Stages | None:
    if source is target and via is None:
        return () if source.size <= 8 else None
    narrowed = [] if via is None else [(via.narrow, via, True), (via.widen, via, False)]
    stages = []
    for text, element, narrows in [
        (source.widen, source, False),
        *narrowed,
        (target.narrow, target, True),
    ]:
        if text is None:
            return None
        stages.append(
            (text, element.size, *(("wide", "stored") if narrows else ("stored", "wide")))
        )
    return tuple(stages)


@memoized
def _compile(stages: Stages, from_size: int, to_size: int) -> Routine | None:
    text = _MODULE.format(
        lanes=_LANES,
        from_size=from_size,
        to_size=to_size,
        fields="\n".join(
            f"%{name}_at = llvm.getelementptr %loop[{n}] : (!llvm.ptr) -> !llvm.ptr, i64\n"
            f"%{name} = llvm.load %{name}_at : !llvm.ptr -> i64"
            for n, name in enumerate(_FIELDS)
        ),
        row_pointers="".join(
            _advance(f"%{side}_row", f"%{side}", "%row", f"%{side}_pitch")
            for side in ("from", "to")
        ),
        vector_body=_body(stages, from_size, to_size, _LANES, "size"),
        scalar_body=_body(stages, from_size, to_size, 1, "step"),
    )
    return compiled(text, pointers=3)


def compiled(text: str, pointers: int) -> Routine | None:
    """The function `@kernel`."""
    try:
        from torch_mlir.execution_engine import ExecutionEngine

        with ir.Context(), ir.Location.unknown():
            module = ir.Module.parse(text + _LOCATE)
            PassManager.parse(_LOWERING).run(module.operation)
            engine = ExecutionEngine(module, opt_level=0)
        locate = engine.raw_lookup("locate")
    except (ImportError, RuntimeError):
        return None  # no JIT on this platform, so NumPy does the work
    if not locate:
        return None
    _engines.append(engine)
    # The engine exports only wrappers that take packed arguments, which are slow to call.
    address = ctypes.c_void_p()
    packed = ctypes.pointer(ctypes.pointer(ctypes.pointer(address)))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(locate)(packed)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers)(address.value or 0)


def _advance(result: str, pointer: str, count: str, step: str) -> str:
    return (
        f"{result}_bytes = arith.muli {count}, {step} : i64\n"
        f"{result} = llvm.getelementptr {pointer}[{result}_bytes]"
        " : (!llvm.ptr, i64) -> !llvm.ptr, i8\n"
    )


def _body(stages: Stages, from_size: int, to_size: int, lanes: int, step: str) -> str:
    """Load `lanes` elements, pass them through the stages, and store them."""
    places = (_advance(f"%{s}_at", f"%{s}_row", "%i", f"%{s}_{step}") for s in ("from", "to"))
    loaded, stored = (_of(f"i{size * 8}", lanes) for size in (from_size, to_size))
    text, value = chained(stages, lanes)
    return f"""{"".join(places)}
        %loaded = llvm.load %from_at {{alignment = 1}} : !llvm.ptr -> {loaded}
        {text}
        llvm.store {value}, %to_at {{alignment = 1}} : {stored}, !llvm.ptr"""


def chained(stages: Stages, lanes: int) -> tuple[str, str]:
    """The ops that take `%loaded` through the stages, and the name of what they give."""
    lines, value = [], "%loaded"
    for number in sorted({n for text, *_ in stages for n in re.findall(r"#(\w+)", text)}):
        literal = f"dense<{number}>" if lanes > 1 else number
        lines.append(f"%k{number} = arith.constant {literal} : {_of('i32', lanes)}")
    for n, (text, size, given, made) in enumerate(stages):
        text = re.sub(r"%(\w+)", rf"%\1.{n}", text).replace(f"%{given}.{n}", value)
        scalars = {"bits": f"i{size * 8}", "floats": "f32", "halves": "f16", "words": "i32"}
        for alias, scalar in (scalars | {"flags": "i1", "shorts": "i16"}).items():
            text = text.replace(f"!{alias}", _of(scalar, lanes))
        lines.append(text.replace("#", "%k"))
        value = f"%{made}.{n}"
    return "\n".join(lines), value


def _of(scalar: str, lanes: int) -> str:
    return f"vector<{lanes}x{scalar}>" if lanes > 1 else scalar
