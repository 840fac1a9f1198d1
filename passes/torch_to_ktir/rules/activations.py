"""Activation functions. Those whose OpFunc is 16-bit are spelled out in float32."""

from math import pi, sqrt

from ktir.passes.torch_to_ktir.dims import Along, Pointwise, argument
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ktir.passes.torch_to_ktir.polynomials import horner
from ktir.passes.torch_to_ktir.rules.arithmetic import absolute, clamp, exp, maximum, minimum
from ktir.passes.torch_to_ktir.rules.transcendentals import erfc, expm1, log1p
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where

_TANH_LOGIT = sqrt(8 / pi), 0.044715 * sqrt(8 / pi)
"""The tanh form of the GELU is x times the sigmoid of a cubic, and these are its odd terms."""


def _takes_16_bits(x: Tensor) -> bool:
    return x.dtype in (FLOAT16, BFLOAT16) or x.builder.options.fast_math


@rule("relu", dims=Pointwise())
def relu(x: Tensor) -> Tensor:
    return pointwise("relufwd", x)


@rule("sigmoid", dims=Pointwise())
def sigmoid(x: Tensor) -> Tensor:
    return pointwise("sigmoid", x)


@rule("silu", dims=Pointwise())
def silu(x: Tensor) -> Tensor:
    return pointwise("silu", x)


@rule("tanh", "prims.tanh", dims=Pointwise())
def tanh(x: Tensor) -> Tensor:
    if _takes_16_bits(x):
        return pointwise("tanh", x)
    x = x.to(FLOAT32)
    series = x * horner(x * x, (1, -1 / 3, 2 / 15, -17 / 315))
    return where(absolute(x) < 0.2, series, sigmoid(x * 2) * 2 - 1)


@rule("mish", dims=Pointwise())
def mish(x: Tensor) -> Tensor:
    """Uses the identity tanh(log(1 + e)) = n / (n + 2), where e is exp(x) and n is e * (e + 2)."""
    if x.builder.options.fast_math:
        return x * tanh(softplus(x, 1, 20))
    x = x.to(FLOAT32)
    power = exp(minimum(x, 20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


@rule("gelu", dims=Pointwise())
def gelu(x: Tensor, approximate: str) -> Tensor:
    """The device's `gelufwd` is the tanh form, which is up to 5e-4 from the exact one."""
    if x.builder.options.fast_math or (approximate == "tanh" and _takes_16_bits(x)):
        return pointwise("gelufwd", x)
    if approximate == "tanh":
        return x * sigmoid(x * horner(x * x, _TANH_LOGIT))
    return x * _normal_share(x)


@rule("gelu_backward", dims=Pointwise())
def gelu_gradient(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    """As in PyTorch, an infinity gives NaN, by which a loss scaler notices an overflow."""
    if approximate != "tanh":
        if _takes_16_bits(x) and not x.builder.options.fast_math:
            return grad * _slope_for_16_bits(x.to(FLOAT32))
        return grad * (_normal_share(x) + x * exp(x * x * -0.5) * sqrt(0.5 / pi))
    x, (line, cube) = x.to(FLOAT32), _TANH_LOGIT
    logit = x * horner(square := x * x, _TANH_LOGIT)
    return grad * (sigmoid(logit) * (x * sigmoid(-logit) * horner(square, (line, 3 * cube)) + 1))


def _slope_for_16_bits(x: Tensor) -> Tensor:
    """Gives the exact GELU's slope within 2e-5, in float32 since its terms cancel near -0.75.

    The normal distribution's tail is its density times a cubic in t, so one `exp` serves both.
    """
    size = absolute(x)
    t = 1 / (size * 0.33267 + 1)
    ratio = t * horner(t, (0.4361836, -0.1201676, 0.937298))
    left = (ratio - size) * exp(x * x * -0.5) * sqrt(0.5 / pi)
    return where(x < 0, left, 1 - left)


def _normal_share(x: Tensor) -> Tensor:
    """Gives the normal distribution function. In 16 bits, it is the sigmoid of a fitted logit.

    The constants are exact in float16 and in DL16. With them the GELU is within 7e-5 before
    rounding. Even for bfloat16 the logit is float16, where an overflow does no harm.
    """
    if not _takes_16_bits(x):
        return erfc(x * -sqrt(0.5)) * 0.5
    bend = tanh(pointwise("mul", x, x, dtype=FLOAT16) * 0.05401611328125)
    logit = pointwise("mul", x, bend * 1.337890625 + 1.595703125, dtype=FLOAT16)
    return pointwise("sigmoid", logit, dtype=x.dtype)


@rule("softplus", dims=Pointwise())
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    if _takes_16_bits(x):
        return pointwise("softplus", x, constants=(beta, threshold))
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@rule("log_sigmoid", dims=Pointwise())
def log_sigmoid(x: Tensor) -> Tensor:
    return softplus(x, -1, 20)


@rule("relu6", dims=Pointwise())
def relu6(x: Tensor) -> Tensor:
    return clamp(x, 0, 6)


@rule("leaky_relu", dims=Pointwise())
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    if not slope:  # an infinity times zero would win the maximum
        return where(x > 0, x, x * slope)
    return (maximum if slope <= 1 else minimum)(x, x * slope)


@rule("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.reshape((*weight.shape, *(1,) * (x.rank - 2)) if x.rank > 1 else ())
    return where(x > 0, x, x * slopes)


@rule("elu", dims=Pointwise())
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    low = minimum(x, 0) * input_scale
    # exp(x) - 1 would cancel near zero, where tanh(x / 2) * (exp(x) + 1) does not.
    curve = tanh(low * 0.5) * (exp(low) + 1) if _takes_16_bits(x) else expm1(low)
    return relu(x) * scale + curve * (alpha * scale)


@rule("hardsigmoid", dims=Pointwise())
def hardsigmoid(x: Tensor) -> Tensor:
    return clamp(x + 3, 0, 6) / 6


@rule("hardswish", dims=Pointwise())
def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)


@rule("glu", dims=Along(argument(1)))
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    return x.slice(dim, 0, half) * sigmoid(x.slice(dim, half, half).precise())
