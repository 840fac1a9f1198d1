"""Each family of rules against PyTorch. A case is a function and the shapes of its inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.oracle import assert_matches
from helpers.precision import matmul_precision
from helpers.runs import assert_runs_match

INF = float("inf")


def ids(*values):
    return torch.tensor(values)


def _batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    return norm


def _written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


MOVES = {
    "input_returned": (lambda x: (x, x.t()), (3, 5)),
    "regroup_across_dims": (lambda x: x.t().reshape(4, 15).t(), (6, 10)),
    "slice_of_merged_dims": (lambda x: x.transpose(0, 1).reshape(5, 12)[:, 3:10:2], (3, 5, 4)),
    "steps_that_do_not_nest": (lambda x: x.view(4, 10)[:, ::3], (40,)),
    "select_and_unbind": (lambda x: (x[-1, :, 2], *x.unbind(1)), (3, 2, 4)),
    "split_and_chunk": (lambda x: (*x.split(3, 1), *x.chunk(2), *x.split([1, 0, 6], -1)), (3, 7)),
    "repeat": (lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0)), (3, 5)),
    "cat_with_empty": (lambda x, y: torch.cat([x, y[:, :0], y, x], 1), (3, 5), (3, 70)),
    "stack": (lambda x, y: torch.stack([x, y], -1), (3, 5), (3, 5)),
    "pad_and_crop": (lambda x: F.pad(x, (2, -1, 0, 3), value=1.5), (2, 3, 5)),
    "pad_modes": (
        lambda x: [F.pad(x, (2, 1, 1, 0), mode) for mode in ("reflect", "replicate", "circular")],
        (2, 4, 5),
    ),
    "flip_and_roll": (lambda x: (x.flip(0, 2), x.roll((1, -2), (0, 2)), x.roll(4)), (3, 2, 5)),
    "triangles": (lambda x: (x.tril(1), x.triu()), (2, 4, 5)),
    "embedding": (lambda t, i: F.embedding(i, t), (9, 70), ids([8, 0, 3], [1, 1, 2])),
    "embedding_of_one_row": (lambda t, i: F.embedding(i, t), (1, 7), ids(0, 0)),
    "index_select_last": (lambda x, i: x.t().index_select(1, i), (6, 5), ids(5, 0, 0)),
    "gather": (lambda x, i: x.gather(1, i), (3, 6), ids([5, 0], [2, 2])),
    "index_negative": (lambda x, i: (x[i], x[:, i, i], x[i, :, i]), (4, 3, 5), ids(-1, 2)),
    "index_rank_0": (lambda x, i: x.index_select(0, i), (4, 3), torch.tensor(2)),
    "index_copy": (lambda x, i, y: x.index_copy(1, i, y), (2, 9, 5), ids(7, 0), (2, 2, 5)),
    "index_put": (lambda x, i, y: _written(x, (i, i), y), (4, 5, 3), ids(-1, 2), (3,)),
    "masked_put": (lambda x: _written(x, x > 0, 2.0), (4, 5)),
    "masked_rows": (lambda x, row: _written(x, x[..., 0] > 0, row), (3, 4, 5), (5,)),
    "put": (lambda x, i, y: x.put(i, y), (4, 5), ids([-1, 2], [7, 0]), (4,)),
    "write_strided": (lambda x, y: _written(x, (1, slice(1, None, 2)), y), (3, 8), (4,)),
    "write_into_zeros": (lambda x: _written(x.new_zeros(4, 9), (..., 2), x), (4,)),
    "rank_8": (lambda x: x.permute(7, 5, 3, 1, 6, 4, 2, 0), (2,) * 8),
    "rank_7_indexed": (
        lambda x, i: x.index_copy(3, i, x.index_select(3, i.flip(0))),
        *((2, 2, 2, 3, 2, 2, 2), ids(2, 0)),
    ),
    "rank_7_cat": (lambda x: torch.cat([x, x[:, :1]], 1), (2, 3, 2, 2, 2, 2, 2)),
    "empty": (lambda x, y: (x + 1, x.sum(0), x.t() @ x, torch.cat([x, y])), (0, 3), (2, 3)),
    "topk": (lambda x: (*x.topk(3), *x.topk(2, 0, largest=False)), (4, 9)),
    "max_and_argmin": (lambda x: (*x.max(1), x.argmin(), x.argmax(0, keepdim=True)), (3, 300)),
    "comparisons": (lambda x, y: (x < y, x >= 0.1, x != x, (x > 0) & ~(y > 0)), (3, 5), (5,)),
    "quantifiers": (lambda x: ((x > 1).any(1), (x > -1).all(), (x > 0).sum(0)), (6, 5)),
    "where": (lambda x, y: (x.where(x > y, y), x.masked_fill(y > 0, -INF)), (3, 5), (5,)),
    "mask_input": (lambda x, m: (x * m, x.masked_fill(~m, 3)), (2, 2), ids([1, 0], [0, 1]) > 0),
}

ARITHMETIC = {
    "scalars": (lambda x: (2 - x, x / 3, 1 / x.exp(), torch.add(x, x, alpha=2), x * 1e-3), (3, 5)),
    "broadcast": (lambda x, y, s: x * y + s, (3, 1, 5), (4, 1), ()),
    "unlike_splits": (lambda x, y: x.t().flatten() + y.t().flatten(), (2, 3), (3, 2)),
    "rank_8": (lambda x: (x + x.permute(*range(7, -1, -1))).sum((1, 4)), (2,) * 8),
    "powers": (lambda x: [(x.abs() + 1) ** n for n in (0, 2, 3, 0.5, -1, -2, 1.7)], (3, 5)),
    "clamps": (lambda x, y: (x.clamp(-0.5), x.clamp(max=y), F.relu6(x * 4)), (3, 5), (5,)),
    "integer_input": (lambda x, n: x * n + n.float().sqrt(), (2, 3), ids(1, 2, 3)),
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), x.erf()), (4, 70)),
    "smooth": (lambda x: [f(x) for f in (F.silu, F.mish, F.softplus, F.logsigmoid)], (4, 70)),
    "relu_kin": (lambda x: [f(x) for f in (F.leaky_relu, F.elu, F.selu, F.hardswish)], (4, 70)),
    "put_adding": (lambda x, i, y: x.put(i, y, True), (4, 5), ids(-1, 2, 19), (3,)),
    "scattered_products": (
        lambda x, i, y: (x.index_reduce(0, i, y, "prod"), x[:30].index_reduce(0, i, y, "prod")),
        *((200, 5), torch.arange(70) % 30, (70, 5)),
    ),
    "renormed_embedding": (
        lambda t, i: [F.embedding(i, t + 0, max_norm=2, norm_type=p) for p in (1, 2, 2.5)],
        *((9, 5), ids([8, 0, 3], [1, 1, 2])),
    ),
    "addbmm": (lambda c, a, b: c.addbmm(a, b, beta=2, alpha=0.5), (5,), (3, 4, 6), (3, 6, 5)),
    "bilinear": (F.bilinear, (2, 3, 6), (2, 3, 7), (5, 6, 7), (5,)),
    "gated": (lambda x, w: (F.glu(x), F.prelu(x, w)), (2, 3, 8), (3,)),
    "sums": (lambda x: (x.sum(), x.sum((0, 2), keepdim=True), x.mean(1), x.amin(-1)), (3, 4, 5)),
    "sum_of_broadcast": (lambda x: x.expand(7, 3, 5).sum((0, 1)), (3, 5)),
    "sum_of_merged": (lambda x: x.transpose(0, 1).flatten().mean(), (3, 4, 5)),
    "reduce_rank_0": (lambda x: (x.sum(), x.amax(0), x.softmax(0), (x * x).sum(0)), ()),
    "variance": (lambda x: (x.var(1), x.std(), *torch.var_mean(x, 0, correction=0)), (6, 9)),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(1), x.softmax(1, torch.float32)), (5, 70)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (4, 5), w, b), (3, 4, 5), (4, 5), (4, 5)),
    "layer_norm_huge": (lambda x: F.layer_norm(x * 8192, (70,)), (3, 70)),
    "rms_norm_huge": (lambda x, w: F.rms_norm(x * 8192, (70,), w), (3, 70), (70,)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), (2, 6, 3, 4), (6,)),
    "instance_norm": (lambda x: F.instance_norm(x), (2, 3, 9)),
    "batch_norm": (lambda: _batch_norm(6), (2, 6, 3, 4)),
    "conv_batch_norm": (lambda: nn.Sequential(nn.Conv2d(3, 6, 3), _batch_norm(6)), (2, 3, 5, 5)),
    "matmul_vectors": (lambda a, v: (a @ v, v @ a.mT, v @ v), (2, 3, 70), (70,)),
    "matmul_broadcast": (torch.matmul, (2, 1, 3, 4, 9), (5, 1, 9, 6)),
    "matmul_shared_left": (torch.matmul, (4, 9), (2, 3, 9, 6)),
    "matmul_three_batches": (torch.matmul, (2, 3, 2, 4, 9), (2, 3, 2, 9, 6)),
    "matmul_merged_k": (lambda x, w: x.transpose(0, 1).flatten(1) @ w, (3, 4, 5), (15, 6)),
    "matmul_broadcast_k": (lambda x, w: x.expand(4, 15) @ w, (4, 1), (15, 6)),
    "outer_product": (torch.matmul, (4, 1), (1, 6)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (6,), (4, 9), (9, 6)),
    "einsum": (lambda a, b: torch.einsum("bihd,bjhd->bhij", a, b), (2, 3, 4, 8), (2, 5, 4, 8)),
    "attention_causal": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        *((2, 4, 7, 8), (2, 2, 9, 8), (2, 2, 9, 16)),
    ),
    "attention_row_all_masked": (
        lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m),
        *((1, 2, 2, 2), (1, 2, 3, 2), ids([0, 0, 0], [1, 0, 1]) > 0),
    ),
    "attention_bias": (F.scaled_dot_product_attention, (3, 1, 8), (3, 70, 8), (3, 70, 8), (70,)),
    "conv1d": (lambda: nn.Conv1d(5, 7, 3, stride=2, padding=1), (2, 5, 11)),
    "conv2d_dilated": (lambda: nn.Conv2d(3, 5, (3, 2), (1, 2), (2, 0), (2, 1)), (2, 3, 7, 8)),
    "conv2d_unbatched_same": (lambda: nn.Conv2d(1, 4, (2, 1), padding="same"), (1, 6, 5)),
    "conv2d_whole_image": (lambda: nn.Conv2d(3, 1, 4), (1, 3, 4, 4)),
    "conv2d_pointwise_strided": (lambda: nn.Conv2d(4, 6, 1, 2, groups=2), (2, 4, 5, 6)),
    "conv2d_patches": (lambda: nn.Conv2d(3, 5, 4, 4), (2, 3, 9, 12)),
    "conv2d_one_patch": (lambda: nn.Conv2d(2, 1, (1, 4), 4), (1, 2, 1, 4)),
    "conv2d_grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 6)),
    "conv2d_depthwise": (lambda: nn.Conv2d(5, 5, 3, 2, 1, groups=5), (2, 5, 7, 6)),
    "conv2d_depth_multiplier": (lambda: nn.Conv2d(3, 6, 2, groups=3), (1, 3, 4, 4)),
    "conv2d_computed_weight": (lambda x, w: F.conv2d(x, w * 0.5), (1, 3, 4, 4), (2, 3, 2, 2)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, padding=1), (2, 2, 3, 4, 3)),
    "conv_transpose": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (1, 4, 3, 4)),
    "max_pool": (lambda x: F.max_pool2d(x - 4, 3, 2, 1, ceil_mode=True), (2, 3, 8, 7)),
    "max_pool_1d_3d": (lambda x: (F.max_pool1d(x[0], 2), F.max_pool3d(x, 2)), (2, 4, 5, 6)),
    "avg_pool": (
        lambda x: [F.avg_pool2d(x, 3, 2, 1, True, counted) for counted in (True, False)],
        (2, 3, 8, 7),
    ),
    "adaptive_pool": (lambda x: [F.adaptive_avg_pool2d(x, n) for n in (1, (2, 3))], (2, 3, 8, 7)),
    "decomposed": (
        lambda x, y: (F.mse_loss(x, y), x.lerp(y, 0.3), x.addcmul(x, y)),
        (3, 5),
        (3, 5),
    ),
}


def _build(case, dtype):
    """A function of no arguments makes a module."""
    function, *specs = case
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if getattr(getattr(function, "__code__", None), "co_argcount", None) == 0:
            function = function().eval().to(dtype)
        return function, *(torch.randn(s).to(dtype) if type(s) is tuple else s for s in specs)


@pytest.mark.parametrize("name", MOVES)
def test_moves_and_choices_are_exact(name):
    assert_matches(*_build(MOVES[name], torch.float16), tolerance=0)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(name):
    assert_matches(*_build(ARITHMETIC[name], torch.float16))


def test_a_norms_statistics_have_the_dtype_that_the_cpu_gives():
    def function(x):
        return torch.native_layer_norm(x, [9], None, None, 1e-5)

    x = torch.randn(3, 9).half()
    assert [y.dtype for y in ktir.compile(function)(x)] == [y.dtype for y in function(x)]


PRODUCTS = ["addmm", "attention_causal"]
OTHERS = ["scalars", "powers", "gelu", "smooth", "relu_kin", "sums", "softmax", "layer_norm"]
OTHERS += ["batch_norm", "max_pool", "avg_pool"]


@pytest.mark.parametrize("name", PRODUCTS + OTHERS)
def test_bfloat16(name):
    assert_matches(*_build(ARITHMETIC[name], torch.bfloat16), tolerance=2e-2)


@pytest.mark.parametrize("name", PRODUCTS + OTHERS)
def test_float32_is_not_narrowed(name):
    assert_matches(*_build(ARITHMETIC[name], torch.float32), tolerance=2e-6)


@matmul_precision("high")
@pytest.mark.parametrize("name", PRODUCTS)
def test_float32_products_that_may_be_rounded(name):
    assert_matches(*_build(ARITHMETIC[name], torch.float32), tolerance=5e-3)


@pytest.mark.parametrize("name", ["layer_norm_huge", "attention_row_all_masked", "max_pool"])
def test_saturating_numerics(name):
    program = assert_matches(*_build(ARITHMETIC[name], torch.float16), numerics="dl16")
    assert "xf16>" not in program.ir("graph", pretty=False)


FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("source", [*FLOATS, torch.bool])
def test_casts_round_as_pytorch_does(source):
    def casts(x):
        return [x.to(dtype).float() for dtype in (*FLOATS, torch.bool)]

    x = torch.tensor([0, 1e-3, -1.2345678, 777.77]).to(source)
    assert_matches(casts, x, tolerance=0)


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "padding"), [(3, 7, 2, 3), (40, 3, 2, 1), (2, (5, 4), 3, (0, 2))]
)
def test_a_strided_convolution_by_frames(channels, taps, stride, padding, tmp_path):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(channels, 6, taps, stride, padding).half().requires_grad_(False)
    x = torch.randn(2, channels, 21, 24).half()
    program = ktir.compile(conv, (x,), fast_math=True, strict=True)
    assert program.ir("graph") != ktir.compile(conv, (x,)).ir("graph")
    assert_runs_match(program, copy.deepcopy(conv).float(), (x,), tmp_path, tolerance=5e-3)
