"""Recurrent layers and `scan` are time loops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan

import ktir
from helpers.oracle import assert_matches, error, opfuncs, reference
from helpers.runs import three_runs


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape).half()


def assert_all_three_match(model, args, folder, tolerance=1e-2, **options):
    program = ktir.compile(model, args, strict=True, **options)
    for results in three_runs(program, args, folder):
        assert error(results, reference(model, *args)) <= tolerance
    return program


LAYERS = {
    "lstm": lambda: (nn.LSTM(20, 64), normal(5, 3, 20)),
    "lstm with everything": lambda: (
        nn.LSTM(9, 70, 2, batch_first=True, bidirectional=True, proj_size=33),
        normal(2, 4, 9),
        (normal(4, 2, 33), normal(4, 2, 70)),
    ),
    "lstm of one step, unbatched": lambda: (nn.LSTM(1, 5, bias=False), normal(1, 1)),
    "gru": lambda: (nn.GRU(16, 24, 2, bidirectional=True), normal(3, 2, 16), normal(4, 2, 24)),
    "gru of one unit": lambda: (nn.GRU(3, 1, bias=False), normal(3, 1, 3)),
    "tanh": lambda: (nn.RNN(7, 100, batch_first=True), normal(1, 6, 7)),
    "relu": lambda: (nn.RNN(7, 12, 2, nonlinearity="relu", dropout=0.5), normal(6, 5, 7)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers(name, tmp_path):
    layer, *args = LAYERS[name]()
    assert_all_three_match(layer.half().eval(), tuple(args), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_dtypes(dtype):
    assert_matches(nn.LSTM(8, 16).to(dtype), normal(4, 2, 8).to(dtype), tolerance=2e-2)


def test_weights_that_are_inputs():
    layer = nn.GRU(8, 20).half()
    weights = [weight.detach() for weight in layer.parameters()]

    def gru(x, state, *weights):
        return torch.gru(x, state, weights, True, 1, 0.0, False, False, False)

    assert_matches(gru, normal(4, 2, 8), normal(1, 2, 20), *weights)


@pytest.mark.slow
def test_the_ops_do_not_grow_with_the_steps():
    layer = nn.LSTM(32, 48).half()
    short, long = (ktir.compile(layer, (normal(steps, 2, 32),)) for steps in (10, 1000))
    assert long.ir("scratchpad", pretty=False).count('"ktir.compute"') <= short.ir(
        "scratchpad", pretty=False
    ).count('"ktir.compute"')
    assert opfuncs(long)["batchmatmul"] == 2
    graph = long.ir("graph", pretty=True)
    assert graph.index("batchmatmul") < graph.index("time_loop") < graph.rindex("batchmatmul")
    assert f"ktir.macs = {1000 * 2 * 4 * 48 * (32 + 48)} " in long.ir("graph")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_slow_decay_survives_many_steps_in_dl16(kind):
    """Each step keeps 0.9993 of the state, which DL16 would round to 0.9990 or to 1."""
    layer, state = kind(4, 8).half(), torch.ones(1, 1, 8).half()
    with torch.no_grad():
        for weight in layer.parameters():
            weight *= 0.01 if weight.ndim == 2 else 0
        layer.bias_ih_l0[8:16] = 7.25
    args = normal(300, 1, 4), (state, state.clone()) if kind is nn.LSTM else state
    program = ktir.compile(layer, args, strict=True, numerics="dl16")
    assert error(program(*args), reference(layer, *args)) <= 5e-3


def test_dropout_between_layers_is_a_graph_break():
    with pytest.raises(ktir.UnsupportedError, match=r"aten.lstm.input at .*no random numbers"):
        ktir.compile(nn.LSTM(4, 4, 2, dropout=0.5).half(), (normal(3, 1, 4),), strict=True)


class Scanned(nn.Module):
    """Its step has weights, a constant, a write, an op with no rule, and several of everything."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, start, xs, gates):
        def step(carried, row):
            (state, total), (x, gate) = carried, row
            state = F.softsign(self.linear(state)) + x * torch.tensor([1, 2, 3, 4, 5, 6])
            state[0] = gate[0]
            return (state, total + state.sum()), (state.softmax(-1), state.argmax(-1), gate > 0)

        return scan(step, (start, start.new_zeros(())), (xs, gates), dim=1, reverse=True)


@pytest.mark.slow
def test_scan_lowers_its_body_with_the_ordinary_rules(tmp_path):
    args = normal(2, 6), normal(2, 5, 6), normal(3, 5)
    program = assert_all_three_match(Scanned().half(), args, tmp_path / "export")
    assert opfuncs(program)["batchmatmul"] == 1
    assert f"ktir.macs = {5 * 2 * 6 * 6} " in program.ir("graph")


def nested(xs, w):
    def outer(state, rows):
        state, _ = scan(lambda h, x: ((h @ w + x).tanh(), x * 2), state, rows)
        return state, state * 2

    return scan(outer, torch.zeros_like(xs[0, 0]), xs)


@pytest.mark.parametrize("pretty", [False, True])
def test_nested_scans_can_be_printed_and_resumed(pretty, tmp_path):
    args = normal(3, 4, 2, 8), normal(8, 8) / 4
    (path := tmp_path / "torch.mlir").write_text(
        ktir.compile(nested, args).ir("torch", pretty=pretty)
    )
    program = ktir.compile(path, strict=True)
    assert program.ir("graph", pretty=False).count('"ktir.time_loop"') == 2
    assert error([torch.as_tensor(x) for x in program(*args)], reference(nested, *args)) <= 1e-2


def test_a_scan_whose_body_leaves_the_device_runs_on_the_host():
    def running(state, xs):
        return scan(lambda h, x: (h + x.lgamma(), h.clone()), state, xs)

    args = normal(8), normal(4, 8).abs()
    with pytest.warns(UserWarning, match=r"its body has aten.lgamma at .*test_recurrences.py:\d+"):
        assert_matches(running, *args, strict=False)


def test_a_scan_never_rounds_integers():
    def running(state, count, xs):
        return scan(lambda c, x: ((c[0] + x, c[1] + 1), c[1] * 3), (state, count), xs)

    with pytest.warns(UserWarning, match="higher_order.scan"):
        assert_matches(running, normal(8), torch.tensor(2**40 + 1), normal(4, 8), strict=False)


def test_associative_scan(tmp_path):
    def recurrence(decays, xs):
        def combine(a, b):
            return a[0] * b[0], a[1] * b[0] + b[1]

        return associative_scan(combine, (decays, xs), 1, combine_mode="generic")

    assert_all_three_match(recurrence, (normal(2, 7, 9).sigmoid(), normal(2, 7, 9)), tmp_path)
