"""Mutated inputs and buffers behave as in PyTorch, and only the rows that change go back."""

import copy
import re

import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import error, opfuncs


class Cache(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("keys", torch.zeros(2, 1, 3, 16, 8).half())
        self.register_buffer("length", torch.zeros(1, dtype=torch.long))

    def forward(self, key):
        self.write(self, key)
        return self.keys.sum(3)


def at_counter(cache, key):
    cache.keys.index_copy_(3, cache.length, key.expand(2, 1, 3, 1, 8))
    cache.length += 1


def one_layer_at_counter(cache, key):
    cache.keys[1][:, :, cache.length] = key
    cache.length.add_(2)


def fixed_rows(cache, key):
    cache.keys[0, :, :, 5:7] += key


def reassigned(cache, key):
    cache.keys = cache.keys + key


@pytest.mark.parametrize(
    ("write", "rows", "copies"),
    [
        (at_counter, "{dim = 3 : i64}", 1),
        (one_layer_at_counter, "{dim = 3 : i64}", 1),
        (fixed_rows, "{dim = 3 : i64, range = [5, 7]}", 1),
        (reassigned, ":", 1),
    ],
)
def test_buffers_carry_over_between_calls(write, rows, copies):
    ours, key = Cache(write), torch.arange(24).view(1, 3, 1, 8).half()
    theirs, program = copy.deepcopy(ours), ktir.compile(ours, (key,), strict=True)
    assert not ours.keys.any()
    for step in range(3):
        assert error(program(key + step), theirs(key + step)) == 0
        assert error(ours.state_dict(), theirs.state_dict()) == 0
    first = re.search(r'"ktir.write_back"\(.*?\) (.*)', program.ir("graph", pretty=False))
    assert first[1].startswith(rows)
    assert opfuncs(program)["identity"] == copies


def _whole(x, y):
    return x.mul_(2).add_(y) + 1


def _through_a_view(x, y):
    x.t()[1].copy_(y[:, 0])
    return x * 2


def _seen_by_an_older_view(x, y):
    total = x + y
    row = total[0]
    total.relu_()
    return row


def _old_value_returned(x, y):
    old = x.clone()
    x.copy_(y)
    return old


def _through_a_split(x, y):
    x.chunk(2, 1)[1].sub_(y[:, :2])
    return x + 1


def _zeroed(x, y):
    x.zero_()
    return y


@pytest.mark.parametrize(
    "function",
    [
        _whole,
        _through_a_view,
        _seen_by_an_older_view,
        _old_value_returned,
        _through_a_split,
        _zeroed,
    ],
)
def test_mutated_inputs(function):
    ours = [torch.arange(-6, 6).view(3, 4).half(), torch.arange(12).view(4, 3).t().half()]
    theirs = copy.deepcopy(ours)
    program = ktir.compile(function, tuple(ours), strict=True)
    assert error((program(*ours), ours), (function(*theirs), theirs)) == 0


def test_a_mutated_input_may_not_overlap_another():
    x = torch.ones(3, 4).half()
    program = ktir.compile(_whole, (x, x))
    with pytest.raises(ktir.Error, match="writes to x, which shares memory with y"):
        program(x, x)
    with pytest.raises(ktir.Error, match="writes through an expanded tensor"):
        program(x[0].clone().expand(3, 4), x)


def test_state_that_a_function_closes_over():
    cache, key = Cache(at_counter), torch.ones(1, 3, 1, 8).half()
    program = ktir.compile(lambda key: cache(key), (key,), strict=True)
    assert cache.length == 0
    program(key)
    assert program(key).min() == cache.length == 2


def test_batch_norm_in_training_updates_its_statistics():
    ours, x = nn.BatchNorm1d(5), torch.randn(7, 5, generator=torch.Generator().manual_seed(0))
    theirs, program = copy.deepcopy(ours), ktir.compile(ours, (x,), strict=True)
    assert error((program(x), ours.state_dict()), (theirs(x), theirs.state_dict())) < 1e-5


def test_state_of_a_model_compiled_in_another_dtype():
    ours, key = Cache(at_counter).float(), torch.ones(1, 3, 1, 8)
    program = ktir.compile(ours, (key,), dtype=torch.float16)
    program(key)
    assert program(key).dtype == ours.keys.dtype == torch.float32
    assert ours.keys.sum() == 2 * 2 * 24
