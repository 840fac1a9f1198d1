"""The one MLIR context, with our dialects loaded, and the errors that come out of it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from torch_mlir import ir

# torch_mlir.dialects.torch has this too, but importing it defines a class for every ATen op.
from torch_mlir._mlir_libs._torchMlir import register_dialect as register_torch

from ktir.dialect.ktdp import Ktdp
from ktir.dialect.ops import Ktir
from ktir.errors import Error

_lock = threading.RLock()


@cache
def _context() -> ir.Context:
    # A Python dialect's casters are global to the process, so a second context would steal them.
    context = ir.Context()
    context.enable_multithreading(False)
    register_torch(context)
    with context, ir.Location.unknown():
        for dialect in (Ktir, Ktdp):
            dialect.load()
            # Until this import succeeds, the bindings retry it for each op that they wrap.
            name = f"torch_mlir.dialects.{dialect.DIALECT_NAMESPACE}"
            sys.modules[name] = sys.modules[dialect.__module__]
    return context


@contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enter the context, one thread at a time. MLIR's diagnostics leave it as `ktir.Error`."""
    with _lock, _context() as context, ir.Location.unknown():
        try:
            yield context
        except ir.MLIRError as error:
            raise Error(str(error)) from None
