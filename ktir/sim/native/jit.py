"""From MLIR text to a function that Python can call, and the pieces that kernels are made of."""

import ctypes
import os
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from ktir.sim.elements import Element

Routine = Callable[..., None]
_ROUTINE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)

_LOWERING = "builtin.module(convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts)"
# An engine looks up only names with this prefix. It gives them to wrappers of the public functions,
# which are slow to compile and to call, so a kernel is internal and a constant holds its address.
_ENTRY = """
llvm.func internal @entry(%p0: !llvm.ptr, %table: !llvm.ptr) {{
  {loads}
  llvm.call @kernel({names}) : ({types}) -> ()
  llvm.return
}}
llvm.mlir.global constant @_mlir_address() : !llvm.ptr {{
  %entry = llvm.mlir.addressof @entry : !llvm.ptr
  llvm.return %entry : !llvm.ptr
}}
"""
_OWN_SYMBOL = r"@(?!sched_yield)\w+"
_ALIASES = {"floats": "f32", "halves": "f16", "words": "i32", "shorts": "i16", "flags": "i1"}
_engines: list[object] = []  # a kernel's code lives as long as its engine
_waiting: list["Kernel"] = []
_lock = threading.RLock()


def is_on() -> bool:
    return os.environ.get("KTIR_NATIVE") != "0" and _has_jit()


def is_waiting() -> bool:
    """Whether any kernel has yet to be compiled."""
    return bool(_waiting)


@cache
def _has_jit() -> bool:
    try:
        Kernel("llvm.func internal @kernel() { llvm.return }", pointers=0).compile()
    except (ImportError, RuntimeError):
        return False
    return True


@cache
def _context() -> ir.Context:
    """Making one takes half as long as compiling a kernel."""
    context = ir.Context()
    context.enable_multithreading(False)
    return context


class Kernel:
    """The internal function `@kernel` of some text, which is compiled when it is first needed.

    All the kernels that are waiting by then are compiled with it, since to set up an engine takes
    as long as to compile a kernel. Each is called in the same way: with its first pointer, and
    a table of the others.
    """

    def __init__(self, text: str, pointers: int) -> None:
        names = [f"%p{n}" for n in range(pointers)]
        loads = (
            f"{name}_at = llvm.getelementptr %table[{n}] : (!llvm.ptr) -> !llvm.ptr, i64\n"
            f"{name} = llvm.load {name}_at : !llvm.ptr -> !llvm.ptr\n"
            for n, name in enumerate(names[1:])
        )
        types = ", ".join(["!llvm.ptr"] * pointers)
        self._text = text + _ENTRY.format(loads="".join(loads), names=", ".join(names), types=types)
        self.address = 0
        with _lock:
            _waiting.append(self)

    @cached_property
    def routine(self) -> Routine:
        """The compiled function. It runs without the GIL."""
        self.compile()
        return _ROUTINE(self.address)

    def compile(self) -> None:
        with _lock:
            if not self.address:  # another thread may have compiled it by now
                batch = dict.fromkeys([self, *_waiting])
                _waiting.clear()
                addresses = _compile([kernel._text for kernel in batch])
                for kernel, address in zip(batch, addresses, strict=True):
                    kernel.address = address


def _compile(texts: Sequence[str]) -> list[int]:
    """Gives the address of each text's `@kernel`. A suffix keeps the texts' symbols apart."""
    from torch_mlir.execution_engine import ExecutionEngine

    numbered = (re.sub(_OWN_SYMBOL, rf"\g<0>_{n}", text) for n, text in enumerate(texts))
    with _context(), ir.Location.unknown():
        module = ir.Module.parse("".join(numbered))
        PassManager.parse(_LOWERING).run(module.operation)
        engine = ExecutionEngine(module, opt_level=0)
    constants = [engine.raw_lookup(f"address_{n}") for n in range(len(texts))]
    if not all(constants):
        raise RuntimeError("the engine has no code")
    _engines.append(engine)
    return [ctypes.c_size_t.from_address(constant).value for constant in constants]


class Code:
    """Straight-line MLIR on vectors of `lanes` elements. Each method returns its result's name."""

    def __init__(self, lanes: int, prefix: str = "v") -> None:
        self.lanes, self._prefix, self._lines = lanes, prefix, list[str]()

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def of(self, scalar: str) -> str:
        return f"vector<{self.lanes}x{scalar}>" if self.lanes > 1 else scalar

    def op(self, text: str) -> str:
        name = f"%{self._prefix}{len(self._lines)}"
        self._lines.append(f"{name} = {text}")
        return name

    def constant(self, number: float) -> str:
        """An i32 or an f32 in every lane."""
        is_float = isinstance(number, float)
        bits = hex(int(np.float32(number).view(np.uint32) if is_float else number))
        literal = f"dense<{bits}>" if self.lanes > 1 else bits
        return self.op(f"arith.constant {literal} : {self.of('f32' if is_float else 'i32')}")

    def paste(self, template: str, size: int = 4, **given: str) -> str:
        """Add a template's ops, with its free values renamed as `given` says.

        In a template, `#7` and `#0.5` are constants. `!floats`, `!words` and
        so on are vector types, and `!bits` has integers of `size` bytes.
        """
        names = {f"%{name}": value for name, value in given.items()}
        for number in sorted(set(re.findall(r"#[-\w.]+", template))):
            names[number] = self.constant(
                float(number[1:]) if "." in number else int(number[1:], 0)
            )
        for alias, scalar in (_ALIASES | {"bits": f"i{size * 8}"}).items():
            names[f"!{alias}"] = self.of(scalar)
        for line in template.strip().splitlines():
            name, text = line.strip().split(" = ")
            names[name] = self.op(re.sub(r"[%!]\w+|#[-\w.]+", lambda m: names[m[0]], text))
        return names[name]

    def widen(self, element: Element, stored: str) -> str:
        assert element.widen is not None
        return self.paste(element.widen, element.size, stored=stored)

    def narrow(self, element: Element, wide: str) -> str:
        assert element.narrow is not None
        return self.paste(element.narrow, element.size, wide=wide)

    def round(self, element: Element | None, wide: str) -> str:
        return self.widen(element, self.narrow(element, wide)) if element else wide

    def at(self, pointer: str, count: str, type: str = "i8") -> str:
        return self.op(
            f"llvm.getelementptr {pointer}[{count}] : (!llvm.ptr, i64) -> !llvm.ptr, {type}"
        )

    def entry(self, table: str, position: str) -> str:
        return self.op(f"llvm.load {self.at(table, position, 'i64')} : !llvm.ptr -> i64")

    def prefetch(self, pointer: str, ahead: int) -> None:
        at = self.op(f"llvm.getelementptr {pointer}[{ahead}] : (!llvm.ptr) -> !llvm.ptr, i8")
        properties = "rw = 0 : i32, hint = 3 : i32, cache = 1 : i32"
        self._lines.append(f'"llvm.intr.prefetch"({at}) <{{{properties}}}> : (!llvm.ptr) -> ()')

    def load(self, pointer: str, scalar: str) -> str:
        return self.op(f"llvm.load {pointer} {{alignment = 1}} : !llvm.ptr -> {self.of(scalar)}")

    def repeat(self, pointer: str, scalar: str) -> str:
        """Loads one element into every lane."""
        value = self.op(f"llvm.load {pointer} {{alignment = 1}} : !llvm.ptr -> {scalar}")
        return self.spread(value, scalar)

    def spread(self, value: str, scalar: str) -> str:
        """Puts one value in every lane."""
        blank = self.op(f"llvm.mlir.poison : {self.of(scalar)}")
        first = self.op(f"llvm.insertelement {value}, {blank}[%c0 : i64] : {self.of(scalar)}")
        return self.op(
            f"llvm.shufflevector {first}, {first} {[0] * self.lanes} : {self.of(scalar)}"
        )

    def store(self, value: str, pointer: str, scalar: str) -> None:
        self._lines.append(
            f"llvm.store {value}, {pointer} {{alignment = 1}} : {self.of(scalar)}, !llvm.ptr"
        )


def fields(table: str, names: Sequence[str]) -> str:
    """Load consecutive int64s. `%name_at` is where `%name` came from."""
    return "\n".join(
        f"%{name}_at = llvm.getelementptr {table}[{n}] : (!llvm.ptr) -> !llvm.ptr, i64\n"
        f"%{name} = llvm.load %{name}_at : !llvm.ptr -> i64"
        for n, name in enumerate(names)
    )


def advanced(result: str, pointer: str, bytes: str) -> str:
    return f"{result} = llvm.getelementptr {pointer}[{bytes}] : (!llvm.ptr, i64) -> !llvm.ptr, i8\n"
