"""No path that autograd would follow is left out in silence."""

import pytest
import torch
from torch import nn, randn

import ktir


def refused(run, match="gives no gradients"):
    """`run` takes a function that wraps a model, and gives a gradient."""
    assert run(lambda model: model) is not None
    with pytest.raises(ktir.Error, match=match):
        run(ktir.compile)


def test_a_loss_left_in_an_attribute():
    class Router(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.aux = y.square().mean()
            return y.argmax(-1)

    def run(wrap):
        model, x = Router(8, 8), randn(4, 8, requires_grad=True)
        model.aux = torch.zeros(())
        wrap(model)(x)
        (model.aux + x.sum() / 100).backward()
        return x.grad

    refused(run)


def test_state_from_an_earlier_call():
    class Cell(nn.Module):
        def forward(self, x):
            self.h = self.h + x
            return self.h * 2

    def run(wrap):
        (model := Cell()).register_buffer("h", torch.zeros(4, 8))
        cell, x = wrap(model), randn(4, 8, requires_grad=True)
        cell(x)
        (cell(randn(4, 8)) + x).sum().backward()
        return x.grad

    refused(run)


def test_a_straight_through_estimator():
    class Step(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (x > 0).float())
        backward = staticmethod(lambda _, gradient: gradient)

    def run(wrap):
        x = randn(4, 8, requires_grad=True)
        (x + wrap(lambda x: Step.apply(x))(x)).sum().backward()
        return x.grad

    refused(run)


def test_a_write_to_a_returned_view():
    def run(wrap):
        h = (x := randn(4, 8, requires_grad=True)) * 1
        wrap(lambda h: (h[0], h[1]))(h)[0].mul_(3)
        h.sum().backward()
        return x.grad

    with pytest.raises(RuntimeError, match="is a view and is being modified"):
        run(ktir.compile)


def test_forward_mode():
    from torch.autograd import forward_ad

    def run(wrap):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(randn(4, 8), torch.ones(4, 8))
            return forward_ad.unpack_dual(x + wrap(lambda x: x * 3)(x)).tangent

    refused(run, "forward-mode")


def test_torch_func():
    program, x = ktir.compile(lambda x: x * 3, (randn(8),)), randn(4, 8)
    with pytest.raises(ktir.Error, match="compile the transformed"):
        torch.vmap(program)(x)


def test_a_models_own_no_grad_cuts_the_path():
    class Teacher(nn.Linear):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    assert not ktir.compile(Teacher(8, 8))(randn(4, 8)).requires_grad


def test_running_statistics_get_no_grad_fn():
    class Averaged(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            with torch.no_grad():
                self.average.mul_(0.9).add_(y.mean(0), alpha=0.1)
                self.average[0] = y[0, 0]
            return y

    model = Averaged(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model.register_buffer("average", torch.zeros(8))
    assert ktir.compile(model)(randn(4, 8)).requires_grad
    assert model.average.any() and not any(each.requires_grad for each in model.buffers())
