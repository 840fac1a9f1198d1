"""The `ktir` dialect's ops."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Result

from ktir.dialect import verifiers
from ktir.dialect.attributes import Ktir
from ktir.dialect.bindings import verifier
from ktir.dialect.variadics import mixed_types

__all__ = ["Ktir"]

Tensor = ir.RankedTensorType
Pointer = ir.IndexType


@mixed_types
class ComputeOp(Ktir.Operation, name="compute", traits=[ext.Pure]):
    """One device operation: an OpFunc applied at each point of an iteration space.

    `maps` has an affine map for each input, one for `index` if it is there, and one for the
    result. The symbol `s0` stands for the element of `index`: in an input's map that is a
    gather, and in the result's a scatter. With `into`, the result is that tensor with only the
    mapped elements replaced.

    Optional attributes: `reduced` (loops), `constants`, `mask`, and what planning adds:
    `plan`, `fold`, `loop`, `memory` and `kernel`.
    """

    inputs: Sequence[Operand[Tensor]]
    index: Operand[Tensor] | None
    into: Operand[Tensor] | None
    opfunc: ir.StringAttr
    sizes: ir.ArrayAttr
    maps: ir.ArrayAttr
    output: Result[Tensor]

    verify_region_invariants = verifier(verifiers.compute)


class EmptyOp(Ktir.Operation, name="empty"):
    """A device tensor with nothing in it yet, for ops to write `into`."""

    output: Result[Tensor]

    verify_region_invariants = verifier(verifiers.device_results)


class UploadOp(Ktir.Operation, name="upload", traits=[ext.Pure]):
    """Copy a host tensor to the device, in row-major order and in the result's format.

    The shapes may differ if they hold as many elements. `resident` says that the value depends
    on no input, so it stays on the device between calls. `limit` makes it a tensor of indices,
    each of which must be at least 0 and less than the limit.
    """

    host: Operand[Any]
    output: Result[Tensor]

    verify_region_invariants = verifier(verifiers.upload)


class DownloadOp(Ktir.Operation, name="download", traits=[ext.Pure]):
    """Copy a device tensor to the host, in row-major order and in the result's dtype."""

    source: Operand[Tensor]
    host: Result[Any]

    verify_region_invariants = verifier(verifiers.download)


class WriteBackOp(Ktir.Operation, name="write_back"):
    """Copy a device tensor over an argument of the same shape, which the model has mutated.

    With `dim`, only some rows along it have changed: those that the host tensor `rows` lists,
    or else those in the half-open `range`.
    """

    source: Operand[Tensor]
    host: Operand[Any]
    rows: Operand[Any] | None

    verify_region_invariants = verifier(verifiers.write_back)


class AssignOp(Ktir.Operation, name="assign"):
    """Copy a host tensor over an argument of the same type. The device has no 64-bit integers."""

    source: Operand[Any]
    host: Operand[Any]

    verify_region_invariants = verifier(verifiers.assign)


class BufferOp(Ktir.Operation, name="buffer"):
    """A pointer, counted in elements of `format`, to `size` bytes at `address`.

    `space` is `"ddr"`, or `"lx"` for the same range in each core's scratchpad. No other buffer
    shares the bytes of one that is `resident`.
    """

    space: ir.StringAttr
    address: ir.IntegerAttr
    size: ir.IntegerAttr
    format: ir.StringAttr
    pointer: Result[Pointer]

    verify_region_invariants = verifier(verifiers.buffer)


class CopyInOp(Ktir.Operation, name="copy_in"):
    """An upload, by the loop nests in `dci`. With `fill`, the buffer is set to that value first."""

    host: Operand[Any]
    pointer: Operand[Pointer]
    dci: ir.ArrayAttr

    verify_region_invariants = verifier(verifiers.copy)


class CopyOutOp(Ktir.Operation, name="copy_out"):
    """A download, by the loop nests in `dci`."""

    pointer: Operand[Pointer]
    dci: ir.ArrayAttr
    host: Result[Any]

    verify_region_invariants = verifier(verifiers.copy)


class CopyBackOp(Ktir.Operation, name="copy_back"):
    """A `write_back`, by the loop nests in `dci`, which describe the whole tensor."""

    pointer: Operand[Pointer]
    host: Operand[Any]
    rows: Operand[Any] | None
    dci: ir.ArrayAttr

    verify_region_invariants = verifier(verifiers.copy)


class LaunchOp(Ktir.Operation, name="launch"):
    """Run `callee` on each core of its grid, and wait for all of them.

    LX keeps its contents from one launch to the next only within one `kernel`.
    """

    pointers: Sequence[Operand[Pointer]]
    callee: Any
    kernel: ir.IntegerAttr

    verify_region_invariants = verifier(verifiers.launch)
