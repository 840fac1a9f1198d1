"""The results of an op on meta tensors, worked out once for all the calls that are alike.

PyTorch's meta kernels are mostly Python, and take far longer than building their results anew.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ktir.frontend.fx_passes.functional import storages
from ktir.frontend.torch_private import FakeTensorMode, OpOverload, pytree

_MOST_KNOWN = 1 << 12
_LAID_OUT_BY_DEVICE = ("attention", "conv", "native_layer_norm", "native_batch_norm")
"""The CPU's kernels for these give other strides or dtypes than the meta device's do."""


class _Result(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    base: int | None
    """The operand that it is a view of, if it is one."""
    is_operand: bool

    def built(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.base is None:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        base = tensors[self.base]
        return base if self.is_operand else base.as_strided(self.shape, self.strides, self.offset)


_KNOWN: dict[Hashable, _Result | list[_Result]] = {}


def results_of(
    op: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    tensors: Sequence[Tensor],
    key: Hashable,
) -> object:
    """`tensors` are those among the arguments, and `key` says all about these but their values."""
    key = op, key, torch.get_default_dtype()
    if (known := _KNOWN.get(key)) is None:
        result = _run(op, args, kwargs, tensors)
        if (known := _described(result, tensors)) is None:
            return result
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        _KNOWN[key] = known
    return known.built(tensors) if isinstance(known, _Result) else [x.built(tensors) for x in known]


def _run(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], tensors: Sequence[Tensor]
) -> object:
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is torch.ops.aten.resize_:
        raise NotImplementedError(f"{op} changes the shape of a tensor")
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        kwargs = {**kwargs, "device": torch.device("meta")}
    if op.namespace != "aten" or not any(word in op.__name__ for word in _LAID_OUT_BY_DEVICE):
        return op(*args, **kwargs)

    def on(device: str, x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    with FakeTensorMode():
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: on("cpu", x), (args, kwargs))
        result = op(*args, **kwargs)
    return pytree.tree_map_only(Tensor, lambda x: on("meta", x), result)


def _described(result: object, tensors: Sequence[Tensor]) -> _Result | list[_Result] | None:
    """Describes an op's results, or gives None if they could not be rebuilt from a description."""
    results = result if isinstance(result, list | tuple) else [result]
    bases = {storage: n for n, x in reversed(list(enumerate(tensors))) for storage in storages(x)}
    if len(bases) < len(set(map(id, tensors))) or any(x.is_complex() for x in tensors):
        return None  # a key says neither which operands overlap, nor which are conjugates
    described, fresh = [], set[int]()
    for x in results:
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_complex():
            return None
        (storage,) = storages(x)
        base = bases.get(storage)
        if (
            (storage in fresh or x.storage_offset())
            if base is None
            else x.dtype != tensors[base].dtype
        ):
            return None
        fresh.add(storage)
        is_operand = base is not None and x is tensors[base]
        described.append(
            _Result(x.shape, x.stride(), int(x.storage_offset()), x.dtype, base, is_operand)
        )
    return described if results is result else described[0]
