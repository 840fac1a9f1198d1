"""One program with many variants: what they share, and how they are saved and exported."""

import copy
import gc
import json

import numpy as np
import pytest
import torch
from torch import nn

import ktir

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 256).half()
        self.register_buffer("total", torch.zeros(256).half())
        self.gain = 1.0

    def forward(self, x):
        y = self.linear(x) * self.gain
        self.total += y.mean(0)
        return y + self.total


def rows(count):
    return torch.randn(count, 256).half()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=0)


def test_buckets_hold_the_weights_once():
    model = nn.Linear(1024, 1024).half()
    program = ktir.compile(model, dynamic_shapes={"input": {1: torch.export.Dim("n", max=512)}})
    program(torch.ones(1, 10, 1024).half())
    with ktir.profile() as profile:
        assert_close(program(x := torch.randn(1, 100, 1024).half()), model(x))
    assert profile.to_dict()["uploaded_bytes"] < model.weight.nbytes / 4
    assert program.cards[0].resident_bytes < 1.1 * model.weight.nbytes


def test_state_that_any_variant_writes_reaches_the_model_after_each_call():
    model = Counting()
    eager, program = copy.deepcopy(model), ktir.compile(model)
    for number, x in enumerate(map(rows, (8, 16, 8, 16))):
        assert_close((program.check if number == 2 else program)(x), eager(x))
        assert_close(model.total, eager.total)
        model.total.data[number] = eager.total[number] = 1


def test_a_variant_that_is_dropped_frees_its_buffers():
    model, x = nn.Sequential(nn.Identity()), rows(8)
    program = ktir.compile(model)
    with pytest.warns(match="compiled 8 times"):
        for size in range(12, 0, -1):
            model[0] = nn.Linear(256, 64 * size, bias=False).half()
            program(x)
    gc.collect()
    assert len(program.entries["main"].variants) == 8
    assert program.cards[0].resident_bytes == sum(range(1, 9)) * 64 * 256 * 2


def test_every_variant_is_saved_over_one_copy_of_the_weights_and_the_state(tmp_path):
    model = Counting()
    program = ktir.compile(model)
    program(rows(4))
    model.gain = 0.5  # which the variant for four rows does not know
    program(rows(8)), program(rows(16))
    program.save(tmp_path / "first")
    ktir.load(tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "second/weights.safetensors").stat().st_size < 1.1 * 2 * 256 * 256
    loaded = ktir.load(tmp_path / "second")
    for x in map(rows, (8, 16, 8)):
        assert_close(loaded(x), model(x))
    with pytest.raises(ktir.Error, match="must have shape"):
        loaded(rows(4))


@pytest.mark.parametrize("options", [{}, {"cards": 2, "tp_plan": {"0": "colwise", "2": "rowwise"}}])
def test_an_export_runs_the_variant_that_takes_the_arguments(options, tmp_path):
    model = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 64)).half()
    program = ktir.compile(model, **options)
    batches = [rows(8), rows(16)]
    results = list(map(program, batches))
    program.export_superdsc(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [each["name"] for each in manifest["entries"]] == ["main", "main"]
    assert manifest["values"]["input"]["shape"] == [16, 256]
    assert len(ktir.superdsc.verify(tmp_path)) == len(list(tmp_path.glob("bundle_*/*.json")))
    for x, y, entry in zip(batches, results, (None, "main"), strict=True):
        np.testing.assert_allclose(ktir.superdsc.run(tmp_path, x, entry=entry)[0], y, atol=2e-2)
    with pytest.raises(ktir.Error, match="no entry point 'decode', only main"):
        ktir.superdsc.run(tmp_path, batches[0], entry="decode")
