"""Containers of any class are taken apart and made again, or refused."""

from collections import deque
from dataclasses import dataclass, field

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import ktir
from helpers.stateful import X


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Scaled(list):
    def __init__(self, tensor, scale):
        super().__init__([tensor])
        self.scale = scale


class Namespace(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@dataclass
class Unfinished:
    tensor: torch.Tensor
    later: int = field(init=False)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: Pair(x, 1), lambda pair: pair[0]),
        (lambda x: Scaled(x, 3), lambda scaled: scaled[0] * scaled.scale),
        (lambda x: Namespace(tensor=x), lambda space: space.tensor),
        (Unfinished, lambda record: record.tensor),
        (lambda x: PackedSequence(x, torch.tensor([3, 1])), lambda packed: packed.data),
        (lambda x: x.max(0), lambda found: found.values),
    ],
)
def test_a_container_with_a_constructor_of_its_own(make, read):
    def run(given):
        return make(read(given) * 2)

    ours, theirs = ktir.compile(run)(make(X)), run(make(X))
    assert type(ours) is type(theirs) and torch.equal(read(ours), read(theirs))


def test_the_attributes_of_a_list_are_arguments_too(tmp_path):
    ktir.compile(lambda given: given[0] * given.scale, (Scaled(X, 3),)).save(tmp_path)
    assert torch.equal(ktir.load(tmp_path)(Scaled(X, 3)), X * 3)
    with pytest.raises(ktir.Error, match="scale was 3 at compile time, not 4"):
        ktir.load(tmp_path)(Scaled(X, 4))


@pytest.mark.parametrize(
    ("hide", "message"),
    [
        (lambda y: deque([y]), "inside a new deque"),
        (lambda y: lambda: y, "inside a new function"),
        (lambda y: {"y": y}.values(), "inside a new dict_values"),
        (lambda y: {y: 1}, "as a key"),
        (lambda y: iter([y]), "a new list_iterator in its result"),
    ],
)
def test_a_result_that_hides_a_tensor_is_refused(hide, message):
    with pytest.raises(ktir.UnsupportedError, match=message):
        ktir.compile(lambda x: hide(x * 2), (X,))


def test_a_list_that_holds_itself_beside_an_array():
    (cycle := []).append(cycle)
    program = ktir.compile(lambda x, _: x + x, (X, cycle))
    assert (program(X.numpy(), cycle) == (X + X).numpy()).all()


def test_a_nested_tensor_is_refused():
    with pytest.raises(ktir.Error, match="nested tensors are not supported"):
        ktir.compile(torch.neg)(torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged))
