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
from ktir.dialect.interface import Argument, arguments_of
from ktir.dialect.layers import build_function, finish_function
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of, options_of
from ktir.errors import UnsupportedError
from ktir.machine.options import Options
from ktir.machine.shards import CARD, Shard
from ktir.passes.aten.shard.card import CardFunction
from ktir.passes.aten.shard.grid import COLLECTIVES, Axis, Grid
from ktir.passes.aten.shard.propagation import Sharding, propagate
from ktir.passes.aten.shard.seeds import Seed, batch_shards, candidate_seeds, planned_seeds
from ktir.passes.framework.base import Pass
from ktir.passes.torch_to_ktir.placement import is_random


class ShardModel(Pass):
    """Divide the model among the options' `cards`, starting from the modules in their `tp_plan`.

    Before:  linear(relu(linear(x, up[512, 64])), down[64, 512]), column-wise and then row-wise
    After:   all_reduce(linear(relu(linear(x, up[128, 64])), down[64, 128])), on each of 4 cards
    Leaves alone: a module for one card, and one with collectives, which is one card's already.

    A value stays divided while the ops that read it allow, and is gathered for any other op.
    With no `tp_plan`, the pass pairs up the linear layers between which nothing need be gathered.
    With `replicas`, it then divides the batch in the same way, so a sum over it spans the cards.
    Each argument that is divided says how in its `ktir.shard`.
    """

    name = "ktir-shard"
    accepts = ("torch",)

    def run(self, module: ir.Operation) -> None:
        options = options_of(module)
        if options.cards == 1:
            return
        function = read_function(main := main_of(module))
        if any(call.name in COLLECTIVES for call in function.calls):
            return
        for call in filter(is_random, function.calls):
            where = f"{call.name} at {source_of(call.location)}"
            raise UnsupportedError(f"{where} would draw other random numbers on each card")
        stated = enumerate(attribute_of(main, "res_attrs") or ())
        mutates = {n: fields["ktir.mutates"] for n, fields in stated if "ktir.mutates" in fields}
        arguments, team = arguments_of(module), options.cards // options.replicas
        axes, shards = [], dict[int, Shard]()
        if team > 1:
            axes.append(Axis(team, options.replicas))
            seeds = _seeds(function, arguments, options, bool(mutates))
            sharding = propagate(function, mutates, seeds, team, {})
            function, shards = _divided(function, main, mutates, sharding, axes[-1])
        if options.replicas > 1:
            axes.append(Axis(options.replicas, 1))
            pairs = zip(function.arguments, arguments, strict=True)
            batch = batch_shards([x for x, each in pairs if each.kind == "input"], options.replicas)
            sharding = propagate(function, mutates, {}, options.replicas, batch)
            # Then a card picks its rows itself, and pads them with a row that the model can take.
            if team > 1 or any(each.is_padded for each in batch.values()):
                sharding.arguments.clear()
            function, of_batch = _divided(function, main, mutates, sharding, axes[-1])
            shards |= of_batch
        _rewrite(main, function, Grid(axes, function.calls, main.location), shards, options.cards)


def _seeds(
    function: AtenFunction, arguments: Sequence[Argument], options: Options, has_state: bool
) -> dict[int, Seed]:
    named = list(zip(function.arguments, arguments, strict=True))
    cards = options.cards // options.replicas
    if not options.tp_plan:
        weights = {slot: each.name for slot, each in named if each.kind != "input"}
        return candidate_seeds(function.calls, weights, cards)
    names = {slot: each.name for slot, each in named}
    seeds = planned_seeds(function.calls, names, options.tp_plan, cards)
    # A generator's plan may leave out its vision tower, which has no cache.
    if not seeds and (has_state or not options.shares_weights):
        patterns = ", ".join(pattern for pattern, _ in options.tp_plan[:3])
        raise UnsupportedError(
            f"{cards} cards have nothing to divide: no linear layer matches tp_plan ({patterns})"
        )
    return seeds


def _divided(
    function: AtenFunction,
    main: ir.Operation,
    mutates: dict[int, int],
    sharding: Sharding,
    axis: Axis,
) -> tuple[AtenFunction, dict[int, Shard]]:
    """Gives one card's function, and the shards of its arguments by their positions."""
    card, shards = CardFunction(axis, main.location), sharding.arguments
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
    by_position = {n: shards[slot] for n, slot in enumerate(function.arguments) if slot in shards}
    return AtenFunction(arguments, card.calls, results), by_position


def _rewrite(
    main: ir.Operation, function: AtenFunction, card: Grid, shards: dict[int, Shard], cards: int
) -> None:
    arguments, results = list(function.arguments), function.results
    stated = attribute_of(main, "arg_attrs") or [{}] * len(arguments)
    fields: list[dict[str, object]] = [
        own | ({"ktir.shard": shards[n].fields()} if n in shards else {})
        for n, own in enumerate(stated)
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
