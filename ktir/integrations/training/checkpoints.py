"""Activation checkpointing, traced as PyTorch does it: the backward pass runs a region again.

Left at that, the compiler would see the same ops twice and keep one copy, or run the second too
early to save anything. So the region's input passes through `ktir.after`, which waits for the
gradients that were worked out before it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from ktir.dialect.locations import CHECKPOINT
from ktir.frontend.operators import after
from ktir.frontend.torch_private import around_recomputation


@contextmanager
def recomputing(scope: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Makes each checkpointed region run again in the backward pass, within a new `scope`."""

    def again(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        given = (*args, *kwargs.values())
        floats = [x for x in given if isinstance(x, Tensor) and x.is_floating_point()]
        with scope():
            # Masks and rotary angles are the same for every region, so they are left as they are.
            later = {
                id(x): after(x.detach(), []).requires_grad_(x.requires_grad)
                for x in [x for x in floats if x.requires_grad] or floats[:1]
            }
            named = {name: later.get(id(x), x) for name, x in kwargs.items()}
            return function(*(later.get(id(x), x) for x in args), **named)

    with around_recomputation(again), patch.object(CheckpointFunction, "apply", _reentrant):
        yield


def _reentrant(function: Callable[..., object], preserve: bool, *args: object) -> object:
    """PyTorch's own version sets `.grad`. It has no gradient at all unless an input has one."""
    is_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(torch.is_grad_enabled() and is_tracked):
        return checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve, early_stop=False
        )


def order_recomputations(graph: fx.Graph, seed: fx.Node) -> None:
    """Has each region wait for the gradients that the one before it gave, which follow from `seed`.

    Those of the weights count too: while one is still to come, its activations cannot be freed.
    """
    positions = {node: n for n, node in enumerate(graph.nodes)}
    gradients, recent, earlier = {seed}, [seed], list[fx.Node]()
    for node, position in positions.items():
        if node.target is torch.ops.ktir.after.default:
            alive = [x for x in recent if any(positions[user] > position for user in x.users)]
            earlier, recent = alive or earlier, []
            node.update_arg(1, earlier)
            node.meta["nn_module_stack"] = {CHECKPOINT: (CHECKPOINT, "")}
        elif not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
            if isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point():
                recent.append(node)
