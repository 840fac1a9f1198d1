"""The random numbers of a step, which the host draws as PyTorch would."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, fx

from ktir.errors import Error
from ktir.frontend.fx_passes.functional import written_by
from ktir.frontend.varying.stored import read_formula, write_formula
from ktir.frontend.varying.template import value_of
from ktir.integrations.training.lengths import hints, symbol
from ktir.passes.torch_to_ktir.table import Place, op_named

aten = torch.ops.aten

_FILLS: dict[str, Callable[..., object]] = {
    "bernoulli": Tensor.bernoulli_,
    "uniform": Tensor.uniform_,
    "normal": Tensor.normal_,
}
_KINDS: dict[object, str] = {
    aten.bernoulli_.float: "bernoulli",
    **dict.fromkeys((aten.rand_like.default, aten.rand.default), "uniform"),
    **dict.fromkeys((aten.randn_like.default, aten.randn.default), "normal"),
}
_FLOATS = {str(x): x for x in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


class Draw(NamedTuple):
    """Random numbers that are an input of the plan.

    Every card then has the same ones, and they are drawn for the real sizes, not for a bucket's.
    """

    kind: str
    args: tuple[float, ...]
    shape: tuple[sympy.Expr, ...]
    """In terms of the sizes that vary. A first dim of 1 keeps it from passing for a batch."""
    dtype: torch.dtype

    def blank(self, sizes: Sequence[int], device: torch.device | str) -> Tensor:
        values = {symbol(n): size for n, size in enumerate(sizes)}
        shape = [value_of(each, values) for each in self.shape]
        return torch.empty(shape, dtype=self.dtype, device=device)

    def fill(self, blank: Tensor) -> None:
        _FILLS[self.kind](blank, *self.args)

    def to_json(self) -> list[object]:
        return [self.kind, self.args, [*map(write_formula, self.shape)], str(self.dtype)]

    @classmethod
    def from_json(cls, described: Any) -> "Draw":
        kind, args, shape, dtype = described
        draw = cls(kind, (*map(float, args),), (*map(read_formula, shape),), _FLOATS[dtype])
        draw.fill(torch.empty(0))  # which raises if it is no draw
        return draw


class Rewinds:
    """Follows a model that saves the generator's state and goes back to it, as checkpoints do."""

    def __init__(self, graph: fx.Graph) -> None:
        self._latest, self._saved = next(iter(reversed(graph.nodes))), dict[int, Tensor]()
        self._events: list[fx.Node | tuple[str, int]] = []
        """The draws, and among them each "save" and "restore" with the id of its state."""

    @contextmanager
    def following(self) -> Iterator[None]:
        get_state, set_state = torch.get_rng_state, torch.set_rng_state

        def save() -> Tensor:
            state = get_state()
            self._saved[id(state)] = state
            self._note(("save", id(state)))
            return state

        def restore(state: Tensor) -> None:
            if id(state) not in self._saved:
                return set_state(state)
            return self._note(("restore", id(state)))

        with patch.multiple(torch, get_rng_state=save, set_rng_state=restore):
            yield
        if self._saved:
            self._note()

    def _note(self, *events: tuple[str, int]) -> None:
        """The draws that have been traced since the last note come first."""
        while self._latest.next.op != "root":
            self._latest = self._latest.next
            self._events += [self._latest] * _is_random(self._latest)
        self._events += events

    def reuse_draws(self) -> None:
        """Makes an op reuse the numbers of an equal draw from the same generator state."""
        firsts, states = dict[Hashable, fx.Node](), dict[int, fx.Node | None]()
        state = None  # the latest draw, which stands for the generator's state
        for event in self._events:
            match event:
                case "save", key:
                    states[key] = state
                case "restore", key:
                    state = states[key]
                case fx.Node() as node:
                    kinds = fx.map_arg((node, node.args[1:]), lambda x: x.meta.get("val"))
                    state = firsts.setdefault((state, node.target, repr(kinds)), node)
                    if state is not node:
                        _copy_draw(state, node)


def _copy_draw(first: fx.Node, node: fx.Node) -> None:
    """Replaces a repeated draw by a copy of the first.

    The first is copied too, since a model may change its numbers in place, as dropout does.
    """
    if not isinstance(first.meta["val"], Tensor):
        node.replace_all_uses_with(first)
        return node.graph.erase_node(node)
    with node.graph.inserting_after(first):
        kept = node.graph.call_function(aten.clone.default, (first,))
    kept.meta, node.kwargs = dict(first.meta), {}
    if written_by(node) and not _is_blank(node.all_input_nodes[0]):
        node.target, node.args = aten.copy_.default, (node.args[0], kept)
    else:
        node.target, node.args = aten.clone.default, (kept,)
    return None


def draw_ahead(graph: fx.Graph) -> None:
    """Dropout draws into `empty_like(x)`, which would make the host wait for `x`."""
    for node in filter(_needs_only_a_shape, list(graph.nodes)):
        if node.target not in (aten.rand.default, aten.randn.default):
            value, is_mask = node.meta["val"], node.target is aten.bernoulli_.float
            shape, options = _in_memory(node), {"dtype": value.dtype, "device": value.device}
            if any(isinstance(size, torch.SymInt) for size in shape):
                raise Error("only some of the model's random numbers can be drawn before a step")
            with graph.inserting_before(node):
                zeros = graph.call_function(aten.zeros.default, (shape,), options)
                draw = aten.bernoulli.p if is_mask else node.target
                drawn = graph.call_function(draw, (zeros, *_settings(node)))
            zeros.meta, drawn.meta = dict(node.meta), dict(node.meta)
            _take_from(drawn, node)


def draws_as_inputs(graph: fx.Graph, formula: Callable[[Any], sympy.Expr]) -> list[Draw]:
    """Makes every draw a last argument. If one cannot be, none is, since their order counts."""
    nodes, draws = list(filter(_is_random, graph.nodes)), []
    for node in nodes if all(map(_needs_only_a_shape, nodes)) else ():
        shape = (*map(formula, [1, *_in_memory(node)]),)
        draws.append(Draw(_KINDS[node.target], _settings(node), shape, node.meta["val"].dtype))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            given = graph.placeholder(f"draw_{len(draws)}")
        with graph.inserting_before(node):
            numbers = graph.call_function(aten.squeeze.dim, (given, 0))
            drawn = graph.call_function(aten.clone.default, (numbers,))
        numbers.meta, drawn.meta = dict(node.meta), dict(node.meta)
        _take_from(drawn, node)
    return draws


def _is_random(node: fx.Node) -> bool:
    return node.op == "call_function" and op_named(str(node.target)).place is Place.RANDOM


def _needs_only_a_shape(node: fx.Node) -> bool:
    if node.target not in _KINDS or node.meta["val"].dtype not in _FLOATS.values():
        return False
    if node.target is not aten.bernoulli_.float:
        return True
    return _is_blank(node.all_input_nodes[0]) and len(node.all_input_nodes) == 1


def _is_blank(node: fx.Node) -> bool:
    is_drawn_once = len(node.users) == 1 and not any(user.kwargs for user in node.users)
    return node.target in (aten.empty_like.default, aten.new_empty.default) and is_drawn_once


def _settings(node: Any) -> tuple[float, ...]:
    return ((*node.args, 0.5)[1],) if node.target is aten.bernoulli_.float else ()


def _order(node: fx.Node) -> tuple[int, ...]:
    """PyTorch fills a tensor in the order of its memory, so a step does too."""
    value = node.meta["val"]
    like = torch.empty_strided(hints(value.shape), hints(value.stride()), device="meta")
    return tuple(like.dim_order())


def _in_memory(node: fx.Node) -> list[int]:
    return [node.meta["val"].shape[dim] for dim in _order(node)]


def _take_from(drawn: fx.Node, node: fx.Node) -> None:
    order = _order(node)
    dims = [order.index(dim) for dim in range(len(order))]
    node.target, node.args, node.kwargs = aten.permute.default, (drawn, dims), {}
