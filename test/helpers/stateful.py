"""Comparing a program with its model over several calls, along with all that the calls change."""

import torch
from torch import nn

import ktir
from helpers.oracle import error

X = (torch.arange(24) % 7 - 3).view(4, 6).half()

ROUTES = {
    "fixed": lambda model, *args: ktir.compile(model, args),
    "lazy": lambda model, *args: ktir.compile(model),
}


class Holding(nn.Module):
    """Its `forward` is a function of the module and the arguments."""

    def __init__(self, run, buffers=None, **attributes):
        super().__init__()
        self.run = run
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.run(self, *args)


def assert_same_calls(program, model, calls=3):
    """`model` is a twin of the one that was compiled."""
    with torch.no_grad():
        for step in range(calls):
            assert error(program(X + step), model(X + step)) < 5e-3, f"call {step}"
