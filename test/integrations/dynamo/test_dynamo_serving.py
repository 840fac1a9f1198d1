"""`torch.compile` for inference: buckets, weights that stay on the card, and kept plans."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ktir
from helpers.oracle import error

STRICT = {"strict": True, "cores": 4}


@pytest.fixture(autouse=True)
def _fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "first"))
    torch.compiler.reset()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


class Pooler(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.register_buffer("gain", torch.rand(width))

    def forward(self, x):
        return (self.down(self.up(x).relu()) * self.gain).softmax(1).amax(1) + x.mean(1)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="ktir", dynamic=dynamic, options=STRICT | options)


def weight_bytes(model):
    return sum(each.nbytes for each in model.state_dict().values())


@pytest.mark.slow
def test_lengths_share_buckets_and_one_upload():
    ours, lengths = compiled(model := Pooler()), [9, 12, 40, 64, 100, 5, 128, 77]
    with ktir.profile() as profile:
        for length in lengths:
            x = torch.randn(2, length, 64)
            assert error(ours(x), model(x)) < 1e-5
    found = profile.to_dict()
    inputs = 2 * 64 * 4 * (9 + 4 * 64 + 3 * 128)
    assert found["compilations"] == 3  # the first length, which Dynamo takes as fixed, and two more
    assert weight_bytes(model) <= found["uploaded_bytes"] - inputs < 1.1 * weight_bytes(model)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_stays_in_a_bucket(mode):
    attention = nn.MultiheadAttention(64, 2, batch_first=True).eval()

    def model(x, keys, ignored):
        return attention(x, keys, keys, ignored, need_weights=False)[0]

    ours = compiled(model, dynamic=True)
    with mode(), ktir.profile() as profile:
        for length in 5, 9, 33:
            x, keys = torch.randn(3, length, 64), torch.randn(3, length + 2, 64)
            ignored = torch.arange(length + 2) > torch.tensor([[1], [3], [50]])
            assert error(ours(x, keys, ignored), model(x, keys, ignored)) < 1e-5
    assert profile.to_dict()["compilations"] == 1


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layer_is_one_time_loop(kind):
    layer, x = kind(8, 64, batch_first=True).eval(), torch.randn(2, 12, 8)
    with ktir.profile() as profile:
        assert error(compiled(lambda x: layer(x))(x), layer(x)) < 1e-5
    (program,) = profile.programs
    assert max(op["trips"] for op in program.report().to_dict()["ops"]) == 12


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_takes_packed_sequences(kind):
    layer = kind(8, 8, bidirectional=kind is nn.GRU).eval()

    def model(x, lengths):
        output, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output)[0], *state

    with ktir.profile() as profile:
        for lengths in [2, 5, 3], [9, 1, 9]:
            args = torch.randn(9, 3, 8), torch.tensor(lengths)
            for ours, expected in zip(compiled(model)(*args), model(*args), strict=True):
                assert error(ours, expected) < 1e-5
    trips = [op["trips"] for x in profile.programs for op in x.report().to_dict()["ops"]]
    assert max(trips) == 16
    assert torch._VF.gru is torch.gru


def test_floats_that_vary_share_a_plan_with_no_host_op():
    def model(x, heat):
        return (x / heat).softmax(-1) + (2 * heat + 1) / x.shape[0] + (x > heat)

    with ktir.profile() as profile:
        for rows, heat in (2, 0.5), (2, 0.7), (2, 1.3):
            x = torch.randn(rows, 8)
            assert error(compiled(model, dynamic=True)(x, heat), model(x, heat)) < 1e-5
    assert profile.to_dict()["compilations"] == 1


def test_a_float_that_varies_reaches_the_backward_graph():
    def loss(x, heat):
        return (x / heat).sin().sum() * (heat + 1)

    with torch.enable_grad():
        for heat in 0.5, 0.7, 1.3:
            x = torch.randn(8, requires_grad=True)
            ours, expected = (torch.autograd.grad(f(x, heat), x) for f in (compiled(loss), loss))
            assert error(*ours, *expected) < 1e-5


def test_a_float64_tensor_is_not_taken_for_a_float():
    with pytest.raises(ktir.Error, match="no float64"):
        compiled(lambda x, y: x * (y + 1).float())(torch.ones(8), torch.tensor(0.5).double())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_whole_ops_keep_their_derivatives():
    layer, x = nn.Linear(8, 8), torch.randn(2, 3, 8)

    def step(x):
        with torch.no_grad():
            frozen = layer(x)
        chosen = torch.cond(x.sum() > 0, lambda x: layer(x).sum(), lambda x: -layer(x).sum(), (x,))
        slope = torch.func.jvp(lambda x: x @ layer.weight, (x,), (frozen,))[1]
        return chosen + (torch.vmap(layer)(x) * slope).sum()

    runs = compiled(step, strict=False), step
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(f(x), layer.weight) for f in runs)
    assert error(ours, theirs) < 1e-5


def test_weights_may_have_any_names():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({x: nn.Linear(8, 8) for x in ("in", "a b", "graph")})
            self.graph = nn.Linear(8, 8)

        def forward(self, x):
            return sum(layer(x) for layer in self.layers.values()) + self.graph(x)

    model, x = Odd(), torch.randn(2, 8)
    assert error(compiled(model)(x), model(x)) < 1e-5


def test_sizes_and_integers_cross_a_graph_break():
    def step(x, n):
        rows = x.shape[0] * 2 + 1
        y = x.sum(0) * n
        torch._dynamo.graph_break()
        return y / rows, rows

    ours = compiled(step, dynamic=True)
    for rows, n in (3, 2), (7, 5), (70, -4), (6, 0):
        x = torch.randn(rows, 4)
        (y, count), (expected, expected_count) = ours(x, n), step(x, n)
        assert torch.allclose(y, expected, atol=1e-5) and count == expected_count


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.up.weight.mul_(2),
        lambda model: model.up.weight.data.neg_(),
        lambda model: setattr(model.up.weight, "data", torch.randn(128, 64)),
        lambda model: setattr(model, "gain", torch.rand(64)),
        lambda model: model.load_state_dict(Pooler().state_dict(), assign=True),
        lambda model: model.share_memory().gain.add_(1),
    ],
    ids=["written", "data written", "data set", "replaced", "all replaced", "moved"],
)
def test_changes_to_weights_are_followed(change):
    ours, x = compiled(model := Pooler()), torch.randn(2, 5, 64)
    ours(x)
    change(model)
    assert error(ours(x), model(x)) < 1e-5


def test_models_of_one_class_keep_their_own_weights_on_the_card():
    models, x = [Pooler(), Pooler()], torch.randn(2, 5, 64)
    for model in models:
        compiled(model)(x)
    with ktir.profile() as profile:
        for model in models * 2:
            assert error(compiled(model)(x), model(x)) < 1e-5
    assert profile.to_dict()["uploaded_bytes"] == 4 * x.nbytes


def test_a_dropped_model_leaves_the_card():
    model, card = Pooler(), ktir.Card()
    compiled(model, card=card)(torch.randn(2, 5, 64))
    assert card.report().memory_bytes > weight_bytes(model)
    storage = weakref.ref(model.up.weight.untyped_storage())
    del model
    gc.collect()
    assert card.report().memory_bytes == 0 and storage() is None


def test_a_buffer_that_is_written_stays_the_models_own():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(6, 8)
    ours = compiled(twin := copy.deepcopy(model))
    for _ in range(2):
        assert error((ours(x), twin.state_dict()), (model(x), model.state_dict())) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8", "quantize_exclude": ["down"]},
        {"cards": 2},
        {"cards": 2, "tp_plan": {"up": "colwise", "down": "rowwise"}},
    ],
    ids=["quantised", "divided", "divided by a plan"],
)
def test_weights_are_held_as_by_ktir_compile(options):
    model, x = Pooler(256).half(), torch.randn(2, 5, 256).half()
    program = ktir.compile(model, (x,), **STRICT, **options)
    with ktir.profile() as profile:
        assert error(compiled(model, **options)(x), program(x)) < 1e-3
    ours, theirs = (each.report().to_dict() for each in profile.programs)
    assert ours["weight_bytes"] == theirs["weight_bytes"] < 0.8 * weight_bytes(model)
    assert ours["latency_us"] == pytest.approx(theirs["latency_us"], rel=0.05)


def test_plans_travel_with_pytorchs_cache_artifacts(monkeypatch, tmp_path, caplog):
    model, x = Pooler(), torch.randn(2, 5, 64)
    expected = compiled(model)(x)
    artifacts, _ = torch.compiler.save_cache_artifacts()

    def plans_again():
        torch.compiler.reset()
        caplog.clear()
        with caplog.at_level("INFO", "ktir"):
            assert torch.equal(compiled(model)(x), expected)
        return "Compiling to stage" in caplog.text

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "second"))
    assert plans_again()
    torch.compiler.load_cache_artifacts(artifacts)
    assert not plans_again()


@pytest.mark.slow
@torch.no_grad()
def test_one_line_reaches_pytorchs_own_modules():
    """Ten kinds are more than Dynamo would compile one function for."""
    for width in range(8, 18):
        model = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 3))
        model.register_forward_hook(lambda _, args, result: -result)
        expected = model(x := torch.randn(5, width))
        model.compile(backend="ktir", options={"quantize_exclude": ["0", "2"], "quantize": "int8"})
        with ktir.profile() as profile:
            torch.testing.assert_close(model(x), expected)
        assert {op.module for op in profile.programs[0].report().ops} >= {"0", "2"}


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_pytorchs_fused_layers_run_on_the_device(norm_first):
    activation, x = "gelu" if norm_first else "relu", torch.randn(2, 9, 32)
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0, activation, 0.1, True, norm_first).eval()
    for parameter in layer.parameters():
        parameter += torch.randn_like(parameter) / 4
    padding = torch.arange(9) >= torch.tensor([[9], [5]])
    future = torch.ones(9, 9).triu(1).bool() if norm_first else None

    def run(x):
        attended = layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)
        return layer(x, future, padding), layer(x), *attended

    compiled = torch.compile(run, backend="ktir", fullgraph=True, options={"strict": True})
    torch.testing.assert_close(compiled(x), run(x), rtol=1e-4, atol=1e-4)


def test_dynamic_shapes_is_left_to_dynamo():
    with pytest.raises(Exception, match="leave out dynamic_shapes"):
        compiled(Pooler(), dynamic_shapes={})(torch.randn(2, 5, 64))
