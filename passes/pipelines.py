"""The two planners, each a list of the passes that make every stage from the one before."""

from collections.abc import Iterator

from torch_mlir import ir

from ktir.dialect.module import STAGES, options_of, stage_of
from ktir.passes.framework.registry import PipelineStep, parse_pipeline

_GRAPH = "ktir-shard, ktir-outline, torch-to-ktir"
_MEMORY = "ktir-form-kernels, ktir-hoist-copies, ktir-allocate"
PIPELINES = {
    "joint": {
        "graph": _GRAPH,
        "sticks": "ktir-stickify-jointly",
        "spmd": "ktir-search-folds",
        "scratchpad": f"ktir-plan-lx{{search=true}}, {_MEMORY}",
        "loops": "ktir-lower-to-loops",
    },
    "baseline": {
        "graph": _GRAPH,
        "sticks": "ktir-stickify",
        "spmd": "ktir-tile, ktir-span-reduction, ktir-distribute-work",
        "scratchpad": f"ktir-plan-lx, {_MEMORY}",
        "loops": "ktir-lower-to-loops",
    },
}


def passes_to(module: ir.Operation, end: str) -> Iterator[list[PipelineStep]]:
    """Yields, in batches, the passes that take a module to the stage `end`.

    Run each batch before asking for the next. `ktir-plan` is a batch of its own, because it may
    change the module's planner, and so the passes that follow.
    """
    for stage in STAGES[STAGES.index(stage_of(module)) + 1 : STAGES.index(end) + 1]:
        if stage == "sticks":
            yield parse_pipeline("ktir-plan")
        yield parse_pipeline(PIPELINES[options_of(module).planner][stage])
