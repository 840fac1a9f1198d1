"""A `tp_plan` in the form that a module's options keep: the user's, or else the model's own.

A model with neither gets an empty one, and `ktir-shard` then finds its division from the graph.
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ktir.errors import Error
from ktir.frontend.libraries import adapters
from ktir.machine.options import STYLES

Plan = tuple[tuple[str, str], ...]

_EXAMPLE = '{"*.up_proj": "colwise", "*.down_proj": "rowwise"}'


def plan_for(model: object, given: object) -> Plan:
    """Gives the user's plan, checked against the model, or without one the model's own."""
    if given is not None:
        paths = _paths_of(model)
        return tuple((_anchored(pattern, paths), style) for pattern, style in parse_plan(given))
    modules = _modules_of(model)
    own = (entry for adapter in adapters() for entry in adapter.own_plan(modules))
    return tuple(entry for entry in own if STYLES.get(entry[1]))


def share_plan(models: Sequence[object], given: object) -> list[object]:
    """Gives each model the entries of a plan that match it, or `None` if there are none.

    An entry that matches no model goes to all of them, so that `plan_for` refuses it.
    """
    if given is None or len(models) == 1:
        return [given] * len(models)
    paths, shares = [*map(_paths_of, models)], [dict[str, str]() for _ in models]
    for pattern, style in parse_plan(given):
        matching = [x for x, own in zip(shares, paths, strict=True) if _matching(pattern, own)]
        for share in matching or shares:
            share[pattern] = style
    return [share or None for share in shares]


def parse_plan(given: object) -> Plan:
    if not isinstance(given, Mapping) or not given or not all(type(key) is str for key in given):
        raise Error(f"tp_plan must map patterns of module paths to styles, as in {_EXAMPLE}")
    return tuple((pattern, _style_name(style)) for pattern, style in given.items())


def _style_name(style: object) -> str:
    """PyTorch's styles for DTensor mean what Hugging Face's names do."""
    if isinstance(style, str):
        return style
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if isinstance(style, ColwiseParallel):
        return "colwise_gather_output" if style.output_layouts[0].is_replicate() else "colwise"
    return "rowwise" if isinstance(style, RowwiseParallel) else repr(style)


def _modules_of(model: object) -> dict[str, nn.Module]:
    """Gives the modules of a model, or of the owner of a method. A plain function has none."""
    owner = getattr(model, "__self__", model)
    return dict(owner.named_modules()) if isinstance(owner, nn.Module) else {}


def _paths_of(model: object) -> list[str]:
    modules = _modules_of(model)
    return [*modules, *(dict(modules[""].named_parameters()) if modules else ())]


def _matching(pattern: str, paths: list[str]) -> str | None:
    """Gives the form of a pattern that matches a path. A base model's plan serves its wrappers."""
    forms = pattern, f"*.{pattern}"
    return next((x for x in forms if any(fnmatchcase(path, x) for path in paths)), None)


def _anchored(pattern: str, paths: list[str]) -> str:
    if (found := _matching(pattern, paths) if paths else pattern) is None:
        raise Error(f"tp_plan has {pattern!r}, which matches no module's path")
    return found
