"""Tiny checkpoints that each library writes, against that library's own results."""

import pytest
import torch
import torchao.quantization as ao
import transformers as hf
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

import ktir
from helpers.oracle import error, opfuncs
from helpers.quantized import distance
from helpers.runs import three_runs
from ktir.support.arrays import write_arrays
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
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.data.view(rows, len(layer.weight) // rows, columns, -1)
        groups = blocks.transpose(1, 2).reshape(*layer.weight_scale.shape, -1)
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


def count(program, opfunc):
    return sum(op.opfunc == opfunc for op in program.report().ops)


def is_widened(program):
    return any("saves nothing" in note for note in program.report().to_dict()["notes"])


@pytest.mark.slow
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


@torch.no_grad()
def test_fp8_in_blocks(tmp_path):
    """Rounding to fp8 magnifies any difference. PyTorch's float32 run shows by how much."""
    model = checkpoint("FP8_BLOCK", tmp_path)
    program = ktir.compile(model, (IDS,), strict=True)
    assert count(program, "batchmatmulfp8") == 7 and not is_widened(program)
    assert "narrow-batch" in program.report().to_dict()["unconfirmed"]
    ours, expected = program.check(IDS).logits, model(IDS).logits
    control = torch.nn.Module.float(model)(IDS).logits
    assert distance(ours, expected) < 1.5 * distance(control, expected) < 0.05


@torch.no_grad()
def test_torchaos_fp8_in_blocks_rounds_its_inputs():
    model, x = layer_and_input()
    blocks = [ao.granularity.PerBlock([rows, 128]) for rows in (1, 64)]
    inputs = QuantizeTensorToFloat8Kwargs(granularity=blocks[0])
    weight = ao.Float8Tensor.from_hp(
        model[0].weight, granularity=blocks[1], act_quant_kwargs=inputs
    )
    model[0].weight = torch.nn.Parameter(weight, requires_grad=False)
    rounded = ao.Float8Tensor.from_hp(x, granularity=blocks[0]).dequantize()
    expected = torch.nn.functional.linear(rounded, weight.dequantize(), model[0].bias)
    assert error(ktir.compile(model, (x,), strict=True)(x), expected) <= 2e-2


def assert_stays_narrow(model, folder):
    """The layers keep their own values. Rounding them anew would be off by a tenth."""
    options = {"quantize": "int4", "quantize_exclude": ["lm_head"], "strict": True}
    program, divided = (ktir.compile(model, (IDS,), cards=n, **options) for n in (1, 2))
    assert count(program, "batchmatmulint4") == 7 and not is_widened(program)
    program.save(folder / "saved")
    others = [[each(IDS).logits] for each in (divided, ktir.load(folder / "saved"))]
    for (logits,) in *three_runs(program, (IDS,), folder / "export"), *others:
        assert error(logits, model(IDS).logits) <= 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM"])
@torch.no_grad()
def test_w4a16_stays_narrow_on_request(scheme, tmp_path):
    assert_stays_narrow(checkpoint(scheme, tmp_path), tmp_path)


@pytest.mark.slow
@torch.no_grad()
def test_torchaos_int4_stays_narrow_on_request(tmp_path):
    config = ao.IntxWeightOnlyConfig(
        torch.int4, ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC
    )
    ao.quantize_((model := llama()).model, config)
    assert_stays_narrow(model, tmp_path)


@torch.no_grad()
def test_torchaos_int4_for_cpus_stays_narrow_on_request():
    from torchao.prototype.quantization.int4 import Int4OpaqueTensor

    model, x = (each.bfloat16() for each in layer_and_input())
    weight = Int4OpaqueTensor.from_hp(model[0].weight, [1, 32])
    model[0].weight = torch.nn.Parameter(weight, requires_grad=False)
    for quantize in None, "int4":
        program = ktir.compile(model, (x,), quantize=quantize, strict=True)
        assert is_widened(program) == (quantize is None)
        assert error(program(x), model(x)) <= 2e-2


@pytest.mark.slow
@torch.no_grad()
def test_a_generator_runs_a_w4a16_checkpoint_narrow(tmp_path):
    model = checkpoint("W4A16", tmp_path)
    generator = ktir.compile_generator(model, 64, quantize="int4", quantize_exclude=["lm_head"])
    asked = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (each.generate(IDS, use_cache=True, **asked) for each in (generator, model))
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) <= 2e-2
    assert count(generator.program.entry("decode"), "batchmatmulint4") == 7


@torch.no_grad()
def test_transformers_own_fp8_checkpoints_load(tmp_path):
    model = llama()
    state = model.state_dict()
    for name in [name for name in state if name.endswith("proj.weight")]:
        blocks = state[name].float().unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).to(torch.float8_e4m3fn)
        state[name].copy_((values.float() * scales).view_as(state[name]))
        state |= {name: values.view_as(state[name]), f"{name}_scale_inv": scales[:, 0, :, 0]}
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.save_pretrained(tmp_path, state_dict=state)
    write_arrays(tmp_path / "in.npz", {"input_ids": IDS.numpy()})
    write_arrays(tmp_path / "out.npz", {"logits": model(IDS).logits.numpy()})
    files = ["-i", str(tmp_path / "in.npz"), "--expect", str(tmp_path / "out.npz")]
    assert main(["verify", str(tmp_path), *files]) == 0


TORCHAO = {
    "int8 weights": (ao.Int8WeightOnlyConfig(), True),
    "int8": (ao.Int8DynamicActivationInt8WeightConfig(), False),
    "float8 weights": (ao.Float8WeightOnlyConfig(), False),
    "int4 weights": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), True),
}


@pytest.mark.slow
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


@pytest.mark.slow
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
    program = ktir.compile(layer, (x,), strict=True)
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
