from dataclasses import dataclass

from torch_mlir import ir

from ktir.dialect.module import target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.memory.buffers import order_dims


@dataclass(frozen=True)
class OrderDims(Pass):
    """Order each buffer's dims so that a core's share of it makes long bursts.

    Before:  a batch of 32 matrices of 512x128, stored as [512, 2, 32, 64]
    After:   stored as [32, 2, 512, 64]: the batch first, and the longest dim last
    Leaves alone: all but constants, by default.
    """

    name = "ktir-order-dims"
    accepts = ("sticks",)

    activations: bool = False
    """Whether to order every tensor, and not constants alone."""

    def run(self, module: ir.Operation) -> None:
        with editing(module) as flow:
            order_dims(flow, target_of(module), self.activations)
