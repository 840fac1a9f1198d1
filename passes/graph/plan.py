from dataclasses import replace
from math import inf

from torch_mlir import ir

from ktir.compute import Choice
from ktir.dialect.attributes import plan_attribute
from ktir.dialect.bindings import children
from ktir.dialect.module import STAGES, main_of, options_of, store_settings, target_of
from ktir.dialect.ops import ComputeOp
from ktir.errors import Error
from ktir.passes.framework.base import Pass
from ktir.passes.framework.dataflow_io import Gathered
from ktir.passes.framework.registry import parse_pipeline
from ktir.passes.graph.isolate_carried import IsolateCarried
from ktir.passes.graph.sort_phases import SortPhases
from ktir.passes.graph.tile_attention import TileAttention
from ktir.passes.graph.tile_reductions import TileReductions
from ktir.passes.pipelines import PIPELINES
from ktir.passes.sticks.assign_sticks import drop_stale_plans
from ktir.planning.dataflow import Dataflow
from ktir.planning.planner import modelled_time
from ktir.planning.sticks.search import choose_sticks
from ktir.planning.ties import add_handovers
from ktir.target import Target

SHORT_PROGRAM = 128


class Plan(Pass):
    """Under the joint planner, choose for each op the loop that lies along the stick.

    Before:  add(%x[i, j], %y[j, i])
    After:   the same with `#ktir.plan<1, false, false>`

    The stick search counts bytes, and cannot see what will fit in LX. So a copy of a short program
    is also taken through the joint planner's passes with the baseline's sticks, and another through
    the baseline planner's. If that one is the fastest, the module's planner becomes `baseline`.
    """

    name = "ktir-plan"
    accepts = ("graph",)

    def run(self, module: ir.Operation) -> None:
        if options_of(module).planner != "joint":
            return
        for step in TileAttention(), TileReductions(), SortPhases(), IsolateCarried():
            step.run(module)
        graph, target = Gathered(module).flow, target_of(module)
        drop_stale_plans(graph)
        size = sum(node.function.calls for node in graph.nodes)
        add_handovers(graph)
        best: list[Choice] | None = _choices(graph, target, joint=True)
        # Sizing compiles a generator cut to a layer or two, which must be planned as the whole is.
        if size <= SHORT_PROGRAM and not options_of(module).shares_weights:
            plain = _choices(graph, target, joint=False)
            contenders = [None, best, *([plain] if plain != best else [])]
            best = min(contenders, key=lambda choices: _time(module, choices))
        _record(module, best)


def _choices(graph: Dataflow, target: Target, joint: bool) -> list[Choice]:
    pairs = zip(graph.nodes, choose_sticks(graph, target, joint), strict=True)
    return [option.form.choice for node, option in pairs if not node.is_helper]


def _record(module: ir.Operation, choices: list[Choice] | None) -> None:
    """Writes each op's choice into the IR. With no choices, it selects the baseline planner."""
    if choices is None:
        store_settings(module, replace(options_of(module), planner="baseline"))
    else:
        ops = [op for op in children(main_of(module)) if isinstance(op.opview, ComputeOp)]
        for op, choice in zip(ops, choices, strict=True):
            op.attributes["plan"] = plan_attribute(choice)


def _time(module: ir.Operation, choices: list[Choice] | None) -> float:
    """Plans a copy of the module with these choices, and returns its modelled time."""
    trial = module.clone(ip=False).operation
    _record(trial, choices)
    passes = PIPELINES[options_of(trial).planner]
    sticks, folds, (place, *_) = (parse_pipeline(passes[s]) for s in STAGES[2:5])
    try:
        for step in *sticks, *folds, place:
            assert isinstance(step, Pass)
            step.run(trial)
    except Error:  # If every contender is refused, the passes will say why when they run.
        return inf
    return modelled_time(Gathered(trial).flow, target_of(module))
