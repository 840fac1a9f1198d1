"""Results have the strides, the offsets and the sharing that PyTorch gives them."""

import json

import numpy as np
import pytest
import torch
from torch.export import Dim

import ktir
from helpers.sharing import assert_same_memory
from helpers.stateful import Holding, X
from ktir.frontend.calling.signature import Signature

LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: x.repeat(1, 2)[:, 3:9],
    "expanded": lambda x: x[0].clone().expand(x.shape),
}


def pieces(x):
    y = x * 2
    return y, *y.chunk(3, -1), y.t(), y[1].expand(2, -1), y, y.clone(), y.reshape(-1)


VIEWS = {
    "pieces": pieces,
    "lone": lambda x: ((x + 1)[1:, ::2].t(), x.t() * 2),
    "argument": lambda x: (x, x[1:, 2:], x.t(), x.contiguous(), x.flatten()),
    "bits": lambda x: (y := x * 2, y.view(torch.int16)[1], x.view(torch.int16)[2]),
    "nothing": lambda x: ((x * 2)[:0], x.sum(), (x * 2)[1, 1]),
}


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
@pytest.mark.parametrize("name", VIEWS)
def test_results_lie_as_in_pytorch(name):
    program = ktir.compile(VIEWS[name], (X,))
    for layout in LAYOUTS.values():
        ours, theirs = layout(X), layout(X)
        assert_same_memory([ours, *program(ours)], [theirs, *VIEWS[name](theirs)])


@pytest.mark.parametrize("name", ["pieces", "lone", "argument"])
def test_with_sizes_that_vary_and_when_loaded(name, tmp_path):
    function, sizes = VIEWS[name], ({0: Dim("rows", min=3, max=16)},)
    ktir.compile(function, (X,)).save(tmp_path / "static")
    (varying := ktir.compile(function, (X,), dynamic_shapes=sizes)).save(tmp_path / "varying")
    calls = [(ktir.load(tmp_path / "static"), X, "contiguous")]
    calls += [(ktir.load(tmp_path / "varying"), X[:3], "contiguous")]
    calls += [(varying, X[:3], layout) for layout in LAYOUTS]
    for program, x, layout in calls:
        ours, theirs = LAYOUTS[layout](x), LAYOUTS[layout](x)
        assert_same_memory([ours, *program(ours)], [theirs, *function(theirs)])


def test_arrays_share_memory_too():
    x = X.numpy().copy()
    row, whole, part = ktir.compile(lambda x: (x[1], y := x * 2, y[2]))(x)
    assert np.shares_memory(row, x[1]) and np.shares_memory(part, whole[2])
    assert np.array_equal(ktir.compile(lambda x: x[1:].T)(x[::-1]), x[::-1][1:].T)


def _views_of_state(self, x):
    self.count.add_(x)
    return self.count[1], self.weight.t(), self.table[2:], self.table, x * 2


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_views_of_the_model(dtype):
    def model():
        weight = torch.nn.Parameter(X.clone())
        return Holding(
            _views_of_state, {"count": X.repeat(1, 2)[:, 2:8]}, weight=weight, table=X * 3
        )

    ours, theirs = model(), model()
    program = ktir.compile(ours, dtype=dtype)
    for _ in range(2):
        found = [
            [*run(X), m.count, m.weight, m.table] for run, m in ((program, ours), (theirs,) * 2)
        ]
        assert_same_memory(*found)
        found[0][0].zero_(), found[1][0].zero_()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_view_of_a_tensor_that_is_closed_over(dtype):
    table = X.repeat(1, 2)[:, 1:7]

    def run(x):
        return table[1:].t(), table, x + table

    assert_same_memory([table, *ktir.compile(run, dtype=dtype)(X)], [table, *run(X)])


def test_a_view_follows_its_own_buffer_when_two_part():
    both = X.clone()
    model = Holding(
        lambda self, x: (self.second[1], x + self.first), {"first": both[:1], "second": both[2:]}
    )
    program = ktir.compile(model)
    assert_same_memory([both, *program(X)], [both, *model(X)])
    model.second = X[2:] + 1
    assert_same_memory([model.second, *program(X)], [model.second, *model(X)])


def test_a_loaded_program_gives_views_of_its_buffers(tmp_path):
    model = Holding(lambda self, x: self.count.add_(x)[1:], {"count": torch.zeros_like(X)})
    ktir.compile(model, (X,)).save(tmp_path)
    program = ktir.load(tmp_path)
    program(X).zero_(), model(X).zero_()
    assert torch.equal(program(X), model(X))


def _keeps_its_result(self, x):
    self.h = self.h + x
    return self.h[1:]


def _keeps_its_argument(self, x):
    change, self.h = x - self.h, x
    return change


@pytest.mark.parametrize("step", [_keeps_its_result, _keeps_its_argument])
def test_state_that_is_assigned_shares_memory(step):
    ours, theirs = Holding(step, h=X.clone()), Holding(step, h=X.clone())
    found = []
    for run, model in (ktir.compile(ours), ours), (theirs, theirs):
        x = X.clone()
        run(x).zero_()
        x.add_(1)
        found.append([x, run(x), model.h])
    assert_same_memory(*found)


def test_a_signature_without_places_still_gives_values():
    described = json.loads(
        json.dumps(ktir.compile(lambda x: -x.t(), (X,)).variant.signature.to_json())
    )
    del described["places"]
    assert torch.equal(Signature.from_json(described).unflatten([X.numpy().T], True), X.t())
