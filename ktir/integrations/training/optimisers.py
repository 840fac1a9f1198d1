"""PyTorch's optimisers in tensor ops. Every number that a scheduler may change is an input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from ktir.errors import Error, UnsupportedError
from ktir.frontend.torch_private import GLOBAL_OPTIMIZER_HOOKS

Group = dict[str, Any]
Moments = dict[str, Tensor]


class Rule(NamedTuple):
    """What decides the ops of an update."""

    update: Callable[..., tuple[Tensor, Moments]]
    moments: tuple[str, ...]
    """The keys of the moments in the optimiser's state."""
    maximizes: bool
    decays: bool
    """Whether weight decay is added to the gradient."""
    nesterov: bool = False

    def __call__(
        self, p: Tensor, g: Tensor, old: Moments, rates: Sequence[Tensor]
    ) -> tuple[Tensor, Moments]:
        decay, *rest = rates
        g = -g if self.maximizes else g
        return self.update(self, p, g + decay * p if self.decays else g, old, *rest)

    @property
    def idle_rates(self) -> tuple[float, ...]:
        """Gives rates under which a gradient of zero changes no parameter and no moment."""
        return (0, 0, 1, 0) if self.update is _sgd else (0, 1, 0, 0, 0, 1, 1)


def require_known(optimizer: object) -> optim.Optimizer:
    kinds = optim.SGD, optim.Adam, optim.AdamW
    if not isinstance(optimizer, kinds) or type(optimizer) not in kinds:
        known = "torch.optim.SGD, Adam and AdamW"
        raise UnsupportedError(f"the optimisers are {known}, not {type(optimizer).__name__}")
    own_hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any((*own_hooks, *GLOBAL_OPTIMIZER_HOOKS)):
        raise UnsupportedError(
            "the update runs on the card, so the optimiser cannot have hooks, not even global "
            "ones; do their work before or after each step"
        )
    if not _is_pytorchs(optimizer.step):
        raise UnsupportedError(
            "the update runs on the card, so the optimiser's step cannot be replaced or wrapped; "
            "do that work before or after each step"
        )
    return optimizer


def _is_pytorchs(function: object) -> bool:
    """Whether PyTorch defines a function and all that it wraps, as a scheduler wraps `step`."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.startswith("torch.") and (inner is None or _is_pytorchs(inner))


def rule_of(group: Group, sparse: str | None = None) -> Rule:
    """`sparse` names the parameter if PyTorch would give it a sparse gradient."""
    if sparse and ("betas" in group or group["weight_decay"]):
        raise Error(
            f"{sparse} has a sparse gradient, for which PyTorch has neither Adam nor weight "
            "decay; use plain SGD, or build the table with sparse=False"
        )
    decays = bool(group["weight_decay"]) and not group.get("decoupled_weight_decay")
    if "betas" not in group:
        moments = ("momentum_buffer",) * bool(group["momentum"])
        return Rule(_sgd, moments, group["maximize"], decays, group["nesterov"])
    moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
    return Rule(_adam, moments, group["maximize"], decays)


def rates_of(group: Group, state: Group) -> tuple[float, ...]:
    """Gives the weight decay for a parameter's next step, and then its update's last arguments."""
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    if "betas" not in group:
        is_first = state.get("momentum_buffer") is None
        return decay, lr, group["momentum"], 1 if is_first else 1 - group["dampening"]
    (first, second), step = map(float, group["betas"]), float(state.get("step", 0)) + 1
    kept = 1 - lr * decay * bool(group.get("decoupled_weight_decay"))
    corrected = lr / (1 - first**step), (1 - second**step) ** -0.5
    return decay, kept, 1 - first, 1 - second, *corrected, group["eps"]


def _sgd(rule: Rule, p: Tensor, g: Tensor, old: Moments, *rates: Tensor) -> tuple[Tensor, Moments]:
    lr, momentum, share = rates
    if not rule.moments:
        return p - lr * g, {}
    buffer = old["momentum_buffer"] * momentum + g * share
    return p - lr * (g + momentum * buffer if rule.nesterov else buffer), {
        "momentum_buffer": buffer
    }


def _adam(rule: Rule, p: Tensor, g: Tensor, old: Moments, *rates: Tensor) -> tuple[Tensor, Moments]:
    kept, first_share, second_share, size, correction, eps = rates
    mean = old["exp_avg"] + (g - old["exp_avg"]) * first_share
    square = old["exp_avg_sq"] + (g * g - old["exp_avg_sq"]) * second_share
    new = {"exp_avg": mean, "exp_avg_sq": square}
    if "max_exp_avg_sq" in rule.moments:
        square = new["max_exp_avg_sq"] = torch.maximum(old["max_exp_avg_sq"], square)
    return p * kept - size / correction * mean / (square.sqrt() + eps / correction), new
