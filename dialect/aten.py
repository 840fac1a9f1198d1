"""Reading and building straight-line functions of torch-dialect ops, as plain values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch_mlir import ir

from ktir.dialect.attributes import HOST_DTYPES, host_info, host_type
from ktir.dialect.bindings import OpError, attribute_of, body, create, layer_called_by, ops_in
from ktir.errors import Error
from ktir.machine.formats import Array

T = TypeVar("T")

LAYER_CALL = "call."
"""The name of a `Call` of a layer is this and then the layer's name. Its one body is the layer."""


class TorchDevice(str):
    """A `!torch.Device` constant."""


@dataclass(eq=False)
class Slot:
    """A tensor in a function: an argument, a literal, or a result of a call."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    literal: Array | None = None


class Call(NamedTuple):
    """An operator such as `aten.add.Tensor`, with every argument of its schema in order.

    It writes nothing. A custom op whose schema does gives the new values after its own results.
    """

    name: str
    args: tuple[Any, ...]
    """Slots, constants, and tuples of those."""
    results: Sequence[Slot | None]
    location: ir.Location
    listed: bool = False
    """Whether the results come as one list, as those of `split` do."""
    bodies: tuple["AtenFunction", ...] = ()
    """The regions of a control-flow op such as `higher_order.scan`. They use no outer value."""

    @property
    def size(self) -> int:
        """The number of elements in the first result."""
        return prod(self.results[0].shape) if self.results and self.results[0] else 0


class AtenFunction(NamedTuple):
    arguments: list[Slot]
    calls: list[Call]
    results: list[Slot]
    location: ir.Location | None = None


def leaves(args: Sequence[object], kind: type[T]) -> Iterator[T]:
    """The arguments of a call that are of this kind, in lists or not."""
    for arg in args:
        if isinstance(arg, kind):
            yield arg
        elif type(arg) is tuple:
            yield from leaves(arg, kind)


def substitute(
    args: Sequence[object], kind: type[T], replace: Callable[[T], object]
) -> tuple[Any, ...]:
    """The arguments of a call, with those of this kind replaced."""
    return tuple(
        replace(arg)
        if isinstance(arg, kind)
        else substitute(arg, kind, replace)
        if type(arg) is tuple
        else arg
        for arg in args
    )


_CONSTANTS: dict[str, Callable[..., object]] = {
    "torch.constant.bool": bool,
    "torch.constant.int": int,
    "torch.constant.float": float,
    "torch.constant.str": str,
    "torch.constant.device": TorchDevice,
}
# A number where a schema wants a tensor keeps its weak place in type promotion.
_WRAPPERS = ("torch.prim.NumToTensor.Scalar", "torch.aten.Int.bool", "torch.aten.Float.bool")
_BODIES = {
    "torch.higher_order.cond": 2,
    "torch.higher_order.while_loop": 2,
    "torch.higher_order.scan": 1,
}


def read_function(function: ir.Operation) -> AtenFunction:
    if len(function.regions[0].blocks) != 1:
        raise OpError(function, "expects a body of one block")
    return _read_block(body(function), ops_in(function))._replace(location=function.location)


def _read_block(block: ir.Block, inside: Sequence[ir.Operation]) -> AtenFunction:
    """Reads torch-dialect ops as calls. Constants and lists become plain Python values."""
    layers: dict[str, AtenFunction] = {}
    values: dict[ir.Value, Any] = {v: Slot(*host_info(v.type)) for v in block.arguments}
    arguments, calls = list(values.values()), []

    def operands_of(op: ir.Operation) -> tuple[Any, ...]:
        try:
            return tuple(values[operand] for operand in op.operands)
        except KeyError:
            raise OpError(op, "uses a value from outside its region") from None

    *ops, terminator = inside
    for op in ops:
        name, args = op.name, operands_of(op)
        if name in _CONSTANTS:
            values[op.result] = _CONSTANTS[name](attribute_of(op, "value"))
        elif name == "torch.constant.none":
            values[op.result] = None
        elif name == "torch.prim.ListConstruct":
            values[op.result] = args
        elif name in _WRAPPERS:
            values[op.result] = args[0]
        elif name == "torch.vtensor.literal":
            values[op.result] = Slot(*host_info(op.result.type), read_literal(op))
        elif name == "torch.prim.ListUnpack" and isinstance(args[0], list):
            args[0][:] = args[0] or _slots(op)
            values.update(zip(op.results, args[0], strict=False))
        else:
            call = (
                _read_layer_call(op, args, layers) if name == "func.call" else _read_call(op, args)
            )
            calls.append(call)
            values.update(
                zip(op.results, [call.results] if call.listed else call.results, strict=True)
            )
    results = list(operands_of(terminator))
    if not all(isinstance(result, Slot) for result in results):
        raise OpError(terminator, "expects to return tensors only")
    return AtenFunction(arguments, calls, results)


def _read_layer_call(
    op: ir.Operation, args: tuple[object, ...], layers: dict[str, AtenFunction]
) -> Call:
    if (name := attribute_of(op, "callee")) not in layers:
        layer = layer_called_by(op) if attribute_of(op.parent, "sym_name") == "main" else None
        if layer is None or layer == op.parent:
            raise OpError(op, "is not a call of a PyTorch operator, or of a layer from @main")
        layers[name] = read_function(layer)
    return Call(LAYER_CALL + name, args, _slots(op), op.location, bodies=(layers[name],))


def _read_call(op: ir.Operation, args: tuple[object, ...]) -> Call:
    name = attribute_of(op, "name") if op.name == "torch.operator" else op.name
    blocks = [block for region in op.regions for block in region.blocks]
    if not name.startswith("torch.") or len(blocks) != _BODIES.get(name, 0):
        raise OpError(op, "is not a call of a PyTorch operator")
    if any(isinstance(arg, list) for arg in args):
        raise OpError(op, "expects lists that come from torch.prim.ListConstruct")
    listed = len(op.results) == 1 and op.result.type.typeid == _list_type("vtensor").typeid
    results = [] if listed else _slots(op)
    if not all(len(block.operations) for block in blocks):
        raise OpError(op, "expects regions that end in torch.operator_terminator")
    bodies = tuple(_read_block(b, [x.operation for x in b.operations]) for b in blocks)
    return Call(name.removeprefix("torch."), args, results, op.location, listed, bodies)


def _slots(op: ir.Operation) -> list[Slot | None]:
    none = _type("none")
    try:
        return [None if type == none else Slot(*host_info(type)) for type in op.results.types]
    except Error as error:
        raise OpError(op, str(error)) from None


def read_literal(op: ir.Operation) -> Array:
    (shape, dtype), value = host_info(op.result.type), op.attributes["value"]
    if not isinstance(value, ir.DenseElementsAttr):
        raise OpError(op, "expects its elements in the IR; pass a large tensor as an argument")
    if value.is_splat:
        return np.full(shape, value.get_splat_value().value, dtype)
    try:
        return np.array(value, dtype).reshape(shape)
    except (TypeError, ValueError, BufferError):
        raise OpError(op, f"cannot hold several different {dtype} values") from None


def build_literal(value: Array) -> ir.Value:
    element = ir.Type.parse(next(k for k, dtype in HOST_DTYPES.items() if dtype == value.dtype))
    tensor = ir.RankedTensorType.get(list(value.shape), element)
    if value.size != 1:
        dense = ir.DenseElementsAttr.get(np.ascontiguousarray(value), type=element)
    elif value.dtype.kind in "biu":
        dense = ir.DenseElementsAttr.get_splat(
            tensor, ir.IntegerAttr.get(element, int(value.item()))
        )
    else:
        dense = ir.DenseElementsAttr.get_splat(
            tensor, ir.FloatAttr.get(element, float(value.item()))
        )
    type = host_type(value.shape, value.dtype)
    return create("torch.vtensor.literal", [], [type], {"value": dense}).result


_types: dict[str, ir.Type] = {}


def _type(name: str) -> ir.Type:
    if name not in _types:
        _types[name] = ir.Type.parse(f"!torch.{name}")
    return _types[name]


def _list_type(element: str) -> ir.Type:
    return _type(f"list<{element}>")


class Operands:
    """Builds the operands of calls in one block, each constant once."""

    def __init__(self) -> None:
        self._constants: dict[str, ir.Value] = {}

    def __call__(self, arg: object) -> ir.Value:
        if isinstance(arg, ir.Value):
            return arg
        if type(arg) is tuple and any(isinstance(item, ir.Value) for item in arg):
            optional = any(item is None for item in arg)
            return self._list(arg, "optional<vtensor>" if optional else "vtensor")
        key = f"{type(arg).__name__} {arg!r}"
        if key not in self._constants:
            self._constants[key] = self._constant(arg)
        return self._constants[key]

    def _constant(self, arg: object) -> ir.Value:
        if arg is None:
            return create("torch.constant.none", [], [_type("none")]).result
        if type(arg) is tuple:
            return self._list(arg, type(arg[0]).__name__ if arg else "int")
        kind = type(arg).__name__.removeprefix("Torch")
        return create(f"torch.constant.{kind.lower()}", [], [_type(kind)], {"value": arg}).result

    def _list(self, items: Sequence[object], element: str) -> ir.Value:
        operands = [self(item) for item in items]
        return create("torch.prim.ListConstruct", operands, [_list_type(element)]).result


def build_operator(
    name: str, operands: Sequence[ir.Value], types: Sequence[ir.Type], regions: int = 0
) -> ir.Operation:
    """Build torch-mlir's op for an operator if it has one that fits, or else `torch.operator`."""
    if ir.Context.current.is_registered_operation(f"torch.{name}"):
        op = create(f"torch.{name}", operands, types)
        try:
            op.verify()
        except ir.MLIRError:
            op.erase()
        else:
            return op
    return create("torch.operator", operands, types, {"name": f"torch.{name}"}, regions)


def build_call(call: Call, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Build a call at the current insertion point, and give a value for each of its results."""
    types = [_type("none") if r is None else host_type(r.shape, r.dtype) for r in call.results]
    with call.location:
        if call.name.startswith(LAYER_CALL):
            callee = ir.FlatSymbolRefAttr.get(call.name.removeprefix(LAYER_CALL))
            return list(create("func.call", operands, types, {"callee": callee}).results)
        given = [_list_type("vtensor")] if call.listed else types
        op = build_operator(call.name, operands, given, len(call.bodies))
        for region, function in zip(op.regions, call.bodies, strict=True):
            block = region.blocks.append(*(host_type(x.shape, x.dtype) for x in function.arguments))
            with ir.InsertionPoint(block):
                create("torch.operator_terminator", build_calls(function, block.arguments))
        if call.listed:
            op = create("torch.prim.ListUnpack", [op.result], types)
    return list(op.results)


def build_calls(function: AtenFunction, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Build a function's calls at the current insertion point, and give its results."""
    values: dict[Slot | None, ir.Value] = dict(zip(function.arguments, arguments, strict=True))
    operand = Operands()

    def value(slot: Slot) -> ir.Value:
        if slot not in values and slot.literal is not None:
            values[slot] = build_literal(slot.literal)
        return values[slot]

    for call in function.calls:
        operands = [operand(arg) for arg in substitute(call.args, Slot, value)]
        values.update(zip(call.results, build_call(call, operands), strict=True))
    return list(map(value, function.results))
