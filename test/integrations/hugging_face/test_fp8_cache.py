"""An fp8 cache gives what PyTorch gives if it rounds each key and value in the same way.

Most models here are float32. In 16 bits, a key that differs in its last bit may round to the next
fp8 value, and that would hide a fault as large as the rounding itself.
"""

import copy

import pytest
import torch
import transformers as hf
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import ktir
import ktir.superdsc
from helpers.decoders import decoder, prompts
from helpers.oracle import error
from ktir.frontend.calling import trees
from ktir.integrations.hugging_face.batching import Launch, Shape
from ktir.integrations.hugging_face.paged_model import PagedModel, Work
from ktir.integrations.hugging_face.pages import Step

IDS = prompts(20)["input_ids"]
FP8 = {"cache_dtype": "fp8", "strict": True}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def rounded(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


class RoundingCache(hf.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(rounded(keys), rounded(values), *args, **kwargs)


def reference(model, ids=IDS):
    return model(ids, cache=RoundingCache(config=model.config))


def small(name="llama", **changes):
    return decoder(name, **{"num_hidden_layers": 1} | changes).float()


def prefill_and_decode(generator):
    first = generator(IDS[:, :-1])
    second = generator(IDS[:, -1:], cache=first.cache)
    return torch.cat([first.logits, second.logits], 1), second.cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "cards"),
    [
        ("llama", {"head_dim": 128, "num_key_value_heads": 1}, 1),
        ("llama", {"head_dim": 64, "num_hidden_layers": 2}, 2),
        ("mistral", {"head_dim": 80}, 1),
    ],
)
def test_steps_round_and_saturate(name, changes, cards):
    model = small(name, **changes)
    model.model.layers[0].self_attn.v_proj.weight[0] *= 3000
    expected = reference(model)
    generator = ktir.compile_generator(model, 64, cards=cards, **FP8)
    logits, cache = prefill_and_decode(generator)
    assert generator.program.entries.keys() == {"prefill", "decode"}
    assert error(logits, expected.logits) <= 1e-3 < 1e-2 < error(logits, model(IDS).logits)
    assert cache.layers[0].values.abs().max() == 448
    assert torch.equal(cache.layers[0].keys, expected.cache.layers[0].keys)


@pytest.mark.slow
def test_a_whole_call_rounds_its_own_rows_and_the_earlier_ones():
    model = small()
    model.model.norm.register_forward_hook(lambda module, args, h: h - h.mean(1, keepdim=True))
    generator, cache = ktir.compile_generator(model, 64, **FP8), RoundingCache(config=model.config)
    first = generator(IDS[:, :9])
    assert error(first.logits, model(IDS[:, :9], cache=cache).logits) <= 1e-3
    second = generator(IDS[:, 9:], cache=first.cache)
    assert error(second.logits, model(IDS[:, 9:], cache=cache).logits) <= 1e-3
    assert generator.program.entries.keys() == {"whole"}


@pytest.mark.slow
def test_what_is_written_to_the_layers_of_a_copy_is_rounded_and_read():
    model = small()
    generator = ktir.compile_generator(model, 64, **FP8)
    ours, theirs = copy.deepcopy(generator(IDS[:, :-1]).cache), reference(model, IDS[:, :-1]).cache
    for layer in ours.layers[0], theirs.layers[0]:
        layer.keys[:, 0] *= -1.7
        layer.values = layer.values + 0.3
    layer.keys, layer.values = rounded(layer.keys), rounded(layer.values)
    expected = model(IDS[:, -1:], cache=theirs).logits
    assert error(generator(IDS[:, -1:], cache=ours).logits, expected) <= 1e-3


def with_scales(model, strategy, **scheme):
    scheme = {"num_bits": 8, "type": "float", "strategy": strategy} | scheme
    apply_quantization_config(model, QuantizationConfig(config_groups={}, kv_cache_scheme=scheme))
    dice = torch.Generator().manual_seed(0)
    for name, scale in model.named_parameters():
        if name.endswith(("k_scale", "v_scale")):
            scale.uniform_(1 / 448, 3 / 448, generator=dice)  # which the largest values exceed
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "options"), [("tensor", FP8), ("attn_head", FP8 | {"cards": 2}), ("tensor", {})]
)
def test_a_checkpoint_has_its_own_scales(strategy, options, tmp_path):
    model = with_scales(small(num_hidden_layers=2, head_dim=64), strategy)
    compressor = ModelCompressor.from_pretrained_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    generator = ktir.compile_generator(model, 64, **options)
    (logits, cache), expected = prefill_and_decode(generator), model(IDS)
    assert generator.program.entries.keys() == {"prefill", "decode"}
    assert error(logits, expected.logits) <= 1e-3
    assert error(cache.layers[0].values, expected.cache.layers[0].values) <= 1e-6


def test_a_cache_scheme_other_than_fp8_is_refused():
    model = with_scales(small(), "tensor", type="int")
    with pytest.raises(ktir.UnsupportedError, match="quantised LlamaAttention"):
        ktir.compile_generator(model, 64, **FP8)(IDS)


def assert_every_run_gives(expected, program, call, folder, limit):
    program.save(folder / "saved")
    program.export_superdsc(folder / "export")
    ktir.superdsc.verify(folder / "export")
    tensors = [x for x in trees.flatten(call)[0] if isinstance(x, torch.Tensor)]
    exported = ktir.superdsc.run(folder / "export", *tensors)[0].astype("f4")
    assert error(torch.as_tensor(exported), expected) <= max(limit, 1e-2)  # it has only DL16
    for run in program, program.check, ktir.load(folder / "saved"):
        assert error(run(**call), expected) <= limit


@pytest.mark.slow
def test_every_run_of_a_chunk_and_a_loaded_one_agree(tmp_path):
    model = small(head_dim=64)
    expected = reference(model).logits[:, -1:]
    served = PagedModel(model, 64, 1, FP8)
    served.allocate(served.groups, 4, 16)
    served.prove()
    work, shape = Work(IDS[0].tolist(), 0, [[3, 1]]), Shape(1, 64, 64)
    call = served.arguments(Launch(shape, [(0, Step(0, 20, 64))]), [work])
    assert "fp8-gather" in served.variant(shape).report().to_dict()["unconfirmed"]
    assert_every_run_gives(expected, served.program.entry("prefill"), call, tmp_path, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "dtype", "strategy", "options"),
    [
        (128, torch.float16, None, FP8),
        (64, torch.float16, "attn_head", FP8),
        (64, torch.bfloat16, None, FP8),
        (128, torch.float16, None, {}),
    ],
)
def test_a_long_batch_attends_a_few_sequences_at_a_time(width, dtype, strategy, options, tmp_path):
    model = small(head_dim=width).to(dtype)
    model = with_scales(model, strategy) if strategy else model
    served = PagedModel(model, 512, 4, options | {"target": ktir.Target(4, 2**19)})
    served.allocate(served.groups, 33)
    shape, starts, dice = Shape(4, 1, 512), (511, 3, 300, 64), torch.Generator().manual_seed(0)
    pages = (torch.randperm(32, generator=dice) + 1).view(4, 1, 8).tolist()
    work = [Work([7 + n], start, pages[n]) for n, start in enumerate(starts)]
    call = served.arguments(Launch(shape, [(n, Step(x, 1, 1)) for n, x in enumerate(starts)]), work)
    step = served.program.entries["decode"].tracer.model
    for pool in step.buffers(recurse=False):
        rows = torch.randn(pool[:, 2:].shape, generator=dice) * (100 if strategy else 1)
        pool[:, 2:] = rounded(rows).to(pool.dtype)
    expected = copy.deepcopy(step)(**call)
    ops = served.variant(shape).report().to_dict()["ops"]
    gathers = [op for op in ops if op["sizes"] == [2, 1024, 128]]
    assert gathers and all(op["memory"][-1] == "lx" for op in gathers)
    limit = 2e-2 if dtype == torch.bfloat16 else 1e-2
    assert_every_run_gives(expected, served.program.entry("decode"), call, tmp_path, limit)


@pytest.mark.parametrize("width", [64, 128])
def test_the_cache_takes_half_of_the_room_and_stays_on_the_card(width):
    reports = []
    for options in FP8, {}:
        with torch.device("meta"):
            model = decoder("llama", head_dim=width, num_key_value_heads=1)
        served = PagedModel(model, 128, 1, options)
        served.allocate(served.groups, 200)
        reports.append(served.variant(Shape(1, 1, 128)).report().to_dict())
    assert reports[0]["state_bytes"] == pytest.approx(reports[1]["state_bytes"] / 2, rel=0.01)
    assert reports[0]["copy_bytes"] <= reports[1]["copy_bytes"]


@pytest.mark.parametrize(
    ("strategy", "divided", "share"),
    [(None, "qkv", 0.5), ("attn_head", "qkv", 0.5), (None, "q", 1)],
)
def test_cards_divide_a_pool_that_layers_share_as_they_divide_the_keys(strategy, divided, share):
    with torch.device("meta"):
        model = decoder("llama", head_dim=128)
    if strategy:
        scheme = {"num_bits": 8, "type": "float", "strategy": strategy}
        config = QuantizationConfig(config_groups={}, kv_cache_scheme=scheme)
        apply_quantization_config(model, config)
    plan = {f"*.{x}_proj": "colwise" for x in divided} | {"*.o_proj": "rowwise"}
    served = PagedModel(model, 128, 1, FP8 | {"cards": 2, "tp_plan": plan})
    groups = [served.groups[0]._replace(layers=(n,)) for n in range(2)]
    served.allocate(groups, 200)
    held = served.variant(Shape(1, 1, 128)).report().to_dict()["state_bytes"]
    assert held == pytest.approx(share * 200 * served.page_bytes(groups, 64), rel=0.01)


@pytest.mark.parametrize("value", ["int8", "FP8", "", True, torch.float8_e4m3fn, ["fp8"]])
def test_other_values_are_refused(value):
    with pytest.raises(ktir.Error, match="cache_dtype must be None or 'fp8'"):
        ktir.compile_generator(small(), cache_dtype=value)
    with pytest.raises(ktir.Error, match="cache_dtype must be None or 'fp8'"):
        PagedModel(small(), 64, 1, {"cache_dtype": value})
