"""The option `dtype` changes nothing that belongs to the caller."""

import pytest
import torch
from torch import nn, randn

import ktir
from helpers.edges import agree, interrupt_restore


def test_an_interrupted_trace_leaves_the_model_its_weights():
    model = nn.Linear(8, 8)
    weight = model.weight
    interrupt_restore(lambda: ktir.compile(model, (randn(2, 8),), dtype=torch.half), 2)
    assert model.weight is weight, f"the weight is an uninitialised one of {model.weight.dtype}"


def untouched_is_kept(write, compile):
    x = torch.ones(4, 8)
    x[3, 3] = 1e6
    compile(write)(x)
    assert x[3, 3] == 1e6, f"an element that was not written is now {x[3, 3]}"


def test_a_row_write_under_torch_compile_spares_the_rest():
    def write(x):
        x[0] = 2
        return x[0] * 2

    untouched_is_kept(
        write, lambda f: torch.compile(f, backend="ktir", options={"dtype": torch.half})
    )


def test_a_masked_write_spares_the_rest():
    untouched_is_kept(
        lambda x: x.masked_fill_(x < 0, 0)[0] * 2, lambda f: ktir.compile(f, dtype=torch.half)
    )


def test_a_write_that_would_reach_a_buffer_only_in_this_dtype_is_refused():
    class Model(nn.Module):
        def forward(self, x):
            b = self.b if self.b.dtype == torch.half else self.b.half()
            b += 1
            return x * b

    (model := Model()).register_buffer("b", torch.ones(8))
    with pytest.raises(ktir.Error, match="other tensors"):
        ktir.compile(model, dtype=torch.half)(randn(8))
    agree(model.b, torch.ones(8))


def test_each_result_has_its_own_dtype():
    program = ktir.compile(lambda x, y: (x * 2, y * 2), dtype=torch.half)
    dtypes = [each.dtype for each in program(randn(8).half(), randn(8))]
    assert dtypes == [torch.half, torch.float], f"got {dtypes}"
