"""Runs a module's host functions with PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch_mlir import ir

from ktir.dialect.aten import (
    AtenFunction,
    Call,
    Slot,
    TorchDevice,
    leaves,
    read_function,
    substitute,
)
from ktir.dialect.interface import host_functions
from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.frontend import group_operators as group_operators
from ktir.frontend import operators as operators  # host functions may call these
from ktir.frontend.tensors import TORCH_DTYPES, to_numpy, to_torch
from ktir.frontend.torch_private import OpOverload, pytree, schema_of
from ktir.machine.formats import Array
from ktir.support.memo import memoized

# These take and give tensors like any other op, but reach outside them.
_UNSAFE = {"aten::from_file", "aten::_print", "aten::save", "aten::set", "aten::_reshape_alias"}


@memoized
def operator_named(name: str) -> OpOverload:
    """The operator for a name such as `aten.add.Tensor`, if it only computes tensors."""
    namespace, stem, overload = (*name.split("."), "default", "")[:3]
    found = getattr(getattr(getattr(torch.ops, namespace, None), stem, None), overload, None)
    if not isinstance(found, OpOverload):
        raise Error(f"{name} is not an operator that PyTorch knows; import what defines it")
    schema = schema_of(found)
    writes_copies = schema.is_mutable and namespace not in ("aten", "prims")
    gives = schema.returns or writes_copies
    gives_tensors = gives and all("Tensor" in str(r.type) for r in schema.returns)
    reaches_out = schema.name in _UNSAFE or namespace.lstrip("_").startswith(("c10d", "profiler"))
    if schema.is_mutable != writes_copies or reaches_out or not gives_tensors:
        raise Error(f"{name} does more than compute tensors, so a host function may not call it")
    return found


_REINTERPRETING = (torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default)
"""Ops that need adjacent elements, although the IR does not say how a tensor lies in memory."""

Tensors = Sequence[torch.Tensor]
Body = Callable[[Tensors], Tensors]


def _cond(if_true: Body, if_false: Body, test: torch.Tensor, operands: Tensors) -> Tensors:
    return (if_true if test else if_false)(operands)


def _while_loop(goes_on: Body, step: Body, carried: Tensors, closed: Tensors) -> Tensors:
    while goes_on([*carried, *closed])[0]:
        carried = step([*carried, *closed])
    return carried


def _scan(step: Body, carried: Tensors, xs: Tensors, closed: Tensors) -> Tensors:
    count, rows = len(carried), []
    for row in zip(*xs, strict=True):
        given = step([*carried, *row, *closed])
        carried = given[:count]
        rows.append(given[count:])
    return [*carried, *map(torch.stack, zip(*rows, strict=True))]


_CONTROL_FLOW: dict[str, Callable[..., Tensors]] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while_loop,
    "higher_order.scan": _scan,
}


def _caller(operator: OpOverload) -> Callable[..., Tensors]:
    """Wraps an op to take every argument by position, and to write to copies that it returns."""
    parameters = schema_of(operator).arguments
    keywords = [parameter.name for parameter in parameters if parameter.kwarg_only]
    count = len(parameters) - len(keywords)
    written = [
        n for n, each in enumerate(parameters) if each.alias_info and each.alias_info.is_write
    ]

    def call(*given: Any) -> Tensors:
        args = list(given)
        for n in written:
            args[n] = pytree.tree_map_only(torch.Tensor, torch.clone, args[n])
        if operator in _REINTERPRETING:
            args[0] = args[0].clone(memory_format=torch.contiguous_format)
        results = operator(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        if written:
            results = pytree.tree_leaves([results, *(args[n] for n in written)])
            return [x for x in results if x is not None]
        return [results] if isinstance(results, torch.Tensor) else results

    return call


class _Step:
    def __init__(self, call: Call) -> None:
        self.args = substitute(call.args, TorchDevice, lambda _: torch.device("cpu"))
        self.results = call.results
        self.finishes: list[Slot] = []
        self.description = f"{call.name} at {source_of(call.location)}"
        self._call: Callable[..., Tensors]
        if call.bodies:
            self._call = partial(_CONTROL_FLOW[call.name], *map(_Steps, call.bodies))
            return
        operator = operator_named(call.name)
        if (count := len(schema_of(operator).arguments)) != len(self.args):
            raise Error(f"{self.description} needs {count} operands, not {len(self.args)}")
        self._call = _caller(operator)

    def run(self, args: tuple[object, ...]) -> dict[Slot, torch.Tensor]:
        try:
            pairs = zip(self.results, self._call(*args), strict=True)
            return {slot: _conformed(slot, tensor) for slot, tensor in pairs if slot}
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise Error(f"{self.description} failed on the host: {error}") from None


def _conformed(slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    if 0 in slot.shape:  # PyTorch's kernels and its tracer disagree about unused results
        return torch.empty(slot.shape, dtype=TORCH_DTYPES[slot.dtype])
    if tensor.shape != slot.shape:
        raise ValueError(f"it gave shape {list(tensor.shape)}, not {list(slot.shape)}")
    return tensor.to(TORCH_DTYPES[slot.dtype])


class _Steps:
    def __init__(self, function: AtenFunction) -> None:
        self.arguments, calls, self.results, _ = function
        self.steps = [_Step(call) for call in calls]
        # Values are dropped after their last use, or a model's weights would all be held wide.
        last = {slot: step for step in self.steps for slot in leaves(step.args, Slot)}
        for slot in last.keys() - set(self.results):
            last[slot].finishes.append(slot)

    def __call__(self, tensors: Tensors) -> Tensors:
        values = dict(zip(self.arguments, tensors, strict=True))

        def value(slot: Slot) -> torch.Tensor:
            return values[slot] if slot.literal is None else to_torch(slot.literal.copy())

        for step in self.steps:
            values.update(step.run(substitute(step.args, Slot, value)))
            for slot in step.finishes:
                values.pop(slot, None)
        return list(map(value, self.results))


class HostFunction:
    def __init__(self, op: ir.Operation) -> None:
        self._steps = _Steps(read_function(op))
        self.arguments = self._steps.arguments

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        tensors = list(map(to_torch, arrays))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        # A view of an argument would change under the program's own writes to that argument.
        return [
            to_numpy(x.clone() if x.untyped_storage().data_ptr() in given else x.contiguous())
            for x in self._steps(tensors)
        ]


class Evaluator:
    """A `HostCall` for the functions of a module that have a `ktir.kind`.

    It is built inside `mlir_context()`, and can be called outside it.
    """

    def __init__(self, module: ir.Operation) -> None:
        self._functions = {name: HostFunction(op) for name, op in host_functions(module).items()}

    def __call__(self, name: str, arguments: Sequence[Array]) -> Sequence[Array]:
        function = self._functions.get(name)
        if function is None or len(arguments) != len(function.arguments):
            raise Error(f"there is no host function @{name} of {len(arguments)} arguments")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(arguments)
