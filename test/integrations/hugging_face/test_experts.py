"""Mixtures of experts as transformers has them."""

from unittest.mock import patch

import pytest
import torch
import transformers as hf
from torch_mlir import ir

import ktir
from helpers.decoders import decoder
from helpers.oracle import error, reference
from helpers.random_experts import FORMS, RandomExperts, in_form
from helpers.runs import three_runs
from helpers.workloads import Function, expert_block, meta
from ktir.dialect.context import mlir_context
from ktir.integrations.hugging_face import pages
from ktir.report.card import resident_buffers

SIZES = {"hidden_size": 192, "intermediate_size": 176, "num_local_experts": 8}


def block(kind):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        kind,
        num_hidden_layers=1,
        vocab_size=9,
        pad_token_id=0,
        num_attention_heads=2,
        num_key_value_heads=2,
        **SIZES,
    )
    mlp = hf.AutoModel.from_config(config).layers[0].mlp
    for parameter in mlp.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return mlp.half().eval()


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_few_tokens_in_all_three_runs(kind, tokens, tmp_path):
    mlp, noise = block(kind), torch.Generator().manual_seed(1)  # no near tie for DL16 to break
    x = torch.randn(1, tokens, 192, generator=noise).half()
    program = ktir.compile(mlp, (x,), strict=True)
    report = program.report().to_dict()
    assert ("split-gather" in report["unconfirmed"]) == (tokens == 1)
    assert any("wasted" in note for note in report["notes"]) == (tokens > 1)
    expected = reference(mlp, x)
    for results in three_runs(program, (x,), tmp_path):
        assert error(results[0], expected[0] if kind == "gpt_oss" else expected) <= 1e-2


TOKENS = {"gathered": 3, "wide": 70, "in_blocks": 150}
SMALL = ktir.Target(lx_bytes=2**14, cores=4)


@pytest.mark.parametrize("form", FORMS)
def test_every_token_goes_to_one_expert_on_a_small_card(form):
    options = {"target": SMALL, "numerics": "dl16"}
    sizes = {"experts": 2, "width": 128, "inner": 264, "has_bias": True}
    RandomExperts(form, TOKENS[form], routing="one", options=options, **sizes).check()


@pytest.mark.parametrize("form", FORMS)
def test_quantize_reaches_experts(form):
    case = RandomExperts(form, TOKENS[form] // 3, chosen=2, options={"quantize": "int8"})
    ops = case.check(tolerance=3e-2).report().to_dict()["ops"]
    assert any(op["opfunc"] == "batchmatmulint8" for op in ops)


@pytest.mark.parametrize("form", FORMS)
def test_two_cards_divide_each_expert(form):
    case = RandomExperts(form, TOKENS[form], inner=128, has_bias=True)
    module, inputs = case.module(), case.inputs()
    plan = {"gate_up_proj": "colwise", "down_proj": "rowwise"}
    with in_form(form):
        program = ktir.compile(module, inputs, strict=True, cards=2, tp_plan=plan)
    assert program.report().to_dict()["collectives"] == 1
    assert error(program(*inputs), case.expected(module, *inputs)) <= 5e-3


def test_one_plan_of_blocks_suits_every_routing():
    """These fill the pairs and the single blocks in different ways, and end at their edges."""
    case = RandomExperts("in_blocks", 577, experts=3, chosen=1, width=64, inner=8)
    module, (x, index, shares) = case.module(), case.inputs()
    with in_form("in_blocks"):
        program = ktir.compile(module, (x, index, shares), strict=True)
    for counts in (577, 0, 0), (193, 193, 191), (65, 65, 447), (64, 1, 512), (129, 319, 129):
        index = torch.arange(3).repeat_interleave(torch.tensor(counts))[torch.randperm(577), None]
        assert error(program(x, index, shares), case.expected(module, x, index, shares)) <= 5e-3
    with pytest.raises(ktir.Error):
        program(x, index + 1, shares)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_all_forms_share_one_copy_of_the_weights(quantize):
    """Only the last bias differs, which the wide form takes as a matrix."""
    case, held = RandomExperts("wide", 1, experts=5, has_bias=True, is_transposed=True), []
    module = case.module()
    for form, case.tokens in TOKENS.items():
        with in_form(form):
            program = ktir.compile(module, case.inputs(), strict=True, quantize=quantize)
        with mlir_context():
            buffers = resident_buffers(
                ir.Module.parse(program.ir("scratchpad", pretty=False)).operation, ["weight"]
            )
        held.append({key for key in buffers if key.names not in ((), ("down_proj_bias",))})
    assert held[0] == held[1] == held[2]


def test_a_long_prompt_does_little_more_than_the_useful_work():
    report = ktir.compile(*expert_block("Qwen3-30B-A3B", 4096), strict=True).report().to_dict()
    assert report["wasted_macs"] <= 1.6 * report["macs"]
    assert report["time_us"] <= 40e3
    assert report["weight_bytes"] <= 1.01 * 2 * 128 * 3 * 2048 * 768


@pytest.mark.parametrize("form", FORMS)
def test_an_expert_that_overflows_spoils_only_its_own_tokens(form):
    experts, x = block("mixtral").experts, torch.randn(9, 192).half()
    experts.gate_up_proj.data[3] = 6e4
    index, weights = torch.tensor([[0, 1], [5, 5], [7, 2]]).repeat(3, 1), torch.rand(9, 2).half()
    with in_form(form):
        result = ktir.compile(experts, (x, index, weights), strict=True)(x, index, weights)
    assert error(result, reference(experts, x, index, weights)) <= 5e-3


def mixtral(layers, **sizes):
    with torch.device("meta"):
        return hf.MixtralModel(hf.MixtralConfig(num_hidden_layers=layers, **sizes)).half().eval()


def test_one_token_reads_only_its_own_experts():
    model = mixtral(1)
    layers = Function(lambda x: model(inputs_embeds=x, use_cache=False)[0])
    layers.model = model
    report = ktir.compile(layers, (meta(1, 1, 4096),), strict=True).report().to_dict()
    used = 2 * (2 * 3 * 4096 * 14336 + 2 * 4096 * (4096 + 1024))
    assert used <= report["ddr_bytes"] <= 1.2 * used
    assert report["time_us"] <= 1.6 * used / 150e3


def test_all_the_experts_count_towards_the_card():
    model = mixtral(3, hidden_size=6144, intermediate_size=16384, num_attention_heads=48)
    ids, target = torch.zeros(1, 1, dtype=torch.long), ktir.Target(ddr_bytes=10**10)
    with pytest.raises(ktir.Error, match=r"needs 15,\d+,\d+,\d+ bytes .* has 10,000,000,000"):
        ktir.compile(model, (ids,), target=target)


@pytest.mark.slow
def test_a_rotation_by_complex_numbers(tmp_path):
    table = torch.polar(torch.ones(7, 8), torch.randn(7, 8))

    def rotate(x, angles):
        turns = table[2:].conj() * torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(x.float().reshape(3, 5, 8, 2))
        return torch.view_as_real(pairs * turns[None] * 0.5).flatten(2).type_as(x)

    args = torch.randn(3, 5, 16).half(), torch.randn(5, 8)
    for (result,) in three_runs(ktir.compile(rotate, args, strict=True), args, tmp_path):
        assert error(result, rotate(*args)) <= 5e-3


@pytest.mark.slow
def test_a_long_prompt_goes_in_long_chunks():
    model = decoder("mixtral", num_hidden_layers=1, max_position_embeddings=4096).float()
    ids = torch.randint(2, 50, (1, 2050), generator=torch.Generator().manual_seed(0))
    generator = ktir.compile_generator(model, max_length=2176, fast_math=True)
    settings = {"max_new_tokens": 2, "do_sample": False}
    with patch.object(pages, "Step", wraps=pages.Step) as steps:
        assert torch.equal(generator.generate(ids, **settings), model.generate(ids, **settings))
    steps.assert_any_call(0, 2048, 2048)


@pytest.mark.slow
def test_prefill_and_decode_hold_the_experts_once():
    config = hf.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=64)
    (row,) = ktir.size(config, context=[2600], batch=[1], cards=[1]).to_dict()["rows"]
    assert 1 <= row["weight_bytes"] / (2 * 128 * 3 * 2048 * 768) <= 1.05
