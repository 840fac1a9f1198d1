"""Gradients, as autograd asks for them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import ktir
from helpers.oracle import assert_matches

LABELS = torch.tensor([2, 0, -100, 4, 2, 1])
PIXELS = torch.tensor([[[0, 2], [1, 1], [2, 0]], [[1, 0], [2, 2], [0, 1]]])
WEIGHTS = torch.tensor([0.5, 1, 2, 3, 0.25])


def _weighted(reduction):
    return lambda x, y, w: F.cross_entropy(x, y, w.detach(), reduction=reduction)


LOSSES = {
    "cross_entropy": (F.cross_entropy, (6, 5), LABELS),
    **{f"weighted_{r}": (_weighted(r), (6, 5), LABELS, WEIGHTS) for r in ("none", "mean", "sum")},
    "smoothed": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), (6, 5), LABELS),
    "one_sample": (lambda x, y: F.nll_loss(x, y, reduction="none"), (5,), LABELS[0]),
    "pixels": (lambda x, y: F.cross_entropy(x, y, ignore_index=1), (2, 3, 3, 2), PIXELS),
    "soft_labels": (lambda x, y: F.cross_entropy(x, y.softmax(1)), (6, 5), (6, 5)),
    "distances": (lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y), (6, 5), (6, 5)),
    "robust": (lambda x, y: F.smooth_l1_loss(x, y) + F.huber_loss(x, y), (6, 5), (6, 5)),
    "logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()), (6, 5), (6, 5)),
    "binary": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()), (6, 5), (6, 5)),
    "divergence": (lambda x, y: F.kl_div(x, y.softmax(1), reduction="sum"), (6, 5), (6, 5)),
    "soft_margin": (lambda x, y: F.soft_margin_loss(x, y.detach().sign()), (6, 5), (6, 5)),
    "triplet": (F.triplet_margin_loss, (6, 5), (6, 5), (6, 5)),
    "cosine": (lambda x, y: F.cosine_embedding_loss(x, y, x[:, 0].sign()), (6, 5), (6, 5)),
}
POOLS = {
    "max_tiles": (lambda x: F.max_pool2d(x.relu(), 2), (2, 3, 4, 6)),
    "max_overlaps": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 3, 6, 7)),
    "max_dilated_with_gaps": (lambda x: F.max_pool1d(x, 2, 4, 0, 2), (3, 13)),
    "max_3d": (lambda x: F.max_pool3d(x, 2, (1, 2, 1)), (2, 2, 3, 5, 4)),
    "adaptive_max": (lambda x: F.adaptive_max_pool2d(x, (3, 7)), (2, 3, 7, 5)),
    "average_tiles": (lambda x: F.avg_pool2d(x, 2, divisor_override=3), (2, 3, 4, 6)),
    "average_padded": (lambda x: F.avg_pool2d(x, 3, 2, 1, True), (3, 6, 7)),
    "average_inside": (lambda x: F.avg_pool3d(x, 3, 2, 1, True, False), (1, 2, 4, 5, 3)),
    "adaptive_average": (lambda x: F.adaptive_avg_pool2d(x, (3, 7)), (2, 3, 7, 5)),
}
CONVOLUTIONS = {
    "plain": (lambda *t: F.conv2d(*t, padding=1), (2, 3, 5, 6), (4, 3, 3, 3), (4,)),
    "stride_leaves_a_rest": (lambda *t: F.conv2d(*t, stride=(2, 3)), (2, 3, 8, 9), (4, 3, 3, 2)),
    "wide": (lambda *t: F.conv2d(*t, None, 2, 1), (1, 32, 6, 6), (32, 32, 3, 3)),
    "pointwise_padded": (lambda *t: F.conv2d(*t, None, 2, 1), (2, 3, 4, 5), (4, 3, 1, 1)),
    "grouped_dilated": (lambda *t: F.conv1d(*t, 2, 3, 2, 2), (2, 4, 11), (6, 2, 3), (6,)),
    "depthwise": (lambda *t: F.conv2d(*t, None, 2, 1, 1, 4), (2, 4, 6, 6), (4, 1, 3, 3)),
    "volume": (lambda *t: F.conv3d(*t, stride=2), (2, 2, 4, 5, 4), (3, 2, 2, 3, 2)),
    "transposed": (lambda *t: F.conv_transpose2d(*t, 2, 1, 1, 2), (2, 4, 3, 4), (4, 3, 3, 3), (6,)),
}


def _with_gradients(function, *specs):
    """A graph that gives the result and each float's gradient, and arguments for it."""
    torch.manual_seed(0)
    args = [torch.randn(spec) if type(spec) is tuple else spec for spec in specs]

    def both(seed, *given):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
        result, floats = function(*leaves), [x for x in leaves if x.requires_grad]
        grads = torch.autograd.grad(result, floats, seed, allow_unused=True)
        return result, *(grad for grad in grads if grad is not None)

    args = torch.randn_like(function(*args)), *args
    return make_fx(both)(*args), *args


@pytest.mark.parametrize("name", LOSSES | POOLS)
def test_losses_and_pools_keep_float32(name):
    assert_matches(*_with_gradients(*(LOSSES | POOLS)[name]), tolerance=1e-5)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    assert_matches(*_with_gradients(*CONVOLUTIONS[name]))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 2e-3), (torch.bfloat16, 8e-3)]
)
def test_the_slope_of_a_gelu(approximate, dtype, tolerance):
    x = torch.cat([torch.linspace(-20, 20, 1020), torch.tensor([6e4, -6e4, 0, 1e-4])]).to(dtype)

    def slope(grad, x):
        return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)

    expected = slope(torch.ones(1024).double(), x.double())
    found = ktir.compile(slope, strict=True).check(torch.ones_like(x), x)
    assert (found - expected).abs().max() <= tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2.5e-3), (torch.bfloat16, 2e-2)])
def test_the_slope_of_a_gelu_at_every_16_bit_value(dtype, tolerance):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num()
    slope, ones = torch.ops.aten.gelu_backward, torch.ones_like(x)
    expected = slope(ones.double(), x.double())
    found = ktir.compile(lambda grad, x: slope(grad, x), strict=True)(ones, x)
    assert ((found - expected).abs() <= tolerance * expected.abs().clamp_min(0.1)).all()
    fast = ktir.compile(lambda grad, x: slope(grad, x), strict=True, fast_math=True)(ones, x)
    assert (fast - expected).abs().max() <= tolerance


@pytest.mark.parametrize("label", [5, -1])
def test_a_class_out_of_range_is_refused(label):
    with pytest.raises(ktir.Error, match="range"):
        ktir.compile(F.cross_entropy)(torch.zeros(2, 5), torch.tensor([0, label]))
