"""One of `torch.compile`'s graphs, as a program for each model that runs it."""

import copy
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, fx, nn

from ktir.api import empty_program
from ktir.frontend.sharding import parse_plan
from ktir.frontend.varying.template import PLACE
from ktir.integrations.dynamo.sizes import Sizes
from ktir.integrations.dynamo.weights import Lease, leased, path_of
from ktir.machine.options import is_within
from ktir.program import Program
from ktir.runtime.cards import Cards, own_card
from ktir.sim.device import Writes

_CARDS = weakref.WeakValueDictionary[Hashable, Cards]()
"""All graphs for one machine run on the same cards, which hold each weight once."""


@dataclass(eq=False)
class _Bound:
    """The graph with one model's weights."""

    module: fx.GraphModule
    program: Program
    aliases: Sequence[nn.Parameter]
    leases: list[weakref.ref[Lease]] = field(default_factory=list)

    def surplus(self, aliases: Sequence[nn.Parameter]) -> int:
        """The bytes that it shares with these weights, less those of others still in use."""
        rows = zip(self.aliases, aliases, self.leases, strict=True)
        return sum(a.nbytes if a is b else -a.nbytes * bool(lease()) for a, b, lease in rows)


class Piece:
    """Takes what AOTAutograd passes to a graph. Modules of one class share a graph."""

    def __init__(
        self, module: fx.GraphModule, weights: Mapping[int, str], options: Mapping[str, Any]
    ) -> None:
        """`weights` has the path in the model for each input that is one."""
        self._graph = graph = copy.deepcopy(module.graph)
        self._constants = {
            node.target: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")
        }
        inputs = graph.find_nodes(op="placeholder")
        self._weights, self._sizes = weights, Sizes(graph, weights)
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            for position, path in weights.items():
                inputs[position].replace_all_uses_with(graph.create_node("get_attr", path))
        for position in weights:
            graph.erase_node(inputs[position])
        paths = {*map(_keep_place, graph.nodes)}
        self._options = _options_for(options, paths, [*weights.values()])
        self._bound, self._lock = list[_Bound](), threading.RLock()

    def __call__(self, *args: Tensor) -> list[Tensor]:
        with self._lock:
            program = self._program_for([leased(args[n]) for n in self._weights])
            return self._sizes.results(args, program(*self._sizes.arguments(args)))

    def _program_for(self, weights: Sequence[tuple[Lease, nn.Parameter]]) -> Program:
        """A model that has swapped a few of its tensors keeps its program, which follows it."""
        aliases, known = [alias for _, alias in weights], [*self._bound]
        for bound in known:
            if all(map(is_, bound.aliases, aliases)):
                return bound.program
        nearest = max(known, key=lambda each: each.surplus(aliases), default=None)
        bound = nearest if nearest and nearest.surplus(aliases) >= 0 else self._new(aliases)
        for path, alias in zip(self._weights.values(), aliases, strict=True):
            parent, _, name = path.rpartition(".")
            setattr(bound.module.get_submodule(parent), name, alias)
        release = partial(_release, weakref.ref(self))
        bound.aliases, bound.leases = aliases, [weakref.ref(x, release) for x, _ in weights]
        self._bound = [bound, *(each for each in self._bound if each is not bound)]
        return bound.program

    def _new(self, aliases: Sequence[nn.Parameter]) -> _Bound:
        held = self._constants | dict(zip(self._weights.values(), aliases, strict=True))
        module = fx.GraphModule(held, copy.deepcopy(self._graph))
        program, new_entry = empty_program(module, self._options, Writes.HOST)
        program.entries["main"] = new_entry(module, self._sizes.dynamic_shapes)
        if not self._options.get("card"):
            count = self._options.get("cards") or 1
            machine = count, own_card(count), self._options.get("target")
            program.cards = _CARDS.setdefault(machine, program.cards)
        return _Bound(module, program, aliases)

    def drop_dead(self) -> None:
        """Drops the programs of models that are gone, which frees their weights everywhere."""
        self._bound = [each for each in self._bound if any(lease() for lease in each.leases)]


def _release(piece: weakref.ref[Piece], _: object) -> None:
    if alive := piece():
        alive.drop_dead()


def _keep_place(node: fx.Node) -> str:
    """Leaves a node only its lines and its module, and gives that module's path in the model."""
    node.meta = {name: node.meta[name] for name in PLACE if node.meta.get(name)}
    stack = node.meta.get("nn_module_stack", {})
    if stack := {key: (path_of(path), cls) for key, (path, cls) in stack.items()}:
        node.meta["nn_module_stack"] = stack
    return next(reversed(stack.values()))[0] if stack else ""


def _options_for(
    options: Mapping[str, Any], modules: set[str], weights: Sequence[str]
) -> dict[str, Any]:
    """Leaves out the patterns that match nothing here. They may be for another of the graphs."""
    own = dict(options)
    if isinstance(excluded := options.get("quantize_exclude"), str | list | tuple):
        patterns = [excluded] if isinstance(excluded, str) else excluded
        own["quantize_exclude"] = [x for x in patterns if any(is_within(m, x) for m in modules)]
    if options.get("tp_plan") is not None:
        paths = [*weights, *(path.rpartition(".")[0] for path in weights)]
        own["tp_plan"] = {
            pattern: style
            for pattern, style in parse_plan(options["tp_plan"])
            if any(
                fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}") for path in paths
            )
        } or {"*": "replicate"}
    return own
