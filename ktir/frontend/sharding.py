"""A `tp_plan` in the form that a module's options keep: the user's, or else the model's own.

A model with neither gets an empty one, and `ktir-shard` then finds its division from the graph.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from ktir.errors import Error
from ktir.frontend.libraries import adapters
from ktir.machine.options import STYLES

Plan = tuple[tuple[str, str], ...]

_EXAMPLE = '{"*.up_proj": "colwise", "*.down_proj": "rowwise"}'


def plan_for(model: object, given: object) -> Plan:
    owner = getattr(model, "__self__", model)
    modules = dict(owner.named_modules()) if isinstance(owner, nn.Module) else {}
    paths = [*modules, *(dict(owner.named_parameters()) if isinstance(owner, nn.Module) else ())]
    if given is not None:
        return tuple((_anchored(pattern, paths), style) for pattern, style in parse_plan(given))
    own = (entry for adapter in adapters() for entry in adapter.own_plan(modules))
    return tuple(entry for entry in own if STYLES.get(entry[1]))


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


def _anchored(pattern: str, paths: list[str]) -> str:
    """A plan for a base model also serves the model that wraps it."""
    for candidate in pattern, f"*.{pattern}":
        if not paths or any(fnmatchcase(path, candidate) for path in paths):
            return candidate
    raise Error(f"tp_plan has {pattern!r}, which matches no module's path")
