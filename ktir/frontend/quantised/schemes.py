"""What the readers of quantised layers have in common."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ktir.errors import UnsupportedError
from ktir.frontend.group_operators import grouped_product
from ktir.frontend.operators import narrow_product

Forward = Callable[[nn.Linear, Tensor], Tensor]
"""A layer's forward function, which takes the layer and its input."""

_TAKEN = (
    "ktir takes linear layers in compressed-tensors' FP8 (dynamic, static or in blocks), W8A8 and "
    "weight-only schemes such as W4A16; in torchao's weight-only int8, int4 and float8, and its "
    "symmetric int8 and float8 with activations of the same type; and in transformers' own FP8"
)


def refusal(name: str, problem: str) -> UnsupportedError:
    return UnsupportedError(f"{name or 'the model'} is {problem}; {_TAKEN}")


def narrow_linear(
    x: Tensor, weight: Tensor, scales: Tensor, input_scales: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Applies a linear layer whose weight and inputs are both narrow.

    `scales` has one number, or one for each output. `input_scales` has one number, or one for each
    token.
    """
    scaled = x if input_scales is None else (x / input_scales).to(x.dtype)
    result: Tensor = narrow_product(scaled, weight, input_scales, scales.reshape(-1))
    return result if bias is None else result + bias


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    block: Sequence[int],
    bias: Tensor | None,
    offsets: Tensor | None = None,
    rounds_inputs: bool = False,
) -> Tensor:
    """Applies a linear layer whose weight is quantised in blocks of (outputs, inputs).

    `scales` and `offsets` have one number for each block.

    The weight is either float8, or 4-bit values that are already scaled and offset.
    """

    def spread(numbers: Tensor) -> Tensor:
        counts = [-(-size // each) for size, each in zip(weight.shape, block, strict=True)]
        blocks = numbers.reshape(counts[0], 1, counts[1], 1)
        whole = blocks.expand(-1, block[0], -1, block[1]).flatten(2).flatten(0, 1)
        return whole[: weight.shape[0], : weight.shape[1]]

    offsets = None if offsets is None else spread(offsets)
    result: Tensor = grouped_product(x, weight, spread(scales), offsets, block[1], rounds_inputs)
    return result if bias is None else result + bias
