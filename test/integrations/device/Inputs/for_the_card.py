"""What scripts for Torch-Spyre import and call. It runs as local rank 1."""

import logging
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch_spyre._inductor import spyre_hint
from torch_spyre._inductor.wsr import propagate_named_dims as dims
from torch_spyre.ops.fallbacks import FallbackWarning

import ktir

warnings.simplefilter("error", FallbackWarning)
spyre = torch.ops.spyre
torch.manual_seed(0)
host = torch.randn(8, 64).half()

torch.spyre.set_device(1)
x = host.to("spyre:1")
assert x.device == torch.device("spyre:0")
with pytest.raises(RuntimeError, match="invalid device ordinal"):
    host.to("spyre:2")


def hinted(x):
    with spyre_hint(tiles={"M": 2}):
        return x + x


dims.declare_tensor_dim("M", 8)
assert torch.compile(hinted, fullgraph=True)(dims.name_tensor_dims(x, ["M", "K"])).equal(x + x)


def through_fp8(x, scale):
    return spyre.dequantize_fp8_with_scale(spyre.quantize_fp8_with_scale(x, scale), scale)


def overwritten(x, whole):
    spyre.overwrite(x[:2], whole, [0], [3])
    return spyre.overwrite_f(x[2:3], whole, [0], [0])


def multiplied(x, scale):
    narrow = spyre.quantize_fp8_with_scale(x, scale)
    return torch._scaled_mm(narrow, narrow.T, scale, scale, scale[0], out_dtype=torch.float16)


whole_numbers, two = torch.randint(-2, 3, (16, 32)).half(), torch.tensor([2.0]).half()
for wrap in (lambda function: function), torch.compile:
    squares = wrap(multiplied)(whole_numbers.to("spyre"), two.to("spyre"))
    assert squares.cpu().equal(whole_numbers @ whole_numbers.T + 2)

scale = torch.full((8, 1), 2.0**-8).half()
rounded = (host * 256).clamp(-448, 448).to(torch.float8_e4m3fn).half() / 256
for wrap in (lambda function: function), torch.compile:
    assert_close(wrap(through_fp8)(x, scale.to("spyre")).cpu(), rounded, atol=0, rtol=0)
    result, expected = wrap(overwritten)(x, whole := torch.zeros_like(x)), torch.zeros_like(host)
    expected[3:5] = host[:2]
    assert whole.cpu().equal(expected)
    expected[0] = host[2]
    assert result.cpu().equal(expected)

logging.basicConfig(level=logging.INFO, handlers=[handler := logging.Handler()])
handler.emit = (records := []).append
turns, pairs = torch.randn(2, 4, 8, dtype=torch.complex64)
with ktir.profile() as profile:
    product = turns[:1].to("spyre").conj() * pairs.to("spyre")
assert_close(product.cpu(), turns[:1].conj() * pairs)
assert profile.programs and not records
assert torch.cat([x, x], out=x.new_empty(16, 64, dtype=torch.float32))[8:].cpu().equal(host.float())
