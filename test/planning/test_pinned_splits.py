from collections import OrderedDict

import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import error, reference

X = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).half()


def model():
    torch.manual_seed(0)
    projections = nn.Sequential(OrderedDict(q_proj=nn.Linear(256, 512), o_proj=nn.Linear(512, 128)))
    return nn.Sequential(OrderedDict(block=projections)).half()


def matmul_splits(program):
    ops = program.report().to_dict()["ops"]
    return [op["splits"] for op in ops if op["opfunc"] == "batchmatmul"]


@pytest.mark.parametrize("planner", ["baseline", "joint"])
def test_the_first_matching_pin_is_kept(planner):
    query, other = {"b": 1, "m": 2, "n": 4, "k": 4}, {"b": 1, "m": 1, "n": 2, "k": 1}
    program = ktir.compile(model(), (X,), planner=planner, splits={"*.q_proj": query, "*": other})
    assert matmul_splits(program) == [query, other]
    assert error(program.check(X), reference(model(), X)) < 2e-3


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"*": {"m": 8, "n": 8}}, "multiply to over 32 cores"),
        ({"*": {"m": 3}}, "m must divide its 16 rows"),
        ({"*.o_proj": {"n": 4}}, "n must divide its 2 sticks"),
        ({"*.q_proj": {"k": 8}}, "k must divide its 4 sticks"),
        ({"*": {"b": 2}}, "b must divide its 1 batches"),
        ({"*.k_proj": {"m": 2}}, r"no matmul is in a module whose path matches '\*.k_proj'"),
    ],
)
def test_an_illegal_pin_is_told_the_rule(splits, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(model(), (X,), splits=splits)


def test_an_illegal_pin_names_its_module():
    with pytest.raises(ktir.Error, match=r"block\.o_proj"):
        ktir.compile(model(), (X,), splits={"*": {"n": 4}})
