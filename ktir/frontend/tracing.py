"""Runs `torch.export` on any callable, and gives a graph from tensors to tensors."""

import inspect
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.frontend import dice, normalize, trees
from ktir.frontend.aliasing import Aliases, make_writes_sound
from ktir.frontend.calls import GLOBAL_HOOKS, Call
from ktir.frontend.casts import Casts
from ktir.frontend.closures import ClosedOver
from ktir.frontend.control import bodies_of, graphs_in, writing_by_value
from ktir.frontend.effects import Effect, Recorder
from ktir.frontend.functional import remove_writes
from ktir.frontend.guards import FiniteValues
from ktir.frontend.importer import ROOT, local_name, location_of
from ktir.frontend.internals import FakeTensorMode, functorch, lazy_graph_modules
from ktir.frontend.places import Place
from ktir.frontend.scalar_indices import WritesThroughViews
from ktir.frontend.snapshot import Snapshot

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<eval_with_key>")
_MOST_FAKE_RESULTS = 1 << 10
_RECORDED = ("effects", "replaced", "returned", "places", "joined", "neighbours")


class Trace(NamedTuple):
    graph: fx.Graph
    """It writes to nothing. Its first results are the new values of `written`."""
    written: list[fx.Node]
    inputs: list[fx.Node]
    state: dict[fx.Node, tuple[str, torch.Tensor]]
    """The name and the value of every other placeholder."""
    results: trees.Tree
    guards: list[str]
    """The lines that test for overflow. If there are any, the last result has their verdicts."""
    effects: list[Effect]
    replaced: list[int]
    """The tensors of the snapshot that the model assigns successors to, and the graph writes."""
    returned: dict[int, int]
    places: list[Place]
    joined: dict[int, int]
    neighbours: dict[tuple[int, int], int | None]
    """These four are as the `Recorder` describes them."""
    strides_matter: bool
    draws: bool
    """Whether it holds random numbers from Python's or NumPy's global generator."""


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, owner: nn.Module | None, run: Callable[..., Any]) -> None:
        super().__init__()
        setattr(self, ROOT, owner)
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


def trace(
    model: Any,
    owner: nn.Module | None,
    call: Call,
    snapshot: Snapshot,
    twins: Mapping[torch.Tensor, torch.Tensor],
    closed_over: ClosedOver,
    varying: Sequence[tuple[int, int]],
    examples: Sequence[torch.Tensor],
    casts: Casts | None,
) -> Trace:
    """Trace a call. The weights are those of `owner` or their twins, or else become constants.

    `varying` has the position of the input and the dim, for each size that is to be a symbol.
    """
    dims = [{d: Dim.AUTO for at, d in varying if at == n} for n in range(len(examples))]
    function = _interpreted(model) if isinstance(model, fx.GraphModule) else model
    hooks = list(map(dict, GLOBAL_HOOKS))  # for the model's modules, not for those round it
    findings: dict[str, Any] = {}

    def run(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        _record_lines(sys._getframe())
        arguments = trees.unflatten(call.tree, tensors)
        args, kwargs = call.split(arguments)
        guards, aliases, before = FiniteValues(), Aliases(), dice.state()
        with (
            _global_hooks(hooks),
            Recorder(snapshot, arguments, call.tree, closed_over) as recorder,
        ):
            with casts or nullcontext(), closed_over, aliases, guards, WritesThroughViews():
                result = function(*args, **kwargs)
                findings.update(draws=dice.state() != before, guards=guards.lines)
                findings.update(results=recorder.finish(result, _line_of))
                if casts:
                    casts.finish(recorder.lasting, closed_over.written)
                matter = recorder.views_arguments or aliases.strides_matter(recorder.lasting)
                outputs = recorder.seal()
            findings.update({name: getattr(recorder, name) for name in _RECORDED})
            findings.update(strides_matter=matter)
            return *outputs, *guards.verdicts()

    if len(FakeTensorMode.cache) > _MOST_FAKE_RESULTS:  # PyTorch keeps one for each op and shape
        FakeTensorMode.cache_clear()
    try:
        snapshot.restore({id(tensor): twin for tensor, twin in twins.items()})
        # Export would write Python for its graph six times over, and we read only the graph.
        with _global_state_kept(), _global_hooks([{}, {}]), _quietly(), lazy_graph_modules(True):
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
    finally:
        snapshot.restore()
    return Trace(*_read_signature(program, latest), **findings)


def _made_pure(module: Any) -> dict[fx.Node, fx.Node] | None:
    """As `remove_writes`, after flattening its scopes, and for the bodies of control flow too."""
    flattened = normalize.inline_scopes(module)
    make_writes_sound(module)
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


def _read_signature(program: ExportedProgram, latest: dict[fx.Node, fx.Node]) -> tuple[Any, ...]:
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


def outputs_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _interpreted(module: fx.GraphModule) -> Callable[..., Any]:
    """A graph module as a function whose ops keep the source lines that they already have."""

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        with fx.traceback.preserve_node_meta():
            return fx.Interpreter(module).run(*bound.args)

    return run


def _line_of(tensor: torch.Tensor) -> str:
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(tensor, mode.tracer, None)
    return f" from {source_of(location_of(slot.proxy.node))}" if slot else ""


def _record_lines(outermost: FrameType) -> None:
    """Have this one tracer note the model's lines.

    Its own way sees only functions named `forward`, and takes a third of the export's time.
    """
    tracer: Any = getattr(get_proxy_mode(), "tracer", None)
    if tracer is None:
        return
    create_node, tracer.record_stack_traces = tracer.create_node, False

    def create_located_node(*args: Any, **kwargs: Any) -> fx.Node:
        node: fx.Node = create_node(*args, **kwargs)
        lines, frame = [], sys._getframe(1).f_back
        while frame is not None and frame is not outermost:
            code = frame.f_code
            if not code.co_filename.startswith(_LIBRARIES) or (
                code.co_name == "forward" and "modules" in code.co_filename
            ):
                lines.append(f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}')
            frame = frame.f_back
        if lines and frame is not None and not node.meta.get("stack_trace"):
            node.meta["stack_trace"] = "\n\n".join(reversed(lines))
        return node

    tracer.create_node = create_located_node


@contextmanager
def _global_hooks(tables: Sequence[dict[int, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for hooks, wanted in zip(GLOBAL_HOOKS, tables, strict=True):
            stack.enter_context(patch.dict(hooks, wanted, clear=True))
        yield


@contextmanager
def _global_state_kept() -> Iterator[None]:
    """Trace without autograd. A model may set anything, and a failure may skip any clean-up."""
    dtype, depth = torch.get_default_dtype(), functorch.get_dynamic_layer_stack_depth()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        torch.set_default_dtype(dtype)


@contextmanager
def _quietly() -> Iterator[None]:
    """Export warns of its own internals, and prints its whole graph when it fails."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()) as held:
            yield
    finally:
        logger.disabled = was_disabled
    if held.getvalue():
        print(held.getvalue(), end="", file=sys.stderr)


def refusal(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "its control flow or a shape depends on a tensor's values"
        advice = "use torch.where, or torch.compile(model, backend='ktir'), which splits the graph"
    else:
        cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        advice = "check that the model runs on these arguments, and that torch.export accepts it"
    return f"torch.export refused the model{where}: {cause}; {advice}"
