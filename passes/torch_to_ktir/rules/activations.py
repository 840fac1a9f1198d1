"""Activation functions."""

from math import pi, sqrt
from typing import Any

from ktir.passes.torch_to_ktir.rules.arithmetic import clamp, exp, maximum, minimum
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, pointwise, where


@rule("relu")
def relu(x: Tensor) -> Tensor:
    return pointwise("relufwd", x)


@rule("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return pointwise("sigmoid", x)


@rule("silu")
def silu(x: Tensor) -> Tensor:
    return pointwise("silu", x)


@rule("tanh", "prims.tanh")
def tanh(x: Tensor) -> Tensor:
    return pointwise("tanh", x)


@rule("mish")
def mish(x: Tensor) -> Tensor:
    return pointwise("mish", x)


@rule("gelu")
def gelu(x: Tensor, _: Any) -> Tensor:
    """The device has the tanh form only, which is within 5e-4 of the exact one."""
    return pointwise("gelufwd", x)


@rule("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return pointwise("softplus", x, constants=(beta, threshold))


@rule("log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    return softplus(x, -1, 20)


@rule("erf", "prims.erf")
def erf(x: Tensor) -> Tensor:
    """As tanh of an odd cubic, which is within 4e-4."""
    return tanh(x * (x * x * 0.10091 + 2 / sqrt(pi)))


@rule("relu6")
def relu6(x: Tensor) -> Tensor:
    return clamp(x, 0, 6)


@rule("leaky_relu")
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return (maximum if slope <= 1 else minimum)(x, x * slope)


@rule("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.reshape((*weight.shape, *(1,) * (x.rank - 2)) if x.rank > 1 else ())
    return where(x > 0, x, x * slopes)


@rule("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    # exp(x) - 1 would cancel near zero, where tanh(x / 2) * (exp(x) + 1) does not.
    low = minimum(x, 0) * input_scale
    return relu(x) * scale + tanh(low * 0.5) * (exp(low) + 1) * (alpha * scale)


@rule("hardsigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    return clamp(x * (1 / 6) + 0.5, 0, 1)


@rule("hardswish")
def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)


@rule("glu")
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    return x.slice(dim, 0, half) * sigmoid(x.slice(dim, half, half))
