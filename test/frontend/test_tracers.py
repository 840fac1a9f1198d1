"""What a model sees under the tape, and that `torch.export` gives the same program."""

import os
from concurrent.futures import ThreadPoolExecutor
from random import Random
from threading import current_thread, main_thread

import pytest
import torch
from torch import nn

import ktir
from helpers import models
from helpers.oracle import error, reference
from helpers.random_calls import module_of
from helpers.random_layers import DIFFERENCES, draw_layers
from helpers.random_lines import draw_program
from helpers.tracers import export_only, tape_only
from ktir.frontend.calling import trees

X = torch.arange(16.0).view(4, 4)
PROGRAMS = int(os.environ.get("KTIR_PROGRAMS") or 20)


def assert_equal(ours, expected):
    ours, expected = trees.flatten(ours)[0], trees.flatten(expected)[0]
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


class Interrupted(nn.Linear):
    """Has another thread do some work, half way through each call of the main one."""

    def forward(self, x):
        y = super().forward(x)
        if current_thread() is main_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.work).result()
        return y.relu()


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_another_thread_runs_the_model_on_its_own_weights(dtype):
    torch.manual_seed(0)
    model, weight = Interrupted(4, 4), torch.randn(4, 4)
    model.weight = nn.Parameter(weight)
    expected = nn.functional.linear(X, weight, model.bias).relu()

    def work():
        assert type(model.weight) is nn.Parameter and model.weight.data_ptr() == weight.data_ptr()
        result = model(X)
        assert_equal(result, expected)
        assert_equal(torch.autograd.grad(result.sum(), model.bias), [(expected > 0).sum(0).float()])
        os.write(pipe, b".")

    read, pipe = os.pipe()  # a list would be state of the model's, which a trace puts back
    model.work = work
    with tape_only():
        program = ktir.compile(model, X, dtype=dtype)
    os.close(pipe)
    with open(read, "rb") as found:
        assert found.read()
    assert error(program(X), expected) <= 2e-3


def test_threads_compile_one_model_at_once():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    inputs = [X[:rows] for rows in (1, 2, 3, 4)]
    with tape_only(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ktir.compile(model, x)(x), inputs))
    assert error(results, [model(x) for x in inputs]) <= 1e-5


class Reader(nn.Module):
    def __init__(self, fact):
        super().__init__()
        self.fact, self.first, self.second = fact, nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.register_buffer("turned", torch.ones(6, 4).T)
        self.first.bias.scale = 3

    def forward(self, x):
        return x + self.fact(self, x)


FACTS = {
    "a buffer's stride": lambda m, x: m.turned.stride(1),
    "the stride of its view": lambda m, x: m.turned[:, ::2].stride(1),
    "a result's stride": lambda m, x: (x.T + 1).stride(1),
    "contiguity": lambda m, x: m.turned.is_contiguous() + 2 * m.turned.T.is_contiguous(),
    "a weight's type": lambda m, x: type(m.first.weight) is nn.Parameter,
    "a result's type": lambda m, x: type(x + 1) is torch.Tensor,
    "a weight's attribute": lambda m, x: m.first.bias.scale,
    "the device": lambda m, x: x.device == (x + 1).device == m.turned.device == torch.device("cpu"),
    "tied weights": lambda m, x: m.first.weight is m.second.weight,
    "an idle cast": lambda m, x: m.first.weight.float() is m.first.weight and x.cpu() is x,
    "frozen weights": lambda m, x: m.first.bias.requires_grad + 2 * m.second.bias.requires_grad,
    "a result's need of gradients": lambda m, x: (
        m.first(x).requires_grad + 2 * (x + 1).requires_grad
    ),
    "a constant's values": lambda m, x: torch.arange(4).sum().item() + torch.ones(2).tolist()[1],
}


@pytest.mark.parametrize("fact", FACTS)
def test_the_model_sees_what_it_would_in_pytorch(fact):
    model = Reader(FACTS[fact])
    with tape_only():
        assert_equal(ktir.compile(model)(X), model(X))


def test_a_program_follows_the_strides_of_its_argument():
    program = ktir.compile(lambda x: x + x.stride(0))
    with tape_only():
        for x in (X, X.T, X.repeat(1, 2)[:, :4], X):
            assert_equal(program(x), x + x.stride(0))


def test_a_program_follows_the_identity_of_its_arguments():
    program = ktir.compile(lambda a, b: a + b if a is b else a - b)
    with tape_only():
        for _ in range(2):
            assert_equal(program(X, X), 2 * X)
            assert_equal(program(X, X.clone()), 0 * X)


def test_a_program_for_one_tensor_twice_serves_two_tensors():
    assert_equal(ktir.compile(lambda a, b: a - 2 * b, (X, X))(X, X.T), X - 2 * X.T)


def test_a_program_follows_the_grad_mode_and_what_requires_gradients():
    layer = nn.Linear(4, 4)

    def model(x):
        return (
            x.detach()
            + torch.is_grad_enabled()
            + 2 * x.requires_grad
            + 4 * layer.bias.requires_grad
        )

    program = ktir.compile(model)
    for number in (7, 0, 1, 2, 4, 7):
        x = X.clone().requires_grad_(bool(number & 2))
        layer.requires_grad_(bool(number & 4))
        with tape_only(), torch.set_grad_enabled(bool(number & 1)):
            assert_equal(program(x), X + number)


def test_control_flow_falls_back_on_export(caplog):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,))

    with caplog.at_level("INFO", "ktir"), pytest.warns(ktir.HostOpWarning, match="cond"):
        program = ktir.compile(model, X)
    assert "Tracing with torch.export" in caplog.text
    assert_equal([program(X), program(-X)], [X + 1, -2 * X])


@pytest.mark.slow
@pytest.mark.parametrize("name", models.TINY)
def test_the_tracers_agree_on_an_architecture(name):
    (model, inputs), results = models.tiny(name), []
    model.config.use_cache = False
    for tracer in (tape_only, export_only):
        with tracer(), torch.no_grad():
            results.append(ktir.compile(model, kwargs=inputs)(**inputs))
    assert_equal(*results)
    assert error(results[0], reference(model, **inputs)) <= 1e-2


def _outcome(program):
    """The results and the tensors that a call leaves, or None if it writes to shared memory."""
    module, inputs, state = module_of(program)
    try:
        return ktir.compile(module)(*inputs.values()), state
    except ktir.Error as refusal:
        assert "memory" in str(refusal) and any(source.view for source in program.sources)
        return None


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_the_tracers_agree_on_a_random_program(seed):
    random = Random(seed)
    program = draw_program(random) if seed % 4 else draw_layers(random, random.choice(DIFFERENCES))
    program.change = None
    print(program)
    with tape_only():
        ours = _outcome(program)
    with export_only():
        assert_equal(ours, _outcome(program))
