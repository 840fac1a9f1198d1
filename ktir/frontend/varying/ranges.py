"""The user's `dynamic_shapes`, spelled as for `torch.export`: which dims vary, and how far."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.export import Dim

from ktir.errors import Error
from ktir.frontend.calling.calls import Call
from ktir.frontend.calling.trees import Tree

Shapes = Mapping[str, Sequence[int]]

_UNBOUNDED = 2**62
_EXAMPLE = '{"input_ids": {1: torch.export.Dim("length", max=512)}}'


class Range(NamedTuple):
    """A dim of an input. Its size is `step * n + offset`, with one `n` for ranges of one `name`."""

    input: str
    dim: int
    least: int
    most: int
    name: str | None = None
    step: int = 1
    offset: int = 0

    def holds(self, size: int) -> bool:
        return self.least <= size <= self.most and (size - self.offset) % self.step == 0

    def __str__(self) -> str:
        upper = f"from {self.least} to {self.most}" if self.is_bounded else f"at least {self.least}"
        return f"{upper} in steps of {self.step}" if self.step > 1 else upper

    @property
    def is_bounded(self) -> bool:
        return self.most < _UNBOUNDED


def ranges_of(
    spec: object, model: Callable[..., object], call: Call, shapes: Shapes
) -> list[Range]:
    """An argument that `spec` leaves out is static.

    As for `torch.export`, all of `*args` has one entry, and so has all of `**kwargs`. An entry for
    each of their items is taken too.
    """
    try:
        return list(_ranges(_by_name(spec, call.tree.keys), call.tree, "", shapes))
    except Error:
        if (spread := _spread(spec, model, call)) is None:
            raise
    return list(_ranges(spread, call.tree, "", shapes))


def _by_name(spec: object, names: Sequence[str]) -> dict[str, object]:
    if isinstance(spec, list | tuple) and len(spec) == len(names):
        return dict(zip(names, spec, strict=True))
    if not isinstance(spec, Mapping):
        wanted = f"an entry for each argument ({', '.join(names)})"
        raise Error(f"dynamic_shapes needs {wanted}, or names, as in {_EXAMPLE}")
    return dict(spec)


def _spread(spec: object, model: Callable[..., object], call: Call) -> dict[str, object] | None:
    """The spec with an entry for each item of `*args` and `**kwargs`, if the call has any."""
    args, kwargs = call.split({name: name for name in call.tree.keys})
    try:
        bound = inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return None
    groups = {name: items for name, items in bound.items() if not isinstance(items, str)}
    if not groups:
        return None
    spread = _by_name(spec, list(bound))
    for name in groups.keys() & spread.keys():
        if (entry := spread.pop(name)) is not None:
            spread |= _by_name(entry, list(groups[name]))
    return spread


def _ranges(spec: object, tree: Tree, path: str, shapes: Shapes) -> Iterator[Range]:
    if spec is None:
        return
    where = f"dynamic_shapes for {path}" if path else "dynamic_shapes"
    if not isinstance(spec, Mapping | list | tuple):
        raise Error(f"{where} must be a dictionary or a tuple, as in {_EXAMPLE}")
    children = dict(zip(tree.keys, tree.children, strict=True))
    for key, inner in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
        if tree.kind == "tensor":
            if type(key) is not int or key not in range(len(shapes[path])):
                raise Error(f"{where} names dim {key!r}, but it has {len(shapes[path])} dims")
            yield from _range(path, key, inner)
        elif key in children:
            yield from _ranges(inner, children[key], f"{path}.{key}" if path else str(key), shapes)
        elif inner is not None:
            raise Error(f"{where} names {key!r}, but the call has {', '.join(map(str, children))}")


def _range(input: str, dim: int, spec: object) -> Iterator[Range]:
    if spec is None or type(spec) is int:
        return
    if not isinstance(spec, Dim | type(Dim.AUTO)):
        raise Error(f"dynamic_shapes has {spec!r} for dim {dim} of {input}; use torch.export.Dim")
    if spec == Dim.STATIC:
        return
    given: Any = spec
    least, most = int(given.min or 0), int(min(given.max or _UNBOUNDED, _UNBOUNDED))
    if root := getattr(spec, "root", None):
        offset = given.fn(0)
        yield Range(input, dim, least, most, root.__name__, given.fn(1) - offset, offset)
    else:
        yield Range(input, dim, least, most, getattr(spec, "__name__", None))


def require_in_range(ranges: Sequence[Range], shapes: Shapes) -> None:
    first: dict[str | None, tuple[int, str]] = {}
    for each in ranges:
        if each.dim >= len(shapes.get(each.input, ())):
            raise Error(f"{each.input} must be a tensor with a dim {each.dim}")
        size, what = shapes[each.input][each.dim], f"dim {each.dim} of {each.input}"
        if not each.holds(size):
            raise Error(f"{what} is {size}, which is out of range: dynamic_shapes allows {each}")
        n = (size - each.offset) // each.step
        agreed, other = first.setdefault(each.name, (n, f"{what} is {size}"))
        if each.name and agreed != n:
            raise Error(
                f"{what} is {size} and {other}, but dynamic_shapes ties both to {each.name}"
            )
