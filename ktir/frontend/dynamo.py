"""`torch.compile(model, backend="ktir", options={...})`, for inference and for training."""

import copy
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

import ktir
from ktir.frontend.collectives import ALREADY_DIVIDED, adopt_collectives
from ktir.frontend.control import writing_by_value
from ktir.frontend.internals import TracingContext, aot_autograd, make_boxed_func
from ktir.frontend.normalize import views_as_reshapes
from ktir.machine.options import is_within

aten = torch.ops.aten

Compile = Callable[[fx.GraphModule], Callable[..., Any]]


def _as_it_is(module: fx.GraphModule, compile: Compile) -> Callable[..., Any]:
    return compile(module)


adapt = _as_it_is
"""The torch device puts its own here, for graphs whose tensors are on it."""


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile the forward and the backward graph. `options` are those of `ktir.compile`."""
    settings = options or {}
    parameters = inspect.signature(ktir.compile).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := sorted(settings.keys() - set(known)):
        raise ktir.Error(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")

    def compile_graph(module: fx.GraphModule, _: Sequence[Any], forward: bool = False) -> Any:
        return make_boxed_func(adapt(module, partial(program_for, forward=forward)))

    def program_for(module: fx.GraphModule, forward: bool) -> Callable[..., Any]:
        # A program's tensors are contiguous, whatever strides these views were traced with.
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

    forward = partial(compile_graph, forward=True)
    with writing_by_value():
        return aot_autograd(fw_compiler=forward, bw_compiler=compile_graph)(graph, examples)


def _refuse_unfold(*args: Any) -> Any:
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

    def __call__(self, *args: Any) -> Any:
        key = tuple((args[n].data_ptr(), args[n].shape) for n in self._static)
        if key not in self._programs:
            self._programs[key] = ktir.compile(self._bound(args), **self._settings)
        return self._programs[key](*(arg for n, arg in enumerate(args) if n not in self._static))

    def _bound(self, args: Sequence[Any]) -> fx.GraphModule:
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
