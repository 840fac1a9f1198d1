"""Tracing the layers that compressed-tensors and torchao have quantised, in forms the device has.

A weight of int8 or float8 stays narrow, with the checkpoint's own scales, wherever the matrix unit
can use it so. Any other is widened at load time, by its own library.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from torch import nn

from ktir.frontend.quantised import compressed, torchao
from ktir.frontend.quantised.schemes import refusal

_METHODS = ("compressed-tensors", "torchao", "fp8")
"""Without a GPU, transformers widens a checkpoint in its own `fp8` as it loads it."""


@contextmanager
def quantised_layers(model: nn.Module | None) -> Iterator[None]:
    """Gives each quantised layer a `forward` of ours, which it has only while it is called."""
    forwards, rounds_cache = {}, False
    for name, layer in model.named_modules() if model else ():
        if getattr(layer, "is_quantized", False) is True and hasattr(layer, "quantization_method"):
            require_known_method(layer.quantization_method)
        rounds_cache |= compressed.has_cache_scales(layer)
        if type(layer).__name__ in ("FP8Linear", "FP8Experts", "FP8GroupedLinear"):
            advice = "load it with FineGrainedFP8Config(dequantize=True)"
            raise refusal(name, f"an {type(layer).__name__}, which only a GPU can run ({advice})")
        if forward := compressed.forward_for(name, layer) or torchao.forward_for(name, layer):
            forwards[id(layer)] = partial(forward, layer)
    call = nn.Module._call_impl

    def calling(layer: nn.Module, *args: object, **kwargs: object) -> object:
        if id(layer) not in forwards:
            return call(layer, *args, **kwargs)  # type: ignore[no-untyped-call]
        with ExitStack() as stack:
            if (own := vars(layer).get("forward")) is None:
                stack.callback(vars(layer).pop, "forward")
            else:
                stack.callback(vars(layer).update, forward=own)
            vars(layer)["forward"] = forwards[id(layer)]
            return call(layer, *args, **kwargs)  # type: ignore[no-untyped-call]

    with ExitStack() as stack:
        if forwards:
            stack.enter_context(patch.object(nn.Module, "_call_impl", calling))
        if forwards or rounds_cache:
            stack.enter_context(compressed.staying_compressed())
        yield


def require_known_method(method: object) -> None:
    if (name := getattr(method, "value", method)) not in _METHODS:
        raise refusal("the model", f"quantised by {name}")
