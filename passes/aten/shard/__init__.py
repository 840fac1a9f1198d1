"""The `ktir-shard` pass, which turns a whole model into the program that each card runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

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
from ktir.machine.options import MAX_CARDS, Options
from ktir.machine.shards import CARD, Shard
from ktir.passes.aten.shard.card import CardFunction
from ktir.passes.aten.shard.propagation import Indivisible, Sharding, propagate, seeds_of
from ktir.passes.framework.base import Pass
from ktir.passes.torch_to_ktir.placement import is_random

_COLLECTIVES = ("ktir.all_reduce", "ktir.all_gather")


class _Model(NamedTuple):
    function: AtenFunction
    mutates: dict[int, int]
    """For each result that replaces an argument, that argument's position."""
    names: dict[Slot, str]


class ShardModel(Pass):
    """Divide the model among the options' `cards`, starting from the modules in their `tp_plan`.

    Before:  linear(relu(linear(x, up[512, 64])), down[64, 512]), column-wise and then row-wise
    After:   all_reduce(linear(relu(linear(x, up[128, 64])), down[64, 128])), on each of 4 cards
    Leaves alone: a module for one card, and one with collectives, which is one card's already.

    A value stays divided while the ops that read it allow, and is gathered for any other op.
    Each argument that is divided says how in its `ktir.shard`.
    """

    name = "ktir-shard"
    accepts = ("torch",)

    def run(self, module: ir.Operation) -> None:
        options = options_of(module)
        if options.cards == 1:
            return
        function, mutates, _ = model = _read(module)
        if any(call.name in _COLLECTIVES for call in function.calls):
            return
        if not options.tp_plan:
            raise UnsupportedError(f"{options.cards} cards need a tp_plan that divides the model")
        for call in filter(is_random, function.calls):
            where = f"{call.name} at {source_of(call.location)}"
            raise UnsupportedError(f"{where} would draw other random numbers on each card")
        try:
            sharding = _sharding(model, options)
        except Indivisible as error:
            counts = ", ".join(map(str, _workable(model, options)))
            raise UnsupportedError(
                f"{options.cards} cards {error}; the numbers of cards that would work are {counts}"
            ) from None
        _rewrite(main_of(module), function, mutates, sharding, options.cards)


def workable_cards(module: ir.Operation, tp_plan: tuple[tuple[str, str], ...]) -> list[int]:
    """The numbers of cards for which a plan divides a module at the `torch` stage."""
    options = replace(options_of(module), tp_plan=tp_plan)
    return _workable(_read(module), options)


def _workable(model: _Model, options: Options) -> list[int]:
    counts = [1]
    for cards in range(2, MAX_CARDS + 1):
        try:
            _sharding(model, replace(options, cards=cards))
        except Indivisible:
            continue
        counts.append(cards)
    return counts


def _read(module: ir.Operation) -> _Model:
    function = read_function(main := main_of(module))
    stated = enumerate(attribute_of(main, "res_attrs") or ())
    mutates = {n: fields["ktir.mutates"] for n, fields in stated if "ktir.mutates" in fields}
    names = (argument.name for argument in arguments_of(module))
    return _Model(function, mutates, dict(zip(function.arguments, names, strict=True)))


def _sharding(model: _Model, options: Options) -> Sharding:
    function, mutates, names = model
    seeds = seeds_of(function.calls, names, options.tp_plan, options.cards)
    # A generator's plan may leave out its vision tower, which has no cache. Each card runs that.
    if not seeds and (mutates or not options.shares_weights):
        patterns = ", ".join(pattern for pattern, _ in options.tp_plan[:3])
        raise Indivisible(f"have nothing to divide: no linear layer matches tp_plan ({patterns})")
    return propagate(function, mutates, seeds, options.cards)


def _rewrite(
    main: ir.Operation,
    function: AtenFunction,
    mutates: dict[int, int],
    sharding: Sharding,
    cards: int,
) -> None:
    card, shards = CardFunction(cards, main.location), sharding.arguments
    arguments = [card.bind(slot, shards.get(slot)) for slot in function.arguments]
    for number, call in enumerate(function.calls):
        card.add(call, sharding.divisions.get(number))
    results = [
        card.part(slot, shards.get(function.arguments[mutates[n]]) if n in mutates else None)
        for n, slot in enumerate(function.results)
    ]
    stated = attribute_of(main, "arg_attrs") or [{}] * len(arguments)
    fields: list[dict[str, object]] = [
        own | ({"ktir.shard": shards[slot]._asdict()} if slot in shards else {})
        for slot, own in zip(function.arguments, stated, strict=True)
    ]
    if card.uses_number:
        arguments.append(card.number)
        shard = Shard(0, cards, cards)._asdict()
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
