"""Small programs as lines of Python, each with an oracle that knows how exact it must be.

Tensors hold small integers, on which moves, sums and products are exact in every format, so one
misplaced element shows. Each line also runs in a few *noisy* worlds, where whatever could be
rounded is disturbed by a rounding error. How far those worlds drift apart is the tolerance.
"""

import tempfile
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import torch

import ktir
import ktir.superdsc

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
NAMESPACE = {"torch": torch, "F": torch.nn.functional}
MAX_ELEMENTS = 60_000
MAX_MAGNITUDE = 10_000
LARGEST_EXACT = 256
"""bfloat16, the coarsest format, holds every integer up to this."""
ROUNDOFF = 2.0**-8
NOISY_WORLDS, MARGIN = 4, 3


class Rounding(Enum):
    NEVER = "only moves or selects"
    UNLESS_SMALL = "adds and multiplies, so is exact on small integers"
    ALWAYS = "any other arithmetic in which operands may cancel"
    RESULT = "is off by a share of its result, however large its operands"


@dataclass
class Source:
    name: str
    values: torch.Tensor
    is_buffer: bool


class RandomProgram:
    """Grows a line at a time, running each in PyTorch as it is added."""

    def __init__(self):
        self.sources, self.lines, self.results, self.options = [], [], [], {}
        self._noise = torch.Generator().manual_seed(0)
        self._typed = NAMESPACE | DTYPES
        wide = NAMESPACE | dict.fromkeys(DTYPES, torch.float64)
        self._exact, *self._noisy = (dict(wide) for _ in range(1 + NOISY_WORLDS))
        self.names = []

    def __getitem__(self, name):
        """A value, with the shape and dtype that it has in the program."""
        return self._typed[name]

    def source(self, shape, dtype, is_buffer=False):
        """Add a tensor of small integers."""
        values = torch.randint(-7, 8, tuple(shape), generator=self._noise)
        return self.given(values > 0 if dtype == torch.bool else values.to(dtype), is_buffer)

    def given(self, values, is_buffer=False):
        name = f"x{len(self.sources)}"
        self.sources.append(Source(name, values, is_buffer))
        self._typed[name] = values.clone()
        for world in (self._exact, *self._noisy):
            world[name] = values.to(_widened(values.dtype), copy=True)
        self.names += [name] if values.dtype != torch.int64 else []
        return name

    def add(self, expression, rounding=Rounding.NEVER):
        """Add a line, unless PyTorch refuses it or its result is too large. Gives its name."""
        name, code = f"v{len(self.lines)}", compile(expression, "<line>", "eval")
        writes = "_(" in expression
        try:
            typed = eval(code, self._typed)
        except (RuntimeError, IndexError, ValueError):
            return None
        operands = [n for n in code.co_names if isinstance(self._typed.get(n), torch.Tensor)]
        scale = (
            1 if rounding is Rounding.RESULT else max(_largest(self._exact[n]) for n in operands)
        )
        if rounding is Rounding.UNLESS_SMALL and all(map(self.is_exact, operands)):
            magnitudes = {n: _magnitudes(self._exact[n]) for n in operands}
            if _largest(eval(code, self._exact | magnitudes)) <= LARGEST_EXACT:
                rounding = Rounding.NEVER
        exact = eval(code, self._exact)
        if not writes and (exact.numel() > MAX_ELEMENTS or not _largest(exact) <= MAX_MAGNITUDE):
            return None
        self._typed[name], self._exact[name] = typed, exact
        for world in self._noisy:
            world[name] = eval(code, world)
            if rounding is not Rounding.NEVER and exact.is_floating_point():
                signs = torch.randint(2, exact.shape, generator=self._noise) * 2 - 1
                world[name] += signs * ROUNDOFF * max(scale, _largest(exact), ROUNDOFF)
        self.lines.append(f"{name} = {expression}")
        self.names += [name] if typed.dtype != torch.int64 else []
        return name

    def is_exact(self, name):
        return self.tolerance(name) == 0

    def tolerance(self, name):
        exact = self._exact[name].double()
        return MARGIN * max(_largest(world[name].double() - exact) for world in self._noisy)

    def __repr__(self):
        sources = [
            f"{s.name}: {'buffer' if s.is_buffer else 'input'} {s.values.dtype}{[*s.values.shape]}"
            for s in self.sources
        ]
        return "\n".join([*sources, *self.lines, f"return {self.results}", str(self.options)])

    def module(self):
        inputs = [s.name for s in self.sources if not s.is_buffer]
        buffers = [f"{s.name} = self.{s.name}" for s in self.sources if s.is_buffer]
        body = [*buffers, *self.lines, f"return [{', '.join(self.results)}]"]
        scope = NAMESPACE | DTYPES
        exec("\n    ".join([f"def forward(self, {', '.join(inputs)}):", *body]), scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
        for source in self.sources:
            if source.is_buffer:
                module.register_buffer(source.name, source.values.clone())
        return module

    def check(self):
        """Compare the plain run, the checked run and the SuperDSC interpreter with PyTorch."""
        module = self.module()
        inputs = {s.name: s.values.clone() for s in self.sources if not s.is_buffer}
        state = inputs | dict(module.named_buffers())
        program = _compiled(module, tuple(inputs.values()), **self.options)
        with tempfile.TemporaryDirectory() as folder:
            program.export_superdsc(folder)
            ktir.superdsc.verify(folder)
            runs = {
                "plain": (program, state),
                "checked": (program.check, state),
                "SuperDSC": (lambda *args: ktir.superdsc.run(folder, *args), inputs),
            }
            for label, (run, written) in runs.items():
                for source in self.sources:
                    state[source.name].copy_(source.values)
                results = zip(self.results, run(*inputs.values()), strict=True)
                for name, value in (*results, *written.items()):
                    self._compare(name, value, label)
        if len(state) > len(inputs) and self.options["numerics"] == "ieee":
            _check_resident_state(program, inputs, state)

    def _compare(self, name, ours, label):
        expected = self._typed[name]
        kind = (str(ours.dtype).removeprefix("torch."), tuple(ours.shape))
        assert kind == (str(expected.dtype).removeprefix("torch."), tuple(expected.shape))
        ours = ours.double().numpy() if isinstance(ours, torch.Tensor) else ours.astype(float)
        np.testing.assert_allclose(
            ours,
            self._exact[name].double().numpy(),
            rtol=0,
            atol=self.tolerance(name),
            err_msg=f"{name} in the {label} run",
        )


def _compiled(module, inputs, target, **options):
    """A drawn span may be less than one stick of each of a few dims takes. Then it is widened."""
    try:
        return ktir.compile(module, inputs, strict=True, target=target, **options)
    except ktir.UnsupportedError as error:
        if "however it is split" not in str(error) or target.span_bytes >= ktir.Target.span_bytes:
            raise
    return _compiled(module, inputs, replace(target, span_bytes=target.span_bytes * 8), **options)


def _check_resident_state(program, inputs, state):
    """Going on from the buffers that a call left on the device is as uploading them again."""
    program(*inputs.values())
    before, ends = {name: tensor.clone() for name, tensor in state.items()}, []
    for _ in range(2):
        ends.append([x.clone() for x in (*program(*inputs.values()), *state.values())])
        for name, tensor in state.items():
            tensor.copy_(before[name])
    torch.testing.assert_close(*ends, rtol=0, atol=0, equal_nan=True)


def _widened(dtype):
    return torch.float64 if dtype.is_floating_point else dtype


def _largest(tensor):
    return float(tensor.double().abs().max()) if tensor.numel() else 0.0


def _magnitudes(tensor):
    """A copy on which a sum bounds every partial sum of the original."""
    return tensor.abs() if tensor.is_floating_point() else tensor.clone()
