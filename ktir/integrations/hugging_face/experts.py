"""transformers' mixtures of experts, traced in a form whose shapes do not depend on the routing.

With few tokens, each reads the weights of its own experts. With many, every expert is run on every
token, and the results that were not chosen are left out. No token is ever dropped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ktir.cost import floor_us
from ktir.frontend.operators import routed_product
from ktir.target import Target

GATHER_OVERHEAD = 1.25
"""How much longer a weight takes to gather and multiply than to multiply where it lies."""
_IMPLEMENTATIONS = ("eager", "auto", "batched_mm", "grouped_mm", None)


@contextmanager
def static_experts(target: Target | None) -> Iterator[None]:
    """Stand in for each way of running experts that transformers itself offers.

    With no target, they have one form for any number of tokens.
    """
    if (moe := sys.modules.get("transformers.integrations.moe")) is None:
        yield
        return

    def forward(
        experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        arguments = experts, hidden_states, top_k_index, top_k_weights
        tokens, count = top_k_index.shape
        if target and _gathering_pays(experts.down_proj.shape[0], tokens, count, target):
            gathered: Tensor = moe.batched_mm_experts_forward(*arguments)
            return gathered
        return _all_on_all(*arguments)

    chosen: Callable[..., Callable[..., Tensor]] = moe.ExpertsInterface.get_interface

    def choose(
        interface: object, name: str | None, default: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        is_own = interface is moe.ALL_EXPERTS_FUNCTIONS and name in _IMPLEMENTATIONS
        return forward if is_own else chosen(interface, name, default)

    with patch.object(moe.ExpertsInterface, "get_interface", choose):
        yield


def _gathering_pays(experts: int, tokens: int, chosen: int, target: Target) -> bool:
    """The times are those for one 16-bit element of each expert."""
    gathered = GATHER_OVERHEAD * floor_us(2 * tokens * chosen, tokens * chosen, target)
    return gathered < floor_us(2 * experts, tokens * experts, target)


def _all_on_all(experts: Any, tokens: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    count, chosen = experts.down_proj.shape[0], index.shape[-1]
    numbers = torch.arange(count, device=tokens.device)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        result: Tensor = routed_product(
            rows, weight if experts.is_transposed else weight.mT, chosen
        )
        return result + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else result

    rows = tokens.expand(count, *tokens.shape)
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        owners = numbers.repeat_interleave(len(tokens))
        rows = experts._apply_post_expert_norm(rows.flatten(0, 1), owners).view(rows.shape)
    hits = index == numbers[:, None, None]
    shares = torch.where(hits, weights, 0).sum(-1, keepdim=True).to(rows.dtype)
    # An expert may overflow on a token that is not its own, so a share of 0 would not be enough.
    return torch.where(hits.any(-1, keepdim=True), rows * shares, 0).sum(0).to(tokens.dtype)
