"""Runs a module's host functions with PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir

from ktir.dialect.aten import Call, Slot, TorchDevice, leaves, read_function, substitute
from ktir.dialect.bindings import functions
from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.frontend.internals import OpOverload
from ktir.frontend.tensors import TORCH_DTYPES, to_numpy, to_torch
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
    schema = found._schema
    gives_tensors = schema.returns and all("Tensor" in str(r.type) for r in schema.returns)
    reaches_out = schema.name in _UNSAFE or namespace.lstrip("_").startswith(("c10d", "profiler"))
    if schema.is_mutable or reaches_out or not gives_tensors:
        raise Error(f"{name} does more than compute tensors, so a host function may not call it")
    return found


class _Step:
    def __init__(self, call: Call) -> None:
        self.operator = operator_named(call.name)
        self.args = substitute(call.args, TorchDevice, lambda _: torch.device("cpu"))
        self.results = call.results
        self.finishes: list[Slot] = []
        self.description = f"{call.name} at {source_of(call.location)}"
        parameters = self.operator._schema.arguments
        if len(parameters) != len(self.args):
            raise Error(
                f"{self.description} needs {len(parameters)} operands, not {len(self.args)}"
            )
        self.keywords = [parameter.name for parameter in parameters if parameter.kwarg_only]

    def run(self, args: tuple[Any, ...]) -> list[torch.Tensor | None]:
        count = len(args) - len(self.keywords)
        try:
            keywords = dict(zip(self.keywords, args[count:], strict=True))
            given = self.operator(*args[:count], **keywords)
            tensors = [given] if isinstance(given, torch.Tensor) else given
            return [_conformed(*pair) for pair in zip(self.results, tensors, strict=True)]
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise Error(f"{self.description} failed on the host: {error}") from None


def _conformed(slot: Slot | None, tensor: torch.Tensor) -> torch.Tensor | None:
    if slot is None:
        return None
    if 0 in slot.shape:  # PyTorch's kernels and its tracer disagree about unused results
        return torch.empty(slot.shape, dtype=TORCH_DTYPES[slot.dtype])
    if tensor.shape != slot.shape:
        raise ValueError(f"it gave shape {list(tensor.shape)}, not {list(slot.shape)}")
    return tensor.to(TORCH_DTYPES[slot.dtype])


class HostFunction:
    def __init__(self, op: ir.Operation) -> None:
        self.arguments, calls, self.results = read_function(op)
        self.steps = [_Step(call) for call in calls]
        # Values are dropped after their last use, or a model's weights would all be held wide.
        last = {slot: step for step in self.steps for slot in leaves(step.args, Slot)}
        for slot in last.keys() - set(self.results):
            last[slot].finishes.append(slot)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        values: dict[Any, Any] = dict(zip(self.arguments, map(to_torch, arrays), strict=True))
        given = {tensor.untyped_storage().data_ptr() for tensor in values.values()}

        def value(slot: Slot) -> Any:
            return values[slot] if slot.literal is None else to_torch(slot.literal.copy())

        for step in self.steps:
            results = step.run(substitute(step.args, Slot, value))
            values.update(zip(step.results, results, strict=True))
            for slot in step.finishes:
                values.pop(slot, None)
        # A view of an argument would change under the program's own writes to that argument.
        return [
            to_numpy(x.clone() if x.untyped_storage().data_ptr() in given else x.contiguous())
            for x in map(value, self.results)
        ]


class Evaluator:
    """A `HostCall` for the functions of a module that have a `ktir.kind`.

    It is built inside `mlir_context()`, and can be called outside it.
    """

    def __init__(self, module: ir.Operation) -> None:
        self._functions = {
            name: HostFunction(op)
            for name, op in functions(module).items()
            if "ktir.kind" in op.attributes
        }

    def __call__(self, name: str, arguments: Sequence[Array]) -> Sequence[Array]:
        function = self._functions.get(name)
        if function is None or len(arguments) != len(function.arguments):
            raise Error(f"there is no host function @{name} of {len(arguments)} arguments")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(arguments)
