"""One op as a program. It is compiled once for each set of shapes, dtypes and constants."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import repeat
from typing import Any

import torch

import ktir
from ktir.errors import Error, UnsupportedError
from ktir.frontend.capture.precision import matmul_precision
from ktir.frontend.torch_private import OpOverload, pytree
from ktir.sim.tensors import Shape
from ktir.support.activity import is_on_card, on_card
from ktir.support.memo import memoized

aten = torch.ops.aten

KEPT_PROGRAMS = 1024

# A trainer that logs at INFO would otherwise get several lines of progress for every op.
logging.getLogger("ktir").addFilter(lambda x: x.levelno != logging.INFO or not is_on_card())

WITH_TENSORS: dict[object, Callable[..., object]] = {
    aten.add.Tensor: lambda x, y, alpha=1: x + _times(y, alpha),
    aten.sub.Tensor: lambda x, y, alpha=1: x - _times(y, alpha),
    aten.mul.Tensor: torch.mul,
    aten.div.Tensor: torch.div,
    aten.addcmul.default: lambda x, y, z, value=1: x + _times(y, value) * z,
    aten.addcdiv.default: lambda x, y, z, value=1: x + _times(y, value) / z,
}
"""Ops that an optimiser calls with new numbers at each step. In float32 those are inputs."""


def _times(x: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
    return x if isinstance(factor, int) and factor == 1 else x * factor


@dataclass(frozen=True)
class Form:
    """A call, apart from the values in its tensors."""

    function: Callable[..., object]
    tree: pytree.TreeSpec
    facts: tuple[Hashable, ...]
    default_dtype: torch.dtype
    precision: str
    constants: list[object] = field(compare=False)
    """The leaves of the tree, with `torch.Tensor` in place of each tensor."""

    def call(self, tensors: Sequence[torch.Tensor]) -> object:
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.constants]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return self.function(*args, **kwargs)

    def examples(self) -> list[tuple[Shape, torch.dtype]]:
        return [fact for fact in self.facts if isinstance(fact, tuple)]

    def resized(self, shapes: Iterable[Shape]) -> "Form":
        given = iter(shapes)
        facts = ((next(given), x[1]) if isinstance(x, tuple) else x for x in self.facts)
        return replace(self, facts=tuple(facts))

    @property
    def kind(self) -> "Form":
        """The call, apart from its sizes too."""
        return self.resized(repeat(()))


def form_of(
    op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Form, list[torch.Tensor]]:
    """Gives a call's form, and the tensors that its program takes."""
    leaves, tree = pytree.tree_flatten((tuple(args), dict(kwargs)))
    function = op
    if op in WITH_TENSORS and all(map(_is_float32, leaves)):
        function, leaves = WITH_TENSORS[op], list(map(_as_input, leaves))
    facts = ((tuple(x.shape), x.dtype) if isinstance(x, torch.Tensor) else repr(x) for x in leaves)
    constants = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    form = Form(function, tree, (*facts,), torch.get_default_dtype(), matmul_precision(), constants)
    return form, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def program_for(form: Form) -> "ktir.Program":
    """Raises `ktir.Error` if the device cannot run the op, or if the arguments are at fault."""
    if isinstance(program := _program(form), str):
        raise UnsupportedError(program)
    return program


def run(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> tuple[Any, object]:
    """What the op gives for CPU tensors, and the same on `meta` with the strides it should have."""
    form, tensors = form_of(op, args, kwargs)
    is_complex = op is aten.mul.Tensor and [x.dtype for x in tensors] == [torch.complex64] * 2
    strides = tuple(x.stride() for x in tensors)
    planned, tensors = (
        form_of(_complex_product, [*map(torch.view_as_real, tensors)], {})
        if is_complex
        else (form, tensors)
    )
    with on_card():
        program, laid_out = program_for(planned), layouts(form, strides)
        results: Any = program(*tensors)
    return torch.view_as_complex(results.contiguous()) if is_complex else results, laid_out


def _complex_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The device has no complex numbers, but the front end turns this into real arithmetic."""
    return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(y))


def _is_float32(leaf: object) -> bool:
    return (
        leaf.dtype == torch.float32
        if isinstance(leaf, torch.Tensor)
        else type(leaf) in (int, float)
    )


def _as_input(leaf: object) -> object:
    return torch.tensor(leaf, dtype=torch.float32, device="cpu") if type(leaf) is float else leaf


@lru_cache(maxsize=KEPT_PROGRAMS)
def _program(form: Form) -> "ktir.Program | str":
    """The program, or why there is none."""
    examples = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in form.examples()]
    try:
        program = ktir.compile(lambda *tensors: form.call(tensors), examples, strict=True)
    except Error as error:
        first, *rest = str(error).splitlines()
        return rest[0].partition(": ")[2] if rest and first.endswith(":") else first
    return program.frozen()  # it has no model to look over at each call


@memoized
def layouts(form: Form, strides: tuple[tuple[int, ...], ...]) -> object:
    pairs = zip(form.examples(), strides, strict=True)
    try:
        return form.call(
            [torch.empty_strided(s, steps, dtype=d, device="meta") for (s, d), steps in pairs]
        )
    except Exception as error:  # a meta kernel may refuse its arguments in any way
        raise UnsupportedError(str(error)) from None
