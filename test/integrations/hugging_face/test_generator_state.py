"""A generator has one set of state with its model, and a cache is never left half changed."""

import copy
import pickle
import random
import sys

import pytest
import torch

import ktir
from helpers.decoders import decoder, prompts
from helpers.oracle import error

IDS = prompts(80)["input_ids"]


@pytest.fixture(scope="module")
def pair():
    model = decoder("llama", num_hidden_layers=1)
    return ktir.compile_generator(model, 128), copy.deepcopy(model).float()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.slow
def test_a_change_on_either_side_is_a_change_on_both(tmp_path):
    model = decoder("llama", num_hidden_layers=1)
    generator = ktir.compile_generator(model, 64)
    generator(IDS[:, :5])
    model.lm_head = torch.nn.Linear(128, 301, bias=False).half()
    assert torch.equal(generator.state_dict()["lm_head.weight"], model.lm_head.weight)
    assert error(generator(IDS[:, :5]).logits, model(IDS[:, :5]).logits) <= 1e-2
    generator.resize_token_embeddings(320, mean_resizing=False)
    assert model.config.vocab_size == 320
    assert error(generator(IDS[:, :5]).logits, model(IDS[:, :5]).logits) <= 1e-2
    assert generator.train().training and model.training and not model.eval().training
    assert not generator.training and generator.generation_config is model.generation_config
    generator.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).config.architectures == ["LlamaForCausalLM"]


def test_a_hook_on_the_generator_sees_each_call_once_and_compiles_nothing(pair):
    generator, seen = pair[0], []
    generator(IDS[:, :70])
    hook = generator.register_forward_hook(lambda *call: seen.append(call[2].logits.shape[1]))
    with hook, ktir.profile() as profile:
        generator(IDS[:, :70]), generator(IDS[:, :3])
    assert seen == [70, 3] and not profile.to_dict()["compilations"]


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copies_are_refused(pair, copier):
    with pytest.raises(ktir.Error, match="copy its model"):
        copier(pair[0])


@pytest.mark.slow
def test_a_refused_call_leaves_the_cache_as_it_was(pair):
    generator, reference = pair
    cache, bad = generator(IDS[:, :6]).cache, IDS[:, 6:].clone()
    bad[0, -1] = 301
    with pytest.raises(ktir.Error, match="out of range"):
        generator(bad, cache=cache)
    with pytest.raises(ktir.Error, match="max_length is 128"):
        generator.generate(IDS.repeat(1, 2)[:, :126], cache=cache, max_new_tokens=9)
    expected = reference(IDS[:, :7]).logits[:, 6:]
    assert error(generator(IDS[:, 6:7], cache=cache).logits, expected) <= 1e-2


def interrupted(run, after):
    """Raises KeyboardInterrupt at one of the function calls of a run, and counts those it saw."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        count += 1
        # Python would only print an exception from a finalizer, or from a generator being closed.
        name, is_generator = frame.f_code.co_filename, frame.f_code.co_flags & 0x20
        if count >= after and "weakref" not in name and not is_generator:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_an_interrupted_call_is_whole_or_absent(name):
    model, dice = decoder(name, num_hidden_layers=1), random.Random(0)
    generator, expected = ktir.compile_generator(model, 64), model.float()(IDS[:, :9]).logits
    model.half()

    def attempt(after):
        cache = generator(IDS[:, :6]).cache
        count = interrupted(lambda: generator(IDS[:, 6:8], cache=cache), after)
        assert (length := cache.get_seq_length()) in (6, 8)
        assert error(generator(IDS[:, length:9], cache=cache).logits, expected[:, length:]) <= 1e-2
        return count

    calls = min(attempt(10**9) for _ in range(3))
    for after in dice.sample(range(1, calls), 25):
        attempt(after)


def test_writes_through_the_layers_reach_the_card(pair):
    def run(model):
        cache = model(IDS[:, :6]).cache
        layer = cache.layers[0]
        old = layer.values.mul_(3)
        first = model(IDS[:, 6:7], cache=cache).logits
        old.zero_()  # which a step has replaced
        layer.keys = layer.keys.flip(2)
        return torch.cat([first, model(IDS[:, 7:8], cache=cache).logits])

    assert error(*map(run, pair)) <= 1e-2
    layer = pair[0](IDS[:, :6]).cache.layers[0]
    with pytest.raises(ktir.UnsupportedError, match="resized"):
        layer.keys = layer.keys[:, :, 1:]


def test_cropped_rows_and_their_padding_are_gone(pair):
    embeds = torch.randn(1, 5, 128, generator=torch.manual_seed(0))

    def run(model):
        x = embeds.to(model.dtype)
        cache = model(inputs_embeds=x).cache
        model(inputs_embeds=x[:, :3] * torch.nan, cache=cache)
        cache.crop(-3)
        return model(inputs_embeds=x[:, :2], cache=cache).logits

    assert error(*map(run, pair)) <= 1e-2


@pytest.mark.parametrize("max_length", [10**10, 10**30])
def test_a_cache_that_no_card_holds_is_refused(max_length):
    with pytest.raises(ktir.Error, match="max_length of 1"):
        ktir.compile_generator(decoder("llama"), max_length)(IDS[:, :4])
