"""A template's graph for one bucket of sizes, and the padding of each call to that bucket."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch_mlir import ir

from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.frontend.calling.places import dense_steps
from ktir.frontend.capture.finishing import import_function
from ktir.frontend.capture.running import outputs_of
from ktir.frontend.importer import location_of
from ktir.frontend.torch_private import FakeTensorMode, pytree
from ktir.frontend.varying.padding import Factors, Padding, forms_of
from ktir.frontend.varying.rules import make_exact
from ktir.frontend.varying.site import Site
from ktir.frontend.varying.template import PLACE, Formula, Sizes, Template, value_of
from ktir.machine.formats import Array
from ktir.support.changes import Changes
from ktir.support.host import ArrayTensor, HostTensor

aten = torch.ops.aten

COUNTS = "ktir.sizes"
"""The input that holds the real sizes."""

FILLER = 0.0
"""What pads floats. No result depends on it."""


class Misfit(Error):
    """The graph does not hold together at these sizes."""


def padding_of(template: Template) -> Padding:
    def check(padding: Padding, node: fx.Node) -> None:
        if node.target is not operator.getitem:
            make_exact(Site(padding, node))

    return Padding(template, check)


class Bucket:
    """A template's graph for one set of sizes, which are exact if there is no `padding`."""

    def __init__(self, template: Template, padding: Padding | None, sizes: Sizes) -> None:
        self.template, self.padding, self.sizes = template, padding, sizes
        self.counted: list[sympy.Expr] = []
        """The formulas whose real values `COUNTS` holds."""
        self._graph, self._copies = fx.Graph(), dict[Hashable, fx.Node]()
        self._place: dict[str, object] = {}
        self._value_of = cache(partial(value_of, sizes=sizes))
        self._results: dict[Hashable, object] = {}
        """What each op gives for each kind of operands. Equal layers ask the same again."""
        with FakeTensorMode(), torch.no_grad():
            self._counts = self._graph.placeholder("counts")
            for node in template.graph.nodes:
                self._place = {name: node.meta.get(name) for name in PLACE}
                self._copy(node)
            self._counts.meta["val"] = torch.empty(len(self.counted), dtype=torch.int64)

    def module(self) -> ir.Module:
        """Imports the graph at the `torch` stage. Call this once, inside `mlir_context()`."""
        template = self.template
        placeholders = [self._copies[x] for x in template.graph.find_nodes(op="placeholder")]
        weights = dict(zip(placeholders, template.weights, strict=False))
        names = (each.name for each in template.signature.inputs)
        inputs = dict(zip(placeholders[len(weights) :], names, strict=True))
        if self.counted:
            inputs[self._counts] = COUNTS
        else:
            self._graph.erase_node(self._counts)
        written = [placeholders[n] for n in template.written]
        return import_function(self._graph, inputs, weights, written)

    def emit(self, op: Callable[..., object], *args: Any, **kwargs: Any) -> fx.Node:
        op = aten.reshape.default if op in _VIEWS else op
        args, kwargs = pytree.tree_map(self._resolved, (args, kwargs))
        kwargs = {k: torch.device("cpu") if k == "device" else x for k, x in kwargs.items()}
        node = self._graph.call_function(op)
        node.args, node.kwargs = args, kwargs
        if (key := (op, repr(fx.node.map_arg((args, kwargs), _kind_of)))) not in self._results:
            args, kwargs = fx.node.map_arg((args, kwargs), lambda x: x.meta["val"])
            self._results[key] = op(*args, **kwargs)
        node.meta = self._place | {"val": self._results[key]}
        return node

    def count(self, size: sympy.Expr) -> fx.Node:
        if ("count", size) not in self._copies:
            self.counted.append(size)
            self._counts.meta["val"] = torch.empty(len(self.counted), dtype=torch.int64)
            position = len(self.counted) - 1
            self._copies["count", size] = self.emit(aten.select.int, self._counts, 0, position)
        return self._copies["count", size]

    def real(self, factors: Factors) -> fx.Node:
        if factors not in self._copies:
            if len(factors) == 1:
                positions = self.emit(aten.arange.default, Formula(factors[0]))
                real = self.emit(aten.lt.Tensor, positions, self.count(factors[0]))
            else:
                outer = self.emit(aten.unsqueeze.default, self.real(factors[:1]), 1)
                both = self.emit(aten.logical_and.default, outer, self.real(factors[1:]))
                real = self.emit(aten.reshape.default, both, [-1])
            self._copies[factors] = real
        return self._copies[factors]

    def _resolved(self, value: object) -> object:
        if isinstance(value, Formula):
            return self._value_of(value.value)
        return self._copies.get(value, value) if isinstance(value, fx.Node) else value

    def _copy(self, node: fx.Node) -> None:
        shapes = [tuple(map(self._value_of, form.shape)) for form in forms_of(node)]
        if node.op == "output":
            self._graph.output(pytree.tree_map(self._resolved, node.args[0]))
        elif node.op == "placeholder":
            with self._graph.inserting_before(self._counts):
                self._copies[node] = copy = self._graph.placeholder(node.name)
            copy.meta["val"] = torch.empty(shapes[0], dtype=node.meta["form"].dtype)
        else:
            try:
                self._copies[node] = copy = self._call(node)
            except (RuntimeError, IndexError, ValueError) as error:
                raise Misfit(f"{_where(node)} fails at these sizes: {error}") from None
            found = [x for x in pytree.tree_leaves(copy.meta["val"]) if x is not None]
            dtypes = [form.dtype for form in forms_of(node)]
            if [x.shape for x in found] != shapes or [x.dtype for x in found] != dtypes:
                raise Misfit(f"{_where(node)} does not give shape {list(shapes[0])} at these sizes")

    def _call(self, node: Any) -> fx.Node:
        if not self.padding or node.target is operator.getitem or not self.padding.symbols_of(node):
            return self.emit(node.target, *node.args, **node.kwargs)
        site = Site(self.padding, node, self)
        return make_exact(site) or site.changed()


_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _where(node: fx.Node) -> str:
    return f"{node.target} at {source_of(location_of(node))}"


def _kind_of(node: fx.Node) -> str:
    """Spells all of a node's value that the shape of an op's result can depend on."""
    kinds = [
        (x.shape, x.dtype, x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else x
        for x in pytree.tree_leaves(node.meta["val"])
    ]
    return repr(kinds)


class Padded:
    """The `Signature` of a bucket's program. It pads the inputs and crops the results."""

    def __init__(self, bucket: Bucket) -> None:
        self.template, self._padded, self._counted = bucket.template, bucket.sizes, bucket.counted
        self.sizes: Sizes = bucket.sizes
        """The real sizes of the next call."""
        results = outputs_of(self.template.graph)[len(self.template.written) :]
        padding = bucket.padding
        self._results = [
            [padding.factors(x, n) for n in range(len(x.meta["form"].shape))] if padding else None
            for x in results
        ]
        self.accept = self.template.signature.accept

    def flatten(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[HostTensor]:
        signature, forms = self.template.signature, self.template.inputs
        shapes = (_shape(form.shape, self.sizes) for form in forms)
        inputs = (each._replace(shape=x) for each, x in zip(signature.inputs, shapes, strict=True))
        signature = replace(signature, inputs=tuple(inputs))
        if signature.strides:
            pairs = zip(signature.inputs, self.template.orders, strict=True)
            strides = tuple(dense_steps(input.shape, order) for input, order in pairs)
            signature = replace(signature, strides=strides)
        tensors = signature.flatten(args, kwargs)
        padded = [
            _pad(x, _shape(f.shape, self._padded)) for x, f in zip(tensors, forms, strict=True)
        ]
        counts = ArrayTensor(np.array(_shape(self._counted, self.sizes), np.int64))
        return [*padded, counts] if self._counted else padded

    def unflatten(
        self,
        arrays: Sequence[Array],
        like_torch: bool,
        call: tuple[Sequence[object], dict[str, object]] | None = None,
        changes: Changes | None = None,
        weights: Mapping[str, HostTensor] | None = None,
    ) -> object:
        cropped = [self._crop(*pair) for pair in zip(arrays, self._results, strict=True)]
        known = cache(partial(value_of, sizes=self.sizes))
        places = tuple(each.with_sizes(known) for each in self.template.places)
        signature = replace(self.template.signature, places=places)
        return signature.unflatten(cropped, like_torch, call, changes, weights)

    def to_json(self) -> None:
        return None

    def _crop(self, array: Array, dims: Sequence[Factors] | None) -> Array:
        if dims is None:
            return array
        factors = [each for dim in dims for each in dim]
        real = tuple(map(slice, _shape(factors, self.sizes)))
        kept = np.asarray(array).reshape(_shape(factors, self._padded))[real]
        return np.array(kept, order="C").reshape(_shape([prod(dim) for dim in dims], self.sizes))


def _shape(formulas: Sequence[sympy.Expr], sizes: Sizes) -> tuple[int, ...]:
    return tuple(value_of(each, sizes) for each in formulas)


def _pad(tensor: HostTensor, shape: tuple[int, ...]) -> HostTensor:
    if (array := tensor.array()).shape == shape:
        return tensor
    padded = np.full(shape, 0 if array.dtype.kind in "biu" else FILLER, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return ArrayTensor(padded)
