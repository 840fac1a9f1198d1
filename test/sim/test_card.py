"""Programs that share a card: their weights, their state, and what crosses to the host."""

import copy
import gc

import pytest
import torch
from torch import nn

import ktir
from ktir.runtime.cards import Cards
from ktir.sim.device import Card, Writes


class CountingCard(Card):
    uploaded = downloaded = 0

    def upload(self, array, *args):
        self.uploaded += array.nbytes
        super().upload(array, *args)

    def download(self, *args):
        array = super().download(*args)
        self.downloaded += array.nbytes
        return array


class Stateful(nn.Module):
    """`rows` is written in place, and `total` is computed anew."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(64, 64).half() / 8, requires_grad=False)
        self.register_buffer("rows", torch.zeros(8, 64).half())
        self.register_buffer("total", torch.zeros(8, 64).half())

    def forward(self, x, at):
        self.rows.index_copy_(0, at, x * (self.weight * 2)[:1])
        self.total.copy_(self.total + self.rows)
        return self.total * 2


def call(*rows):
    return torch.full((len(rows), 64), rows[0] + 1.0).half(), torch.tensor(rows)


def on(card, model, *example, **options):
    program = ktir.compile(model, example, strict=True, **options)
    program.cards = Cards(Writes.CARD, card=card)
    return program


def test_weights_and_state_are_held_once_and_stay_on_the_card():
    card, model, eager = CountingCard(), Stateful(), Stateful()
    one, two = on(card, model, *call(0)), on(card, model, *call(0, 1))
    assert torch.equal(one(*call(0)), eager(*call(0)))
    held, card.uploaded, card.downloaded = card.resident_bytes, 0, 0
    for program, rows in (two, (1, 2)), (one, (5,)):
        torch.testing.assert_close(program(*call(*rows)), eager(*call(*rows)))
    assert card.resident_bytes == held
    assert card.uploaded <= 3 * (128 + 8) and card.downloaded == 2 * 8 * 128
    assert not model.rows.any() and not model.total.any()

    card.read_back()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    card.uploaded = 0
    torch.testing.assert_close(one.check(*call(6)), eager(*call(6)))


def test_what_the_host_writes_or_replaces_is_uploaded():
    card, model, eager = Card(), Stateful(), Stateful()
    program = on(card, model, *call(0))
    program(*call(0)), eager(*call(0))
    for each in model, eager:
        each.total.fill_(3)
        each.weight = nn.Parameter(each.weight + 1, requires_grad=False)
    torch.testing.assert_close(program(*call(1)), eager(*call(1)))


def test_state_reaches_a_program_that_reads_it_in_another_layout_or_at_load_time():
    card, model, eager = Card(), Stateful(), Stateful()
    writer = on(card, model, *call(0))
    reader = on(card, lambda x: x + model.total.t().exp(), x := torch.ones(64, 8).half())
    for row in range(2):
        writer(*call(row)), eager(*call(row))
        torch.testing.assert_close(reader(x), x + eager.total.t().exp())


def test_a_saved_program_has_the_state_that_the_card_had():
    card, model, eager = Card(), Stateful(), Stateful()
    program = on(card, model, *call(0))
    program(*call(0)), eager(*call(0))
    torch.testing.assert_close(copy.deepcopy(program)(*call(1)), eager(*call(1)))


def test_a_call_that_fails_after_writing_spoils_the_state_until_it_is_written_anew():
    card, model = Card(), Stateful()
    program = on(card, model, *call(0))
    program(*call(0))

    def refuse(results):
        raise ktir.Error("refused")

    arguments = program.variant.bind(program.variant.signature.flatten(call(1), {}))
    with pytest.raises(ktir.Error, match="refused"):
        program.variant.simulator.run(arguments, accept=refuse, card=card, writes=Writes.CARD)
    with pytest.raises(ktir.Error, match="spoiled state"):
        program(*call(2))
    model.rows.zero_(), model.total.zero_()
    torch.testing.assert_close(program(*call(2)), Stateful()(*call(2)))


@pytest.mark.slow
def test_a_full_card_unloads_other_plans_unless_it_holds_the_only_copy_of_some_state():
    card, x, target = Card(), torch.ones(1, 256).half(), ktir.Target(ddr_bytes=200_000)
    models = [nn.Linear(256, 256).half().requires_grad_(False) for _ in range(2)]
    first, second = (on(card, model, x, target=target) for model in models)
    for program, model in zip((first, second, first), models * 2, strict=False):
        torch.testing.assert_close(program(x), model(x), atol=1e-2, rtol=0)
        assert card.resident_bytes < 200_000
    on(card, Stateful(), *call(0), target=target)(*call(0))
    with pytest.raises(ktir.Error, match=r"share the card need 26\d,\d+ bytes .* has 200,000"):
        second(x)
    del first, program
    second(x)
    del second
    card.read_back()
    gc.collect()
    assert card.resident_bytes == 0
