"""transformers' mixtures of experts, traced in a form whose shapes do not depend on the routing.

Each of an expert's two matrices becomes one `expert_product`, whose lowering chooses how to run
them. Autograd and the generator's proof need plain ops, so for those every expert is run on every
token, and the results that were not chosen are left out. No token is ever dropped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ktir.frontend.operators import expert_product, routed_product
from ktir.target import Target

_IMPLEMENTATIONS = ("eager", "auto", "batched_mm", "grouped_mm", None)


@contextmanager
def static_experts(target: Target | None) -> Iterator[None]:
    """Stand in for each way of running experts that transformers itself offers.

    With no target, the trace will not be lowered as it is, and so has plain ops.
    """
    if (moe := sys.modules.get("transformers.integrations.moe")) is None:
        yield
        return

    def forward(
        experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        # Under expert parallelism, an index past the last expert stands for another device's.
        is_plain = target is None or getattr(experts, "_is_expert_parallel", False)
        form = _all_on_all if is_plain else _as_products
        return form(experts, hidden_states, top_k_index, top_k_weights)

    chosen: Callable[..., Callable[..., Tensor]] = moe.ExpertsInterface.get_interface

    def choose(
        interface: object, name: str | None, default: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        is_own = interface is moe.ALL_EXPERTS_FUNCTIONS and name in _IMPLEMENTATIONS
        return forward if is_own else chosen(interface, name, default)

    with patch.object(moe.ExpertsInterface, "get_interface", choose):
        yield


def has_experts(model: torch.nn.Module) -> bool:
    """Whether a model has experts of the kind that `static_experts` stands in for."""
    return any(hasattr(each, "is_concatenated") for each in model.modules())


def _as_products(experts: Any, tokens: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str, shares: Tensor | None = None) -> Tensor:
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        result: Tensor = expert_product(
            rows, weight.mT if experts.is_transposed else weight, bias, index, shares
        )
        return result

    rows = _hidden(experts, tokens[:, None], project)
    if not getattr(experts, "has_post_expert_norm", False):
        return project(rows, "down_proj", weights.to(rows.dtype))[:, 0].to(tokens.dtype)
    rows = project(rows, "down_proj")
    rows = experts._apply_post_expert_norm(rows.flatten(0, 1), index.flatten()).view(rows.shape)
    total: Tensor = (rows * weights[..., None]).sum(1)
    return total.to(tokens.dtype)


def _hidden(experts: Any, rows: Tensor, project: Callable[[Tensor, str], Tensor]) -> Tensor:
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    hidden: Tensor = activate(project(rows, "gate_up_proj" if experts.has_gate else "up_proj"))
    return hidden


def _all_on_all(experts: Any, tokens: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    count, chosen = experts.down_proj.shape[0], index.shape[-1]
    numbers = torch.arange(count, device=tokens.device)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        result: Tensor = routed_product(
            rows, weight if experts.is_transposed else weight.mT, chosen
        )
        return result + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else result

    rows = project(_hidden(experts, tokens.expand(count, *tokens.shape), project), "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        owners = numbers.repeat_interleave(len(tokens))
        rows = experts._apply_post_expert_norm(rows.flatten(0, 1), owners).view(rows.shape)
    hits = index == numbers[:, None, None]
    shares = torch.where(hits, weights, 0).sum(-1, keepdim=True).to(rows.dtype)
    # An expert may overflow on a token that is not its own, so a share of 0 would not be enough.
    return torch.where(hits.any(-1, keepdim=True), rows * shares, 0).sum(0).to(tokens.dtype)
