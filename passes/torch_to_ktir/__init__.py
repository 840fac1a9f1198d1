"""The `torch-to-ktir` pass. Its rules are in `rules/`, one file for each family of ops.

`lowering.py` sends each ATen op to the host, or to the rule that `table.py` has for it. A rule
computes with the tensors of `tensor.py`, whose arithmetic records steps (`values.py`) in a
`Builder`. At the end, `emit.py` builds IR for the steps that the results need.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from ktir.dialect.aten import AtenFunction, read_function
from ktir.dialect.bindings import OpError, attribute_of, body
from ktir.dialect.layers import build_function, finish_function, layers_of
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of, options_of, set_model_macs, target_of
from ktir.errors import UnsupportedError
from ktir.passes.framework.base import Pass
from ktir.passes.torch_to_ktir import rules
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import is_integral
from ktir.passes.torch_to_ktir.emit import Emitter, live_steps
from ktir.passes.torch_to_ktir.heads import heads_of
from ktir.passes.torch_to_ktir.layers import StateOutOfTurn
from ktir.passes.torch_to_ktir.lowering import Lowering
from ktir.passes.torch_to_ktir.quantize import check_exclusions
from ktir.passes.torch_to_ktir.state import write_back
from ktir.passes.torch_to_ktir.values import Host, HostWork, Invocation, Origin, Ready, Work

__all__ = ["TorchToKtir", "rules"]


@dataclass(frozen=True)
class TorchToKtir(Pass):
    """Lower ATen ops to device ops, with views folded into their indexing maps.

    Before:  linear(x, weight, bias)
    After:   uploads, a batchmatmul that reads weight[n, k], an add, and a download
    Leaves to the host: ops of weights alone, arithmetic on indices, and ops with no rule.
    """

    name = "torch-to-ktir"
    accepts = ("torch",)
    produces = "graph"

    def run(self, module: ir.Operation) -> None:
        try:
            self._convert(module, in_turn=True)
        # This is raised before the module changes, so the pass can start again.
        except StateOutOfTurn:
            self._convert(module, in_turn=False)

    def _convert(self, module: ir.Operation, in_turn: bool) -> None:
        main, options = main_of(module), options_of(module)
        function = read_function(main)
        mutates = _mutations(main, function)
        arguments = _arguments(main, function, mutates)
        check_exclusions(function, options)
        builder = Builder(options, target_of(module), main.location)
        if options.quantize == "int4":
            builder.heads = heads_of(function, options.cards)
        pairs = zip(function.results, mutates, strict=True)
        mutated = {slot: function.arguments[n] for slot, n in pairs if n is not None}
        lowering = Lowering(builder, function, mutated, in_turn)
        for slot, argument in zip(function.arguments, arguments, strict=True):
            lowering.bind(slot, argument)
        for call in function.calls:
            lowering.lower(call)

        results, writes = [], []
        for slot, target in zip(function.results, mutates, strict=True):
            tensor = lowering.tensor(slot)
            builder.origin = getattr(tensor.view.buffer, "origin", Origin("", main.location))
            if target is None:
                results.append(lowering.result(tensor))
            elif 0 not in slot.shape and tensor.host is not arguments[target]:
                writes.append(write_back(tensor, arguments[target]))
        # Rows may be listed by a counter that is itself about to be overwritten.
        writes.sort(key=lambda write: write.rows is None)
        roots: list[object] = [*results, *(x for each in writes for x in (each.source, each.rows))]
        roots += builder.checks
        roots += (x for x in builder.steps if isinstance(x, Invocation) and x.layer.writes)
        steps, live = live_steps(builder.steps, roots)
        if options.strict:
            _refuse_breaks(steps)

        for layer in layers_of(module).values():
            layer.erase()
        with main.location:
            with ir.InsertionPoint(main):
                types = list(body(main).arguments.types)
                lowered = build_function("main", types, arg_attrs=main.attributes.get("arg_attrs"))
            given = zip(arguments, body(lowered).arguments, strict=True)
            emitter = Emitter(module, dict(given), builder.choices)
            with ir.InsertionPoint(body(lowered)):
                emitter.emit(steps, live, roots)
                values = [emitter.value(result) for result in results]
                emitter.write_back(writes)
            finish_function(lowered, values)
        main.erase()
        set_model_macs(module, lowering.macs - builder.hidden_macs)


def _fields(main: ir.Operation, name: str, count: int) -> Sequence[dict[str, Any]]:
    return attribute_of(main, name) or [{}] * count


def _mutations(main: ir.Operation, function: AtenFunction) -> list[int | None]:
    """Lists for each result the position of the argument that it replaces, or None."""
    fields = _fields(main, "res_attrs", len(function.results))
    targets = [attributes.get("ktir.mutates") for attributes in fields]
    types = {n: (slot.shape, slot.dtype) for n, slot in enumerate(function.arguments)}
    for slot, target in zip(function.results, targets, strict=True):
        if target is not None and (
            type(target) is not int or types.pop(target, None) != (slot.shape, slot.dtype)
        ):
            raise OpError(main, f"expects ktir.mutates = {target} once, on that argument's type")
    return targets


def _arguments(main: ir.Operation, function: AtenFunction, mutates: list[int | None]) -> list[Host]:
    hosts = []
    for position, fields in enumerate(_fields(main, "arg_attrs", len(function.arguments))):
        slot, kind = function.arguments[position], fields.get("ktir.kind", "input")
        if kind not in ("input", "weight", "buffer") or (kind == "weight" and position in mutates):
            raise OpError(main, f"expects argument {position} to be an input, weight or buffer")
        varying = Ready.PREP if is_integral(slot.dtype) else Ready.DATA
        ready = Ready.LOAD if kind == "weight" else varying
        host = Host(slot.shape, slot.dtype, ready=ready, kind=kind, mutated=position in mutates)
        host.learned = not is_integral(slot.dtype) and sum(size > 1 for size in slot.shape) > 1
        hosts.append(host)
    return hosts


def _refuse_breaks(steps: Sequence[Work]) -> None:
    lines = dict.fromkeys(
        f"  {step.origin.name} at {source_of(step.origin.location)}: {step.reason}"
        for step in steps
        if isinstance(step, HostWork) and step.reason
    )
    if lines:
        advice = "Rewrite them, or compile with strict=False to run them on the host."
        raise UnsupportedError("\n".join(["these ops cannot run on the device:", *lines, advice]))
