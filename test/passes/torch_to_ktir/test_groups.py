"""Products with weights in groups, and the head that keeps 8 bits."""

import pytest
import torch
import transformers as hf
from torch import nn

import ktir
from helpers import models
from helpers.oracle import error, opfuncs
from helpers.quantized import distance, in_groups, quantised
from helpers.random_groups import KINDS, GroupedLayer, Stored
from helpers.small_models import mlp
from ktir.frontend.group_operators import one_per_group


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [3, 900])
def test_few_rows_meet_each_group_and_many_a_widened_weight(kind, rows, tmp_path):
    layer = GroupedLayer(kind, (rows,), 320, 70, 64, numerics="dl16", lx_bytes=8192, cores=4)
    program = layer.check(tmp_path)
    assert bool(opfuncs(program)["sum"]) == (rows == 3)


@pytest.mark.parametrize("size", [32, 128, 4096])
def test_a_step_reads_little_more_than_four_bits_of_each_weight(size):
    with torch.device("meta"):
        layer, x = Stored("int4", 4096, 4096, size, torch.half), torch.empty(1, 4096).half()
    moved = ktir.compile(layer, (x,), quantize="int4").report().to_dict()["ddr_bytes"]
    assert moved < 4096**2 * (4 + 16 / size + 0.2) / 8


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
def test_cards_may_share_a_group(style, tmp_path):
    GroupedLayer("int4 with offsets", (2,), 384, 70, 128, style=style).check(tmp_path)


def test_cards_may_not_share_a_group_of_rounded_inputs(tmp_path):
    with pytest.raises(ktir.UnsupportedError, match="192 inputs on each card in groups of 128"):
        GroupedLayer("float8", (2,), 384, 64, 128, style="rowwise").check(tmp_path)


def test_a_layer_before_a_frozen_one_can_be_trained():
    first, frozen = nn.Linear(8, 128), Stored("int4", 128, 64, 64, torch.float32)
    x, before = torch.randn(3, 8), first.weight.detach().clone()
    (gradient,) = torch.autograd.grad((first(x) @ frozen.wide().T).square().sum(), first.weight)
    optimizer = torch.optim.SGD(first.parameters(), 1)
    ktir.compile_training(nn.Sequential(first, frozen), optimizer, lambda y: y.square().sum())(x)
    assert error(before - first.weight.detach(), gradient) <= 1e-4


def test_scales_that_differ_within_a_group_are_refused():
    with pytest.raises(ValueError, match="not in groups of 2"):
        one_per_group(torch.tensor([[1.0, 1.0, 2.0, 3.0]]), 2)


@torch.no_grad()
def test_an_outlier_spoils_only_its_own_group():
    torch.manual_seed(0)
    layer, x = nn.Linear(512, 64, bias=False).half(), torch.randn(2, 512).half()
    layer.weight[:, 0], x[:, :128] = 50, 0
    assert distance(ktir.compile(layer, quantize="int4")(x), layer(x)) < 0.08


@torch.no_grad()
def test_the_search_beats_the_scale_of_the_peak():
    torch.manual_seed(0)
    layer = nn.Linear(128, 256, bias=False)
    weight = layer.weight.normal_()
    found = ktir.compile(layer, quantize="int4")(torch.eye(128)).T
    scales = weight.abs().amax(1, keepdim=True) / 7
    assert error(found, in_groups(weight)) < 5e-3
    assert distance(found, weight) < 0.9 * distance((weight / scales).round() * scales, weight)


@pytest.mark.parametrize("rows", [64, 256, 8192])
def test_a_prompt_takes_under_three_times_float16s_time(rows):
    """If the groups' sums passed through LPDDR5, it would take over ten times as long."""
    with torch.device("meta"):
        layer, x = nn.Linear(4096, 12800, bias=False).half(), torch.empty(rows, 4096).half()
    wide, narrow = (ktir.compile(layer, (x,), quantize=q).report() for q in (None, "int4"))
    times = [report.to_dict()["time_us"] for report in (wide, narrow)]
    assert narrow.floor_us <= times[1] < 3 * times[0]


@torch.no_grad()
def test_equal_layers_widen_their_own_weights():
    model, _ = models.tiny("llama")
    ids = torch.randint(50, (24, 32))
    program = ktir.compile(model, (ids,), {"use_cache": False}, quantize="int4", strict=True)
    assert "call @layer" in program.ir("graph") and not opfuncs(program)["csqint4"]
    expected = quantised(model, "int4")(ids).logits
    assert distance(program(ids, use_cache=False).logits, expected) < 0.03


@pytest.mark.slow
def test_prompts_and_steps_hold_one_copy_of_each_weight():
    config = models.granite_8b(1, layers=2)[0].config
    (row,) = ktir.size(config, cards=1, context=512, quantize="int4").to_dict()["rows"]
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12800)
    assert row["weight_bytes"] < 3 * 4096 * 49159 + 2 * layer * 0.54


def in_8_bits(model, *call, **options):
    program = ktir.compile(model, *call, quantize="int4", **options)
    return [op.module for op in program.report().ops if op.opfunc == "batchmatmulint8"]


class Renamed(nn.Module):
    """Its head has another name and is narrower than its input, and `lm_head` is no head."""

    def __init__(self):
        super().__init__()
        self.table, self.lm_head = nn.Embedding(50, 64), nn.Linear(64, 128)
        self.out = nn.Linear(128, 50)

    def forward(self, ids):
        return self.out(self.lm_head(self.table(ids))).log_softmax(-1)


@pytest.mark.slow
@torch.no_grad()
def test_the_head_is_found_from_the_graph():
    assert in_8_bits(Renamed().half(), (torch.tensor([1, 2]),)) == ["out"]
    assert in_8_bits(*mlp()) == []
    assert in_8_bits(nn.Linear(64, 256).half(), (torch.randn(2, 64).half(),)) == []
    model, inputs = models.tiny("bert")
    assert in_8_bits(model, (), inputs) == []


@pytest.mark.parametrize("cards", [1, 2])
@torch.no_grad()
def test_a_decoder_has_a_head_even_when_given_embeddings(cards):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=2, vocab_size=200, use_cache=False, **sizes)
    model, given = hf.LlamaForCausalLM(config).half(), torch.randn(1, 3, 128).half()
    assert in_8_bits(model, (), {"inputs_embeds": given}, cards=cards) == ["lm_head"]
