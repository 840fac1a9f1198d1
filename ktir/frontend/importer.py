"""torch-mlir's importer, with module paths in its locations and each constant built once."""

import re
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from ktir.dialect.aten import Operands, TorchDevice, build_operator
from ktir.dialect.attributes import host_type
from ktir.frontend.tensors import NUMPY_DTYPES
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

    def value_info_to_type(self, val: Any, **options: Any) -> ir.Type:
        if isinstance(val, torch.Tensor):
            return host_type(tuple(val.shape), NUMPY_DTYPES[val.dtype])
        return super().value_info_to_type(list(val) if isinstance(val, tuple) else val)


class _Nodes(fx_importer.GraphNodeImporter):  # type: ignore[misc]
    """Imports every operator as its schema states it, which the host can then call as it is."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._operand = Operands()

    def _import_torch_op_overload(self, loc: ir.Location, node: fx.Node) -> None:
        target: Any = node.target
        args = list(node.args)
        for parameter in target._schema.arguments[len(args) :]:
            args.append(node.kwargs.get(parameter.name, parameter.default_value))
        operands = [self._operand(self._plain(arg)) for arg in args]
        types = self._unpack_node_result_types(node, target._schema)
        if len(types) > 1:
            self._multi_result_nodes.add(node)
        with loc:
            op = build_operator(str(target).removesuffix(".default"), operands, types)
        for index, value in enumerate(op.results):
            self.bind_node_value(node, value, index)

    def _plain(self, arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            return self.resolve_node_value(arg)
        if isinstance(arg, list | tuple):
            return tuple(map(self._plain, arg))
        if isinstance(arg, torch.device):
            return TorchDevice("cpu")
        return _ENUMS.get(arg, arg) if not isinstance(arg, int | float | str) else arg


def import_graph(graph: fx.Graph) -> ir.Module:
    """A module whose `@main` takes the graph's placeholders. Call it inside `mlir_context()`."""
    context = ir.Context.current
    importer = fx_importer.FxImporter(context=context, graph_node_importer_cls=_Nodes)
    importer._cc = _Cache(context)
    importer.import_stateless_graph(graph)
    return importer.module
