"""Programs whose plans were once illegal or racy."""

import pytest
import torch

import ktir
import ktir.superdsc
from helpers.traffic import exported_traffic
from ktir.machine.options import PLANNERS

F16 = torch.float16


@pytest.mark.parametrize("planner", PLANNERS)
def test_the_last_write_to_a_repeated_row_wins(planner):
    x, rows = torch.zeros(4, 64).half(), torch.arange(32) % 3
    source = torch.arange(32).half()[:, None].repeat(1, 64)
    program = ktir.compile(torch.index_copy, (x, 0, rows, source), planner=planner, strict=True)
    assert program.check(x, 0, rows, source)[:, 0].tolist() == [30, 31, 29, 0]


@pytest.mark.parametrize(("planner", "most_passes"), [("baseline", 5), ("joint", 3)])
def test_a_stick_of_an_outer_dim_is_brought_within_the_span(planner, most_passes, tmp_path):
    """In the default order, the 64 steps of the middle dim that fill a stick take 512 MiB."""
    x = torch.empty(65536, 64, 64, dtype=F16, device="meta")
    program = ktir.compile(lambda x: x + x.mT, (x,), planner=planner)
    program.export_superdsc(tmp_path)
    assert ktir.superdsc.verify(tmp_path)
    # The add reads two tensors and writes one. The baseline also restickifies one of them.
    assert 2 * x.nbytes <= exported_traffic(tmp_path) <= most_passes * x.nbytes


@pytest.mark.parametrize("planner", PLANNERS)
def test_dims_that_are_reordered_for_the_span_keep_their_values(planner):
    x = (torch.arange(32 * 64 * 64) % 251).reshape(32, 64, 64).half()
    target = ktir.Target(span_bytes=65536)
    program = ktir.compile(lambda x: x + x.mT, (x,), planner=planner, target=target)
    assert torch.equal(program.check(x), x + x.mT)


def test_a_span_that_nothing_can_meet_is_refused():
    x, target = torch.zeros(64, 64, dtype=F16), ktir.Target(span_bytes=4096)
    with pytest.raises(ktir.UnsupportedError, match=r"spans 8,192 bytes .* however it is split"):
        ktir.compile(lambda x: x + x.T, (x,), target=target, planner="baseline")


def test_a_gather_of_broadcast_rows_is_exported(tmp_path):
    def function(x, rows):
        return x.repeat_interleave(3, 1)[rows]

    x, rows = torch.arange(280).reshape(4, 70).half(), torch.tensor([3, 0, 1])
    ktir.compile(function, (x, rows), strict=True).export_superdsc(tmp_path)
    assert ktir.superdsc.run(tmp_path, x, rows)[0].tolist() == function(x, rows).tolist()


def test_a_dilated_window_is_tiled_along_its_positions():
    """Its taps have the longer stride, but cannot be cut."""
    x, weight = torch.ones(5, 1, 7, 320, dtype=F16), torch.ones(1, 1, 2, 3, dtype=F16)
    target = ktir.Target(cores=2, span_bytes=65536)
    program = ktir.compile(torch.conv2d, (x, weight), {"dilation": 2}, target=target)
    assert program.check(x, weight, dilation=2).unique().tolist() == [6]


def test_an_op_is_tiled_again_when_another_pads_its_buffer():
    def function(x, weight):
        planes = torch.conv2d(x.permute(2, 0, 1), weight, stride=2, dilation=2, groups=4096)
        return planes.reshape(8192, 32, 496)

    shapes = (65, 1024, 4096), (8192, 1, 3, 1)
    inputs = tuple(torch.empty(shape, dtype=F16, device="meta") for shape in shapes)
    target = ktir.Target(cores=1, span_bytes=ktir.Target.span_bytes // 2)
    program = ktir.compile(function, inputs, target=target, planner="baseline")
    assert "scf.for" in program.ir("loops")
