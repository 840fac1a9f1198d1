"""Runs `torch.export` on any callable, and gives a graph from tensors to tensors."""

import inspect
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ktir.errors import Error, UnsupportedError
from ktir.frontend import normalize, trees
from ktir.frontend.closures import ClosedOver, untraced
from ktir.frontend.functional import remove_writes
from ktir.frontend.guards import FiniteValues
from ktir.frontend.importer import ROOT, local_name

_IN_PLACE = re.compile(r"[a-z_]*[a-z]_(\.\w+)?|__i(add|sub|mul|truediv|floordiv)__")
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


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


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, owner: nn.Module | None, run: Callable[..., Any]) -> None:
        super().__init__()
        setattr(self, ROOT, owner)
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


def trace(
    owner: nn.Module | None,
    call: Callable[..., Any],
    examples: tuple[torch.Tensor, ...],
    closed_over: ClosedOver,
) -> Trace:
    """Trace `call(tensors)`, whose weights are those of `owner` or else become constants."""
    results: list[tuple[trees.Tree, list[str]]] = []

    def run(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        _record_lines(sys._getframe())
        guards = FiniteValues()
        with _UndoneWrites(), closed_over, _assignments_as_writes(owner), guards:
            outputs, tree = trees.flatten(call(tensors))
            results.append((tree, guards.lines))
            return tuple(torch.as_tensor(x).clone() for x in (*outputs, *guards.verdicts()))

    try:
        with torch.no_grad(), _quietly(), _no_new_attributes(owner):
            program = torch.export.export(_Flat(owner, run), examples, strict=False)
            flattened = normalize.inline_scopes(program.graph_module)
            latest = remove_writes(program.graph) if flattened else None
            if latest is None:
                program.graph_module.recompile()
                program, latest = program.run_decompositions({}), {}
    except Error:
        raise
    except Exception as error:
        raise Error(_refusal(error)) from error
    return _read_signature(program, latest, *results[-1])


def _read_signature(
    program: ExportedProgram, latest: dict[fx.Node, fx.Node], tree: trees.Tree, guards: list[str]
) -> Trace:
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
    return Trace(graph, list(latest), inputs, state, tree, guards)


def outputs_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def interpreted(module: fx.GraphModule) -> Callable[..., Any]:
    """A graph module as a function whose ops keep the source lines that they already have."""

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        with fx.traceback.preserve_node_meta():
            return fx.Interpreter(module).run(*bound.args)

    return run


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


class _UndoneWrites(TorchFunctionMode):
    """Export traces `constant.add_(1)`, but also really does it. This puts the values back."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            args
            and type(args[0]) in (torch.Tensor, nn.Parameter)
            and _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
            and not any(isinstance(arg, FakeTensor) for arg in args)
        ):
            with untraced():
                self._saved.setdefault(id(args[0]), (args[0], args[0].clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        with untraced():
            for tensor, values in reversed(self._saved.values()):
                tensor.copy_(values)


@contextmanager
def _assignments_as_writes(owner: nn.Module | None) -> Iterator[None]:
    """Treat `self.state = value` as `self.state.copy_(value)`. Export would drop it."""
    slots = [
        (f"{path}.{name}".lstrip("."), table is module._buffers, table, name, old)
        for path, module in (owner.named_modules() if owner is not None else ())
        for table in (module._buffers, vars(module))
        for name, old in table.items()
        if isinstance(old, torch.Tensor) and not old.requires_grad
    ]
    yield
    writes = []
    for path, is_buffer, table, name, old in slots:
        new, table[name] = table.get(name), old
        if isinstance(new, torch.Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype):
            writes += [] if new is old else [(old, new.clone())]
        elif is_buffer:
            raise UnsupportedError(
                f"the model replaces its buffer {path} by one of another shape or dtype; "
                "allocate the buffer whole and write into it"
            )
    for old, new in writes:
        old.copy_(new)


@contextmanager
def _no_new_attributes(owner: nn.Module | None) -> Iterator[None]:
    """Export restores the attributes that a module had, but leaves fake tensors in new ones."""
    before = [(vars(m), set(vars(m))) for m in (owner.modules() if owner is not None else ())]
    try:
        yield
    finally:
        for attributes, names in before:
            for name in attributes.keys() - names:
                del attributes[name]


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


def _refusal(error: Exception) -> str:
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
