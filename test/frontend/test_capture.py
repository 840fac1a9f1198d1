"""What the front end accepts, what it gives back, and what it refuses."""

import json
from collections import namedtuple
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import assert_matches, error, reference
from ktir.dialect.context import mlir_context
from ktir.frontend.calling.calls import Call
from ktir.frontend.capture.model import Signature, import_model

X = torch.linspace(-2, 2, 24).view(4, 6).half()
Pair = namedtuple("Pair", "low high")


@dataclass
class Result:
    pair: Pair
    note: str


class Box:
    def __init__(self, item):
        self.item = item


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(6, 6, bias=False) for _ in range(3))
        self.second.weight = self.first.weight
        self.register_buffer("offset", torch.ones(6), persistent=False)

    def forward(self, x, scale=1):
        with torch.no_grad():
            return self.second(self.first(x)) * scale + self.offset


def imported(model, *args, dtype=None, **kwargs):
    with mlir_context():
        return import_model(model, args, kwargs, dtype)


def test_weights_are_arguments_that_share_the_models_memory():
    model = Tied().half()
    weights = imported(model, X).weights
    assert sorted(weights) == ["first.weight", "offset"]
    version = weights["offset"].version()
    model.offset.add_(1)
    assert weights["offset"].version() != version
    assert weights["offset"].array().tolist() == [2] * 6


def test_locations_hold_the_module_path_and_the_line():
    module = imported(Tied().half(), X).module
    with mlir_context():
        text = module.operation.get_asm(enable_debug_info=True)
    assert 'loc("second"(' in text
    assert f'test_capture.py":{Tied.forward.__code__.co_firstlineno + 2}:0' in text


def test_every_kind_of_model():
    model = Tied().half()
    exported = torch.export.export(model, (X,))
    for source in (model.forward, lambda x: model(x), exported):
        assert error(ktir.compile(source, (X,))(X), reference(model, X)) < 5e-3


def test_an_exported_program_with_nested_arguments():
    class Nested(nn.Module):
        def forward(self, pair, *, shift):
            return {"sum": pair[0] + pair[1] + shift}

    call = ([X, X * 2],), {"shift": X[0]}
    program = ktir.compile(torch.export.export(Nested(), *call), *call)
    assert error(program(*call[0], **call[1]), Nested()(*call[0], **call[1])) == 0


def test_dtype_leaves_the_model_and_its_results_as_they_were():
    model = Tied()
    program = ktir.compile(model, (X.float(),), dtype=torch.float16)
    assert "xf32" not in program.ir("graph", pretty=False)
    assert model.first.weight.dtype == program(X.float()).dtype == torch.float32
    assert error(program(X.float()), model(X.float())) < 5e-3


def test_shapes_and_dtypes_are_enough_to_compile():
    model = Tied().half()
    assert error(ktir.compile(model, (X.to("meta"),))(X), reference(model, X)) < 5e-3


def test_one_tensor_given_twice_is_two_inputs():
    program = ktir.compile(torch.sub, (X, X))
    assert torch.equal(program(X * 2, X), X)


def test_autocast_regions_keep_their_casts():
    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.t()

    assert ktir.compile(mixed, (X.float(),))(X.float()).dtype == torch.bfloat16


def test_inputs_need_not_be_contiguous():
    assert_matches(lambda x, y: x.reshape(-1) + y, X.t(), X[0, 0].expand(24))


def test_numpy_arrays_are_accepted():
    x = X.float().numpy().astype(ml_dtypes.bfloat16)[::-1]
    signature = imported(lambda x: x + 1, x).signature
    assert np.shares_memory(signature.flatten((x,), {})[0].array(), x)


def structured(x):
    return Result(Pair(x - 1, x + 1), "hello"), Box([x, None]), {"count": 3}


def test_results_have_the_models_structure():
    result, box, rest = ktir.compile(structured, (X,))(X)
    assert (type(result), type(result.pair), type(box)) == (Result, Pair, Box)
    assert (result.note, box.item[1], rest) == ("hello", None, {"count": 3})
    assert torch.equal(result.pair.high, X + 1)


def test_a_signature_survives_json_and_other_classes_become_dicts():
    text = json.dumps(imported(structured, X).signature.to_json())
    arrays = [np.full((4, 6), n, np.float16) for n in range(3)]
    result, box, _ = Signature.from_json(json.loads(text)).unflatten(arrays, False)
    assert type(result) is Result
    assert box == {"item": [arrays[2], None]}
    result, _, _ = Signature.from_json(json.loads(text.replace("Result", "Gone"))).unflatten(
        arrays, False
    )
    assert result["pair"].high is result.pair[1] is arrays[1]


@pytest.mark.parametrize("damage", [None, {}, {"inputs": []}, {"result_dtypes": ["object"] * 3}])
def test_a_damaged_signature_is_an_error(damage):
    described = damage and imported(structured, X).signature.to_json() | damage
    with pytest.raises(ktir.Error, match="malformed"):
        Signature.from_json(described)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[:2], 2), {}, r"x must have shape \[4, 6\] and dtype float16, but has shape \[2, 6\]"),
        ((X.float(), 2), {}, "but has shape .* and dtype float32; compile again"),
        ((X,), {}, r"compiled for 2 arguments \(x, scale\), but got 1"),
        ((X, 3), {}, "scale was 2 at compile time, not 3"),
        ((None, 2), {}, "x was a tensor at compile time, not None"),
        ((X, 2), {"x": X}, "x is given both by position and by name"),
    ],
)
def test_a_call_that_does_not_fit_says_why(args, kwargs, message):
    signature = imported(Tied().half(), X, 2).signature
    assert len(signature.flatten((), {"scale": 2, "x": X})) == 1
    with pytest.raises(ktir.Error, match=message):
        signature.flatten(args, kwargs)


def test_call_keys_tell_shapes_dtypes_and_constants_apart():
    calls = [(X, 1), (X, True), (X, 1.0), (X.t(), 1), (X.float(), 1), ([X], 1)]
    assert len({Call(torch.add, call, {}).key for call in calls}) == len(calls)
    forward = Tied().forward
    assert Call(forward, (X, 2), {}).key == Call(forward, (), {"scale": 2, "x": X.numpy()}).key


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_capture.py:\d+: its control flow"),
        (lambda x: x @ x, "check that the model runs on these arguments"),
        (lambda x: x[x > 0] + 1, r"aten.index.Tensor at .*test_capture.py:\d+: its shape depends"),
        (lambda x: x * x.max().item(), "reads a tensor's value into Python"),
        (lambda x: x.to(torch.uint16), "uint16"),
    ],
)
def test_what_cannot_be_exported_is_an_error(function, message):
    with pytest.raises(ktir.Error, match=message):
        imported(function, X)


def test_torchs_global_state_is_untouched():
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout()).half()
    state = torch.get_rng_state()
    imported(model, X)
    assert torch.is_grad_enabled()
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
