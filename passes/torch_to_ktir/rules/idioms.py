"""Runs of ops that models spell out, and that the device can do in fewer."""

from collections.abc import Sequence
from math import isclose, pi, sqrt
from typing import Any

from ktir.dialect.aten import Slot
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.moves import arange
from ktir.passes.torch_to_ktir.primitives import matmul
from ktir.passes.torch_to_ktir.rules.arithmetic import equal
from ktir.passes.torch_to_ktir.rules.norms import scale_and_shift
from ktir.passes.torch_to_ktir.table import OPS, idiom
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise

Pattern = float | str | list["Pattern"] | tuple["Pattern", ...]

_CUBIC = ("add", "x", ("mul", ("pow", "x", 3), 0.044715), 1)
_GELU = ("mul", ("mul", "x", 0.5), ("add", ("tanh", ("mul", _CUBIC, sqrt(2 / pi))), 1, 1))
_CONVOLUTIONS = ("aten.conv1d", "aten.conv2d", "aten.conv3d")


_ROTATIONS: dict[bool, Pattern] = {
    False: ("cat", [("neg", "second"), "first"], "dim"),
    True: ("flatten", ("stack", [("neg", "second"), "first"], "dim"), -2, -1),
}
"""How rotary embeddings turn pairs of elements, by whether the two of a pair are adjacent."""
_MAX_ROTARY_WIDTH = 256


def _matches(pattern: Pattern, value: object, bound: dict[str, Any]) -> bool:
    """Tells whether a value fits a pattern, and puts the values that it names in `bound`.

    A pattern is a number, a name for a value, a list, or (op, patterns of its arguments).
    """
    if isinstance(pattern, list):
        return isinstance(value, tuple) and _all_match(tuple(pattern), value, bound)
    if isinstance(pattern, str):
        return bound.setdefault(pattern, value) is value
    if isinstance(pattern, int | float):
        return isinstance(value, int | float) and isclose(value, pattern, rel_tol=1e-5)
    if not isinstance(value, Tensor) or value.producer is None:
        return False
    name, args = value.producer
    return name.split(".")[1] == pattern[0] and _all_match(pattern[1:], args, bound)


def _all_match(
    patterns: Sequence[Pattern], args: tuple[object, ...], bound: dict[str, Any]
) -> bool:
    return len(patterns) == len(args) and all(map(_matches, patterns, args, [bound] * len(args)))


@idiom("mul.Tensor")
def tanh_gelu(*args: object, out: Slot) -> Tensor | None:
    bound: dict[str, Any] = {}
    if out.dtype != FLOAT32 and _all_match(_GELU[1:], args, bound):
        return pointwise("gelufwd", bound["x"])
    return None


@idiom("mul.Tensor")
def rotary(turned: Tensor, sines: Tensor | float, *, out: Slot) -> Tensor | None:
    """Lowers `cat(-x2, x1) * sines` by a product with a signed permutation matrix.

    That is exact, and unlike the slices of `x` it cuts no stick.
    """
    for adjacent, pattern in _ROTATIONS.items():
        bound: dict[str, Any] = {}
        if not _matches(pattern, turned, bound) or bound["first"].producer is None:
            continue
        x, width = bound["first"].producer[1][0], turned.shape[-1]
        fits = isinstance(x, Tensor) and (x.shape, x.dtype) == (turned.shape, turned.dtype)
        if not fits or x.dtype not in (FLOAT16, BFLOAT16) or width % 2 or width > _MAX_ROTARY_WIDTH:
            continue
        half, step = width // 2, 1 + adjacent
        parts = [
            x.view.slice(x.rank - 1, start, half, step) for start in (0, 1 if adjacent else half)
        ]
        along_last = bound["dim"] in (-1, x.rank - 1 + adjacent)
        if along_last and parts == [bound["first"].view, bound["second"].view]:
            rows = x if x.rank > 1 else x.unsqueeze(0)
            return matmul(rows, _quarter_turn(x, adjacent)).reshape(x.shape) * sines
    return None


def _quarter_turn(x: Tensor, adjacent: bool) -> Tensor:
    width = x.shape[-1]
    pairs, sides = arange(x, 0, width // 2), arange(x, 0, 2)
    same, turn = equal(pairs.unsqueeze(1), pairs).to(x.dtype), sides - sides.unsqueeze(1)
    outer, inner = (same, turn) if adjacent else (turn, same)
    return (outer.unsqueeze(1).unsqueeze(3) * inner.unsqueeze(1)).reshape((width, width))


@idiom("slice.Tensor")
def cropped_convolution(
    x: Tensor, dim: int, start: int | None, *rest: int, out: Slot
) -> Tensor | None:
    """Computes only those positions of a convolution that a slice keeps.

    A causal convolution pads both ends, and then drops the positions after its input's last.
    """
    if x.producer is None or x.producer[0] != "aten.conv1d" or start or rest[-1] != 1:
        return None
    name, (image, weight, *settings) = x.producer
    if out.shape[-1] in (0, x.shape[-1]):
        return None
    (stride,), (padding,), (dilation,) = settings[1:4]
    reach = stride * (out.shape[-1] - 1) + dilation * (weight.shape[-1] - 1) + 1 - padding
    if reach < 1:
        return None
    image = image.slice(-1, 0, min(reach, image.shape[-1]))
    return OPS[name].result(image, weight, *settings, out=out)


@idiom("batch_norm")
def convolution_and_batch_norm(x: Tensor, *args: Any, out: Slot) -> Tensor | None:
    """With running statistics, the norm folds into the convolution's weights at load time."""
    *statistics, training, _, eps, _ = args
    if training or x.producer is None or x.producer[0] not in _CONVOLUTIONS:
        return None
    name, (image, weight, bias, *settings) = x.producer
    constant = all(tensor.on_host for tensor in (weight, bias, *statistics) if tensor)
    if not constant or image.rank != weight.rank:
        return None
    scale, shift = scale_and_shift(*statistics, eps=eps)
    weight = weight.to(FLOAT32) * scale.reshape((*scale.shape, *(1,) * (weight.rank - 1)))
    bias = shift if bias is None else bias.to(FLOAT32) * scale + shift
    return OPS[name].result(image, weight.to(x.dtype), bias.to(x.dtype), *settings, out=out)
