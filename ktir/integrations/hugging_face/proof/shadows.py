"""Running a model on tensors that have labels in place of values.

What follows from integers alone, such as masks and positions, is computed as usual.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NoReturn

import torch
from torch import Tensor

from ktir.frontend.torch_private import (
    OpOverload,
    TorchDispatchMode,
    has_kernel,
    make_wrapper_subclass,
)
from ktir.integrations.hugging_face.proof.labels import (
    ZERO,
    Term,
    Unproven,
    joined,
    number,
    of_values,
)
from ktir.integrations.hugging_face.proof.rules import RULES, Op, after_write, opaque, pointwise

_BLANKS = {"zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "empty_strided"}
_LIKES = {"ones_like", "full_like", "new_ones", "new_full", "zeros_like", "new_zeros"}


class Shadow(Tensor):
    """A tensor with labels. Its `geometry` is a tensor on `meta` with its shape and strides."""

    geometry: Tensor
    labels: Tensor
    family: list["weakref.ref[Shadow]"]
    """The shadows that share its memory."""
    original: Tensor | None = None
    """The model's own tensor, which may be read into Python as a number."""

    def __new__(
        cls, geometry: Tensor, labels: Tensor, alias_of: "Shadow | None" = None
    ) -> "Shadow":
        self: Shadow = make_wrapper_subclass(
            cls, geometry.shape, geometry.stride(), geometry.storage_offset(), dtype=geometry.dtype
        )
        self.geometry, self.family = geometry, [] if alias_of is None else alias_of.family
        self.labels = _ranked(labels, geometry.ndim)
        self.family.append(weakref.ref(self))
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        raise Unproven("a tensor is used outside the call that it belongs to")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shadow({list(self.shape)})"


def _ranked(labels: Tensor, rank: int) -> Tensor:
    return labels if labels.ndim == rank else labels[(None,) * (rank - labels.ndim)]


def shadow_of(tensor: Tensor, name: Hashable, spelled: Sequence[int] = ()) -> Shadow:
    """Gives a shadow for any values. A position's label does not depend on the tensor's size."""
    geometry = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    whole = Term(tuple(tensor.shape), tensor.dtype, torch.full([1] * tensor.ndim, number(name)))
    return Shadow(geometry, joined(1, whole.spelled(spelled).labels))


def term_of(tensor: Tensor) -> Term:
    if isinstance(tensor, Shadow):
        return Term(tuple(tensor.shape), tensor.dtype, tensor.labels)
    return Term(tuple(tensor.shape), tensor.dtype, values=tensor)


def _mapped(function: Callable[[Tensor], object], value: object) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(function, each) for each in value]
    return function(value) if isinstance(value, Tensor) else value


def _geometry(tensor: Tensor) -> Tensor:
    return tensor.geometry if isinstance(tensor, Shadow) else tensor.to("meta")


def _facts(x: Tensor) -> tuple[object, ...]:
    x = x.geometry if isinstance(x, Shadow) else x
    return x.shape, x.stride(), x.storage_offset(), x.dtype


class Labelling(TorchDispatchMode):
    """Gives each op's results their labels. Under inference mode, it sees composite ops whole."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = count()
        self._geometries: dict[Hashable, Any] = {}
        """The results of ops on `meta`, which is slow, and which every layer repeats."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Runs an op on `meta` for its shapes, and has its rule work out the results' labels."""
        kwargs, name = kwargs or {}, func._schema.name.partition("::")[2]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if name in _BLANKS | _LIKES:
            return self._made(func, name, args, kwargs)
        if not types and not is_random:
            return func(*args, **kwargs)
        if name in ("item", "_local_scalar_dense", "is_nonzero") and args[0].original is not None:
            return func(args[0].original)
        if writes := func._schema.is_mutable:
            name = name.removesuffix("_")
            if (
                not isinstance(args[0], Shadow)
                or "out" in kwargs
                or torch.Tag.inplace_view in func.tags
            ):
                raise Unproven(f"{func} writes to a tensor that labels cannot follow")
        rule = RULES.get(
            name, pointwise if torch.Tag.pointwise in func.tags and not is_random else None
        )
        if rule is None and has_kernel(func, "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        found = self._on_meta(func, args, kwargs)
        results = found if isinstance(found, list | tuple) else [found]
        if not all(isinstance(each, Tensor) for each in results):
            raise Unproven(f"{func} reads a tensor into Python")
        if name == "_to_copy" and found.dtype == torch.bool and not (args[0].labels & 1).any():
            return (args[0].labels != ZERO).expand(found.shape).clone()  # it is an additive mask
        op = Op(name, _by_name(func, args, kwargs), results)
        labels = (rule or opaque)(op, **op.arguments)
        if isinstance(labels, Tensor):
            labels = [joined(n, labels) if n else labels for n in range(len(results))]
        if is_random and rule is None:  # no two draws are alike
            labels = [joined(number(next(self._draws)), each) for each in labels]
        if writes:
            return _written(args[0], labels[0])
        base = args[0] if func.is_view or name == "_unsafe_view" else None
        shadows = [Shadow(*pair, base) for pair in zip(results, labels, strict=True)]
        return shadows[0] if found is results[0] else type(found)(shadows)

    def _made(
        self, func: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, object]
    ) -> Tensor:
        """Floats that are blank or like a shadow get labels, so that a model can write to them."""
        like = self._on_meta(func, args, kwargs | {"device": "meta"})
        if name in _BLANKS and like.is_floating_point():
            return Shadow(like, torch.tensor(ZERO))
        fill = args[-1] if "full" in name else int("ones" in name)
        if name.endswith("_like") and like.is_floating_point() and isinstance(args[0], Shadow):
            labels = of_values(torch.tensor(fill, dtype=like.dtype))
            return Shadow(like, labels.expand(args[0].labels.shape))
        return torch.full(like.shape, fill, dtype=like.dtype)

    def _on_meta(self, func: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        key = func, repr(_mapped(_facts, [*args, *kwargs.items()]))
        if key not in self._geometries:
            named = {name: "meta" if name == "device" else x for name, x in kwargs.items()}
            named = {name: _mapped(_geometry, x) for name, x in named.items()}
            self._geometries[key] = func(*_mapped(_geometry, args), **named)
        return self._geometries[key]


def _by_name(
    func: OpOverload, args: Sequence[object], kwargs: dict[str, object]
) -> dict[str, object]:
    every = func._schema.arguments
    given = {each.name: value for each, value in zip(every, args, strict=False)} | kwargs
    return {p.name: _mapped(term_of, given.get(p.name, p.default_value)) for p in every}


def _written(target: Shadow, labels: Tensor) -> Shadow:
    target.labels, target.original = _ranked(labels, target.ndim), None
    for alias in (each() for each in target.family):
        if alias is not None and alias is not target:
            pair = term_of(alias), alias.geometry, term_of(target), target.geometry
            alias.labels, alias.original = after_write(*pair), None
    return target
