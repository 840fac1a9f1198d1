"""Programs that invite a form which the back end refuses. Each is planned in another, by both
planners, and its files pass `ktir.superdsc.verify` and give PyTorch's answer."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
import ktir.superdsc
from helpers.oracle import assert_matches, error, opfuncs, reference
from ktir.errors import BackEndWarning


def half(*shape):
    return torch.randn(shape).half()


def ids(limit, *shape):
    return torch.randint(limit, shape)


def conv(*args, **options):
    return nn.Conv2d(*args, **options).half()


CASES = {
    "ragged_softmax": lambda: (nn.Softmax(-1), half(4, 1000)),
    "ragged_softmax_float32": lambda: (nn.Softmax(-1), torch.randn(4, 1000)),
    "one_long_ragged_row": lambda: (lambda x: (x.amax(-1), x.abs().mean(-1)), half(1, 20011)),
    "ragged_staggered_norm": lambda: (lambda x: x.float().square().mean(-1), half(1, 100)),
    "ragged_float32_extremes": lambda: (lambda x: (x.amin(-1), x.amax(-1)), torch.randn(3, 70)),
    "conversion_of_one_row": lambda: (lambda x: (x.float().exp() + 1).half(), half(256)),
    "conversion_of_a_scalar": lambda: (lambda x: x.sum().float() * 3, half(64)),
    "one_token": lambda: (nn.Embedding(50, 4096).half(), ids(50, 1)),
    "a_few_tokens": lambda: (nn.Embedding(50, 128).half(), ids(50, 5)),
    "whole_sticks_of_tokens": lambda: (nn.Embedding(50, 128).half(), ids(50, 2, 32)),
    "ragged_tokens": lambda: (nn.Embedding(50, 128).half(), ids(50, 100)),
    "gather_elements": lambda: (lambda x, at: x.gather(1, at), half(6, 70), ids(70, 6, 9)),
    "gather_rows_of_a_batch": lambda: (
        lambda x, at: x.gather(1, at.expand(-1, -1, 64)),
        half(3, 7, 64),
        ids(7, 3, 2, 1),
    ),
    "scatter_rows": lambda: (
        lambda x, at, rows: x.index_copy(0, at, rows),
        half(40, 256),
        torch.randperm(40)[:32],
        half(32, 256),
    ),
    "sparse_to_dense": lambda: (lambda x, y: x.sum(-1) + y.sum(0), half(70, 64), half(8, 70)),
    "dense_to_sparse": lambda: (lambda x, y: x * y.sum(0)[:, None], half(70, 64), half(8, 70)),
    "conv_3x3": lambda: (nn.Sequential(conv(64, 64, 3, padding=1), nn.ReLU()), half(1, 64, 14, 14)),
    "conv_ragged_channels": lambda: (conv(40, 8, (1, 3)), half(2, 40, 5, 9)),
    "conv_after_a_transpose": lambda: (
        nn.Sequential(nn.Linear(64, 10), nn.Conv2d(64, 64, 3), nn.Linear(8, 5)).half(),
        half(1, 64, 6, 64),
    ),
    "conv_stem": lambda: (conv(3, 16, 7, stride=2, padding=3), half(1, 3, 20, 21)),
    "conv_strided": lambda: (conv(64, 64, 3, stride=2), half(16, 64, 6, 8)),
    "conv_dilated_groups": lambda: (conv(8, 12, 3, dilation=2, groups=4), half(2, 8, 9, 9)),
    "conv_long_filter": lambda: (nn.Conv1d(2, 3, 50).half(), half(1, 2, 80)),
    "depthwise": lambda: (conv(70, 70, 3, padding=1, groups=70), half(1, 70, 7, 7)),
    "depthwise_strided": lambda: (conv(8, 8, 3, stride=2, groups=8), half(2, 8, 8, 8)),
    "depthwise_line": lambda: (nn.Conv1d(64, 64, 4, groups=64).half(), half(1, 64, 20)),
    "depthwise_dilated": lambda: (conv(8, 8, 3, dilation=2, groups=8), half(1, 8, 9, 9)),
    "conv_strided_row": lambda: (conv(64, 8, (1, 3), (1, 2)), half(17, 64, 32, 5)),
    "conv_5x4": lambda: (conv(64, 8, (5, 4), padding=(5, 1)), half(1, 64, 3, 6)),
    "conv_dilated": lambda: (conv(64, 8, 3, dilation=(2, 3), padding=1), half(2, 64, 7, 9)),
    "depthwise_long": lambda: (conv(8, 8, (2, 19), 2, 9, groups=8), half(1, 8, 3, 12)),
    "wide_pools": lambda: (
        lambda x: (F.max_pool1d(x, 23, 2, 5, 3), F.avg_pool1d(x, 11, 1, 4)),
        half(2, 8, 90),
    ),
    "max_pool": lambda: (nn.MaxPool2d(3, 2, 1), half(1, 64, 9, 9)),
    "average_tiles": lambda: (lambda x: F.avg_pool2d(x, 2).relu(), half(1, 64, 8, 8)),
    "average_line": lambda: (nn.AvgPool1d(3, 1), half(2, 8, 9)),
    "integers_in_float32": lambda: (torch.mul, torch.randn(4, 64), ids(9, 4, 64)),
    "float32_comparison": lambda: (torch.lt, torch.randn(4, 64), torch.randn(4, 64)),
}


def compiled(name, **options):
    torch.manual_seed(0)
    model, *args = CASES[name]()
    return ktir.compile(model, tuple(args), strict=True, **options), model, args


@pytest.mark.parametrize("planner", ["joint", "baseline"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error::ktir.errors.BackEndWarning")
def test_export_keeps_the_rules(name, planner, tmp_path):
    program, model, args = compiled(name, planner=planner)
    expected = reference(model, *args)
    assert error(program.check(*args), expected) < 5e-3
    program.export_superdsc(tmp_path)
    ktir.superdsc.verify(tmp_path)
    results = [torch.from_numpy(array) for array in ktir.superdsc.run(tmp_path, *args)]
    assert error(results, expected) < 1e-2
    report = program.report().to_dict()
    moves = (op for op in report["ops"] if op["opfunc"] == "ReStickifyOpHBM")
    from_lx = any(op["memory"][0] == "lx" for op in moves)
    assert report["unconfirmed"] == ["restickify-from-lx"] * from_lx


@pytest.mark.parametrize(
    ("name", "opfunc"),
    [
        ("conv_3x3", "conv2d"),
        ("conv_strided", "conv2d"),
        ("conv_dilated", "conv2d"),
        ("conv_stem", "batchmatmul"),
        ("depthwise_line", "depthwiseconv2dnative"),
        ("average_tiles", "avgpoolfwd"),
    ],
)
def test_the_back_ends_own_op_is_used_where_it_applies(name, opfunc):
    assert opfuncs(compiled(name)[0])[opfunc] == 1


@pytest.mark.parametrize(
    ("name", "sticks"), [("a_few_tokens", 1), ("whole_sticks_of_tokens", 2), ("ragged_tokens", 100)]
)
def test_indices_are_dense_where_they_need_no_padding(name, sticks, tmp_path):
    compiled(name)[0].export_superdsc(tmp_path)
    steps = json.loads((tmp_path / "manifest.json").read_text())["steps"]
    assert [step["size"] for step in steps if step.get("limit")] == [128 * sticks]


def test_cores_share_the_whole_sticks_of_a_long_ragged_row():
    ops = compiled("one_long_ragged_row")[0].report().to_dict()["ops"]
    maxima = [(op["sizes"], op["cores"]) for op in ops if op["opfunc"] == "max"]
    assert sorted(maxima) == [([1579], 1), ([18432], 24)]


def test_a_write_back_that_no_dci_converts_is_cast_on_the_host(tmp_path):
    def mark(seen, x):
        seen[1:3] = x > 0
        return x * 2

    seen, x = torch.ones(4, 64, dtype=torch.int32), torch.randn(2, 64)
    ktir.compile(mark, (seen, x)).export_superdsc(tmp_path)
    ktir.superdsc.verify(tmp_path)
    mark(expected := seen.clone(), x)
    ktir.superdsc.run(tmp_path, seen, x)
    assert torch.equal(seen, expected)


def test_an_index_beyond_its_own_dim_is_refused():
    program, _, (x, at) = compiled("gather_elements")
    at[0, 0] = 70
    with pytest.raises(ktir.Error, match="index"):
        program(x, at)


@pytest.mark.parametrize("planner", ["joint", "baseline"])
def test_fp8_matmul_keeps_k_whole(planner, tmp_path):
    model = nn.Linear(4096, 128, bias=False).half()
    program = ktir.compile(model, (half(1, 4096),), quantize="fp8", planner=planner)
    program.export_superdsc(tmp_path)
    ktir.superdsc.verify(tmp_path)
    assert program.report().to_dict()["unconfirmed"] == ["narrow-rate"]


def test_a_pinned_split_that_breaks_a_rule_runs_but_is_not_exported(tmp_path):
    model, x = nn.Linear(512, 64).half(), half(8, 512)
    with pytest.warns(BackEndWarning, match=r"batchmatmulfp8 at .* fp8-depth"):
        program = ktir.compile(model, (x,), quantize="fp8", splits={"*": {"k": 2}})
        assert error(program(x), reference(model, x)) < 0.1
    with pytest.raises(ktir.Error, match=r"batchmatmulfp8 at .* fp8-depth"):
        program.export_superdsc(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_report_names_a_float32_first_input_that_is_broadcast():
    column, matrix = torch.ones(4, 1), torch.ones(4, 64)
    for args, expected in ((column, matrix), ["float32-broadcast"]), ((matrix, column), []):
        assert ktir.compile(torch.sub, args).report().to_dict()["unconfirmed"] == expected


def test_report_names_the_ops_that_rest_on_an_unconfirmed_reading():
    report = ktir.compile(
        lambda x: x.exp() + x.exp().T, (torch.randn(64, 64),), planner="baseline"
    ).report()
    assert report.to_dict()["unconfirmed"] == ["restickify-32-bit"]
    ops = report.to_dict()["ops"]
    assert [op["opfunc"] for op in ops if op["unconfirmed"]] == ["ReStickifyOpHBM"]
    assert re.search(r"restickify-32-bit .* 1 +ReStickifyOpHBM", str(report))


@pytest.mark.parametrize("batch", [1, 3])
def test_an_image_beyond_the_span_is_convolved_in_bands(batch):
    model, target = conv(64, 64, 3, padding=2), ktir.Target(span_bytes=2**18)
    program = assert_matches(model, half(batch, 64, 40, 30), target=target)
    assert opfuncs(program)["conv2d"] == 2 * batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "image", "weight"),
    [
        (F.conv1d, (1, 1, 2_000_000), (1, 1, 1025)),
        (lambda x, w: F.conv2d(x, w, groups=2), (4, 256, 1024, 1024), (256, 128, 7, 7)),
    ],
)
def test_a_convolution_fits_although_its_patches_would_not(function, image, weight):
    args = tuple(torch.empty(shape, dtype=torch.half, device="meta") for shape in (image, weight))
    assert ktir.compile(function, args, strict=True).report().to_dict()["time_us"] > 0


def test_a_large_filter_is_cut_into_pieces_that_the_back_end_takes():
    assert opfuncs(compiled("conv_5x4")[0])["conv2d"] == 4
    assert opfuncs(compiled("depthwise_long")[0])["depthwiseconv2dnative"] == 3


def test_a_convolution_with_one_window_names_its_dims_as_torch_spyre_does(tmp_path):
    compiled("conv_ragged_channels")[0].export_superdsc(tmp_path)
    files = (json.loads(path.read_text()) for path in tmp_path.glob("*/*.json"))
    roots = [root for file in files for root in file.values()]
    (dims,) = (root["numWkSlicesPerDim_"] for root in roots if "conv2d" in root["dscs_"][0])
    assert set(dims) == {"mb", "i", "j", "in", "out", "ki"}


@pytest.mark.slow
def test_each_token_picks_its_score_from_a_whole_vocabulary():
    def scores(x, head, tokens):
        return (x @ head).log_softmax(-1).gather(1, tokens)

    with torch.device("meta"):
        args = half(4096, 64), half(64, 128256), ids(128256, 4096, 1)
    assert ktir.compile(scores, args, strict=True).report().to_dict()["time_us"] > 0


def test_a_table_that_would_crowd_the_card_is_gathered_in_parts():
    def pick(x, at):
        return x.gather(1, at)

    target = ktir.Target(ddr_bytes=2**20)
    assert_matches(pick, half(7, 1500), ids(1500, 7, 3), tolerance=0, target=target)


def test_report_names_forms_that_only_some_back_ends_take():
    def unconfirmed(function, *shapes):
        args = [torch.empty(shape, dtype=torch.half, device="meta") for shape in shapes]
        return ktir.compile(function, args).report().to_dict()["unconfirmed"]

    attention = torch.nn.functional.scaled_dot_product_attention
    assert "restickify-from-lx" in unconfirmed(lambda x, w: (x @ w).T @ x, *[(1024, 1024)] * 2)
    assert "long-bundle" in unconfirmed(attention, *[(1, 32, 32768, 128)] * 3)
