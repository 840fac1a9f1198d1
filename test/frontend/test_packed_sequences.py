"""Recurrent layers over packed sequences, whose lengths change from call to call."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import ktir
from helpers.oracle import error

X = torch.randn(3, 7, 16, generator=torch.Generator().manual_seed(0))
LAYERS = {
    "gru": lambda: nn.GRU(16, 24),
    "lstm": lambda: nn.LSTM(16, 24, 2, bidirectional=True, proj_size=8),
    "rnn": lambda: nn.RNN(16, 24, nonlinearity="relu", bias=False, bidirectional=True),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def pack(x, lengths, is_sorted=False):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)


class Tagger(nn.Module):
    def __init__(self, layer, total_length=None, is_sorted=False):
        super().__init__()
        self.layer, self.total_length, self.is_sorted = layer, total_length, is_sorted

    def forward(self, x, lengths):
        output, state = self.layer(pack(x, lengths, self.is_sorted))
        return pad_packed_sequence(output, True, -2.0, self.total_length), state


@pytest.mark.parametrize("name", LAYERS)
def test_one_program_serves_all_lengths(name):
    model = Tagger(LAYERS[name](), total_length=9)
    program = ktir.compile(model, (X, torch.tensor([3, 7, 1])), strict=True)
    for lengths in map(torch.tensor, ([3, 7, 1], [6, 2, 6])):
        x = X.masked_fill((torch.arange(7) >= lengths[:, None])[..., None], torch.nan)
        assert error(program(x, lengths), model(x, lengths)) < 1e-5


def test_lengths_from_the_device_and_from_python():
    model = Tagger(LAYERS["gru"]().half())

    def function(x):
        return model(x, (x[..., 0] != 0).sum(1)), model.layer(pack_sequence([x[0], x[1, :2]]))[1]

    x = X.half()
    x[0, 4:] = 0
    assert error(ktir.compile(function, (x,), strict=True)(x), function(x)) < 5e-3


@pytest.mark.parametrize(
    ("total_length", "lengths", "message"),
    [
        (7, [7, 3, 0], "under 1"),
        (7, [8, 3, 1], "over the padded length"),
        (7, [3, 7, 1], "enforce_sorted=False"),
        (5, [6, 3, 1], "over total_length"),
        (None, [6, 3, 1], "give pad_packed_sequence a total_length"),
    ],
)
def test_lengths_that_do_not_fit_fail_the_call(total_length, lengths, message):
    model = Tagger(lambda packed: (packed, None), total_length, is_sorted=True)
    program, good = ktir.compile(model, strict=True), torch.tensor([total_length or 7, 2, 2])
    assert error(program(X, good), model(X, good)) == 0
    with pytest.raises(ktir.Error, match=message):
        program(X, torch.tensor(lengths))


def test_a_packed_argument():
    layer, state = LAYERS["gru"](), torch.randn(1, 3, 24)

    def function(packed, *state):
        output, last = layer(packed, *state)
        return output, last, pad_packed_sequence(output)

    program = ktir.compile(function, strict=True)
    for args in [pack(X, [3, 7, 2])], [pack(X, [7, 1, 4])], [pack(X, [7, 4, 1], True), state]:
        assert error(program(*args), function(*args)) < 1e-5
    with pytest.raises(ktir.Error, match=r"number of sequences .* depends on a tensor's values"):
        program(pack(X, [7, 4, 1], True))


@pytest.mark.parametrize(
    "use",
    [
        lambda packed: packed.data.sum(),
        lambda packed: torch.relu(packed.data),
        lambda packed: packed.data * 2,
        lambda packed: X * len(packed.batch_sizes),
        lambda packed: X * (packed.batch_sizes.size(0) > 2),
        lambda packed: X * (packed.batch_sizes.size(0) == 7),
        lambda packed: packed,
    ],
)
def test_what_depends_on_the_lengths_is_refused(use):
    with pytest.raises(ktir.Error, match="shapes of a packed sequence depend on its lengths"):
        ktir.compile(lambda x, n: use(pack(x, n)), (X, torch.tensor([3, 7, 1])))


def test_the_host_runs_a_layer_that_the_device_cannot():
    model, args = Tagger(LAYERS["lstm"]().double()), (X.double(), torch.tensor([3, 7, 1]))
    with pytest.warns(ktir.HostOpWarning):
        assert error(ktir.compile(model)(*args), model(*args)) < 1e-12
