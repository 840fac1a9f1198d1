"""The plans for tensor parallelism that Hugging Face's models come with."""

from collections.abc import Iterator, Mapping

from torch import nn

_EXPERTS = {"gate_up_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
_WRAPPED = ".base_layer"


def own_plan(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """Gives the `tp_plan` of each outermost module that has one, which covers those inside it.

    Such a plan leaves experts out. Each is divided as any other feed-forward layer would be.
    Where peft has wrapped a layer, the plan is for the layer inside.
    """
    covered: list[str] = []
    endings = ["", *[_WRAPPED] * any(path.endswith(_WRAPPED) for path in modules)]
    for path, module in modules.items():
        # A wrapper, such as peft's, answers for the model inside it, whose paths are longer.
        names = (
            x for x in ("tp_plan", "_tp_plan") if x in vars(module) or hasattr(type(module), x)
        )
        plan = next(filter(None, (getattr(module, x, None) for x in names)), None)
        prefix = f"{path}." if path else ""
        if isinstance(plan, Mapping) and not prefix.startswith(tuple(covered)):
            covered.append(prefix)
            yield from (
                (prefix + x + end, str(style)) for x, style in plan.items() for end in endings
            )
        if hasattr(module, "is_transposed") and prefix.startswith(tuple(covered)):
            yield from ((prefix + name, style) for name, style in _EXPERTS.items())
