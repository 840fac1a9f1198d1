"""A program that is called by a model which is itself being compiled."""

from collections.abc import Callable

import torch

from ktir.errors import UnsupportedError
from ktir.frontend.capture.recording import is_tracing
from ktir.frontend.torch_private import is_transforming


@torch.compiler.disable(reason="a ktir program runs on its own")  # type: ignore[untyped-decorator]
def outside_tracers(run: Callable[[], object]) -> object:
    """Dynamo breaks its graph at this call. Other tracers cannot, and have no values to give."""
    if is_tracing():
        raise UnsupportedError(
            "a model that is being traced calls a compiled program; call the model inside it "
            "instead, and to replace a forward, use model.forward = ktir.compile(model.forward)"
        )
    if is_transforming():
        raise UnsupportedError(
            "a compiled program cannot be called under torch.func or forward-mode autograd; "
            "compile the transformed function instead"
        )
    return run()
