"""The plans for tensor parallelism that Hugging Face's models come with."""

from collections.abc import Iterator, Mapping

from torch import nn

_EXPERTS = {"gate_up_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}


def own_plan(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """That of each outermost module that has one. It includes those of the modules inside.

    Such a plan leaves experts out. Each is divided as any other feed-forward layer would be.
    """
    covered: list[str] = []
    for path, module in modules.items():
        plan = getattr(module, "tp_plan", None) or getattr(module, "_tp_plan", None)
        prefix = f"{path}." if path else ""
        if isinstance(plan, Mapping) and not prefix.startswith(tuple(covered)):
            covered.append(prefix)
            yield from ((prefix + pattern, str(style)) for pattern, style in plan.items())
        if hasattr(module, "is_transposed") and prefix.startswith(tuple(covered)):
            yield from ((prefix + name, style) for name, style in _EXPERTS.items())
