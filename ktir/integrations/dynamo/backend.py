"""`torch.compile(model, backend="ktir", options={...})`, for inference and for training."""

import copy
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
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
    functorch_config,
    guard_storage_offsets,
    make_boxed_func,
)
from ktir.integrations.dynamo.collectives import ALREADY_DIVIDED, adopt_collectives
from ktir.integrations.dynamo.strided import replace_strided, require_whole
from ktir.machine.options import is_within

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
    settings = options or {}
    parameters = inspect.signature(ktir.compile).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := sorted(settings.keys() - set(known)):
        raise ktir.Error(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")

    require_one_precision(graph.graph)

    def compile_graph(
        module: fx.GraphModule, _: Sequence[object], forward: bool = False
    ) -> Compiled:
        inline_regions(module)
        if forward:
            _view_the_inputs(module)
        addressed = replace_strided(module)
        program = adapt(module, partial(program_for, forward=forward))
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

    def program_for(module: fx.GraphModule, forward: bool) -> Compiled:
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
        if forward and settings.get("quantize") is not None:
            return _WithWeights(module, own)
        plain = {name: value for name, value in own.items() if not name.startswith("quantize")}
        # Without arguments it is compiled for each set of shapes, so symbolic sizes work too.
        return ktir.compile(module, **plain)

    compile_all = aot_autograd(
        inference_compiler=partial(compile_graph, forward=True),
        fw_compiler=compile_differentiable,
        bw_compiler=compile_graph,
    )
    # PyTorch would replay the views of an input on the base that it shares with another.
    replays = functorch_config.view_replay_for_aliased_outputs and not _overlap(examples)
    with writing_by_value(), functorch_config.patch(view_replay_for_aliased_outputs=replays):
        return compile_all(graph, examples)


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


class _WithWeights:
    """A graph whose parameters are weights again, not arguments, so that they can be quantised.

    Modules of one class may share a graph, so there is a program for each set of parameters.
    """

    def __init__(self, module: fx.GraphModule, settings: dict[str, Any]) -> None:
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        self._static = [
            n for n in facts.static_input_indices if not facts.input_info[n].mutates_data
        ]
        self._module, self._programs = module, dict[Hashable, ktir.Program]()
        paths = [_strip_frame(node) for node in module.graph.nodes]
        # A pattern may be meant for another of the model's graphs.
        given = settings.get("quantize_exclude") or ()
        patterns = [given] if isinstance(given, str) else given
        used = [each for each in patterns if any(is_within(path, each) for path in paths)]
        self._settings: dict[str, Any] = settings | {"quantize_exclude": used}

    def __call__(self, *args: torch.Tensor) -> Sequence[torch.Tensor]:
        key = tuple((args[n].data_ptr(), args[n].shape) for n in self._static)
        if key not in self._programs:
            self._programs[key] = ktir.compile(self._bound(args), **self._settings)
        program: Compiled = self._programs[key]
        return program(*(arg for n, arg in enumerate(args) if n not in self._static))

    def _bound(self, args: Sequence[torch.Tensor]) -> fx.GraphModule:
        module = fx.GraphModule(self._module, copy.deepcopy(self._module.graph))
        placeholders = module.graph.find_nodes(op="placeholder")
        with module.graph.inserting_after(placeholders[-1] if placeholders else None):
            for position in self._static:
                node = placeholders[position]
                module.register_buffer(node.name, args[position].detach())
                node.replace_all_uses_with(module.graph.get_attr(node.name))
        for position in self._static:
            module.graph.erase_node(placeholders[position])
        module.recompile()
        return module


def _strip_frame(node: fx.Node) -> str:
    """Dynamo starts a module's path with the local variable through which it was reached."""
    stack = node.meta.get("nn_module_stack", {})
    stack = {key: (re.sub(r"^L\['\w+'\]\.?", "", path), cls) for key, (path, cls) in stack.items()}
    node.meta["nn_module_stack"] = stack
    return next(reversed(stack.values()))[0] if stack else ""
