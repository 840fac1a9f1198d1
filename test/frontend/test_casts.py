"""Under `dtype`, a cast copies just where it does in the model's own dtypes."""

import pytest
import torch
from torch import nn

import ktir
from helpers.sharing import assert_same_memory
from helpers.stateful import Holding, X


def _read_after_a_write(y):
    wide = y.float()
    y.add_(1)
    return wide * 2


def _of_an_intermediate(y):
    y = y * 2
    y.half().add_(1)
    y.float().add_(2)
    return y


STEPS = {
    "a copy made idle": lambda y: y.half().add_(1).float() * 2,
    "an idle cast made a copy": lambda y: y.float().add_(1) * 2,
    "there and back": lambda y: y.float().to(y.dtype)[1].zero_() + 1,
    "only if needed": lambda y: (y if y.dtype == torch.float32 else y.float()).neg_() * 2,
    "the source written": _read_after_a_write,
    "an intermediate": _of_an_intermediate,
    "a copy returned": lambda y: y.half(),
    "the tensor returned": lambda y: y.float(),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("target", ["input", "buffer", "parameter", "closure"])
def test_a_write_through_a_cast(name, target):
    def results(compile):
        x, held = X.float(), nn.Parameter(X.float(), False) if target == "parameter" else X.float()

        def run(self, x):
            return STEPS[name](x if target == "input" else self.held if self else held)

        model = Holding(run, {"held": held} if target == "buffer" else {}, held=held)
        function = (lambda x: run(None, x)) if target == "closure" else model
        return [x, held, compile(function)(x).float()]

    ours = results(lambda model: ktir.compile(model, dtype=torch.float16))
    assert_same_memory(ours, results(lambda model: model))


def test_a_widening_that_no_write_can_tell_is_kept():
    def step(x):
        wide = x.float().mul(1000).pow_(2).mean().sqrt() / 1000
        return x.add_(wide)

    ours = ktir.compile(step, dtype=torch.float16)(X.float())
    torch.testing.assert_close(ours, step(X.float()), atol=1e-2, rtol=0)


def test_a_write_that_depends_on_the_dtype_is_refused():
    def step(x):
        return (x if x.dtype == torch.float16 else x.half()).add_(1) * 2

    with pytest.raises(ktir.UnsupportedError, match="would write to"):
        ktir.compile(step, (X.float(),), dtype=torch.float16)


def test_a_conjugate_view_is_a_view():
    x = torch.randn(4, 8, dtype=torch.cfloat)
    want = x + 1
    ktir.compile(lambda x: x.mH)(x).add_(1)
    assert torch.equal(x, want)
