"""Bounds on the integers that the device holds as floats, to tell which of them are exact."""

from collections.abc import Sequence
from math import inf, nan, prod

import numpy as np

from ktir.opfuncs import Kind
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import BOOL, INT8, is_integral
from ktir.passes.torch_to_ktir.tensor import COMPARISONS, Tensor
from ktir.passes.torch_to_ktir.values import (
    Carried,
    Collected,
    Computed,
    DeviceValue,
    Final,
    Host,
    HostWork,
    Parameter,
    Returned,
    Upload,
)

EXACT = 2**24
"""Float32 holds each integer below this."""

KEEPING = {
    *("identity", "abs", "neg", "floor", "relufwd", "maximum", "minimum", "where3"),
    *("max", "min", "absmax", "dl16tofp32", "fp32todl16"),
    *("to", "reshape", "expand", "permute", "slice", "clone"),
}
"""OpFuncs, and then host ops, whose results are no larger than their operands."""


class Bounds:
    """A bound on the largest magnitude in each tensor.

    A bound is infinite for a value that may have been rounded, and for all that follows from it.
    The sums of a narrow matmul get NaN, which counts as exact, since the user has allowed their
    rounding.
    """

    def __init__(self, builder: Builder) -> None:
        self._steps, self._seen = builder.steps, 0
        self.known: dict[DeviceValue | Host, float] = {}

    def is_exact(self, tensor: Tensor) -> bool:
        # The test is not `< EXACT`, because a bound of NaN must pass.
        return tensor.dtype == INT8 or not self._of(tensor.view.buffer) >= EXACT

    def catch_up(self, of_integers: bool) -> None:
        """Bound the steps since the last call, which lower ops of integers or else of floats."""
        for step in self._steps[self._seen :]:
            if isinstance(step, Computed):
                self.known[step] = self._computed(step, of_integers)
            elif isinstance(step, HostWork):
                hosts = (host for host in step.call.results if isinstance(host, Host))
                self.known.update(dict.fromkeys(hosts, self._hosted(step)))
        self._seen = len(self._steps)

    def _of(self, value: DeviceValue | Host | float) -> float:
        if isinstance(value, int | float):
            return abs(value)
        if isinstance(value, Upload):
            return self._of(value.host)
        if isinstance(value, Collected):  # integers are only ever gathered
            return self._of(value.source)
        if isinstance(value, Carried | Final | Parameter | Returned):
            return self.known.get(value, inf)
        if isinstance(value, DeviceValue):
            return self.known.get(value, 0)
        if value.literal is not None:
            return float(np.abs(value.literal.astype(float)).max(initial=0))
        if is_integral(value.dtype) and value.dtype.itemsize <= 2:
            return 1 if value.dtype == BOOL else 256**value.dtype.itemsize
        return self.known.get(value, inf)

    def _computed(self, step: Computed, of_integers: bool) -> float:
        compute, name = step.compute, step.compute.opfunc.name
        data = [*step.operands[: len(compute.inputs)], *filter(None, [step.into])]
        bounds = [self._of(operand) for operand in data]
        if name in COMPARISONS:  # rounding keeps the order, but may make two large values equal
            return inf if of_integers and all(bound >= EXACT for bound in bounds) else 1
        if compute.opfunc.kind is Kind.CONTRACTION and compute.opfunc.packings:
            return nan
        if name == "clip":
            return max(map(abs, compute.constants))
        if name == "sum":
            return bounds[0] * prod(compute.sizes[loop] for loop in compute.reduced)
        return _combined(name, bounds)

    def _hosted(self, work: HostWork) -> float:
        name, args = work.call.name.split(".")[1], work.call.args
        numbers = [self._of(arg) for arg in args if isinstance(arg, Host | int | float)]
        if name == "arange":
            return max(numbers)
        if name in ("add", "sub"):  # the last is alpha
            return numbers[0] + prod(numbers[1:])
        return _combined(name, numbers if name == "mul" else numbers[:1])


def _combined(name: str, bounds: Sequence[float]) -> float:
    if name in ("add", "sub"):
        return sum(bounds)
    if name == "mul":
        return 0 if 0 in bounds else prod(bounds)
    return float(np.max(bounds)) if name in KEEPING and bounds else inf
