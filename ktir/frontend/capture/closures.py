"""The tensors that a model reaches without owning them, such as those a function closes over."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ktir.frontend.capture.recording import as_traced, is_real, traced_nodes, untraced
from ktir.frontend.tensors import cast_dtype
from ktir.frontend.torch_private import (
    FakeTensor,
    pytree,
)

_IN_PLACE = re.compile(
    r"[a-z_]*[a-z]_(\.\w+)?|__(setitem|i(add|sub|mul|\w+div|mod|pow|and|x?or))__"
)
_READS = re.compile(r"item|tolist|numpy|equal|allclose|__(array|bool|int|float|index|contains)__")


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_folded(value: object) -> bool:
    """The tracer works out a result of one element, if it knows the operands."""
    return isinstance(value, FakeTensor) and value.constant is not None


def _parts(value: Any) -> list[Any]:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return [x for item in value for x in _parts(item)] if type(value) in (list, tuple) else [value]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts a tensor as `tensor.to(dtype)` does, but keeps its strides even if they leave gaps."""
    if (cast := tensor.to(dtype)).stride() == tensor.stride() or not tensor.numel():
        return cast
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1], [1]).to(dtype).as_strided(tensor.shape, tensor.stride())


class ClosedOver(TorchFunctionMode):
    """Notes each such tensor, and with a `dtype` has the trace see a cast of it instead.

    Export keeps only the `.data` of one, which shows no later change. It also carries out some ops
    on them for real: what those write is put back, and what Python reads is noted.
    """

    def __init__(
        self, dtype: torch.dtype | None, twins: Mapping[torch.Tensor, torch.Tensor]
    ) -> None:
        """`twins` are the stand-ins that a module's own tensors already have."""
        self._dtype = dtype
        self._stand_ins = {id(tensor): twin for tensor, twin in twins.items()}
        self._originals = {_place(twin): tensor for tensor, twin in twins.items()}
        self._twins = set(self._originals)
        self._seen: list[torch.Tensor] = []
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._sources: dict[torch.Tensor, list[torch.Tensor]] = {}
        self.read: set[torch.Tensor] = set()
        """The model's tensors whose values the trace may have baked in."""
        self.written: list[tuple[int, torch.Tensor]] = []
        """Each write to a tensor of the model, with the length of the graph before that write."""
        self.viewed: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The model's tensors that may have views, each with a tensor in the views' storage."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        call = args, kwargs or {}
        # Dynamo, which reads the branches of `torch.cond`, would trace into this mode too.
        if torch.compiler.is_dynamo_compiling():
            return func(*call[0], **call[1])
        given = [part for each in (*args, *call[1].values()) for part in _parts(each)]
        known = [each for each in given if is_real(each) or _is_folded(each)]
        if not known:
            return func(*call[0], **call[1])
        name, (args, kwargs) = (
            getattr(func, "__name__", ""),
            pytree.tree_map_only(is_real, self._stand_in, call),
        )
        targets = args[:1] if _IN_PLACE.fullmatch(name) else (), kwargs.get("out")
        pytree.tree_map_only(is_real, self._save, targets)
        count = len(traced_nodes())
        result = func(*args, **kwargs)
        if args and is_real(first := args[0]) and any(map(torch.is_tensor, _parts(result))):
            self.viewed += [(self.original(first), x) for x in (first, as_traced(first))]
        if _READS.fullmatch(name):
            self._note_reads([*known])
        elif added := list(islice(reversed(traced_nodes()), len(traced_nodes()) - count)):
            # In `x[n:]` or `torch.ones(n)`, an operand becomes a number and misses the graph.
            operands = {operand for node in added for operand in node.all_input_nodes} - {*added}
            reached = len(operands) + sum(node.op == "get_attr" for node in added)
            is_read = any(node.target is torch.ops.aten.item.default for node in added)
            if is_read or reached < len(
                {id(each) for each in given if isinstance(each, torch.Tensor)}
            ):
                self._note_reads([x for x in known if x.numel() == 1 or not x.is_floating_point()])
        for each in _parts(result):
            if is_real(each) or _is_folded(each):
                self._sources.setdefault(each, []).extend(known)
        return result

    def _note_reads(self, tensors: list[torch.Tensor]) -> None:
        while tensors:
            self.read.add(tensor := tensors.pop())
            tensors += self._sources.pop(tensor, [])

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        with untraced():
            while self._saved:
                _, (tensor, values) = self._saved.popitem()
                tensor.data.copy_(values)

    def _save(self, tensor: torch.Tensor) -> None:
        self.written.append((len(traced_nodes()), tensor))
        if id(tensor) not in self._saved:
            with untraced():
                self._saved[id(tensor)] = tensor, tensor.detach().clone()

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._stand_ins:
            with untraced():
                # A scalar does not change the dtype of what it meets, so it keeps its precision.
                cast = _cast(tensor, cast_dtype(tensor, self._dtype if tensor.ndim else None))
                self._originals.setdefault(_place(cast), tensor)
            self._stand_ins[id(tensor)] = self._stand_ins[id(cast)] = cast
            self._seen.append(tensor)
        return self._stand_ins[id(tensor)]

    def original(self, constant: torch.Tensor) -> torch.Tensor:
        """The model's own tensor for a constant of the export."""
        if not is_real(constant):
            return constant
        found = self._originals.get(place := _place(constant), constant)
        is_cast = place in self._twins or cast_dtype(found, self._dtype) == constant.dtype
        return found if is_cast else constant
