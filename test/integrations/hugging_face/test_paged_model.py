"""Sequences that share steps and pages each get the logits that they would get alone."""

import copy
import random
from itertools import count

import pytest
import torch

import ktir
from helpers.decoders import decoder
from helpers.oracle import error
from ktir.integrations.hugging_face.batching import Batching, Shape
from ktir.integrations.hugging_face.paged_model import PagedModel, Work
from ktir.integrations.hugging_face.pages import EXPERT_CHUNKS

PAGE = 16
IDS = torch.randint(2, 300, (3, 100), generator=torch.manual_seed(1))
IDS[1, : 2 * PAGE] = IDS[0, : 2 * PAGE]


def paged(model, pages=64, length=128, **options):
    """Gives each layer a group of its own, so that all of one kind share a pool."""
    served = PagedModel(model, length, 4, {"strict": True, **options})
    groups = [group._replace(layers=(n,)) for group in served.groups for n in group.layers]
    served.allocate(groups, pages, PAGE)
    return served, groups


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cards"),
    [("llama", 2), ("gemma2", 1), ("granitemoehybrid", 1), ("bloom", 1), ("llama4_text", 1)],
)
def test_ragged_steps_and_a_shared_prefix(name, cards):
    changes = {"attention_chunk_size": 24, "floor_scale": 8, "no_rope_layer_interval": 2}
    changes |= {"intermediate_size_mlp": 128, "moe_layers": []}
    model = decoder(name, **changes if name == "llama4_text" else {})
    expected = copy.deepcopy(model).float()(IDS).logits
    served, groups = paged(model, cards=cards)
    served.prove()
    assert served.batching.is_ragged == (name != "llama4_text")  # which scales by the position
    free = count(1)
    pages = [[[next(free) for _ in range(2 if g.recurs else 7)] for g in groups] for _ in IDS]
    for group, first, second in zip(groups, *pages[:2], strict=True):
        second[: 1 if group.recurs else 2] = first[: 1 if group.recurs else 2]

    def work(row, start, stop):
        own = []
        for group, listed in zip(groups, pages[row], strict=True):
            if group.recurs:  # The state after the prefix stays in the first page.
                own.append([0 if not start else listed[start > 32], listed[stop > 32]])
            else:
                gone = group.first_seen(start) // PAGE
                own.append([0] * gone + listed[gone:])
        return Work(IDS[row, start:stop].tolist(), start, own)

    for step in (
        [(0, 0, 32), (1, 32, 34), (2, 0, 70)],
        [(0, 32, 33), (1, 34, 35), (2, 70, 71)],
        [(2, 71, 72), (1, 35, 99), (0, 33, 34)],
    ):
        logits = served.run([work(*each) for each in step])
        for ours, (row, _, stop) in zip(logits, step, strict=True):
            assert error(ours, expected[row, stop - 1]) <= 2e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", None),
        ("gemma2", None),
        ("granitemoehybrid", ["mamba", "mamba", "attention", "mamba"]),
    ],
)
def test_a_step_neither_moves_the_pools_nor_takes_longer_with_larger_ones(name, kinds):
    """Layers take turns in shared pools, both as calls of one function and as calls of two."""
    model = decoder(name, num_hidden_layers=4, **{"layer_types": kinds} if kinds else {})
    expected, times = copy.deepcopy(model).float()(IDS[:1, :11]).logits[0], []
    for pages in 512, 16:
        served, groups = paged(model, pages)
        report = served.variant(Shape(1, 1, 128)).report().to_dict()
        times.append((report["time_us"], report["copy_us"]))
    assert times[0] == pytest.approx(times[1], rel=1e-6)

    def work(start, stop, first):
        numbered = enumerate(groups, first)
        pages = [[n * bool(start), n] if group.recurs else [n] for n, group in numbered]
        return Work(IDS[0, start:stop].tolist(), start, pages)

    served.run([work(0, 9, 1), work(9, 10, 1)])
    with ktir.profile() as profile:
        logits = served.run([work(0, 9, 8), work(10, 11, 1)])
    assert error(logits, expected[[8, 10]]) <= 2e-2
    assert profile.to_dict()["downloaded_bytes"] == logits.nbytes
    with ktir.profile() as profile:
        served.run([work(11, 12, 1)])
    moved = profile.to_dict()["uploaded_bytes"] + profile.to_dict()["downloaded_bytes"]
    assert report["copy_bytes"] == moved
    assert "@layer_0" in served.program.ir("graph")


def test_a_large_read_is_shared_among_the_cores_and_says_so():
    with torch.device("meta"):
        model = decoder("llama", head_dim=128)
    served, _ = paged(model, length=2048)
    report = served.variant(Shape(4, 1, 2048)).report().to_dict()
    assert "split-gather" in str(report["unconfirmed"])


@pytest.mark.slow
def test_models_that_steps_would_change_are_refused():
    hooked = decoder("llama")
    hooked.model.norm.register_forward_hook(lambda module, args, h: h - h.mean(1, keepdim=True))
    with pytest.raises(ktir.UnsupportedError, match="has hooks"):
        PagedModel(hooked, 128, 4).prove()
    with pytest.raises(ktir.UnsupportedError, match="padded steps"):
        PagedModel(decoder("llama", is_causal=False), 128, 4).prove()
    served, _ = paged(decoder("mamba", num_hidden_layers=1, state_size=4, hidden_size=32))
    with pytest.raises(ktir.UnsupportedError, match="cannot resume"):
        served.variant(Shape(1, 64, 64))


def test_a_missing_page_is_refused():
    served, _ = paged(decoder("llama"))
    with pytest.raises(ktir.Error, match="no page"):
        served.run([Work([5], 20, [[0, 1], [2, 3]])])


@pytest.mark.slow
def test_recurrent_states_are_taken_in_turn_and_only_from_a_sequences_own_past():
    model = decoder("lfm2", layer_types=["conv", "full_attention"])
    expected = copy.deepcopy(model).float()(IDS[:1, :12]).logits[0]
    served, _ = paged(model)

    def work(start, stop, rows=(1,), states=(2, 2)):
        return Work(IDS[0, start:stop].tolist(), start, [rows, states])

    served.run([work(0, 9, states=(0, 2))])
    missing = work(5, 6, states=(0, 3)), work(5, 20), work(5, 6, [64]), work(5, 6, [-1])
    for bad in work(0, 3, [4], (2, 3)), *missing:
        with pytest.raises(ktir.Error, match="page"):
            served.run([work(9, 10), work(0, 3, [5], (0, 6)), bad])
    assert error(served.run([work(n, n + 1) for n in (9, 10, 11)]), expected[9:]) <= 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("recurs", [False, True])
def test_every_launch_has_a_listed_shape_and_each_token_is_taken_once(recurs):
    dice = random.Random(0)
    for _ in range(300):
        length, longer = (
            dice.choice([1, 60, 128, 700, 2048, 7000]),
            dice.choice([(), EXPERT_CHUNKS]),
        )
        batching = Batching(length, dice.randint(1, 7), recurs, longer=longer)
        most, work = dice.choice([1, 100, 600, 2048, 6500]), []
        for _ in range(dice.randint(1, 9)):
            start = dice.choice([0, dice.randrange(batching.max_length)])
            work.append((start, min(dice.choice([1, most]), batching.max_length - start)))
        reached = [start for start, _ in work]
        for shape, steps in batching.launches(work):
            assert shape in batching.shapes(most) and len(steps) <= shape.batch
            for number, step in steps:
                assert step.start == reached[number] and step.start + step.size <= shape.bucket
                reached[number] = step.stop
        assert reached == [start + count for start, count in work]
