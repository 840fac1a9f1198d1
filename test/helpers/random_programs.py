"""Small programs as lines of Python, each with an oracle that knows how exact it must be.

In most, tensors hold small integers, on which moves, sums and products are exact in every format,
so one misplaced element shows. In a *real* one they hold floats of any magnitude. Each line also
runs in a few *noisy* worlds, where whatever could be rounded is disturbed by a rounding error. How
far those worlds drift apart is the tolerance. A *precise* program is a real one that is all
float32, and is held to float32's rounding error.
"""

from dataclasses import dataclass
from enum import Enum
from math import inf, prod

import numpy as np
import torch

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
NAMESPACE = {"torch": torch, "F": torch.nn.functional}
MAX_ELEMENTS = 60_000
MAX_MAGNITUDE = 10_000
LARGEST_EXACT = 256
"""bfloat16, the coarsest format, holds every integer up to this."""
ROUNDOFF, FLOAT32_ROUNDOFF = 2.0**-8, 2.0**-20
NOISY_WORLDS, MARGIN = 4, 3
DL16_RANGE = 2.0**-28, 2.0**30
"""Well inside what the card's format holds."""


class Rounding(Enum):
    NEVER = "only moves or selects"
    UNLESS_SMALL = "adds and multiplies, so is exact on small integers"
    ALWAYS = "any other arithmetic in which operands may cancel"
    RESULT = "is off by a share of its result, however large its operands"
    ELEMENT = "is off by a share of each element, however small"


@dataclass
class Source:
    name: str
    values: torch.Tensor
    is_buffer: bool
    view: str | None = None
    """If it shares another's memory, the expression that gives it."""


class RandomProgram:
    """Grows a line at a time, running each in PyTorch as it is added."""

    def __init__(self, real=False, precise=False):
        self.real, self.precise, self.change, self.fits_dl16 = real or precise, precise, None, True
        self.dtypes = {"f32": torch.float32} if precise else DTYPES
        self.roundoff = FLOAT32_ROUNDOFF if precise else ROUNDOFF
        self.matmul_precision = "highest"
        self.sources, self.lines, self.results, self.options = [], [], [], {}
        self._noise = torch.Generator().manual_seed(0)
        self._typed = NAMESPACE | DTYPES
        wide = NAMESPACE | dict.fromkeys(DTYPES, torch.float64)
        self._exact, *self._noisy = (dict(wide) for _ in range(1 + NOISY_WORLDS))
        self.names, self.roundings = [], []
        self.layers = []
        """The numbers of the lines that each submodule runs, and of those that its hook does."""

    def __getitem__(self, name):
        """A value, with the shape and dtype that it has in the program."""
        return self._typed[name]

    def source(self, shape, dtype, is_buffer=False, decades=None):
        """Add a tensor of small integers, or of floats between these two powers of ten."""
        values = torch.randint(-7, 8, tuple(shape), generator=self._noise)
        if decades and dtype.is_floating_point:
            powers = torch.empty(tuple(shape)).uniform_(*decades, generator=self._noise)
            values = values.sign() * 10**powers
        return self.given(values > 0 if dtype == torch.bool else values.to(dtype), is_buffer)

    def integers(self, shape, dtype, base, is_buffer=False):
        """Add neighbours of `base`, which any rounding would merge."""
        values = base + torch.randint(-7, 8, tuple(shape), generator=self._noise)
        return self.given(values.to(dtype), is_buffer)

    def given(self, values, is_buffer=False):
        name = f"x{len(self.sources)}"
        self.sources.append(Source(name, values, is_buffer))
        self._typed[name] = values.clone()
        for world in (self._exact, *self._noisy):
            world[name] = values.to(_widened(values.dtype), copy=True)
        if self.real and values.is_floating_point():  # DL16 has fewer bits than the host's types
            self._disturb(name, self.roundoff * self._exact[name])
        self._note(name)
        return name

    def alias(self, view, is_buffer=False):
        """Add an input or a buffer that is a view of another."""
        name = f"x{len(self.sources)}"
        for world in (self._typed, self._exact, *self._noisy):
            world[name] = eval(view, world)
        self.sources.append(Source(name, self._typed[name], is_buffer, view))
        self._note(name)
        return name

    def add(self, expression, rounding=Rounding.NEVER):
        """Add a line, unless PyTorch refuses it or its result is too large. Gives its name."""
        name, code = f"v{len(self.lines)}", compile(expression, "<line>", "eval")
        writes, stated = "_(" in expression, rounding
        try:
            typed = eval(code, self._typed)
        except (RuntimeError, IndexError, ValueError):
            return None
        operands = [n for n in code.co_names if isinstance(self._typed.get(n), torch.Tensor)]
        scale = 1 if rounding is Rounding.RESULT else max(map(self._largest, operands))
        if rounding is Rounding.UNLESS_SMALL and all(map(self.is_exact, operands)):
            magnitudes = {n: _magnitudes(self._exact[n]) for n in operands}
            if _largest(eval(code, self._exact | magnitudes)) <= LARGEST_EXACT:
                rounding = Rounding.NEVER
        exact = eval(code, self._exact)
        if not writes and not self._is_moderate(exact, typed.dtype):
            return None
        self._typed[name], self._exact[name] = typed, exact
        for world in self._noisy:
            world[name] = eval(code, world)
        if exact.is_floating_point():
            underflow = torch.finfo(typed.dtype).tiny * self.roundoff
            if rounding is Rounding.ELEMENT:
                self._disturb(name, self.roundoff * exact.abs() + underflow)
            elif rounding is not Rounding.NEVER:
                least = underflow if self.real else self.roundoff**2
                self._disturb(name, max(self.roundoff * max(scale, _largest(exact)), least))
            elif self.real and typed.dtype != self._typed[operands[0]].dtype:
                self._disturb(name, self.roundoff * exact.abs() + underflow)
        self.lines.append(f"{name} = {expression}")
        self.roundings.append(stated)
        self._note(name)
        return name

    def _is_moderate(self, exact, dtype):
        limit = inf
        if dtype.is_floating_point:
            limit = torch.finfo(dtype).max / 16 if self.real else MAX_MAGNITUDE
        return _is_small(exact) and _largest(exact) <= limit

    def _disturb(self, name, amount):
        for world in self._noisy:
            signs = torch.randint(2, world[name].shape, generator=self._noise) * 2 - 1
            world[name] += signs * torch.as_tensor(amount, dtype=torch.float64)

    def _note(self, name):
        """Integers other than booleans are left to the lines that ask for them."""
        exact = self._exact[name]
        if _is_small(exact) and (exact.is_floating_point() or exact.dtype == torch.bool):
            self.names.append(name)
        if self.real and not self.precise and exact.is_floating_point():
            sizes = exact[exact != 0].abs()
            self.fits_dl16 &= bool((sizes == sizes.clamp(*DL16_RANGE)).all())

    def _largest(self, name):
        return _largest(self._exact[name])

    def is_accurate(self, name):
        """Whether no element has lost its leading digit, and every zero is a true one."""
        exact = self._exact[name]
        return all(((world[name] - exact).abs() <= exact.abs() / 16).all() for world in self._noisy)

    def is_exact(self, name):
        return self.tolerance(name) == 0

    def tolerance(self, name):
        exact = self._exact[name].double()
        drift = max(_largest(world[name].double() - exact) for world in self._noisy)
        # In a lone element, two disturbances may cancel in every world.
        rounded = self.real and self._exact[name].is_floating_point()
        return max(MARGIN * drift, self.roundoff * _largest(exact) * rounded)

    def compare(self, name, ours, label):
        expected, exact = self._typed[name], self._exact[name]
        kind = (str(ours.dtype).removeprefix("torch."), tuple(ours.shape))
        assert kind == (str(expected.dtype).removeprefix("torch."), tuple(expected.shape))
        message = f"{name} in the {label} run"
        if not exact.is_floating_point():
            np.testing.assert_array_equal(np.asarray(ours), exact.numpy(), message)
            return
        ours = ours.double().numpy() if isinstance(ours, torch.Tensor) else ours.astype(float)
        atol = self.tolerance(name)
        np.testing.assert_allclose(ours, exact.numpy(), rtol=0, atol=atol, err_msg=message)

    def __repr__(self):
        sources = [
            f"{s.name}: {'buffer' if s.is_buffer else 'input'} "
            + (s.view or f"{s.values.dtype}{[*s.values.shape]} up to {_largest(s.values):.3g}")
            for s in self.sources
        ]
        ending = [f"return {self.results}", str(self.options), f"changed: {self.change}"]
        ending.append(f"precision: {self.matmul_precision}, roundoff: {self.roundoff}")
        ending += [f"layer: {own}, hook: {hooked}" for own, hooked in self.layers]
        return "\n".join([*sources, *self.lines, *ending])


def _is_small(tensor):
    """An empty tensor counts too, since a later operand may have nearly its shape."""
    return prod(n or 1 for n in tensor.shape) <= MAX_ELEMENTS


def _widened(dtype):
    return torch.float64 if dtype.is_floating_point else dtype


def _largest(tensor):
    return float(tensor.double().abs().max()) if tensor.numel() else 0.0


def _magnitudes(tensor):
    """A copy on which a sum bounds every partial sum of the original."""
    return tensor.abs() if tensor.is_floating_point() else tensor.clone()
