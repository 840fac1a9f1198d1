"""Under `fast_math`, float32 work between float16 values is done in DL16 where that is safe."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ktir
from helpers.decoders import decoder
from helpers.runs import assert_runs_match


def opfuncs(program):
    return [op.opfunc for op in program.report().ops]


def rms_norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).half()


def test_a_spelled_norm_keeps_the_squares_of_large_values(tmp_path):
    x = (torch.randn(70, 200, generator=torch.manual_seed(0)) * 9000).half()
    program = ktir.compile(rms_norm, x, fast_math=True, strict=True)
    assert_runs_match(program, rms_norm, (x,), tmp_path, 1e-2)
    conversions = [op for op in program.report().ops if op.opfunc == "dl16tofp32"]
    assert all(200 not in op.sizes for op in conversions)
    assert "dl16tofp32" in opfuncs(ktir.compile(rms_norm, x))


BEYOND_DL16 = {
    "the square of a product": lambda x: rms_norm_of(x.float() * 3e4),
    "an exponential": lambda x: torch.log1p((x.float() * 8).exp()).half(),
    "a large constant": lambda x: (x.float() * 1e12 * 1e-12).half(),
    "a float32 result": lambda x: x.float() * 3e4 * 3e4 * 3e4,
}


def rms_norm_of(wide):
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True))).half()


@pytest.mark.parametrize("name", BEYOND_DL16)
def test_what_needs_the_range_of_float32_stays_in_it(name):
    x, function = torch.linspace(1, 9, 256).view(2, 128).half(), BEYOND_DL16[name]
    result = ktir.compile(function, x, fast_math=True, strict=True)(x)
    torch.testing.assert_close(result, function(x), rtol=1e-2, atol=0)


MAGNIFIED = {
    "an angle": lambda x: (x.float() * 333.3).sin().half(),
    "a logarithm near 1": lambda x: (x.float() * 1e-4 + 1).log().half(),
    "a difference": lambda x: ((x.float() + 300).pow(2) - (x.float() + 299).pow(2)).half(),
    "a softmax": lambda x: (x.float() * 0.3 + 500).softmax(-1).half(),
    "a result that is rounded too": lambda x: torch.cat(
        [y := x.float() * 9e8 * 30, y.rsqrt().half()]
    ),
}


@pytest.mark.parametrize("name", MAGNIFIED)
def test_what_would_show_the_rounding_gets_float32(name):
    x, function = torch.linspace(1, 9, 256).view(2, 128).half(), MAGNIFIED[name]
    result, expected = ktir.compile(function, x, fast_math=True, strict=True)(x), function(x)
    torch.testing.assert_close(result, expected, rtol=0, atol=5e-3 * float(expected.abs().max()))


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = decoder("mamba2", num_hidden_layers=1).backbone.layers[0].mixer

    def forward(self, x):
        return self.mixer(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (96, {}),
        (77, {"numerics": "dl16"}),
        (45, {"target": ktir.Target(cores=4, lx_bytes=1 << 16)}),
    ],
)
def test_a_chunked_scan_is_products_in_16_bits(tokens, options, tmp_path):
    model, x = Mixer(), torch.randn(2, tokens, 128, generator=torch.manual_seed(0)).half()
    program = ktir.compile(model, x, fast_math=True, strict=True, **options)
    assert_runs_match(
        program, copy.deepcopy(model).float().requires_grad_(False), (x,), tmp_path, 2e-2
    )
    assert "absmax" not in opfuncs(program)  # which would find the scales of a float32 product


@pytest.mark.parametrize(("stride", "dilation", "kept"), [(1, 1, 40), (2, 1, 7), (1, 3, 2)])
def test_a_cropped_convolution_computes_only_what_is_kept(stride, dilation, kept, tmp_path):
    weight = torch.randn(64, 1, 4, generator=torch.manual_seed(0)).half()

    def function(x):
        return F.conv1d(x, weight.to(x.dtype), None, stride, 3 * dilation, dilation, 64)[..., :kept]

    x = torch.randn(2, 64, 40).half()
    program = ktir.compile(function, x, strict=True)
    assert_runs_match(program, function, (x,), tmp_path, 1e-2)
    assert all(43 not in op.sizes for op in program.report().ops if "conv" in op.opfunc)
