"""What a trace cannot follow is refused, and what a model can read of a call is true."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import ktir

X = torch.arange(16.0).view(4, 4)
LINEAR, SHIFTED = nn.Linear(4, 4), torch.arange(8.0)[2:6]


def written_through_numpy(x):
    (t := torch.zeros(4)).numpy()[1] = 5
    return x + t


def read_through_numpy(x):
    array = (t := torch.zeros(4)).numpy()
    t += 1
    return x + float(array[0])


def one_array_for_all(x):
    array = np.zeros(4, np.float32)
    for n in range(3):
        array[:] = n
        x = x + torch.from_numpy(array)
    return x


def swapped(x):
    torch.utils.swap_tensors(a := x + 1, x * 2)
    return a


def written_by_a_worker(x):
    (worker := threading.Thread(target=(y := x + 1).mul_, args=(2,))).start()
    worker.join()
    return y


def detached_in_place(x):
    return x + LINEAR(x).detach_().requires_grad


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (written_through_numpy, "numpy"),
        (read_through_numpy, "numpy"),
        (one_array_for_all, "through NumPy"),
        (swapped, "swap_tensors"),
        (written_by_a_worker, "another thread"),
        (lambda x: x + SHIFTED[1:].storage_offset(), "begins in its memory"),
        (lambda x: x + (LINEAR.weight.grad is None), "reads .grad"),
        (lambda x: x + LINEAR(x).is_leaf, "autograd's graph"),
        (torch.func.grad(lambda x: (x * x).sum()), "torch.func"),
    ],
)
def test_it_is_refused(function, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(function)(X)


@pytest.mark.parametrize("function", [lambda x: x + (x[0]._base is x), detached_in_place])
def test_it_is_as_in_pytorch(function):
    assert torch.equal(ktir.compile(function)(x := X.clone()), function(x))


def test_inference_mode_and_the_class_of_an_argument_are_followed():
    program = ktir.compile(
        lambda x: x + torch.is_inference_mode_enabled() + 2 * isinstance(x, nn.Parameter)
    )
    with torch.no_grad():
        assert torch.equal(program(X), X)
        assert torch.equal(program(nn.Parameter(X, requires_grad=False)), X + 2)
    with torch.inference_mode():
        assert torch.equal(program(X), X + 1)


def test_an_exported_region_is_compiled():
    @torch.compiler.nested_compile_region
    def region(x):
        return x * 2 + 1

    class Twice(nn.Module):
        def forward(self, x):
            return region(region(x))

    exported = torch.export.export(Twice(), (X,), strict=True)
    assert "invoke_subgraph" in str(exported.graph)
    assert torch.equal(ktir.compile(exported)(X), 4 * X + 3)
