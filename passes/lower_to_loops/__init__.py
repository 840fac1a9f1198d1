"""`ktir-lower-to-loops`: from a finished plan to upstream KTIR, and a host program to drive it."""

from dataclasses import dataclass

from torch_mlir import ir

from ktir.dialect.schedule import read_schedule
from ktir.passes.framework.base import Pass
from ktir.passes.lower_to_loops.host import HostLowering


@dataclass(frozen=True)
class LowerToLoops(Pass):
    """Write each kernel out as functions of upstream KTIR, which `main` launches.

    Before:  upload, `ktir.compute` exp over 64x128 folded onto 32 cores, download
    After:   copy_in, a launch of 32 cores that each load, compute and store 2 rows, copy_out
    Leaves alone: host functions and their calls.
    """

    name = "ktir-lower-to-loops"
    accepts = ("scratchpad",)
    produces = "loops"

    def run(self, module: ir.Operation) -> None:
        HostLowering(module, read_schedule(module)).build()
