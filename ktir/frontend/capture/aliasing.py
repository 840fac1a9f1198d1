"""Writes whose reach depends on how tensors lie in memory, which a graph of values cannot say."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ktir.dialect.locations import source_of
from ktir.errors import UnsupportedError
from ktir.frontend.capture.recording import Watcher, is_traced, traced_nodes
from ktir.frontend.fx_passes.functional import storages, view_chain, views_of, written_by
from ktir.frontend.fx_passes.normalize import packet_of
from ktir.frontend.importer import location_of
from ktir.frontend.torch_private import OpOverload

_DATA: Any = torch.Tensor.data
_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?")
_VIEW_OR_COPY = re.compile(r"(is_)?contiguous|reshape(_as)?|flatten|ravel|stride")
_LAYOUT = ("stride", "is_contiguous", "storage_offset")


class Aliases(Watcher):
    """Has calls give the aliases that they give in PyTorch, and notes those that only may."""

    def __init__(self) -> None:
        self._doubtful: dict[int, int] = {}
        """Storages, each with the length of the graph when it first met such a call."""
        self._calls: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The operand and the result of each such call."""
        self._inputs: set[int] = set()
        self._reads_strides = False

    def watch_inputs(self, inputs: Sequence[torch.Tensor]) -> None:
        """Starts to note whether the model asks how these inputs lie in memory."""
        self._inputs = storages(inputs)

    def watches(self, func: object) -> bool:
        name = getattr(func, "__name__", "").partition(".")[0]
        is_named = _DROPOUT.fullmatch(name) or _VIEW_OR_COPY.fullmatch(name)
        return (
            bool(is_named)
            or name in ("to", "storage_offset")
            or func in (_DATA.__get__, _DATA.__set__)
        )

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func == _DATA.__get__:  # export loses track of what that gives
            return args[0].detach()
        if func == _DATA.__set__:
            raise NotImplementedError("an assignment to .data cannot be traced, but copy_ can")
        name = getattr(func, "__name__", "").partition(".")[0]
        if _DROPOUT.fullmatch(name) and not all([*args[1:], *(kwargs or {}).values()][:2]) and args:
            return args[0]  # as an idle one does in PyTorch, where export would make a copy
        if name in _LAYOUT and storages(args[0]) & self._inputs:
            if name == "storage_offset":
                raise UnsupportedError("the model reads where an input begins in its memory")
            self._reads_strides = True
        result = func(*args, **(kwargs or {}))
        if _VIEW_OR_COPY.fullmatch(name) or (name == "to" and "memory_format" in (kwargs or {})):
            for storage in storages([x for x in (*args[:1], result) if is_traced(x)]):
                self._doubtful.setdefault(storage, len(traced_nodes()))
            if args and is_traced(result):
                self._calls.append((args[0], result))
        return result

    def strides_matter(self, lasting: Counter[int]) -> bool:
        """Whether either side of a call that gives a view, or else a copy, is or can be written.

        `x.contiguous().mul_(2)` changes `x` only if that was contiguous already. `lasting` counts
        the tensors in each storage that can be reached after the call. They matter too if the model
        has read them.
        """
        for sides in map(storages, self._calls):
            if all(lasting[side] for side in sides) and sum(lasting[side] for side in sides) > 1:
                return True
        last = last_writes()
        written = (last.get(storage, -1) >= time for storage, time in self._doubtful.items())
        return self._reads_strides or any(written)


def last_writes() -> dict[int, int]:
    """For each storage that the trace has written so far, the position of the latest write."""
    nodes = enumerate(traced_nodes())
    return {storage: n for n, node in nodes for storage in storages(written_by(node))}


def _objection(write: fx.Node, chain: list[fx.Node], hidden: dict[int, fx.Node]) -> str | None:
    """`chain` runs from the tensor that is written, through what it is a view of, to its base."""
    assert isinstance(write.target, OpOverload)
    if (
        torch.Tag.inplace_view in write.target.tags
        and packet_of(write) is not torch.ops.aten.detach_
    ):
        is_given = chain[-1].op == "placeholder" and all(map(written_by, chain[:-1]))
        return "changes the shape of a tensor that outlives the call" if is_given else None
    if any(packet_of(view) is torch.ops.aten.unfold for view in chain):
        return "writes through unfold"
    if any(_repeats(view) for view in chain if view.op != "placeholder"):
        return "writes through an expanded tensor"
    for storage in storages(chain[0]) & hidden.keys():
        return f"writes to memory that {packet_of(hidden[storage])} also gives views of"
    return None


def _undeclared_views(node: fx.Node) -> set[int]:
    """The storages that an op gives views of, though its schema says that it makes new tensors."""
    if not isinstance(node.target, OpOverload) or written_by(node):
        return set()
    is_declared = any(result.alias_info for result in node.target._schema.returns)
    return set() if is_declared else storages(node) & storages(node.all_input_nodes)


def _layout(node: fx.Node) -> object:
    x = node.meta["val"]
    return isinstance(x, torch.Tensor) and (x.shape, x.stride(), x.storage_offset(), x.dtype)


def _repeats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    dims = zip(value.shape, value.stride(), strict=True) if isinstance(value, torch.Tensor) else ()
    return any(isinstance(size, int) and size > 1 and not step for size, step in dims)


def make_writes_sound(graph: fx.Graph) -> None:
    """Refuse the writes that PyTorch would turn into wrong values, or mend what misleads it.

    It undoes `unfold` and `expand` as it would for a gradient, and trusts each op's schema.
    """
    if not any(map(written_by, graph.nodes)):
        return
    for node in filter(_undeclared_views, list(graph.nodes)):
        source = node.all_input_nodes[0]
        if storages(node) == storages(source) and _layout(node) == _layout(source):
            node.replace_all_uses_with(source)  # such as a `type_as` that does nothing
            graph.erase_node(node)
    parents, hidden = views_of(graph), dict[int, fx.Node]()
    for write in graph.nodes:
        hidden |= dict.fromkeys(_undeclared_views(write), write)
        for target in written_by(write):
            if objection := _objection(write, view_chain(target, parents), hidden):
                raise UnsupportedError(
                    f"{packet_of(write)} at {source_of(location_of(write))} {objection}; "
                    "write to a slice, or to a clone"
                )
