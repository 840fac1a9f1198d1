"""Ops that PyTorch would take apart before a back end sees them, and that ktir lowers whole.

`linear` would merge a batch with its length, attention would become a kernel of the CPU's that no
bucket can pad, and a recurrent layer would be unrolled. So while AOTAutograd traces, each gives way
to a twin that has no decomposition. One that needs a gradient is taken apart as usual.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, fx
from torch.autograd.forward_ad import unpack_dual

from ktir.frontend.capture.flex import spelling_out_flex_attention
from ktir.frontend.torch_private import (
    FunctionalTensor,
    OpOverload,
    below_autograd,
    decomposed_by,
    decomposition_of,
    pytree,
    schema_of,
)

aten = torch.ops.aten

_WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.scaled_dot_product_attention.default,
    aten.rms_norm.default,
    aten.gru.input,
    aten.lstm.input,
    aten.rnn_relu.input,
    aten.rnn_tanh.input,
)
_LIBRARY = torch.library.Library("ktir_whole", "DEF")
_IS_TRACING = ContextVar("is_tracing", default=False)


class _Composite:
    def __init__(self, op: OpOverload) -> None:
        self.op, self._parts = op, decomposition_of(op)
        name, schema = op.overloadpacket.__name__, str(schema_of(op))
        _LIBRARY.define(name + schema[schema.index("(") :], tags=op.tags)
        self.twin = getattr(torch.ops.ktir_whole, name).default
        _LIBRARY.impl(name, self._differentiable, "Autograd")
        _LIBRARY.impl(name, op, "CPU")
        torch.library.register_fake(self.twin, op, lib=_LIBRARY)

    def traced(self, *args: object, **kwargs: object) -> object:
        """A tensor subclass, or a transform of `torch.func`, has rules only for the parts."""
        is_plain = all(type(x) is FunctionalTensor for x in _tensors(args, kwargs))
        return (self.twin if is_plain and _IS_TRACING.get() else self._parts)(*args, **kwargs)

    def _differentiable(self, *args: object, **kwargs: object) -> object:
        tensors = _tensors(args, kwargs)
        if (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or any(
            unpack_dual(x).tangent is not None for x in tensors
        ):
            return self._parts(*args, **kwargs)
        with below_autograd():
            return self.twin(*args, **kwargs)


def _tensors(*trees: object) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(trees) if isinstance(x, Tensor)]


_COMPOSITES = list(map(_Composite, _WHOLE))


@contextmanager
def kept_whole() -> Iterator[None]:
    """Puts the twins into the graphs that this thread traces."""
    with ExitStack() as stack:
        stack.callback(_IS_TRACING.reset, _IS_TRACING.set(True))
        stack.enter_context(spelling_out_flex_attention())
        for each in _COMPOSITES:
            stack.enter_context(decomposed_by(each.op, each.traced))
        yield


def restore_composites(module: fx.GraphModule) -> None:
    """Puts each op back in the place of its twin."""
    for inner in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for each in _COMPOSITES:
            for node in inner.graph.find_nodes(op="call_function", target=each.twin):
                with inner.graph.inserting_before(node):
                    whole = inner.graph.call_function(each.op, node.args, node.kwargs)
                node.replace_all_uses_with(whole, propagate_meta=True)
                inner.graph.erase_node(node)
        inner.recompile()
