"""The gradients of any convolution, from the forward rules and one product."""

from collections.abc import Sequence
from math import prod

from ktir.dialect.aten import Call, Slot
from ktir.passes.torch_to_ktir.dims import ConvolutionGradient
from ktir.passes.torch_to_ktir.patches import patches
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.rules.convolution import convolution
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.windows import Ints, Window, windows_of


def _filters(x: Tensor, grad: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A filter's gradient is the sum of every patch, times the gradient of what it gave."""
    (batch, outputs, *space), kernel = grad.shape, [window.taps for window in windows]
    inputs, count = x.shape[1] // groups, batch * prod(space)
    rows = patches(x, windows, groups).movedim(1, 0).reshape((groups, count, prod(kernel) * inputs))
    columns = grad.movedim(1, 0).reshape((groups, outputs // groups, count))
    return matmul(columns, rows).reshape((outputs, *kernel, inputs)).movedim(-1, 1)


def _macs(call: Call) -> int:
    """The gradients of the input and of the weight each cost as much as the convolution."""
    grad, x, weight, *_, transposed, _, _, wanted = call.args
    return int(prod((x if transposed else grad).shape) * prod(weight.shape[1:]) * sum(wanted[:2]))


@rule("convolution_backward", dims=ConvolutionGradient(), macs=_macs)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *args: *tuple[object, Ints, Ints, Ints, bool, Ints, int, object],
) -> list[Tensor]:
    """A transposed convolution is a plain one with the input and the gradient changing places."""
    _, stride, padding, dilation, transposed, extra, groups, _ = args
    settings = stride, padding, dilation, not transposed, extra, groups
    of_x = convolution(grad, weight, None, *settings, out=Slot(x.shape, x.dtype))
    image, result = (grad, x) if transposed else (x, grad)
    out = Slot(result.shape, result.dtype)
    windows = windows_of(weight.rank - 2, out, weight.shape[2:], stride, dilation, padding)
    of_bias = reduce("sum", grad.precise(), [0, *range(2, grad.rank)]).reshape(grad.shape[1:2])
    return [of_x, _filters(image, result, windows, groups), of_bias]
