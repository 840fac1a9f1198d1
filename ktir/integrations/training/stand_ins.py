"""Running a model, forward and backward, on the tracer's tensors in place of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from ktir.errors import UnsupportedError
from ktir.frontend.python_state.snapshot import Snapshot, same
from ktir.frontend.torch_private import pytree
from ktir.integrations.training.plain_ops import batch_norm

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


@contextmanager
def standing_in(
    snapshot: Snapshot, own: Mapping[str, Tensor], stand_ins: Mapping[str, Tensor]
) -> Iterator[None]:
    """Wherever a tensor is held, as by a loss's closure. The model's other changes remain."""
    # A recurrent layer makes these again whenever it finds other weights.
    derived = [
        (each, {k: x for k, x in vars(each).items() if k.startswith("_flat_weight")})
        for each in snapshot.objects
        if isinstance(each, nn.RNNBase)
    ]
    originals = {id(stand_ins[name]): x for name, x in own.items()}
    _substitute(snapshot, {id(x): stand_ins[name] for name, x in own.items()})
    try:
        yield
    finally:
        for layer, attributes in derived:
            vars(layer).update(attributes)
        _substitute(snapshot, originals)


def _substitute(snapshot: Snapshot, values: Mapping[int, Tensor]) -> None:
    for watched in snapshot.watched:
        old = watched.holder.read()
        if not same(old, new := [values.get(id(each), each) for each in old]):
            watched.holder.write(new)


class Watch(TorchFunctionMode):
    """Intercepts the calls that a trace would miss, or could not differentiate."""

    def __init__(self, spells_out: bool) -> None:
        """With `spells_out`, a batch norm becomes the sums that it is made of."""
        self._spells_out, self._has_hooks = spells_out, False
        self._lookups = set[object]()
        """The autograd nodes whose gradients are sparse in PyTorch, and dense here."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func == _SET_DATA:
            raise UnsupportedError("an assignment to .data cannot be traced, but copy_ can")
        if func is torch.ops.ktir.routed_product.default:  # which has no gradient
            return torch.bmm(*args[:2])
        if func is F.scaled_dot_product_attention and args and args[0].is_meta:
            return _attention_as_on_cpu(args, kwargs or {})
        if func is F.batch_norm and self._spells_out:
            func = batch_norm
        if func in (F.embedding, F.embedding_bag) and kwargs and kwargs.get("sparse"):
            dense: dict[str, Any] = {**kwargs, "sparse": False}
            self._lookups.add((rows := func(*args, **dense)).grad_fn)
            return rows
        self._has_hooks |= func is Tensor.register_hook
        return func(*args, **kwargs or {})

    def shows_gradients(self, loss: Tensor) -> bool:
        """Whether the backward pass runs the user's code, which may not be linear in them."""
        return self._has_hooks or any(isinstance(x, BackwardCFunction) for x in nodes_of(loss))

    def sparse(self, loss: Tensor, tensors: Mapping[str, Tensor]) -> set[str]:
        """Names those that only sparse lookups read. A tied table has a dense gradient."""
        sparse, dense = set[int](), set[int]()
        for node in nodes_of(loss):
            leaves = (getattr(each, "variable", None) for each, _ in node.next_functions)
            (sparse if node in self._lookups else dense).update(map(id, leaves))
        return {name for name, x in tensors.items() if id(x) in sparse and id(x) not in dense}


def nodes_of(loss: Tensor) -> Iterator[Node]:
    """Yields each node of its autograd graph once."""
    pending, seen = [loss.grad_fn], set[Node]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            yield node


def _attention_as_on_cpu(args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor:
    """Traces attention for a `meta` model as it would be traced on the CPU.

    On `meta`, PyTorch would spell attention out in float32, and the plan would differ from the one
    that the same model gets with its weights.
    """
    given, named = pytree.tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    return F.scaled_dot_product_attention(*given, **named).to("meta")
