"""`ktir.compile(..., quantize=...)`, against the same quantisation in plain PyTorch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers import models
from helpers.oracle import error
from helpers.quantized import (
    TOPS,
    QuantisedLinear,
    distance,
    dl16,
    embeddings,
    perplexity,
    quantised,
    sentence_inputs,
)
from helpers.small_models import mlp, rows
from ktir.tools import cli

pytestmark = pytest.mark.usefixtures("_inference")


@pytest.fixture
def _inference():
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def narrow_modules(program):
    return [op["module"] for op in program.report().to_dict()["ops"] if op["speedup"] > 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", TOPS)
def test_a_layer_is_the_reference_up_to_the_rounding_of_its_result(scheme, dtype):
    layer = nn.Linear(300, 90).to(dtype)
    x = (torch.randn(2, 3, 300) * torch.logspace(-3, 3, 3)[:, None]).to(torch.bfloat16).to(dtype)
    x[0, 0], layer.weight[5] = 0, 0
    result = ktir.compile(layer, quantize=scheme, strict=True).check(x)
    expected = QuantisedLinear(layer, scheme, dl16)(x.float())
    assert result.dtype == dtype
    for ours, theirs in zip(result.flatten(0, 1), expected.flatten(0, 1), strict=True):
        assert error(ours, theirs) < (8e-3 if dtype == torch.bfloat16 else 2e-3)


def test_padding_to_whole_groups_changes_no_bit():
    ragged, whole = (nn.Linear(size, 64, bias=False).half() for size in (192, 256))
    whole.weight.copy_(F.pad(ragged.weight, (0, 64)))
    x = torch.randn(4, 192).half()
    expected = ktir.compile(whole, quantize="int4")(F.pad(x, (0, 64)))
    assert torch.equal(ktir.compile(ragged, quantize="int4")(x), expected)


def test_sums_beyond_float16_survive():
    layer, x = nn.Linear(4096, 64, bias=False).half(), torch.ones(1, 4096).half()
    layer.weight.fill_(1 / 64)
    for scheme in TOPS:
        assert error(ktir.compile(layer, quantize=scheme)(x), layer(x)) < 3e-3


@pytest.mark.parametrize(("name", "scheme"), [("bert", "fp8"), ("llama", "int8"), ("gpt2", "int4")])
def test_every_linear_layer_of_a_model_is_quantised_and_nothing_else(name, scheme):
    model, inputs = models.tiny(name)
    inputs |= {"use_cache": False}
    program = ktir.compile(model, (), inputs, quantize=scheme, strict=True)
    linear = [p for p, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")]
    assert sorted(narrow_modules(program)) == sorted(linear)
    bound = {"int8": 0.03, "fp8": 0.08, "int4": 0.15}[scheme]
    assert distance(program.check(**inputs)[0], model(**inputs)[0]) < bound


def test_modules_are_excluded_by_path_with_all_that_they_hold():
    model = nn.Sequential(mlp()[0], nn.Sequential(nn.Linear(64, 64)).half())

    def left(exclude):
        program = ktir.compile(model, (rows(),), quantize="int8", quantize_exclude=exclude)
        return narrow_modules(program)

    assert left([]) == ["0.up", "0.down", "1.0"]
    assert left("0") == ["1.0"]
    assert left(["*.up", "1"]) == ["0.down"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "nf4"}, r"must be one of \('int8', 'fp8', 'int4'\), but is 'nf4'"),
        ({"quantize": torch.int8}, "must be one of"),
        ({"quantize": "int8", "quantize_exclude": [1]}, "must be a list of module paths"),
        ({"quantize": "int8", "quantize_exclude": ["upp"]}, "'upp', which matches no module"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(*mlp(), **options)


def test_weights_are_quantised_again_when_they_change():
    layer, x = nn.Linear(64, 64, bias=False).half(), rows()
    program = ktir.compile(layer, quantize="int8")
    before = program(x)
    layer.weight *= 2
    assert torch.equal(program(x), before * 2)


@pytest.mark.parametrize("scheme", TOPS)
def test_saved_and_resumed_programs_stay_quantised(scheme, tmp_path):
    model, (x,) = mlp()
    program = ktir.compile(model, (x,), quantize=scheme, quantize_exclude=["down"])
    program.save(tmp_path / "saved")
    loaded = ktir.load(tmp_path / "saved")
    assert torch.equal(loaded(x), program(x))
    assert narrow_modules(loaded) == ["up"]
    for stage in "torch", "graph", "sticks":
        assert ktir.compile(program.ir(stage)).ir("scratchpad") == program.ir("scratchpad")
    with pytest.raises(ktir.Error, match=f"reached stage graph with quantize='{scheme}'"):
        ktir.compile(program.ir("graph"), quantize="fp8" if scheme == "int8" else "int8")


def test_the_command_takes_the_options(capsys, tmp_path):
    model, page = "test/helpers/small_models.py:mlp", str(tmp_path / "report.html")
    cli.main(["report", model, "-o", page, "--quantize", "int4", "--quantize-exclude", "up"])
    printed = capsys.readouterr().out
    rows = re.findall(r"(?m)^ (batchmatmul\w*)~", printed)
    assert sorted(rows) == ["batchmatmul", "batchmatmulint4"]
    assert "derived" in printed


def test_torch_compile_takes_the_options():
    torch.compiler.reset()
    options = {"quantize": "int4", "quantize_exclude": ["down"], "strict": True}
    for scale in 1, 3:  # the second model shares the first one's graph
        model, (x,) = mlp()
        model.up.weight *= scale
        result = torch.compile(model, backend="ktir", options=options)(x)
        assert torch.equal(result, ktir.compile(model, **options)(x))
        assert error(result, model(x)) > 1e-2


@pytest.mark.parametrize("scheme", TOPS)
def test_exported_kernels_give_what_their_vectors_say(scheme, tmp_path):
    layer, x = nn.Linear(200, 70).half(), torch.randn(3, 200).half()
    ktir.compile(layer, (x,), quantize=scheme, cores=2).export_ktir(tmp_path / "kernels", (x,))
    for path in (tmp_path / "kernels").glob("*.mlir"):
        vectors = dict(np.load(path.with_suffix(".npz")))
        given = {name[3:]: array for name, array in vectors.items() if name.startswith("in_")}
        results = ktir.load_kernel(path).run(**given)
        for name in (name for name in vectors if name.startswith("out_")):
            assert results[name[4:]].tobytes() == vectors[name].tobytes()


def granite_layer(tokens, scheme):
    """Two layers less one leaves neither the embedding nor the head."""
    reports = []
    for layers in 1, 2:
        model, inputs = models.granite_8b(tokens, layers)
        program = ktir.compile(model, (), inputs | {"use_cache": False}, quantize=scheme)
        reports.append(report := program.report().to_dict())
        assert report["time_us"] >= report["floor_us"]
        assert report["min_ddr_bytes"] <= report["ddr_bytes"] < 1.02 * report["min_ddr_bytes"]
    return reports[1]["ddr_bytes"] - reports[0]["ddr_bytes"]


@pytest.mark.slow
def test_decoding_granite_moves_a_half_or_a_quarter_as_much():
    wide = granite_layer(1, None)
    for scheme, most in {"int8": 0.55, "fp8": 0.55, "int4": 0.3}.items():
        assert granite_layer(1, scheme) <= most * wide


@pytest.mark.parametrize(("scheme", "speedup"), [("int8", 2), ("fp8", 2)])
def test_narrow_throughput_is_derived_and_lowers_the_floor(scheme, speedup):
    with torch.device("meta"):
        layer, x = nn.Linear(8192, 8192, bias=False).half(), torch.empty(16384, 8192).half()
    wide, narrow = (
        ktir.compile(layer, (x,), quantize=q).report().to_dict() for q in (None, scheme)
    )
    assert narrow["floor_us"] == pytest.approx(wide["floor_us"] / speedup)
    assert narrow["floor_us"] <= narrow["time_us"] < wide["time_us"]
    assert [any("derived" in note for note in each["notes"]) for each in (wide, narrow)] == [0, 1]


def assert_layers_agree(model, inputs, scheme, paths):
    """Rounding to a narrow format magnifies any difference, so layers get the same input."""
    seen = {}
    hooks = [model.get_submodule(path).register_forward_pre_hook(seen.setdefault) for path in paths]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    assert len(seen) == len(paths)
    for layer, (x,) in seen.items():
        expected = QuantisedLinear(layer, scheme, dl16)(x.float())
        assert error(ktir.compile(layer, quantize=scheme)(x), expected) < 3e-3


@pytest.mark.models
@pytest.mark.parametrize(("scheme", "least"), [("int8", 0.99), ("fp8", 0.99), ("int4", 0.9)])
def test_minilm(scheme, least):
    exact, half = (models.checkpoint("minilm", dtype)[0] for dtype in (torch.float32, torch.half))
    inputs = sentence_inputs()
    reference, theirs = embeddings(exact, inputs), embeddings(quantised(exact, scheme), inputs)
    ours = embeddings(ktir.compile(half, quantize=scheme, strict=True).check, inputs)
    cosines = F.cosine_similarity(ours, reference)
    assert min(cosines[:-1].min(), cosines.mean()) >= least
    # The scheme itself does worse on one word: int8 gives 0.969 in PyTorch too.
    assert cosines[-1] >= F.cosine_similarity(theirs, reference)[-1] - (1 - least)
    assert distance(ours, theirs) < distance(theirs, reference)
    assert distance(ours, reference) == pytest.approx(distance(theirs, reference), rel=0.15)
    parts = "attention.self.query", "attention.output.dense", "intermediate.dense", "output.dense"
    assert_layers_agree(half, inputs, scheme, [f"encoder.layer.5.{part}" for part in parts])


@pytest.mark.models
@pytest.mark.parametrize("scheme", TOPS)
def test_smollm2(scheme):
    exact, inputs = models.checkpoint("smollm2", torch.float32)
    half, inputs = models.checkpoint("smollm2")[0], inputs | {"use_cache": False}
    reference, theirs = exact(**inputs).logits, quantised(exact, scheme)(**inputs).logits
    ours = ktir.compile(half, quantize=scheme, strict=True)(**inputs).logits
    assert distance(ours, theirs) < distance(theirs, reference)
    # PyTorch's own float16 run shows how far apart two right answers end up after 30 layers.
    # int4 has several more steps, which that run must round as the device does.
    control = quantised(half, scheme, **{"rounded": dl16} if scheme == "int4" else {})
    control = control(**inputs).logits
    assert distance(ours, theirs) < 1.15 * distance(control, theirs)
    assert distance(ours, reference) == pytest.approx(distance(theirs, reference), rel=0.15)
    losses = [np.log(perplexity(logits, inputs["input_ids"])) for logits in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert losses[0] - np.log(perplexity(reference, inputs["input_ids"])) < np.log(1.8)
    parts = "self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"
    assert_layers_agree(half, inputs, scheme, [f"model.layers.11.{part}" for part in parts])
