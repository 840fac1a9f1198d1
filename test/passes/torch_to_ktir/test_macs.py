"""The report counts the model's multiply-adds, not those of the ops that it is lowered to."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import ktir


def rotary(x, sines):
    return torch.cat([-x[..., 128:], x[..., :128]], -1) * sines


CASES = {
    "linear": (F.linear, (2, 5, 70), (9, 70)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (2, 5, 7), (2, 3, 7)),
    "attention": (F.scaled_dot_product_attention, (2, 5, 8), (2, 7, 8), (2, 7, 6)),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=4), (1, 4, 6, 6), (4, 1, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, stride=4), (1, 4, 9), (4, 6, 4)),
    "rotary": (rotary, (5, 256), (256,)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_count_is_pytorchs(name):
    function, *shapes = CASES[name]
    args = [torch.zeros(shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*args)
    program = ktir.compile(function, args, dtype=torch.float16, strict=True)
    assert program.report().to_dict()["macs"] == counter.get_total_flops() // 2


def test_a_product_that_lowering_adds_does_not_raise_the_floor():
    args = torch.zeros(512, 256).half(), torch.zeros(256).half()
    report = ktir.compile(rotary, args, cores=1).report()
    assert any(op.macs for op in report.ops)
    assert report.floor_us == pytest.approx(report.min_ddr_bytes / 150e3)
