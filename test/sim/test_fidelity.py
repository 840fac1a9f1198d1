"""The simulator goes by the addresses, strides and folds in the IR, so a wrong one shows."""

import re

import numpy as np
import pytest
import torch

import ktir
from helpers.simulated import edited, simulate
from ktir.sim.native import copies

GENERATOR = torch.Generator().manual_seed(0)
X, W = (torch.randn(shape, generator=GENERATOR).half() for shape in ((64, 256), (256, 128)))


def model(x, w):
    return (x.sigmoid() - x.tanh() * x) @ w


@pytest.fixture(scope="module")
def program():
    return ktir.compile(model, (X, W), cores=8, planner="baseline")


def outcome(text):
    """The result, or None if the program is refused."""
    try:
        return simulate(text, X.numpy(), W.numpy())[0]
    except ktir.Error:
        return None


def mutants(text, pattern, change):
    """The text with each match changed in turn."""
    found = list(re.finditer(pattern, text))
    assert found
    return [text[: match.start(1)] + change(match[1]) + text[match.end(1) :] for match in found]


def test_the_unchanged_text_gives_the_model(program):
    expected = model(X.float(), W.float())
    np.testing.assert_allclose(
        outcome(program.ir("loops")), expected, atol=2e-3 * expected.abs().max()
    )


def test_overlapping_live_lx_buffers_changes_the_result(program):
    text = program.ir("loops", pretty=False)
    result = outcome(re.sub(r'address = \d+( : i64.*space = "lx")', r"address = 0\1", text))
    assert not np.allclose(result, outcome(text), atol=0.1)


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        (r"static_strides = array<i64: (?:\d+, )*?(\d+), 1>", lambda n: str(int(n) // 2)),
        (r"device_strides = \[(\d+)", lambda n: str(int(n) - 64)),
        (r"host_strides = \[(\d+)", lambda n: str(int(n) // 2)),
        (r"grid = \[(\d+)", lambda n: str(int(n) // 2)),
        (r"arith.(muli)", lambda _: "addi"),
    ],
    ids=["view stride", "device stride", "host stride", "grid", "fold"],
)
def test_every_such_change_shows(program, pattern, change):
    text = program.ir("loops", pretty=False)
    expected = outcome(text)
    for mutant in mutants(text, pattern, change):
        result = outcome(mutant)
        assert result is None or not np.array_equal(result, expected)


def test_a_shifted_fold_in_the_plan_is_refused(program):
    text = edited(
        program.ir("scratchpad", pretty=False), r"(\(d0, d1, d2, d3\) -> \(d0)", r"\1 + 1"
    )
    with pytest.raises(ktir.Error, match="fold"):
        ktir.compile(text)(X, W)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"lx<\d+>", "lx<0>", r"bytes \[0, \d+\).* cores 0-7"),
        (r"(?s)(compute sub\(.*?)cores\(.*?\)", r"\1cores()", r"LX \[.*'sub' on core 0"),
        (r"compute tanh", "compute add", "'ktir.compute' op"),
    ],
)
def test_a_refused_plan_names_the_models_line(program, old, new, message):
    text = re.sub(old, new, program.ir("scratchpad", locations=True, pretty=True))
    line = model.__code__.co_firstlineno + 1
    with pytest.raises(ktir.Error, match=rf"^\S*test_fidelity.py:{line}\b.*{message}"):
        ktir.compile(text)


def test_numpy_alone_gives_the_same_bits(program, monkeypatch):
    text = program.ir("loops", pretty=False)
    monkeypatch.setattr(copies, "WORTH_COMPILING", 0)
    compiled = outcome(text)
    monkeypatch.setenv("KTIR_NATIVE", "0")
    assert outcome(text).tobytes() == compiled.tobytes()
