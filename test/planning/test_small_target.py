"""The paths that huge tensors take, run for their numbers on a card with a small LX and span."""

import pytest
import torch
import torch.nn.functional as F

import ktir
from helpers.oracle import error, reference
from helpers.workloads import Function, pointwise_chain

SMALL = {"lx_bytes": 8192, "span_bytes": 65536}


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).half() for shape in shapes)


# name: (function, shapes, cores, planners under which it needs a time loop)
CASES = {
    "prime_linear": (F.linear, [(1, 128), (37 * 64, 128)], 32, {"baseline"}),
    "product": (torch.mul, [(8, 64, 1100)] * 2, 4, {"baseline", "joint"}),
    "sum_on_one_core": (torch.add, [(490, 256)] * 2, 1, {"baseline", "joint"}),
    "softmax": (lambda x: x.softmax(-1), [(256, 250)], 4, {"joint"}),
    "attention": (F.scaled_dot_product_attention, [(1, 4, 128, 64)] * 3, 4, {"joint"}),
    "chain": (pointwise_chain(15), [(200, 300)] * 2, 5, {"joint"}),
    "long_mean": (lambda x: x.mean(1), [(64, 3000)], 1, set()),
    "long_k": (torch.matmul, [(64, 1500), (1500, 64)], 1, set()),
}


@pytest.mark.parametrize("planner", ["baseline", "joint"])
@pytest.mark.parametrize("name", CASES)
def test_numbers(name, planner, tmp_path):
    function, shapes, cores, looped = CASES[name]
    model, args = Function(function), normal(*shapes)
    target = ktir.Target(cores=cores, **SMALL)
    program = ktir.compile(model, args, planner=planner, target=target, strict=True)
    expected = reference(model, *args)
    assert error(program(*args), expected) < 3e-3
    assert error(program.check(*args), expected) < 3e-3
    program.export_superdsc(tmp_path)
    assert error(torch.from_numpy(ktir.superdsc.run(tmp_path, *args)[0]), expected) < 6e-3
    if planner in looped:
        assert "scf.for" in program.ir("loops")
        assert any("scf.for" in file.read_text() for file in tmp_path.glob("*/bundle.mlir"))
