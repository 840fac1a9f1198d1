"""The one MLIR context, with our dialects loaded, and the errors that come out of it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from torch_mlir import ir
from torch_mlir._mlir_libs._mlir import globals as bindings
from torch_mlir._mlir_libs._torchMlir import register_dialect as register_torch

from ktir.dialect.ops import Ktir
from ktir.dialect.upstream.ktdf_arch import KtdfArch
from ktir.dialect.upstream.ktdp import Ktdp
from ktir.dialect.upstream.spyreop import SpyreOp
from ktir.errors import Error

_lock = threading.RLock()


@cache
def _context() -> ir.Context:
    # A Python dialect's casters are global to the process, so a second context would steal them.
    context = ir.Context()
    context.enable_multithreading(False)
    register_torch(context)
    with context, ir.Location.unknown():
        for dialect in (Ktir, Ktdp, SpyreOp, KtdfArch):
            dialect.load()
    _skip_imports("ktir", "ktdp", "spyreop", "ktdf_arch", "torch")
    return context


def _skip_imports(*dialects: str) -> None:
    """Answer the bindings' search for each dialect's Python module with this one.

    They would repeat a failed search for every op that they wrap, and spend longer on torch's op
    classes than `ktir-opt` takes to start. Importing torch_mlir.dialects.torch still adds those.
    """
    sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in dialects})
    bindings.dialect_search_modules = [__name__, *bindings.dialect_search_modules]


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enter the context, one thread at a time. MLIR's diagnostics leave it as `ktir.Error`."""
    with _lock, _context() as context, ir.Location.unknown():
        try:
            yield context
        except ir.MLIRError as error:
            raise Error(str(error)) from None
