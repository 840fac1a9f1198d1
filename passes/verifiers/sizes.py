"""Refusing sizes that no card could hold, before any work grows with them.

These checks see only shapes, and leave whatever a plan might fit to `ktir-allocate`.
"""

from collections.abc import Sequence
from contextlib import suppress
from math import prod

from torch_mlir import ir

from ktir.dialect.attributes import host_info, tensor_info
from ktir.dialect.bindings import attribute_of, body, children, functions
from ktir.dialect.interface import arguments_of
from ktir.dialect.locations import source_of
from ktir.dialect.module import main_of, options_of, stage_of
from ktir.dialect.ops import DownloadOp, UploadOp
from ktir.errors import Error, TooLargeError
from ktir.machine.options import MAX_CARDS
from ktir.support.memo import memoized
from ktir.target import LARGEST_MATRIX, REGION_BYTES, TENSOR_BYTES

_MOST_ELEMENTS = 2**56
"""The bytes and strides of a tensor with more might not fit in 64 bits."""


def require_room(module: ir.Operation) -> None:
    """Check a module that has yet to be planned. Those of later stages pass."""
    if (stage := stage_of(module)) == "torch":
        _check_model(module)
    elif stage == "graph":
        _check_graph(module)


def require_tensor(what: str, shape: Sequence[int], itemsize: int, limit: int) -> None:
    """Refuse an input or a result that would take over `limit` bytes even in 16 bits."""
    if _count(shape) * min(itemsize, 2) > limit:
        raise _refusal(what, shape)


def require_buffer(value: ir.Value, size: int, module: ir.Operation) -> None:
    """Refuse a device tensor of so many bytes, if one region of LPDDR5 would not hold it."""
    if size > REGION_BYTES:
        maker = value.owner
        is_divisible = "resident" in maker.attributes
        raise TooLargeError(
            f"a tensor of shape {list(tensor_info(value.type).shape)} at "
            f"{source_of(maker.location)} needs {size:,} bytes of LPDDR5, "
            f"but a buffer has at most {REGION_BYTES:,}",
            -(-size * options_of(module).cards // REGION_BYTES) if is_divisible else 0,
        )


def _check_model(module: ir.Operation) -> None:
    """Checks only the inputs, and sizes that are absurd.

    Weights may yet be divided or quantised, and lowering does away with masks and scores.
    """
    main, limit = main_of(module), options_of(module).cards * REGION_BYTES
    for value, argument in zip(body(main).arguments, arguments_of(module), strict=True):
        if argument.kind == "input":
            require_tensor(argument.name, *_size_of(value.type), limit)
    for op in children(main):
        shapes = [_size_of(type)[0] for type in op.results.types]
        if "scaled_dot_product" in (
            attribute_of(op, "name") if op.name == "torch.operator" else op.name
        ):
            queries, keys = (_size_of(value.type)[0] for value in list(op.operands)[:2])
            shapes.append((*queries[:-1], *keys[-2:-1]))
        for shape in shapes:
            if _count(shape[-2:]) > LARGEST_MATRIX or _count(shape) > _MOST_ELEMENTS:
                raise _refusal(f"a tensor at {source_of(op.location)}", shape)


def _check_graph(module: ir.Operation) -> None:
    for op in children(main_of(module)):
        if isinstance(op.opview, UploadOp | DownloadOp):
            value = op.result if isinstance(op.opview, UploadOp) else op.operands[0]
            shape, format, _ = tensor_info(value.type)
            require_buffer(value, prod(shape) * format.bits // 8, module)
    for op in (op for function in functions(module).values() for op in children(function)):
        for type in op.results.types:
            # A time loop may pass a device tensor through LX a tile at a time, and never store it.
            limit = TENSOR_BYTES * (MAX_CARDS if isinstance(type, ir.RankedTensorType) else 1)
            shape, itemsize = _size_of(type)
            if _count(shape) * itemsize > limit:
                raise _refusal(f"a tensor at {source_of(op.location)}", shape)


@memoized
def _size_of(type: ir.Type) -> tuple[tuple[int, ...], int]:
    """Returns a type's shape and the bytes of an element, or `(), 0` for a list or a number."""
    if isinstance(type, ir.RankedTensorType):
        shape, format, _ = tensor_info(type)
        return shape, -(-format.bits // 8)
    with suppress(Error):
        shape, dtype = host_info(type)
        return shape, dtype.itemsize
    return (), 0


def _count(shape: Sequence[int]) -> int:
    """Counts elements, taking a dim of 0 as 1, since the other dims must still be manageable."""
    return prod(size or 1 for size in shape)


def _refusal(what: str, shape: Sequence[int]) -> TooLargeError:
    return TooLargeError(
        f"{what} has shape {list(shape)}, but a card has {TENSOR_BYTES:,} bytes of LPDDR5, "
        f"and at most {REGION_BYTES:,} for one tensor"
    )
