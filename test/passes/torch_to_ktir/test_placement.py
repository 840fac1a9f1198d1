"""What runs at load time, in preparation, on the device and in a graph break."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.oracle import assert_matches, opfuncs
from ktir.passes.graph.tile_attention import TileAttention

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on the host")

X = torch.linspace(-2, 2, 24).view(4, 6).half()
IDS = torch.tensor([3, 0, 2, 1])


def host_ops(program, kind):
    lists = re.findall(
        rf'ktir.kind = "{kind}", ktir.ops = \[(.*?)\]', program.ir("graph", pretty=False)
    )
    return re.findall(r'"aten\.(\w+)', " ".join(lists))


def two_breaks(x):
    y = torch.special.bessel_j0(x.float() * 2)
    return torch.linalg.det(y[:, :4] + 1) * x


def test_a_graph_break_runs_on_the_host():
    program = assert_matches(two_breaks, X, strict=False)
    assert host_ops(program, "host") == ["special_bessel_j0", "linalg_det"]


def test_strict_names_every_break_with_its_line():
    first = two_breaks.__code__.co_firstlineno
    lines = (f"bessel_j0 at .*{__name__[-9:]}.py:{first + 1}", f"linalg_det at .*py:{first + 2}")
    with pytest.raises(ktir.UnsupportedError, match="(?s)" + ".*".join(lines)):
        ktir.compile(two_breaks, (X,), strict=True)


def test_indices_that_the_device_computes_stay_there():
    program = assert_matches(lambda x: x.t()[x.argmax(1)], X, strict=False)
    assert host_ops(program, "host") == []


def test_float64_is_left_to_the_host():
    program = ktir.compile(lambda x: x + 1e-12, (X.double(),))
    assert torch.equal(program(X.double()), X.double() + 1e-12)


def test_random_numbers_are_drawn_on_each_call():
    program = ktir.compile(lambda x: x + torch.rand(4, 6), (X,))
    assert not torch.equal(program(X), program(X))


def test_work_on_weights_alone_runs_at_load_time():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(6, 5, bias=False)).half()
    program = assert_matches(layer, X)
    assert opfuncs(program) == {"batchmatmul": 1}
    assert host_ops(program, "load")


def test_positions_are_prepared_but_a_look_up_is_not():
    def rotary(x, positions):
        angles = positions[:, None].float() @ torch.linspace(0, 1, 6)[None]
        return F.embedding(positions, x) * angles.cos().to(x.dtype)

    program = assert_matches(rotary, X, IDS)
    assert opfuncs(program) == {"identity": 1, "mul": 1}
    assert "cos" in host_ops(program, "prep")


def test_a_contraction_spelled_with_integers_is_the_devices():
    weight = X.clone()
    program = assert_matches(lambda ids: (ids[:, None] * weight).sum(0), IDS)
    assert opfuncs(program) == {"mul": 1, "sum": 1}


def test_arithmetic_on_pixels_is_the_devices():
    program = assert_matches(lambda x: x.float() / 255 - 0.5, IDS.to(torch.uint8))
    assert opfuncs(program) == {"realdiv": 1, "sub": 1}


@pytest.mark.parametrize(
    ("function", "index"),
    [
        (lambda x, i: F.embedding(i, x), 4),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], -5),
        (lambda x, i: x[i * 0, i], 6),
        (lambda x, i: x.index_copy(0, i, x[:1]), 4),
    ],
)
def test_an_index_out_of_range_is_an_error(function, index):
    program = ktir.compile(function, (X, IDS[:1]))
    with pytest.raises(ktir.Error, match="ind"):
        program(X, torch.tensor([index]))


def test_a_failure_on_the_host_names_its_line():
    program = ktir.compile(lambda x, n: x[:, 0] * (n % 0), (X, IDS))
    with pytest.raises(ktir.Error, match=r"aten.remainder.* at .*test_placement.py:\d+"):
        program(X, IDS)


def test_grouped_query_attention_copies_nothing():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)

    q, k = X.repeat(1, 4, 1, 1), X.repeat(1, 2, 1, 1)
    assert "identity" not in opfuncs(assert_matches(attend, q, k))


def test_batch_norm_folds_into_a_convolution():
    layers = nn.Sequential(nn.Conv1d(64, 3, 2), nn.BatchNorm1d(3)).half().eval()
    assert opfuncs(assert_matches(layers, torch.randn(1, 64, 9).half())) == {"conv2d": 1, "add": 1}


@pytest.mark.parametrize(("cubic", "fused"), [(0.044715, 1), (0.1, 0)])
def test_a_spelled_out_gelu_is_one_op(cubic, fused):
    def gelu(x):
        return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + cubic * torch.pow(x, 3.0))))

    assert opfuncs(assert_matches(gelu, X))["gelufwd"] == fused


@pytest.mark.parametrize(
    ("turn", "products"),
    [
        (lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1), 1),
        (lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2), 1),
        (lambda x: torch.cat([-x[..., :3], x[..., 3:]], -1), 0),
        (lambda x: torch.cat([-x[..., 2:], x[..., :2]], -1), 0),
        (lambda x: torch.cat([-x[2:], x[:2]], 0), 0),
    ],
)
def test_a_rotary_turn_is_one_exact_product(turn, products):
    program = assert_matches(lambda x, sines: turn(x) * sines, X, X.sign(), tolerance=0)
    assert opfuncs(program)["batchmatmul"] == products


@pytest.mark.parametrize(("diagonal", "masks", "guards"), [(9, 0, 0), (0, 1, 0), (-1, 1, 2)])
def test_a_constant_mask_costs_only_what_it_must(diagonal, masks, guards):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.ones(4, 4).bool().tril(diagonal))

    graph = assert_matches(attend, X[None, None]).ir("graph")
    counts = opfuncs(ktir.compile(graph, passes=[TileAttention()]))
    assert (counts["where3"], counts["maximum"]) == (masks, guards)
