"""Tiny checkpoints that each library writes, against that library's own results."""

import pytest
import torch
import torchao.quantization as ao
import transformers as hf
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

import ktir
from helpers.oracle import error, opfuncs
from helpers.runs import three_runs
from ktir.errors import HostOpWarning
from ktir.tools.cli import main

IDS = torch.tensor([[5, 17, 120, 33, 8]])


def llama(dtype=torch.float16):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=1, vocab_size=200, use_cache=False, **sizes)
    return hf.LlamaForCausalLM(config).to(dtype).eval()


def calibrated(model, scheme):
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
        scale, zero = calculate_qparams(*groups.aminmax(dim=-1), layer.quantization_scheme.weights)
        layer.weight_scale.data.copy_(scale)
        layer.weight_zero_point.data.copy_(zero)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(2 / 448)  # which the largest inputs exceed
    return model


def checkpoint(scheme, folder):
    model = calibrated(llama(), scheme)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def is_widened(program):
    return any("saves nothing" in note for note in program.report().to_dict()["notes"])


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "FP8", "W8A8", "W4A16", "W4A16_ASYM"])
@torch.no_grad()
def test_compressed_tensors(scheme, tmp_path):
    model = checkpoint(scheme, tmp_path)
    compressed = {name: x.dtype for name, x in model.state_dict().items()}
    program = ktir.compile(model, (IDS,), strict=True)
    ours = program.check(IDS).logits
    assert {name: x.dtype for name, x in model.state_dict().items()} == compressed
    narrow = sum(n for name, n in opfuncs(program).items() if name.endswith(("fp8", "int8")))
    assert is_widened(program) == scheme.startswith("W4") == (narrow < 7)
    expected = model(IDS).logits  # and now the library has decompressed it
    assert error(ours, expected) <= 2e-2
    assert error(program(IDS).logits, expected) <= 2e-2


TORCHAO = {
    "int8 weights": (ao.Int8WeightOnlyConfig(), True),
    "int8": (ao.Int8DynamicActivationInt8WeightConfig(), False),
    "float8 weights": (ao.Float8WeightOnlyConfig(), False),
    "int4 weights": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), True),
}


@pytest.mark.parametrize("name", TORCHAO)
@torch.no_grad()
def test_torchao(name, tmp_path):
    model, (config, widens) = llama(), TORCHAO[name]
    ao.quantize_(model, config)
    program = ktir.compile(model, (IDS,), strict=True)
    assert is_widened(program) == widens
    program.save(tmp_path / "saved")
    runs = [
        *three_runs(program, (IDS,), tmp_path / "export"),
        [ktir.load(tmp_path / "saved")(IDS).logits],
    ]
    for (logits,) in runs:
        assert error(logits, model(IDS).logits) <= 2e-2


@torch.no_grad()
def test_narrow_weights_are_divided_among_cards():
    model = calibrated(llama(), "W8A8")
    one, two = (ktir.compile(model, (IDS,), cards=n, strict=True) for n in (1, 2))
    assert error(two(IDS).logits, model(IDS).logits) <= 2e-2
    assert two.report().to_dict()["weight_bytes"] < 0.7 * one.report().to_dict()["weight_bytes"]


@torch.no_grad()
def test_scales_for_blocks_are_not_taken_for_those_of_rows():
    layer, x = torch.nn.Linear(128, 256, bias=False).half(), torch.randn(3, 128).half()
    weight = ao.Float8Tensor.from_hp(layer.weight, granularity=ao.granularity.PerBlock([128, 128]))
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    with pytest.warns(HostOpWarning):
        program = ktir.compile(layer, (x,))
    assert error(program(x), x.float() @ weight.dequantize().float().T) <= 1e-2


def test_other_schemes_are_refused_with_a_list():
    with pytest.raises(ktir.UnsupportedError, match=r"q_proj is .* int4 by group .* takes .*W4A16"):
        ktir.compile(calibrated(llama(), "W4A8"), (IDS,))
    ao.quantize_(model := llama(), ao.Int8DynamicActivationIntxWeightConfig())
    with pytest.raises(ktir.UnsupportedError, match=r"q_proj is quantised as Intx.* takes"):
        ktir.compile(model, (IDS,))


def layer_and_input():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(128, 64)).half(), torch.randn(3, 128).half()


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32, torch.bfloat16, torch.float8_e4m3fn]
)
@torch.no_grad()
def test_the_dtype_of_dynamic_scales_is_honoured_or_refused(dtype):
    model, x = layer_and_input()
    calibrated(model, "FP8_DYNAMIC")[0].quantization_scheme.input_activations.scale_dtype = dtype
    x[1] = 0
    if dtype in (torch.float16, torch.float32):
        assert error(ktir.compile(model, (x,))(x), model(x)) <= 2e-2
    else:
        with pytest.raises(ktir.UnsupportedError, match=f"scale_dtype={dtype}"):
            ktir.compile(model, (x,))


@torch.no_grad()
def test_a_global_scale_of_weights_counts():
    model, x = layer_and_input()
    scale = torch.nn.Parameter(torch.tensor([4.0]))
    calibrated(model, "W4A16")[0].register_parameter("weight_global_scale", scale)
    assert error(ktir.compile(model, (x,))(x), model(x)) <= 1e-2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: setattr(w.act_quant_kwargs, "granularity", ao.PerRow(0)), "dim=0"),
        (lambda w: setattr(w.act_quant_kwargs, "reduce_range", True), "reduce_range"),
        (lambda w: setattr(w, "act_quant_zero_point", torch.ones(1, 1).char()), "Int8Tensor"),
        (lambda w: setattr(w, "output_act_quant_scale", torch.ones(1)), "output_act_quant_scale"),
    ],
)
def test_torchaos_other_settings_are_refused(change, named):
    model, x = layer_and_input()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    change(model[0].weight)
    with pytest.raises(ktir.UnsupportedError, match=named):
        ktir.compile(model, (x,))


@pytest.mark.parametrize("flags", [[], ["--meta"]])
def test_a_folder_is_planned_as_it_is_quantised(flags, tmp_path, capsys):
    checkpoint("FP8_DYNAMIC", tmp_path)
    assert main(["report", str(tmp_path), "--json", "--seq", "4", *flags]) == 0
    assert capsys.readouterr().out.count('"batchmatmulfp8"') == 7


def test_an_fp8_layer_moves_about_half_as_much():
    from helpers.workloads import granite_layers

    model, args = granite_layers(1, layers=1)
    wide = ktir.compile(model, args).report().to_dict()["ddr_bytes"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}))
    assert ktir.compile(model, args, strict=True).report().to_dict()["ddr_bytes"] <= 0.55 * wide
