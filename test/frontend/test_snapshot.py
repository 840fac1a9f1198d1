"""A program does what its model would do now, whatever has changed since it was compiled."""

import array
import enum
import functools
import os
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import ktir
from helpers.oracle import error
from helpers.stateful import ROUTES, Holding, X

GAIN = 1.0
settings = ModuleType("settings")
settings.shift = 0.0


def gained(x, bias=0.0):
    return x * GAIN + settings.shift + bias


class Model(nn.Module):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU()).half()
        self.config = SimpleNamespace(scales=[1.0, {"last": 1.0}])
        self.tensors, self.array, self.extra = [X * 0], np.zeros(6, np.float16), None
        self.finish = functools.partial(torch.mul, other=1.0)

    def forward(self, x):
        y = gained(self.layers(x)) / self.temperature * self.config.scales[1]["last"]
        y = y + self.tensors[0] + torch.from_numpy(self.array) + float(self.array[0])
        return self.finish(y if self.extra is None else y + self.extra)


CHANGES = {
    "eval": lambda m, patch: m.eval(),
    "attribute": lambda m, patch: setattr(m, "temperature", 4.0),
    "class attribute": lambda m, patch: patch.setattr(Model, "temperature", 4.0),
    "nested": lambda m, patch: m.config.scales[1].update(last=3.0),
    "None": lambda m, patch: setattr(m, "extra", X),
    "tensor in a list": lambda m, patch: m.tensors.insert(0, X),
    "array": lambda m, patch: m.array.fill(2),
    "partial": lambda m, patch: m.finish.keywords.update(other=3.0),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "global of a module": lambda m, patch: patch.setattr(settings, "shift", 3.0),
    "default": lambda m, patch: patch.setattr(gained, "__defaults__", (3.0,)),
    "hook": lambda m, patch: m.layers[2].register_forward_hook(lambda _, __, y: -y),
    "pre-hook": lambda m, patch: m.register_forward_pre_hook(lambda _, args: -args[0]),
    "swapped submodule": lambda m, patch: m.layers.__setitem__(2, nn.Tanh()),
    "added submodule": lambda m, patch: m.layers.append(nn.Sigmoid()),
    "removed submodule": lambda m, patch: m.layers.pop(1),
    "method": lambda m, patch: setattr(m.layers[2], "forward", torch.neg),
    "method of a library": lambda m, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: -x),
    "functional": lambda m, patch: patch.setattr(nn.functional, "relu", lambda x, inplace: -x),
    "class": lambda m, patch: setattr(m.layers[2], "__class__", nn.Tanh),
    "no bias": lambda m, patch: setattr(m.layers[1].eval(), "bias", None),
    "data": lambda m, patch: setattr(m.layers[0].weight, "data", torch.eye(6).half()),
    "tied": lambda m, patch: setattr(m.layers[1], "bias", m.layers[1].weight),
    "parametrized": lambda m, patch: parametrize.register_parametrization(
        m.layers[0], "weight", nn.ReLU()
    ),
    "pruned": lambda m, patch: prune.l1_unstructured(m.layers[0], "weight", 0.7),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, monkeypatch):
    torch.manual_seed(0)
    program = ktir.compile(model := Model(), (X,))
    before = program(X)
    CHANGES[name](model, monkeypatch)
    ours, theirs = program(X), model(X)
    assert error(ours, theirs) < 1e-2 < error(before, theirs)


@pytest.mark.parametrize("route", ROUTES)
def test_a_state_that_was_seen_before_is_not_compiled_again(route):
    program, seen = ROUTES[route](model := Model(), X), []
    for training in (True, False, True):
        model.train(training).layers[0] = nn.Linear(6, 6).half()
        assert error(program(X), model(X)) < 1e-2
        seen.append(program.variant)
    assert seen[0] is seen[2] is not seen[1]


def test_a_dictionary_of_attributes_that_is_replaced_whole():
    model = Model().eval()
    (program := ktir.compile(model))(X)
    model.__dict__ = vars(model) | {"temperature": 4.0}
    assert error(program(X), model(X)) < 2e-2


@pytest.mark.parametrize("make", [bytearray, functools.partial(array.array, "f")])
def test_packed_numbers_are_followed_and_written(make):
    numbers = make([1])

    def count(x):
        numbers[0] += 1
        return x * sum(numbers)

    program, one = ktir.compile(count), torch.ones(1)
    assert [program(one).item() for _ in range(2)] == [2, 3]
    numbers.append(10)
    assert program(one).item() == 14
    assert list(numbers) == [4, 10]


def test_a_function_follows_what_it_closes_over():
    scale, layer = 2.0, nn.Linear(6, 6).half()

    def function(x, then):
        return then(layer(x) * scale)

    program = ktir.compile(function, (X, torch.neg))
    scale, layer = 3.0, nn.Linear(6, 6).half()
    for then in (torch.neg, lambda x: x + 1, nn.Linear(6, 6).half(), nn.Linear(6, 6).half()):
        assert error(program(X, then), function(X, then)) < 5e-3


def test_the_environment_and_context_variables(monkeypatch):
    gain = ContextVar("gain", default=1)
    program = ktir.compile(lambda x: x * gain.get() + int(os.getenv("KTIR_TEST_SHIFT", 0)), (X,))
    gain.set(2)
    assert torch.equal(program(X), X * 2)
    monkeypatch.setenv("KTIR_TEST_SHIFT", "3")
    assert torch.equal(program(X), X * 2 + 3)


READS = {
    "float": lambda x, n: x * float(n),
    "list": lambda x, n: x * n.tolist(),
    "derived": lambda x, n: x * (n + 1).item(),
    "slice": lambda x, n: x[n:].sum(0) + n,
    "derived size": lambda x, n: x + torch.ones(n + 1).sum(),
    "range": lambda x, n: x + len(range(n)),
    "size": lambda x, n: x + torch.ones(n).sum(),
    "factor": lambda x, n: torch.add(x, x, alpha=n),
}


@pytest.mark.parametrize("name", READS)
def test_a_value_that_python_read_from_a_tensor(name):
    model = Holding(lambda self, x: READS[name](x, self.n), n=torch.tensor(2))
    program = ktir.compile(model, (X,))
    model.n.zero_()
    assert error(program(X), model(X)) == 0


def test_hooks_on_every_module_and_autocast():
    program = ktir.compile(model := nn.Linear(6, 6), (x := X.float(),))
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        assert error(program(x), model(x)) < 5e-3
    with torch.autocast("cpu", torch.bfloat16):
        assert program(x).dtype == model(x).dtype == torch.bfloat16
    assert error(program(x), model(x)) < 5e-3


def test_a_recurrent_layer_is_compiled_once_and_saved(tmp_path):
    program = ktir.compile(model := nn.LSTM(6, 4), (x := X.float(),), dtype=torch.float16)
    first = program.variant
    assert error(program(x), model(x)) < 1e-2 and program(x) and program.variant is first
    program.save(tmp_path)


def test_what_is_saved_is_the_model_as_it_is_now(tmp_path):
    program = ktir.compile(model := Model(), (X,))
    model.eval().layers[0] = nn.Linear(6, 6).half()
    program.save(tmp_path)
    assert error(ktir.load(tmp_path)(X), model(X)) < 1e-2


def test_check_sees_every_byte_of_the_weights():
    model, ids = nn.Embedding(5000, 64), torch.tensor([3, 5])
    program = ktir.compile(model, (ids,))
    program(ids)
    model(ids).sum().backward()
    for _ in range(2):
        torch.optim.Adam(model.parameters(), lr=1.0, fused=True).step()
        assert error(program.check(ids), model(ids)) < 5e-3


Mode = enum.Enum("Mode", "UP DOWN")


class Up(SimpleNamespace):
    pass


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (slice(0, 2), slice(2, 4)),
        (torch.float16, torch.float32),
        (Mode.UP, Mode.DOWN),
        (torch.neg, torch.exp),
        (lambda x: x + 1, lambda x: x + 2),
        ({1, 2}, {1, 3}),
        (Up(n=1), SimpleNamespace(n=1)),
        ([[], 1], [[[]], 1]),
    ],
)
def test_a_loaded_program_checks_arguments_that_are_not_tensors(first, second, tmp_path):
    ktir.compile(lambda x, option: -x, (X, first)).save(tmp_path / "first")
    ktir.load(tmp_path / "first").save(tmp_path / "again")
    program = ktir.load(tmp_path / "again")
    assert torch.equal(program(X, first), -X)
    with pytest.raises(ktir.Error, match=r"option\S* was .* at compile time"):
        program(X, second)


def test_a_loaded_program_refuses_an_object_that_it_cannot_recognise(tmp_path):
    ktir.compile(lambda x, layer: layer(x), (X, nn.Linear(6, 6).half())).save(tmp_path)
    with pytest.raises(ktir.Error, match="layer was an object that a saved program cannot"):
        ktir.load(tmp_path)(X, nn.Linear(6, 6).half())
