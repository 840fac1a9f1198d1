"""Branches that test for overflow are traced one way, and checked on every call."""

import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import assert_matches, error

X = torch.linspace(-2, 2, 24).view(4, 6).half()


def clamped(x):
    y = x * 4
    if not torch.isfinite(y).all():
        y = y.clamp(-1, 1)
    return y + 1


def cleaned(x):
    y = x * 4
    if y.isnan().any() or (y.isinf() | y.isnan()).any():
        return torch.zeros_like(y)
    return y + 1


def under_a_mode(x):
    with torch.overrides.BaseTorchFunctionMode():
        return clamped(x)


@pytest.mark.parametrize("model", [clamped, cleaned, under_a_mode])
def test_a_call_that_would_take_the_other_branch_is_an_error(model, tmp_path):
    program = assert_matches(model, X)
    program.save(tmp_path / "saved")
    for run in (program, ktir.load(tmp_path / "saved")):
        assert error(run(X), model(X)) < 1e-3
        with pytest.raises(
            ktir.Error, match=r"test_overflow_branches.py:\d+ met values that are not finite"
        ):
            run(X * 30000)


def test_a_test_that_also_looks_at_finite_values_is_refused():
    with pytest.raises(ktir.Error, match="depends on a tensor's values"):
        ktir.compile(lambda x: x + 1 if (x.isinf() | (x > 0)).any() else x, (X,))


def test_a_transformer_encoder_takes_any_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    causal = nn.Transformer.generate_square_subsequent_mask(4).half()
    program = assert_matches(encoder.eval().half(), X[None], causal)
    assert error(program(X[None], causal.T), encoder(X[None], causal.T)) < 5e-3
