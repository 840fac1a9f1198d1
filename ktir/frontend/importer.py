"""torch-mlir's importer, with module paths in its locations and each constant built once."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from ktir.dialect.aten import Operands, TorchDevice, build_operator
from ktir.dialect.attributes import host_type
from ktir.dialect.bindings import create
from ktir.frontend.fx_passes import control
from ktir.frontend.tensors import NUMPY_DTYPES
from ktir.frontend.torch_private import HigherOrderOperator, pytree
from ktir.support.memo import memoized

ROOT = "ktir_root"
"""The attribute by which the exported wrapper holds the model."""

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ENUMS = (
    fx_importer.TORCH_DTYPE_TO_INT
    | fx_importer.TORCH_LAYOUT_TO_INT
    | fx_importer.TORCH_MEMORY_FORMAT_TO_INT
    | {torch.complex128: 10}
)


def local_name(path: str) -> str:
    """A module's or a weight's path as the model itself would spell it."""
    return path.removeprefix(ROOT).removeprefix(".")


def location_of(node: fx.Node) -> ir.Location:
    stack = node.meta.get("nn_module_stack")
    path = local_name(next(reversed(stack.values()))[0]) if stack else ""
    lines = _call_sites(node.meta.get("stack_trace") or "")
    return ir.Location.name(path, lines) if path else lines


@memoized
def _call_sites(trace: str) -> ir.Location:
    frames = _FRAME.findall(trace)
    sites = [ir.Location.file(file, int(line), 0) for file, line in reversed(frames)]
    if len(sites) > 1:
        return ir.Location.callsite(sites[0], sites[1:])
    return sites[0] if sites else ir.Location.unknown()


class _Cache(fx_importer.ContextCache):  # type: ignore[misc]
    def get_node_location(self, node: fx.Node) -> ir.Location:
        return location_of(node)

    def value_info_to_type(self, val: object, **options: object) -> ir.Type:
        if isinstance(val, torch.Tensor):
            return host_type(tuple(val.shape), NUMPY_DTYPES[val.dtype])
        if isinstance(val, list | tuple) and all(isinstance(x, torch.Tensor) for x in val):
            return ir.Type.parse("!torch.list<vtensor>")
        return super().value_info_to_type(val)


class _Nodes(fx_importer.GraphNodeImporter):  # type: ignore[misc]
    """Imports every operator as its schema states it, which the host can then call as it is."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._operand = Operands()
        self._nested: dict[fx.Node, Any] = {}
        """The results of higher-order ops, in the tuples and lists that PyTorch gives them in."""

    def _import_torch_op_overload(self, loc: ir.Location, node: fx.Node) -> None:
        target: Any = node.target
        operands = self._operands(_in_schema_order(target, node.args, node.kwargs))
        types = self._unpack_node_result_types(node, target._schema)
        if len(types) > 1:
            self._multi_result_nodes.add(node)
        with loc:
            op = build_operator(str(target).removesuffix(".default"), operands, types)
        for index, value in enumerate(op.results):
            self.bind_node_value(node, value, index)

    def _import_hop(self, loc: ir.Location, node: fx.Node, hop: HigherOrderOperator) -> None:
        if hop is control.WRITING:
            name, args = str(node.args[0]), _in_schema_order(node.args[0], (), node.kwargs)
        else:
            name, args = f"higher_order.{hop.name()}", control.operands_of(node)
        bodies, value = control.bodies_of(node), node.meta["val"]
        types = [self._cc.value_info_to_type(x) for x in pytree.tree_leaves(value) if x is not None]
        operands = self._operands(args)
        with loc:
            op = build_operator(name.removesuffix(".default"), operands, types, len(bodies))
            for region, body in zip(op.regions, bodies, strict=True):
                self._import_body(region, body)
        results = iter(op.results)
        self._nested[node] = pytree.tree_map_only(torch.Tensor, lambda _: next(results), value)

    def _import_body(self, region: ir.Region, body: fx.Graph) -> None:
        placeholders = body.find_nodes(op="placeholder")
        block = region.blocks.append(*map(self._cc.node_val_to_type, placeholders))
        inner = _Nodes(self.fx_importer, self._c, self._cc, block)
        for placeholder, argument in zip(placeholders, block.arguments, strict=True):
            inner.bind_node_value(placeholder, argument)
        inner.import_nodes(body.nodes, skip_placeholders_outputs=True)
        results = filter(None, pytree.tree_leaves(body.output_node().args))
        with ir.InsertionPoint(block):
            create("torch.operator_terminator", [inner.resolve_node_value(x) for x in results])

    def _import_getitem(self, loc: ir.Location, node: fx.Node) -> None:
        source: Any = node.args[0]
        if source not in self._nested:
            super()._import_getitem(loc, node)
        elif isinstance(item := self._nested[source][node.args[1]], ir.Value):
            self.bind_node_value(node, item)
        else:
            self._nested[node] = item

    def _operands(self, args: Sequence[object]) -> list[ir.Value]:
        return [self._operand(self._plain(arg)) for arg in args]

    def _plain(self, arg: object) -> object:
        if isinstance(arg, fx.Node):
            return self.resolve_node_value(arg)
        if isinstance(arg, list | tuple):
            return tuple(map(self._plain, arg))
        if isinstance(arg, torch.device):
            return TorchDevice("cpu")
        return _ENUMS.get(arg, arg) if not isinstance(arg, int | float | str) else arg


def _in_schema_order(
    op: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> Sequence[object]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in rest)]


def import_graph(graph: fx.Graph) -> ir.Module:
    """A module whose `@main` takes the graph's placeholders. Call it inside `mlir_context()`."""
    context = ir.Context.current
    importer = fx_importer.FxImporter(context=context, graph_node_importer_cls=_Nodes)
    importer._cc = _Cache(context)
    importer.import_stateless_graph(graph)
    return importer.module
