"""Running a model inside a trace, and noting all that it does besides its ops."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ktir.dialect.locations import source_of
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call
from ktir.frontend.calling.places import Place
from ktir.frontend.capture.aliasing import Aliases
from ktir.frontend.capture.casts import Casts
from ktir.frontend.capture.flex import spelling_out_flex_attention
from ktir.frontend.capture.overflow_branches import FiniteValues
from ktir.frontend.capture.packed import keeping_sequences_padded
from ktir.frontend.capture.recording import Originals, Watcher, node_of
from ktir.frontend.fx_passes.scalar_indices import WritesThroughViews
from ktir.frontend.importer import location_of
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.effects import Effect, Recorder
from ktir.frontend.python_state.snapshot import Snapshot
from ktir.frontend.torch_private import functorch

_RECORDED = ("effects", "replaced", "returned", "places", "joined", "neighbours")


class Subject(NamedTuple):
    """What is to be traced."""

    model: Callable[..., object]
    owner: nn.Module | None
    """The module whose parameters and buffers give the weights their names."""
    call: Call
    snapshot: Snapshot
    dtype: torch.dtype | None
    device: torch.device
    """Where the model's tensors are: on the CPU, or on the meta device."""


class Trace(NamedTuple):
    graph: fx.Graph
    """The traced ops, none of which writes. The first results are the new values of `written`."""
    written: list[fx.Node]
    inputs: list[fx.Node]
    state: dict[fx.Node, tuple[str, Tensor]]
    """The name and the value of every other placeholder."""
    originals: Originals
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
    """The `Recorder` describes `returned`, `places`, `joined` and `neighbours`."""
    strides_matter: bool
    draws: bool
    """Whether it holds random numbers from Python's or NumPy's global generator."""


def outputs_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


class Run:
    """One call of a model, as a function from tensors to tensors that a tracer can follow."""

    def __init__(self, subject: Subject, casts: Casts | None) -> None:
        self._subject, self._casts = subject, casts
        self._aliases, self._guards = Aliases(), FiniteValues()
        self.watchers: list[Watcher] = [self._aliases, self._guards, WritesThroughViews()]
        self.watchers[:0] = [casts] if casts else []
        self.findings: dict[str, Any] = {}
        """The fields of a `Trace` that do not come from its graph."""

    def __call__(
        self, tensors: Sequence[Tensor], originals: Any, first: bool
    ) -> tuple[Tensor, ...]:
        """`originals` is a function mode too. With `first` it sees each call before the others."""
        model, _, call, snapshot, *_ = self._subject
        function = _interpreted(model) if isinstance(model, fx.GraphModule) else model
        self._aliases.watch_inputs(tensors)
        arguments = trees.unflatten(call.tree, [tensors[n] for n in call.firsts])
        (args, kwargs), before = call.split(arguments), host_rng.state()
        modes = list(self.watchers)
        modes.insert(len(modes) if first else bool(self._casts), originals)
        with Recorder(snapshot, arguments, call.tree, originals) as recorder, ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            with spelling_out_flex_attention(), keeping_sequences_padded():
                result = function(*args, **kwargs)
            self.findings.update(draws=host_rng.state() != before, guards=self._guards.lines)
            self._aliases.watch_inputs(())
            self.findings.update(results=recorder.finish(result, _line_of))
            if self._casts:
                self._casts.finish(recorder.lasting, originals.written)
            matter = recorder.views_arguments or self._aliases.strides_matter(recorder.lasting)
            outputs = recorder.seal()
            stack.close()
            self.findings.update({name: getattr(recorder, name) for name in _RECORDED})
            self.findings.update(strides_matter=matter)
            return *outputs, *self._guards.verdicts()


class _Inlining(fx.Interpreter):
    """Runs a nested compile region as its ops, among which `ktir-outline` finds the layers."""

    def run_node(self, n: fx.Node) -> object:
        if n.target is not torch.ops.higher_order.invoke_subgraph:
            return super().run_node(n)
        (region, _, *operands), _ = self.fetch_args_kwargs_from_env(n)
        return _Inlining(region).run(*operands)


def _interpreted(module: fx.GraphModule) -> Callable[..., object]:
    """A graph module as a function whose ops keep the source lines that they already have."""

    def run(*args: object, **kwargs: object) -> object:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        with fx.traceback.preserve_node_meta():
            return _Inlining(module).run(*bound.args)

    return run


def _line_of(tensor: Tensor) -> str:
    node = node_of(tensor)
    return f" from {source_of(location_of(node))}" if node else ""


@contextmanager
def global_state_kept() -> Iterator[None]:
    """Trace without autograd. A model may set anything, and a failure may skip any clean-up."""
    dtype, depth = torch.get_default_dtype(), functorch.get_dynamic_layer_stack_depth()
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        torch.set_default_dtype(dtype)
