"""What the readers of quantised layers have in common."""

from collections.abc import Callable

from torch import Tensor, nn

from ktir.errors import UnsupportedError
from ktir.frontend.operators import narrow_product

Forward = Callable[[nn.Linear, Tensor], Tensor]
"""A layer's forward function, which takes the layer and its input."""

_TAKEN = (
    "ktir takes linear layers in compressed-tensors' FP8 (dynamic or static), W8A8 and weight-only "
    "schemes such as W4A16, and in torchao's weight-only int8, int4 and float8, and its symmetric "
    "int8 and float8 with activations of the same type"
)


def refusal(name: str, problem: str) -> UnsupportedError:
    return UnsupportedError(f"{name or 'the model'} is {problem}; {_TAKEN}")


def narrow_linear(
    x: Tensor, weight: Tensor, scales: Tensor, input_scales: Tensor | None, bias: Tensor | None
) -> Tensor:
    """There is one of `scales` or one for each output, and one of `input_scales` or one a token."""
    scaled = x if input_scales is None else (x / input_scales).to(x.dtype)
    result: Tensor = narrow_product(scaled, weight, input_scales, scales.reshape(-1))
    return result if bias is None else result + bias
