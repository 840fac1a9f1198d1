from dataclasses import dataclass, replace

from torch_mlir import ir

from ktir.dialect.module import store_settings, target_of
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import editing
from ktir.planning.folds import baseline
from ktir.planning.planner import fold_each


@dataclass(frozen=True)
class DistributeWork(Pass):
    """Give each core an equal share of every op, in whole sticks.

    Before:  add over 512x1024, on one core
    After:   add over 16x1024, on each of 32 cores

    A split that an op already has is not enlarged.
    """

    name = "ktir-distribute-work"
    accepts = ("sticks",)
    produces = "spmd"

    cores: int = 0
    """The cores to use, in place of the module's."""

    def run(self, module: ir.Operation) -> None:
        target = target_of(module)
        if self.cores:
            target = replace(target, cores=self.cores)
            store_settings(module, target)
        with editing(module) as flow:
            fold_each(flow, target, baseline.distribute)
