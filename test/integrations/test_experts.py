"""Mixtures of experts as transformers has them."""

import pytest
import torch
import transformers as hf

import ktir
from helpers.oracle import error, reference
from helpers.runs import three_runs
from helpers.workloads import Function, meta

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
def test_both_forms_in_all_three_runs(kind, tokens, tmp_path):
    mlp, noise = block(kind), torch.Generator().manual_seed(1)  # no near tie for DL16 to break
    x = torch.randn(1, tokens, 192, generator=noise).half()
    program = ktir.compile(mlp, (x,), strict=True)
    report = program.report().to_dict()
    assert ("split-gather" in report["unconfirmed"]) == (tokens == 1)
    assert any("wasted" in note for note in report["notes"]) == (tokens > 1)
    expected = reference(mlp, x)
    for results in three_runs(program, (x,), tmp_path):
        assert error(results[0], expected[0] if kind == "gpt_oss" else expected) <= 1e-2


def test_an_expert_that_overflows_spoils_only_its_own_tokens():
    experts, x = block("mixtral").experts, torch.randn(9, 192).half()
    experts.gate_up_proj.data[3] = 6e4
    index, weights = torch.tensor([[0, 1], [5, 5], [7, 2]]).repeat(3, 1), torch.rand(9, 2).half()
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


def test_a_rotation_by_complex_numbers(tmp_path):
    table = torch.polar(torch.ones(7, 8), torch.randn(7, 8))

    def rotate(x, angles):
        turns = table[2:].conj() * torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(x.float().reshape(3, 5, 8, 2))
        return torch.view_as_real(pairs * turns[None] * 0.5).flatten(2).type_as(x)

    args = torch.randn(3, 5, 16).half(), torch.randn(5, 8)
    for (result,) in three_runs(ktir.compile(rotate, args, strict=True), args, tmp_path):
        assert error(result, rotate(*args)) <= 5e-3
