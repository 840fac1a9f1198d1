"""Running one op on device tensors: as a program if there is one, and otherwise on the host."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import torch

from ktir.errors import Error, HostOpWarning, warn
from ktir.frontend.capture.precision import matmul_precision
from ktir.frontend.fx_passes.functional import out_of_place, parameters_of
from ktir.frontend.torch_private import (
    OpOverload,
    OpOverloadPacket,
    fresh_dispatch,
    pytree,
    schema_of,
    takes_numbers,
)
from ktir.integrations.device import programs
from ktir.integrations.device.memory import CPU, NAME, count_copy, is_spyre, to_device, to_host
from ktir.integrations.device.prepared import Prepared
from ktir.support.memo import memoized

aten = torch.ops.aten

_COPIES = {aten.fill_, aten.zero_, aten._local_scalar_dense}
"""Ops that only carry a number between the host and the device."""
_INDEXED = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_INDEXED |= {aten._unsafe_index, aten._unsafe_index_put}
"""Ops whose indices may be on the CPU, on any device."""

Operands = list[torch.Tensor | float]

WARNED: set[OpOverloadPacket] = set()


_MOST_CALLS = 256
"""An op remembers this many prepared calls."""


class Kernel:
    """One op. A call that is like an earlier one goes straight to that one's plan."""

    def __init__(self, op: OpOverload) -> None:
        self._op, self._calls = op, dict[Hashable, Prepared | None]()

    @cached_property
    def _pure(self) -> OpOverload | None:
        """The op that gives this one's result as a new tensor, if that is all that it does."""
        op, schema = self._op, schema_of(self._op)
        if torch.Tag.nondeterministic_seeded in op.tags or op.overloadpacket in _COPIES:
            return None
        if not schema.is_mutable:
            return op
        writes = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        is_in_place = _writes_first(op) and len(writes) == len(schema.returns) == 1
        return out_of_place(op) if is_in_place and str(writes[0].type) == "Tensor" else None

    @cached_property
    def _takes_floats(self) -> bool:
        return self._pure in programs.WITH_TENSORS

    def run(self, *args: object, **kwargs: object) -> object:
        if self._pure is not None:
            operands: Operands = []
            floats = self._takes_floats and getattr(args[0], "dtype", None) is torch.float32
            facts = _facts((*args, *kwargs.values()), operands, floats)
            key = facts, *kwargs, torch.get_default_dtype(), matmul_precision()
            if (call := self._calls.get(key)) is None and key not in self._calls:
                if len(self._calls) >= _MOST_CALLS:
                    self._calls.pop(next(iter(self._calls)), None)
                with fresh_dispatch():
                    call = self._calls[key] = self._prepare(args, kwargs, operands)
            if call:
                try:
                    return call(operands)
                except Error:
                    pass  # nothing was written, and the long way gives PyTorch's own error
        with fresh_dispatch():
            return run(self._op, *args, **kwargs)

    def _prepare(
        self, args: Sequence[object], kwargs: dict[str, object], operands: Operands
    ) -> Prepared | None:
        assert self._pure is not None
        _require_one_device(self._op, args, kwargs)
        args = _with_tensors_for_numbers(self._op, args)
        given, options = pytree.tree_map_only(torch.device, _on_host, (args, kwargs))
        form, tensors = programs.form_of(self._pure, given, options)
        is_plain = all(x.numel() and not x.is_neg() and not x.is_complex() for x in tensors)
        on_host = any(x.is_cpu and x.ndim for x in tensors)
        if not tensors or len(tensors) != len(operands) or on_host or not is_plain:
            return None
        try:
            return Prepared(self._pure, form, tensors, schema_of(self._op).is_mutable)
        except Error:
            return None


kernel_of = cache(Kernel)


def _facts(values: Iterable[object], operands: Operands, floats: bool) -> Hashable:
    """Gives all that a prepared call assumes, and adds to `operands` what it does not."""
    facts: list[Hashable] = []
    for x in values:
        if isinstance(x, torch.Tensor):
            operands.append(x)
            facts.append((x.shape, x.stride(), x.dtype, x.device, x.is_neg()))
        elif floats and type(x) is float:
            operands.append(x)
            facts.append(float)
        else:
            facts.append(_facts(x, operands, floats) if type(x) is list else repr(x))
    return tuple(facts)


def run(op: OpOverload, *args: object, **kwargs: object) -> Any:
    """The long way, which serves any call."""
    _require_one_device(op, args, kwargs)
    args = _with_tensors_for_numbers(op, args)
    outs = {p.name: kwargs.pop(p.name) for p in schema_of(op).arguments if p.is_out}
    given, options = pytree.tree_map(_on_host, (args, kwargs))
    try:
        results, reason = _on_device(op, given, options, outs), ""
    except Error as error:
        results, reason = None, str(error)
    if results is None:
        # The host may resize what it is given for `out`. It also raises PyTorch's usual errors.
        spares = pytree.tree_map(lambda out: to_host(out).clone(), outs)
        results = op(*given, **options, **spares), None
        if outs and not schema_of(op).returns:
            results = tuple(spares.values()), None
        if reason or op.overloadpacket is aten._local_scalar_dense:
            for tensor in _tensors((args, kwargs)):
                if not tensor.is_cpu:
                    count_copy("downloaded", tensor)
            for tensor in _tensors(results):
                count_copy("uploaded", tensor)
        if reason and op.overloadpacket not in WARNED:
            WARNED.add(op.overloadpacket)
            message = f"{op.overloadpacket} cannot run on the device: {reason}; it runs on the host"
            warn(message, HostOpWarning)
    return _deliver(op, args, outs, *results)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_host(value: object) -> object:
    if isinstance(value, torch.device) and is_spyre(value):
        return CPU
    return to_host(value) if isinstance(value, torch.Tensor) else value


def _require_one_device(op: OpOverload, args: Sequence[object], kwargs: object) -> None:
    """A CPU tensor with no dims counts as a number, unless the op writes to it."""
    arguments = (args[0], args[2:], kwargs) if op.overloadpacket in _INDEXED else (args, kwargs)
    written = _tensors(arguments)[:1] if op.overloadpacket.__name__.endswith("_") else []
    for tensor in _tensors(arguments):
        is_number = tensor.is_cpu and not tensor.ndim and not any(tensor is x for x in written)
        if tensor.device.type != NAME and not is_number:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{NAME}:0 and {tensor.device}! (when checking the arguments of {op})"
            )


def _with_tensors_for_numbers(op: OpOverload, args: Sequence[object]) -> tuple[object, ...]:
    """A number that PyTorch had wrapped arrives bare, and only some ops would wrap it again."""
    if takes_numbers(op.overloadpacket.__name__):
        return tuple(args)

    def restored(parameter: torch.Argument, value: object) -> object:
        if str(parameter.type) != "Tensor" or not isinstance(value, int | float | complex):
            return value
        dtype = torch.result_type(_tensors(args)[-1], value)
        return torch.tensor(value, dtype=dtype, device=CPU)

    return tuple(map(restored, schema_of(op).arguments, args))


def _on_device(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, object], outs: dict[str, object]
) -> tuple[object, object] | None:
    """The op's results and their layouts, or None if there is nothing to compute."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Error("the device has no random numbers")
    if op.overloadpacket in _COPIES or not any(x.numel() for x in _tensors((args, kwargs))):
        return None
    pure = _without_out(op) if outs else out_of_place(op) if schema_of(op).is_mutable else op
    if pure is None or (_writes_first(op) and isinstance(args[0], list)):
        if outs or _writes_first(op):
            raise Error("it has no lowering")
        pure = op  # such as batch norm, whose program updates the statistics
    results, layouts = programs.run(pure, args, kwargs)
    if op is aten.cat.out:  # FSDP casts gradients as it joins them
        dtype = _tensors(outs)[0].dtype
        if dtype != results.dtype and torch.can_cast(results.dtype, dtype):
            results = programs.run(aten._to_copy.default, [results], {"dtype": dtype})[0]
    if outs and [x.dtype for x in _tensors(results)] != [x.dtype for x in _tensors(outs)]:
        raise Error("its result has another dtype than out")
    if _writes_first(op):
        if results.shape != args[0].shape or not torch.can_cast(results.dtype, args[0].dtype):
            raise Error("its result does not fit its operand")
        args[0].copy_(results)
    return results, layouts


@memoized
def _without_out(op: OpOverload) -> OpOverload | None:
    wanted = [(p.name, str(p.type)) for p in schema_of(op).arguments if not p.is_out]
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((other for other in others if parameters_of(other) == wanted), None)


def _writes_first(op: OpOverload) -> bool:
    first = schema_of(op).arguments[0]
    return bool(first.alias_info and first.alias_info.is_write and not first.is_out)


def _deliver(
    op: OpOverload,
    args: Sequence[object],
    outs: dict[str, object],
    results: object,
    layouts: object,
) -> object:
    """Host results as the op returns them: in new device tensors, or in those that it was given."""
    if outs:
        for out, result in zip(_tensors(outs), _tensors(results), strict=True):
            to_host(out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        returned = tuple(outs.values())[: len(schema_of(op).returns)]
        return returned[0] if len(returned) == 1 else returned or None
    if (
        schema_of(op).arguments
        and _writes_first(op)
        and any(r.alias_info for r in schema_of(op).returns)
    ):
        return args[0]
    likes: Iterator[torch.Tensor] = iter(_tensors(layouts))
    return pytree.tree_map_only(torch.Tensor, lambda x: to_device(x, next(likes, None)), results)
