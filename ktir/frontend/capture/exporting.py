"""Tracing a call with `torch.export`, for control flow, sizes that vary, and all else that our
own tape cannot follow."""

import io
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ktir.errors import Error
from ktir.frontend.calling.calls import GLOBAL_HOOKS
from ktir.frontend.capture.aliasing import make_writes_sound
from ktir.frontend.capture.casts import Casts
from ktir.frontend.capture.closures import ClosedOver
from ktir.frontend.capture.lines import LIBRARIES, Lines
from ktir.frontend.capture.running import Run, Subject, Trace, global_state_kept, outputs_of
from ktir.frontend.fx_passes import normalize
from ktir.frontend.fx_passes.control import bodies_of, graphs_in, writing_by_value
from ktir.frontend.fx_passes.functional import remove_writes
from ktir.frontend.importer import ROOT, local_name
from ktir.frontend.quantised.torchao import is_quantised
from ktir.frontend.tensors import cast_dtype
from ktir.frontend.torch_private import FakeTensorMode, lazy_graph_modules

_MOST_FAKE_RESULTS = 1 << 10


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(
        self, owner: nn.Module | None, run: Callable[..., tuple[torch.Tensor, ...]]
    ) -> None:
        super().__init__()
        setattr(self, ROOT, owner)
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(tensors)


def exported(
    subject: Subject,
    examples: Sequence[torch.Tensor],
    casts: Casts | None,
    varying: Sequence[tuple[int, int]],
) -> Trace:
    """Traces a call. Meanwhile the model holds stand-ins in place of its own weights.

    `varying` has the position of the input and the dim, for each size that is to be a symbol.
    """
    _, owner, _, snapshot, dtype, device = subject
    dims = [{d: Dim.AUTO for at, d in varying if at == n} for n in range(len(examples))]
    hooks = list(map(dict, GLOBAL_HOOKS))  # for the model's modules, not for those round it
    own = [] if owner is None else [*owner.parameters(), *owner.buffers()]
    twins = {
        x: twin_of(x, dtype) for x in own if is_quantised(x) or cast_dtype(x, dtype) != x.dtype
    }
    # As with `module.to(dtype)`, what a module keeps in plain attributes stays as it is.
    closed_over, model_run = (
        ClosedOver(dtype if owner is None else None, twins),
        Run(subject, casts),
    )
    examples = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in examples
    ]

    def run(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        _record_lines(Lines({}))
        with _global_hooks(hooks):
            return model_run(tensors, closed_over, first=False)

    if len(FakeTensorMode.cache) > _MOST_FAKE_RESULTS:  # PyTorch keeps one for each op and shape
        FakeTensorMode.cache_clear()
    try:
        # Export would write Python for its graph six times over, and we read only the graph.
        with (
            snapshot.restoring({id(tensor): twin for tensor, twin in twins.items()}),
            global_state_kept(),
            _global_hooks([{}, {}]),
            _quietly(),
            lazy_graph_modules(True),
        ):
            program = torch.export.export(
                _Flat(owner, run),
                tuple(examples),
                dynamic_shapes=(tuple(dims),) if varying else None,
                strict=False,
            )
            if (latest := _made_pure(program.graph_module)) is None:
                program.graph_module.recompile()
                with writing_by_value():
                    program, latest = program.run_decompositions({}), {}
    except Error:
        raise
    except Exception as error:
        raise Error(refusal(error)) from error
    return Trace(*_read_signature(program, latest), originals=closed_over, **model_run.findings)


def twin_of(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    like = torch.empty(tensor.shape, device=tensor.device) if is_quantised(tensor) else tensor
    # It is empty, and so never paged in.
    twin = like.new_empty_strided(like.shape, like.stride(), dtype=dtype or tensor.dtype)
    return nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin


def _made_pure(module: fx.GraphModule) -> dict[fx.Node, fx.Node] | None:
    """Flattens a graph's scopes and applies `remove_writes`, also in the bodies of control flow."""
    flattened = normalize.inline_scopes(module)
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            make_writes_sound(each.graph)
    bodies: list[Any] = [
        body.owning_module for node in module.graph.nodes for body in bodies_of(node)
    ]
    is_plain = flattened and all(_made_pure(body) == {} for body in bodies)
    for body in bodies:
        body.recompile()
    for node in module.graph.nodes:  # Dynamo has rewritten each body, and lost its lines
        for inner in (
            x for body in bodies_of(node) for each in graphs_in(body) for x in each.nodes
        ):
            inner.meta["stack_trace"] = node.meta.get("stack_trace")
    return remove_writes(module.graph) if is_plain else None


def _read_signature(
    program: ExportedProgram, latest: dict[fx.Node, fx.Node]
) -> tuple[fx.Graph, list[fx.Node], list[fx.Node], dict[fx.Node, tuple[str, torch.Tensor]]]:
    graph, signature = program.graph, program.graph_signature
    values: dict[str, Any] = {**program.state_dict, **program.constants}
    named, inputs, state = {}, [], {}
    for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        named[spec.target or spec.arg.name] = node
        if spec.target is None:
            inputs.append(node)
        else:
            state[node] = local_name(spec.target), values[spec.target]
    results = []
    for output, node in zip(signature.output_specs, outputs_of(graph), strict=True):
        if output.target is None:
            results.append(node)
        else:
            latest[named[output.target]] = node
    graph.output_node().args = ((*latest.values(), *results),)
    return graph, list(latest), inputs, state


def _record_lines(lines: Lines) -> None:
    """Have this one tracer note the model's lines.

    Its own way sees only functions named `forward`, and takes a third of the export's time.
    """
    tracer: Any = getattr(get_proxy_mode(), "tracer", None)
    if tracer is None:
        return
    create_node, tracer.record_stack_traces = tracer.create_node, False

    def create_located_node(*args: object, **kwargs: object) -> fx.Node:
        node: fx.Node = create_node(*args, **kwargs)
        if not node.meta.get("stack_trace"):
            node.meta["stack_trace"] = lines.here()["stack_trace"]
        return node

    tracer.create_node = create_located_node


@contextmanager
def _global_hooks(tables: Sequence[dict[int, Callable[..., object]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for hooks, wanted in zip(GLOBAL_HOOKS, tables, strict=True):
            stack.enter_context(patch.dict(hooks, wanted, clear=True))
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Export warns of its own internals, and prints its whole graph when it fails."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stderr(io.StringIO()) as held:
            yield
    finally:
        logger.disabled = was_disabled
    if held.getvalue():
        print(held.getvalue(), end="", file=sys.stderr)


def refusal(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "its control flow or a shape depends on a tensor's values"
        advice = "use torch.where, or torch.compile(model, backend='ktir'), which splits the graph"
    else:
        cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        advice = "check that the model runs on these arguments, and that torch.export accepts it"
    return f"torch.export refused the model{where}: {cause}; {advice}"
