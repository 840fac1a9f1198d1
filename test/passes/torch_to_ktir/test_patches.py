"""Convolutions as products of patches, which the upload or the device makes."""

import torch
from torch import nn

import ktir
from helpers.random_forms import Case

MOVES = {"reshape", "permute", "constant_pad_nd", "slice", "unfold"}


def test_the_upload_makes_the_patches_of_an_input(tmp_path):
    Case("F.conv2d(x, w, None, 2, 3)", {"x": (1, 3, 32, 32), "w": (64, 3, 7, 7)}).check(tmp_path)
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False).half()
    report = ktir.compile(stem, (torch.randn(1, 3, 32, 32).half(),), strict=True).report().to_dict()
    assert [op["opfunc"] for op in report["ops"] if op["opfunc"] != "identity"] == ["batchmatmul"]
    assert report["copy_bytes"] == 2 * 16 * 16 * (3 * 7 * 7 + 64)
    assert {name.split(".")[1] for name in report["prep_ops"]} <= MOVES
    assert report["min_ddr_bytes"] == 2 * (3 * 32 * 32 + 64 * 3 * 7 * 7 + 64 * 16 * 16)


def test_patches_that_would_swell_the_upload_are_made_on_the_device(tmp_path):
    case = Case("F.conv2d(x, w, None, 1, 3)", {"x": (1, 1, 9, 9), "w": (2, 1, 7, 7)})
    assert case.check(tmp_path)["prep_ops"] == []


def test_an_input_that_the_model_overwrites_is_read_as_it_then_is():
    def model(x, weight):
        return torch.conv2d(x.mul_(2), weight, None, 2, 1)

    x, weight = torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3)
    program = ktir.compile(model, (x.clone(), weight), strict=True)
    torch.testing.assert_close(program(x.clone(), weight), model(x, weight), atol=1e-4, rtol=0)


def test_an_infinity_reaches_only_its_own_windows():
    for channels in 3, 64:
        layer = nn.Conv2d(channels, 4, 3, 2, 1).half().requires_grad_(False)
        x = torch.randn(1, channels, 8, 8).half()
        x[0, 1, 4, 4] = torch.inf
        assert ktir.compile(layer, (x,))(x).isfinite().equal(layer(x).isfinite())


def test_a_strided_convolution_copies_each_tap_once(tmp_path):
    case = Case("F.conv2d(x.relu(), w, None, 2, 1)", {"x": (1, 128, 12, 12), "w": (64, 128, 3, 3)})
    copies = [op for op in case.check(tmp_path)["ops"] if op["opfunc"] == "identity"]
    assert sum(sorted(op["sizes"]) == [6, 6, 128] for op in copies) == 9
