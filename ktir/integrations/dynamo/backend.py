"""`torch.compile(model, backend="ktir", options={...})`, for inference and for training."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import fx

import ktir
from ktir.frontend.capture.precision import require_one_precision
from ktir.frontend.capture.running import outputs_of
from ktir.frontend.fx_passes.control import writing_by_value
from ktir.frontend.fx_passes.functional import storages
from ktir.frontend.fx_passes.normalize import inline_regions, views_as_reshapes
from ktir.frontend.torch_private import (
    TracingContext,
    aot_autograd,
    around_calls,
    capture_library_modules,
    functorch_config,
    guard_storage_offsets,
    make_boxed_func,
)
from ktir.integrations.dynamo import plans
from ktir.integrations.dynamo.collectives import ALREADY_DIVIDED, adopt_collectives
from ktir.integrations.dynamo.composites import kept_whole, restore_composites
from ktir.integrations.dynamo.floats import Floats, with_floats_outside
from ktir.integrations.dynamo.fused_layers import replace_fused_layers
from ktir.integrations.dynamo.piece import Piece
from ktir.integrations.dynamo.recurrent import with_recurrent_layers
from ktir.integrations.dynamo.strided import replace_strided, require_whole
from ktir.integrations.dynamo.weights import holding_leases, weights_of
from ktir.runtime.settings import cache_store

aten = torch.ops.aten

Compiled = Callable[..., Sequence[torch.Tensor]]
"""Takes a graph's inputs by position, and gives its outputs."""
Compile = Callable[[fx.GraphModule], Compiled]


def _as_it_is(module: fx.GraphModule, compile: Compile) -> Compiled:
    return compile(module)


adapt = _as_it_is
"""The torch device puts its own here, for graphs whose tensors are on it."""


def backend(
    graph: fx.GraphModule, examples: Sequence[object], options: dict[str, Any] | None = None
) -> Compiled:
    """Compile the forward and the backward graph. `options` are those of `ktir.compile`."""
    settings = dict(options or {})
    parameters = inspect.signature(ktir.compile).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    known.remove("dynamic_shapes")
    if "dynamic_shapes" in settings:
        raise ktir.Error("torch.compile finds the sizes that vary; leave out dynamic_shapes")
    if unknown := sorted(settings.keys() - set(known)):
        raise ktir.Error(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
    settings["cache_dir"] = plans.store_for(cache_store(settings.get("cache_dir")))

    require_one_precision(graph.graph)
    replace_fused_layers(graph)
    floats = Floats(graph.graph)

    def compile_graph(
        module: fx.GraphModule, _: Sequence[object], forward: bool = False
    ) -> Compiled:
        restore_composites(module)
        inline_regions(module)
        if forward:
            _view_the_inputs(module)
        addressed = replace_strided(module)
        weights = weights_of(module, graph.graph) if forward else {}
        compile = partial(adapt, compile=partial(program_for, weights=weights, forward=forward))
        program = with_floats_outside(module, floats.positions(module.graph, forward), compile)
        program = partial(holding_leases, program, [*weights])
        if forward and settings.get("dtype"):
            program = partial(_sparing_unwritten, program, _written_inputs(), settings["dtype"])
        if addressed is not None:
            guard_storage_offsets(graph.graph)  # PyTorch makes them constants, and does not check
            program = partial(_on_whole_tensors, program, addressed)
        return make_boxed_func(program)

    def compile_differentiable(module: fx.GraphModule, examples: Sequence[object]) -> Compiled:
        """Autograd forbids any write to a view that one of its functions returns."""
        program = compile_graph(module, examples, forward=True)
        return make_boxed_func(
            lambda *args: [x.detach() if torch.is_tensor(x) else x for x in program([*args])]
        )

    def program_for(module: fx.GraphModule, weights: dict[int, str], forward: bool) -> Compiled:
        graph = module.graph
        if not outputs_of(graph) and all(x.op != "call_function" for x in graph.nodes):
            return lambda *_: []  # Dynamo leaves such graphs between two of its breaks
        # The graph may be given a tensor with other gaps than these views were traced with.
        views_as_reshapes(module)
        cards = adopt_collectives(module)
        if forward and module.graph.find_nodes(
            op="call_function", target=aten.unfold_backward.default
        ):
            return _refuse_unfold
        own: dict[str, Any] = settings | (
            {"cards": cards, "tp_plan": ALREADY_DIVIDED} if cards > 1 else {}
        )
        if not forward:
            own |= {"quantize": None, "quantize_exclude": None}
        return Piece(module, weights, own)

    compile_all = aot_autograd(
        inference_compiler=partial(compile_graph, forward=True),
        fw_compiler=compile_differentiable,
        bw_compiler=compile_graph,
    )
    # PyTorch would replay the views of an input on the base that it shares with another.
    replays = functorch_config.view_replay_for_aliased_outputs and not _overlap(examples)
    with (
        writing_by_value(),
        kept_whole(),
        functorch_config.patch(view_replay_for_aliased_outputs=replays),
    ):
        return compile_all(graph, examples)


backend.reset = plans.MADE.clear  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it

around_calls("ktir", with_recurrent_layers)
capture_library_modules(backend)


def _written_inputs() -> dict[int, int]:
    """For each result that PyTorch copies into an input of the graph, that input's position."""
    facts = TracingContext.get().fw_metadata
    assert facts is not None
    return {
        len(facts.tokens) + n: len(facts.tokens) + position
        for n, position in enumerate(facts.mutated_inp_runtime_indices)
        if not facts.input_info[position].mutates_metadata
    }


def _sparing_unwritten(
    program: Callable[..., Sequence[torch.Tensor]],
    written: dict[int, int],
    dtype: torch.dtype,
    *args: torch.Tensor,
) -> list[torch.Tensor]:
    """PyTorch copies a whole input back, so what the option `dtype` only rounded is put back."""
    results = list(program(*args))
    for result, input in written.items():
        if (old := args[input]).is_floating_point():
            results[result] = torch.where(old.to(dtype) == results[result], old, results[result])
    return results


def _view_the_inputs(module: fx.GraphModule) -> None:
    """Where a result views an input that the graph writes, have it view the input as it was.

    PyTorch takes such a view anew, with the strides and the offset of what the graph returns. In
    its own graph that is a view of the input's new value, which lies elsewhere and has no gaps.
    """
    facts, graph = TracingContext.get().fw_metadata, module.graph
    assert facts is not None
    inputs, results = graph.find_nodes(op="placeholder"), list(outputs_of(graph))
    skipped, written = len(facts.tokens), facts.mutated_inp_runtime_indices
    olds = {results[result]: inputs[input] for result, input in _written_inputs().items()}
    for n, info in enumerate(facts.output_info, skipped + len(written)):
        if info.output_type.name != "alias_of_input" or info.base_idx not in written:
            continue
        chain = [results[n]]
        while chain[-1] not in olds and storages(chain[-1]) & storages(chain[-1].args[:1]):
            chain.append(chain[-1].args[0])
        if (view := olds.get(chain.pop())) is not None:
            with graph.inserting_before(graph.output_node()):
                for node in reversed(chain):
                    view, operand = graph.node_copy(node), view
                    view.update_arg(0, operand)
            results[n] = view
    graph.output_node().args = (tuple(results),)
    module.recompile()


def _overlap(examples: Sequence[object]) -> bool:
    """Whether any two inputs share a storage."""
    each = [storage for example in examples for storage in storages(example)]
    return len(set(each)) < len(each)


def _on_whole_tensors(
    program: Compiled, addressed: Sequence[int], *args: torch.Tensor
) -> Sequence[torch.Tensor]:
    for position in addressed:
        require_whole(args[position])
    return program(*args)


def _refuse_unfold(*args: object) -> NoReturn:
    """PyTorch undoes the view as it would for a gradient, which zeroes what it leaves out."""
    raise ktir.UnsupportedError("the model writes through unfold; write to a slice, or to a clone")
