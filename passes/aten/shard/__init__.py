"""The `ktir-shard` pass, which turns a whole model into the program that each card runs."""

from collections.abc import Sequence

from torch_mlir import ir

from ktir.dialect.aten import (
    AtenFunction,
    Call,
    Operands,
    Slot,
    build_call,
    read_function,
    read_literal,
    substitute,
)
from ktir.dialect.attributes import host_type
from ktir.dialect.bindings import attribute_of, body, children
from ktir.dialect.interface import arguments_of
from ktir.dialect.layers import build_function, finish_function
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of, options_of
from ktir.errors import UnsupportedError
from ktir.machine.shards import CARD, Shard
from ktir.passes.aten.shard.card import CardFunction
from ktir.passes.aten.shard.propagation import Sharding, propagate
from ktir.passes.aten.shard.seeds import candidate_seeds, planned_seeds
from ktir.passes.framework.base import Pass
from ktir.passes.torch_to_ktir.placement import is_random

_COLLECTIVES = ("ktir.all_reduce", "ktir.all_gather")


class ShardModel(Pass):
    """Divide the model among the options' `cards`, starting from the modules in their `tp_plan`.

    Before:  linear(relu(linear(x, up[512, 64])), down[64, 512]), column-wise and then row-wise
    After:   all_reduce(linear(relu(linear(x, up[128, 64])), down[64, 128])), on each of 4 cards
    Leaves alone: a module for one card, and one with collectives, which is one card's already.

    A value stays divided while the ops that read it allow, and is gathered for any other op.
    With no `tp_plan`, the pass pairs up the linear layers between which nothing need be gathered.
    Each argument that is divided says how in its `ktir.shard`.
    """

    name = "ktir-shard"
    accepts = ("torch",)

    def run(self, module: ir.Operation) -> None:
        options = options_of(module)
        if options.cards == 1:
            return
        function = read_function(main := main_of(module))
        if any(call.name in _COLLECTIVES for call in function.calls):
            return
        for call in filter(is_random, function.calls):
            where = f"{call.name} at {source_of(call.location)}"
            raise UnsupportedError(f"{where} would draw other random numbers on each card")
        stated = enumerate(attribute_of(main, "res_attrs") or ())
        mutates = {n: fields["ktir.mutates"] for n, fields in stated if "ktir.mutates" in fields}
        arguments = dict(zip(function.arguments, arguments_of(module), strict=True))
        if options.tp_plan:
            names = {slot: each.name for slot, each in arguments.items()}
            seeds = planned_seeds(function.calls, names, options.tp_plan, options.cards)
            # A generator's plan may leave out its vision tower, which has no cache.
            if not seeds and (mutates or not options.shares_weights):
                patterns = ", ".join(pattern for pattern, _ in options.tp_plan[:3])
                raise UnsupportedError(
                    f"{options.cards} cards have nothing to divide: "
                    f"no linear layer matches tp_plan ({patterns})"
                )
        else:
            weights = {slot: x.name for slot, x in arguments.items() if x.kind != "input"}
            seeds = candidate_seeds(function.calls, weights, options.cards)
        sharding = propagate(function, mutates, seeds, options.cards)
        _rewrite(main, function, mutates, sharding, options.cards)


def _rewrite(
    main: ir.Operation,
    function: AtenFunction,
    mutates: dict[int, int],
    sharding: Sharding,
    cards: int,
) -> None:
    card, shards = CardFunction(cards, main.location), sharding.arguments
    arguments = [card.bind(slot, shards.get(slot)) for slot in function.arguments]
    kinds = [each.kind for each in arguments_of(main.parent)]
    for slot, own, kind in zip(function.arguments, arguments, kinds, strict=True):
        if kind == "weight" and slot in shards:
            card.clean.add(own)
    for number, call in enumerate(function.calls):
        card.add(call, sharding.divisions.get(number))
    results = [
        card.part(slot, shards.get(function.arguments[mutates[n]]) if n in mutates else None)
        for n, slot in enumerate(function.results)
    ]
    stated = attribute_of(main, "arg_attrs") or [{}] * len(arguments)
    fields: list[dict[str, object]] = [
        own | ({"ktir.shard": shards[slot].fields()} if slot in shards else {})
        for slot, own in zip(function.arguments, stated, strict=True)
    ]
    if card.uses_number:
        arguments.append(card.number)
        shard = Shard(0, cards, cards).fields()
        fields.append({"ktir.name": CARD, "ktir.kind": "weight", "ktir.shard": shard})
    with main.location:
        with ir.InsertionPoint(main):
            types = [host_type(slot.shape, slot.dtype) for slot in arguments]
            results_attrs = main.attributes.get("res_attrs")
            built = build_function("main", types, arg_attrs=fields, res_attrs=results_attrs)
        finish_function(built, _fill(built, main, arguments, card.calls, results))
    main.erase()


def _fill(
    built: ir.Operation,
    main: ir.Operation,
    arguments: Sequence[Slot],
    calls: Sequence[Call],
    results: Sequence[Slot],
) -> list[ir.Value]:
    values: dict[Slot | None, ir.Value] = dict(zip(arguments, body(built).arguments, strict=True))
    literals = {
        (op.result.type, read_literal(op).tobytes()): op
        for op in children(main)
        if op.name == "torch.vtensor.literal"
    }

    def value(slot: Slot) -> ir.Value:
        if slot not in values and slot.literal is not None:
            literal = literals[host_type(slot.shape, slot.dtype), slot.literal.tobytes()]
            values[slot] = literal.clone().result
        return values[slot]

    with ir.InsertionPoint(body(built)):
        operand = Operands()
        for call in calls:
            operands = [operand(arg) for arg in substitute(call.args, Slot, value)]
            values.update(zip(call.results, build_call(call, operands), strict=True))
        return [value(slot) for slot in results]
