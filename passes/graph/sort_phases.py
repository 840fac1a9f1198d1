from collections.abc import Collection

from torch_mlir import ir

from ktir.dialect.bindings import children, ops_in
from ktir.dialect.layers import calls_of, device_functions
from ktir.dialect.ops import (
    COLLECTIVES,
    AssignOp,
    AttentionOp,
    ComputeOp,
    DownloadOp,
    EmptyOp,
    TimeLoopOp,
    UploadOp,
    WriteBackOp,
)
from ktir.passes.framework.base import Pass

_ENDS = (DownloadOp, *COLLECTIVES)
_WORK = (ComputeOp, AttentionOp, TimeLoopOp)
_RANKS = {UploadOp: 1, EmptyOp: 1} | dict.fromkeys(_WORK, 2) | dict.fromkeys(_ENDS, 3)


class SortPhases(Pass):
    """Run all the device work that is ready before returning to the host.

    Before:  upload, exp, download, upload, neg, download
    After:   upload, upload, exp, neg, download, download

    Each phase is host work, then uploads, device ops, and downloads and collectives.
    Write-backs come last.
    """

    name = "ktir-sort-phases"
    accepts = ("graph",)

    def run(self, module: ir.Operation) -> None:
        calls = calls_of(module)
        for function in device_functions(module):
            _sort(function, calls)


def _sort(function: ir.Operation, calls: Collection[ir.Operation]) -> None:
    *ops, end = ops_in(function)
    phases: dict[ir.Value, int] = {}
    keys = []
    for op in ops:
        kind = ComputeOp if op in calls else type(op.opview)
        readers = [op, *children(op)] if kind is TimeLoopOp else [op]
        phase = max((phases.get(v, 0) for each in readers for v in each.operands), default=0)
        phases.update(dict.fromkeys(op.results, phase + (kind in _ENDS)))
        is_last = kind in (WriteBackOp, AssignOp)
        keys.append((len(ops) if is_last else phase, _RANKS.get(kind, 0)))
    if keys != sorted(keys):
        for _, op in sorted(zip(keys, ops, strict=True), key=lambda pair: pair[0]):
            op.move_before(end)
