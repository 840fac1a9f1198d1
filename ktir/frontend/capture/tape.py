"""Our own tracer: a dispatch mode that runs each op on meta tensors, and notes it in a graph.

It sits below autograd, where `linear` and attention are still whole ops. The model keeps its own
weights throughout. Each has a twin on the meta device, which takes its place in an op's arguments.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, fx, nn

from ktir.errors import UnsupportedError
from ktir.frontend.calling.backward import requires_grad
from ktir.frontend.capture.lines import Lines
from ktir.frontend.capture.shapes import results_of
from ktir.frontend.fx_passes.functional import storages, written_by
from ktir.frontend.tensors import to_numpy
from ktir.frontend.torch_private import (
    DisableTorchFunction,
    OpOverload,
    TorchDispatchMode,
    is_in_custom_function,
    pytree,
    stamp_of,
)
from ktir.machine.formats import Array
from ktir.support.memo import memoized

aten = torch.ops.aten

CPU, META = torch.device("cpu"), torch.device("meta")

_Operand: TypeAlias = tuple[object, object, Hashable]
"""An argument as the meta op takes it, as the graph holds it, and as a key for its results."""


class NeedsExport(Exception):
    """The model does something that only `torch.export` can trace, or can explain."""


class Tape(TorchDispatchMode):
    """Records one call. A `failure` spoils the graph, even if the model has caught it."""

    def __init__(
        self,
        lines: Lines,
        dtype_of: Callable[[Tensor], torch.dtype],
        is_state: Callable[[Tensor], bool],
    ) -> None:
        """`dtype_of` gives a twin's dtype. `is_state` tells the model's tensors from constants."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.failure = fx.Graph(), list[Exception]()
        self.nodes: dict[int, fx.Node] = {}
        """The node that last gave each meta tensor, by the tensor's `id`."""
        self.twins: dict[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}
        """`twins` has a real tensor's twin on `meta`, by `id`, and `originals` leads back."""
        self.held: dict[fx.Node, Tensor] = {}
        """The twin behind each placeholder that is not an input."""
        self._lines, self._dtype_of, self._is_state = lines, dtype_of, is_state
        self._has_gradients = torch.is_grad_enabled()
        self._stamps: list[tuple[Tensor, Hashable]] = []
        self._copies: list[tuple[Tensor, bytes]] = []
        """`_stamps` and `_copies` reveal changes to a tensor that no op of this thread made."""
        self._lent: set[int] = set()
        """The storages of which Python has a NumPy array."""

    def placeholder(self, tensor: Tensor) -> fx.Node:
        with self.graph.inserting_before(None):
            node = self.nodes[id(tensor)] = self.graph.placeholder("tensor")
        node.meta["val"] = tensor
        return node

    def stands_for(self, tensor: Tensor) -> Tensor:
        """The tensor itself if the trace has made it, and otherwise its twin."""
        if id(tensor) in self.nodes:
            return tensor
        if id(tensor) not in self.twins:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                raise NeedsExport(f"it uses a {type(tensor).__name__} of layout {tensor.layout}")
            if tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized:
                raise NeedsExport("it uses a tensor whose memory does not hold its values")
            if not tensor.is_cpu and not (tensor.is_meta and self._is_state(tensor)):
                raise NeedsExport(f"it makes a tensor on {tensor.device} out of Python's values")
            dtype = self._dtype_of(tensor)
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=META)
            self.twins[id(tensor)], self.originals[id(twin)] = twin, tensor
            self.held[self.placeholder(twin)] = twin
        return self.twins[id(tensor)]

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        try:
            with DisableTorchFunction():
                return self._record(op, args, kwargs or {})
        except Exception as error:
            self.failure.append(error)
            raise

    def _record(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if op is aten.detach_.default:
            return self._detach(args[0])
        if op is aten.lift_fresh.default and isinstance(fresh := args[0], Tensor) and fresh.is_cpu:
            self._copies.append((fresh, to_numpy(fresh).tobytes()))
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        tensors: list[Tensor] = []
        operands = [self._operand(each, tensors) for each in (*args, *kwargs.values())]
        metas, nodes, keys = zip(*operands, strict=True) if operands else ((), (), ())
        count = len(args)
        node = self.graph.call_function(op)  # which would search any arguments for symbolic sizes
        node.args = nodes[:count]
        if kwargs:
            node.kwargs = dict(zip(kwargs, nodes[count:], strict=True))
        if not _gives_tensors(op) and not written_by(node):
            return self._read(node)
        if self._lent and storages(written_by(node)) & self._lent:
            raise NeedsExport("it writes to a tensor that it has a NumPy array of")
        given = metas[:count], dict(zip(kwargs, metas[count:], strict=True))
        result = results_of(op, *given, tensors, (keys, *kwargs))
        if isinstance(result, Tensor) and id(result) in self.nodes and not written_by(node):
            self.graph.erase_node(node)  # it gave back its operand, as an idle cast does
            return result
        place = self._lines.here()
        if self._has_gradients:
            is_cut = op is aten.detach.default or not torch.is_grad_enabled()
            place = place | {"cuts_gradient": is_cut, "in_custom_function": is_in_custom_function()}
        self._define(node, result, place)
        return result

    def _detach(self, x: object) -> object:
        assert isinstance(x, Tensor)
        if self._has_gradients and requires_grad(self.nodes[id(x)], self.original):
            raise NeedsExport("it detaches a tensor in place")
        return x

    def original(self, twin: Tensor) -> Tensor:
        return self.originals.get(id(twin), twin)

    def lend(self, tensor: Tensor, values: Array) -> Array:
        """The array is a copy of the tensor's values, so a write to either spoils the trace."""
        self._lent |= storages(self.stands_for(tensor))
        values = values.view()
        values.flags.writeable = False
        return values

    def may_be_shifted(self, tensor: Tensor) -> bool:
        """Whether it lies in a tensor of the model, whose twin begins its memory whether or not."""
        return id(tensor) not in self.nodes or bool(
            storages(tensor) & storages([*self.held.values()])
        )

    def require_all_seen(self) -> None:
        """Raises if a tensor has changed behind the tape's back, which export would miss too."""
        is_swapped = any(stamp_of(tensor) != stamp for tensor, stamp in self._stamps)
        if is_swapped or any(to_numpy(x).tobytes() != values for x, values in self._copies):
            raise UnsupportedError(
                "the model changes one of its tensors through NumPy, swap_tensors or another "
                "thread, which no trace can follow; use a PyTorch op, or a copy"
            )

    def _define(self, node: fx.Node, value: object, place: Mapping[str, object]) -> None:
        node.meta = {"val": value, **place}
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
            self._stamps.append((value, stamp_of(value)))
        for n, item in enumerate(value) if isinstance(value, list | tuple) else ():
            if isinstance(item, Tensor):
                self._define(self.graph.call_function(operator.getitem, (node, n)), item, place)

    def _operand(self, value: object, tensors: list[Tensor]) -> _Operand:
        if isinstance(value, Tensor):
            meta = self.stands_for(value)
            first = next((n for n, each in enumerate(tensors) if each is meta), len(tensors))
            tensors.append(meta)
            key = meta.shape, meta.stride(), meta.storage_offset(), meta.dtype, first
            return meta, self.nodes[id(meta)], key
        if isinstance(value, list | tuple):
            parts = [self._operand(each, tensors) for each in value]
            return [x[0] for x in parts], [x[1] for x in parts], tuple(x[2] for x in parts)
        if isinstance(value, torch.device):
            if value.type not in ("cpu", "meta"):
                raise NeedsExport(f"it uses the device {value}")
            return META, CPU, None
        return value, value, (type(value), value)

    def _read(self, node: fx.Node) -> object:
        """Answers an op such as `item`, which gives Python a value and not a tensor."""
        try:
            return self._computed(node, {}) if node.target._schema.returns else None  # type: ignore[union-attr]
        finally:
            self.graph.erase_node(node)

    def values_of(self, tensor: Tensor) -> Tensor:
        """The values of a tensor, if they follow from constants alone. No mode may be active."""
        value = self._computed(self.nodes[id(self.stands_for(tensor))], {})
        assert isinstance(value, Tensor)
        return value

    def _computed(self, node: fx.Node, known: dict[fx.Node, object]) -> object:
        if not known and (written := storages([*map(written_by, self.graph.nodes)])):
            known.update({x: _UNKNOWN for x in self.graph.nodes if storages(x) & written})
        if node not in known and node.op == "placeholder":
            real = self.originals.get(id(node.meta["val"]))
            known[node] = _UNKNOWN if real is None or self._is_state(real) else real
        elif node not in known and torch.Tag.nondeterministic_seeded in getattr(
            node.target, "tags", ()
        ):
            known[node] = _UNKNOWN
        elif node not in known:
            known[node] = None  # so that the writes are looked for only once
            args, kwargs = pytree.tree_map_only(
                fx.Node, lambda x: self._computed(x, known), (node.args, node.kwargs)
            )
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        if known[node] is _UNKNOWN:
            raise NeedsExport("Python reads the values of a tensor that is not a constant")
        return known[node]


_UNKNOWN = object()


@memoized
def _gives_tensors(op: OpOverload) -> bool:
    return any("Tensor" in str(each.type) for each in op._schema.returns)
