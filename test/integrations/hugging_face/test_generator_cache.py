"""A cache on the card does what PyTorch's does when it is copied, reordered, cropped or written."""

import copy

import pytest
import torch

import ktir
from helpers.decoders import assert_generates_as_pytorch, decoder, prompts
from helpers.oracle import error

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
RING = 576
"""The slots of a layer whose window is 12."""


class Twins:
    """Makes each call on a generator and in PyTorch, and compares the logits."""

    def __init__(self, model, max_length=128):
        self.model, self.generator = model, ktir.compile_generator(model, max_length)
        self.wide = copy.deepcopy(model).float()

    @torch.no_grad()
    def __call__(self, ids, caches=(None, None), **options):
        models = self.generator, self.wide
        ours, theirs = (
            model(ids, cache=cache, use_cache=True, logits_to_keep=1, **options)
            for model, cache in zip(models, caches, strict=True)
        )
        assert error(ours.logits, theirs.logits) <= 2e-2
        return ours.cache, theirs.cache


def ids(batch, count, seed=0):
    return torch.randint(2, 300, (batch, count), generator=torch.manual_seed(seed))


def assert_same_layers(caches):
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        assert ours.keys.shape == theirs.keys.shape
        assert max(error(ours.keys, theirs.keys), error(ours.values, theirs.values)) <= 2e-2


@pytest.fixture(scope="module")
def sliding():
    return Twins(decoder("gemma2", **SMALL), 1280)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_prefix_is_copied_repeated_and_selected(name):
    kinds = {"layer_types": ["conv", "full_attention"]} if name == "lfm2" else {}
    twins = Twins(decoder(name, **SMALL, **kinds))
    prefix = twins(ids(1, 20))
    for seed in 1, 2:
        twins(ids(1, 1, seed), copy.deepcopy(prefix))
    prefix[0].batch_repeat_interleave(2)
    caches = twins(ids(2, 1, 3), (prefix[0], twins.wide(ids(1, 20).repeat(2, 1)).cache))
    for cache in caches:
        cache.reorder_cache(torch.tensor([1, 0]))
    caches[0].batch_select_indices(torch.tensor([0]))
    caches[1].reorder_cache(torch.tensor([0]))
    twins(ids(1, 1, 4), caches)


def test_bad_selections_leave_the_cache_alone():
    twins = Twins(decoder("llama", **SMALL, num_hidden_layers=1))
    caches = twins(ids(1, 9))
    for chosen in [1], []:
        with pytest.raises(ktir.Error, match="sequence"):
            caches[0].batch_select_indices(torch.tensor(chosen, dtype=torch.long))
    twins(ids(1, 3), caches)


@pytest.mark.slow
def test_a_ring_is_shown_copied_written_and_cropped(sliding):
    caches = sliding(ids(1, 2 * RING + 3))
    assert caches[0].state["keys_0"].shape[1] < RING + 8
    assert_same_layers(caches)
    spare = copy.deepcopy(caches)
    for cache in caches:
        cache.layers[0].values[:, :, -3:] *= 4
    assert_same_layers(sliding(ids(1, 1, 1), caches))
    sliding.generator(ids(1, 9, 2), cache=spare[0], logits_to_keep=1)
    spare[0].crop(-9)
    assert_same_layers(sliding(ids(1, 1, 3), spare))
    with pytest.raises(ktir.Error, match="no longer has its window"):
        spare[0].crop(RING - 100)


@pytest.mark.slow
def test_beams_share_slots_across_the_end_of_a_ring(sliding):
    caches, orders = sliding(ids(3, RING - 3)), [[0, 0, 1], [2, 0, 0], [1, 2, 0], [1, 1, 1]]
    for number, order in enumerate(orders * 2):
        for cache in caches:
            cache.reorder_cache(torch.tensor(order))
        sliding(ids(3, 1, number), caches)
    assert_same_layers(caches)
    for cache in caches:  # Only this beam may see what is written, though all share the rows.
        cache.layers[1].values[0] *= 3
        cache.layers[0].values[2] *= 3
    assert_same_layers(sliding(ids(3, 1), caches))


@pytest.mark.slow
def test_whole_calls_go_round_a_ring():
    model = decoder("mistral", **SMALL, num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, h: h - h.mean(1, keepdim=True))
    twins = Twins(model, 704)
    caches = twins(ids(1, 7, 1), twins(ids(1, RING + 20)))
    assert len(twins.generator.program.entries["whole"].variants) == 2
    assert_same_layers(twins(ids(1, 1, 2), caches))


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [6.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
ROTARY = {
    "llama": {"rope_parameters": DYNAMIC, "max_position_embeddings": 24},
    "phi3": {"rope_parameters": LONGROPE | {"rope_theta": 100.0}}
    | {"max_position_embeddings": 96, "original_max_position_embeddings": 24},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    | {"max_position_embeddings": 24}
    | {"rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": DYNAMIC}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROTARY)
def test_generating_across_a_rotary_switch(name):
    model = decoder(name, **SMALL, **copy.deepcopy(ROTARY[name]))
    generator = ktir.compile_generator(model, 128, strict=True)
    for length, count in (21, 7), (90, 2), (9, 2):
        assert assert_generates_as_pytorch(generator, model, prompts(length), count) == count
    assert "whole" not in generator.program.entries


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granitemoehybrid", "mamba2"])
def test_a_padded_second_turn_of_a_recurrent_model(name):
    twins, first, second = Twins(decoder(name)), prompts(9, 5), prompts(2, 5)
    caches = twins(first["input_ids"], attention_mask=first["attention_mask"])
    mask = torch.cat([first["attention_mask"], second["attention_mask"]], 1)
    twins(second["input_ids"], caches, attention_mask=mask)


@pytest.mark.slow
def test_prompt_lookup_runs_up_to_max_length():
    model, given = decoder("llama", **SMALL), ids(1, 9).repeat(1, 6)
    options = {"max_new_tokens": 10, "prompt_lookup_num_tokens": 20}
    ours = ktir.compile_generator(model, 64).generate(given, **options)
    assert torch.equal(ours, model.float().generate(given, max_new_tokens=10))


@pytest.mark.slow
def test_a_model_that_reads_the_length_in_python_takes_steps():
    model = decoder("mpt", num_hidden_layers=1, max_seq_len=128)
    generator = ktir.compile_generator(model, 128, strict=True)
    for length in 9, 30:
        assert_generates_as_pytorch(generator, model, prompts(length, 5), use_cache=True)
    assert [len(x.variants) for x in generator.program.entries.values()] == [1, 1]


@pytest.mark.slow
def test_frequencies_follow_the_model_and_not_a_call_that_failed():
    twins = Twins(decoder("llama", **SMALL, **copy.deepcopy(ROTARY["llama"]), num_hidden_layers=1))
    twins(ids(1, 9))
    for model in twins.model, twins.wide:
        for frequencies in model.model.rotary_emb.buffers():
            frequencies.mul_(0.25)
    twins(ids(1, 9))
    caches = twins(ids(1, 28))
    with pytest.raises(ktir.Error, match="out of range"):
        twins.generator(torch.full((1, 60), 999), cache=caches[0], logits_to_keep=1)
    twins(ids(1, 3), caches)
    for length in 60, 30, 9, 30:  # The first 30 has the frequencies of 60, as in PyTorch.
        twins(ids(1, length))
