"""The `ktir` dialect's ops."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Result

from ktir.compute import Compute
from ktir.dialect import verifiers
from ktir.dialect.attributes import DdrAttr, FoldAttr, Ktir, LxAttr, PlanAttr
from ktir.dialect.compute import read_compute
from ktir.dialect.optional import checked
from ktir.dialect.variadics import mixed_types, unsegmented

__all__ = ["Ktir"]

DeviceTensor = ir.RankedTensorType
Pointer = ir.IndexType
MemoryAttr = LxAttr | DdrAttr

_FILLING = {"limit": ir.IntegerAttr, "fill": ir.FloatAttr}
_ROWS = {"dim": ir.IntegerAttr, "range": ir.ArrayAttr}


@mixed_types
class ComputeOp(Ktir.Operation, name="compute", traits=[ext.Pure]):
    """One device operation: an OpFunc applied at each point of an iteration space.

    `maps` has an affine map for each input, one for `index` if it is there, and one for the
    result. The symbol `s0` stands for the element of `index`: in an input's map that is a
    gather, and in the result's a scatter. `s1`, `s2`... count the trips of the time loops around
    the op, outermost first. With `into`, the result is that tensor with only the mapped elements
    replaced. `spread` lets the planner share a gather's indices among cores. Planning adds `plan`,
    then `fold`, then `memory`. A shuffle's `source` is the fold under which the cores hold its
    input.
    """

    inputs: Sequence[Operand[DeviceTensor]]
    index: Operand[DeviceTensor] | None
    into: Operand[DeviceTensor] | None
    opfunc: ir.StringAttr
    sizes: ir.ArrayAttr
    maps: ir.ArrayAttr
    output: Result[DeviceTensor]

    verify_region_invariants = checked(
        verifiers.compute,
        reduced=ir.ArrayAttr,
        constants=ir.DictAttr,
        mask=ir.FloatAttr,
        source=FoldAttr,
        spread=ir.UnitAttr,
        plan=PlanAttr,
        fold=FoldAttr,
        memory=MemoryAttr,
    )

    @property
    def compute(self) -> Compute:
        """What it says, as a plain value."""
        return read_compute(self)


@mixed_types
class AttentionOp(Ktir.Operation, name="attention", traits=[ext.Pure]):
    """`softmax(steps(query @ key.T * scale)) @ value`, until `ktir-tile-attention` spells it out.

    `sizes` are the loops over heads, and then those over queries, keys, a key's width and a value's
    width. The inputs are the query, the key, the value and the operands of the steps. `maps` has an
    affine map for each, and one for the first result. A second result, if there is one, is the
    logarithm of each query's sum of exponentials. `dtype` is the model's type for the operands.

    Each of the `steps` is a name and some numbers. It changes the scores by its arguments, which
    are the next inputs and then those numbers: `add`, `sub`, `mul` and `div` have one, and `clip`
    two numbers. `keep` has a mask and what replaces the scores where that is false, and `hide`
    where it is true. `bias`, which comes last, adds a mask as float32 would. `tanh` has no
    argument, nor has `widen`, which goes on in float32.

    With `band = [low, high]`, query `i` sees key `j` only if `low <= j - i <= high`. With `safe`, a
    query that sees no key gives zeros, and not NaN.
    """

    inputs: Sequence[Operand[DeviceTensor]]
    sizes: ir.ArrayAttr
    maps: ir.ArrayAttr
    dtype: ir.StringAttr
    scale: ir.FloatAttr
    outputs: Sequence[Result[DeviceTensor]]

    verify_region_invariants = checked(
        verifiers.attention, band=ir.ArrayAttr, steps=ir.ArrayAttr, safe=ir.UnitAttr
    )


@mixed_types
class KernelOp(Ktir.Operation, name="kernel"):
    """The device ops of one bundle. LX keeps its contents from each to the next, and no longer."""

    outputs: Sequence[Result[DeviceTensor]]
    body: ir.Region

    verify_region_invariants = checked(verifiers.kernel)


@mixed_types
class TimeLoopOp(Ktir.Operation, name="time_loop"):
    """Run the ops inside `trips` times. Time loops nest.

    The block has an argument for each `carried` operand, which is that operand on the first trip,
    and on each later one what the trip before yielded in its place. The results are the values
    yielded on the last trip, the carried ones first.

    One whose ops have folds with several trips *tiles* them: each trip makes a part of their
    results, which are whole when it ends. Such a time loop holds no other, and carries nothing.
    """

    carried: Sequence[Operand[DeviceTensor]]
    trips: ir.IntegerAttr
    outputs: Sequence[Result[DeviceTensor]]
    body: ir.Region

    verify_region_invariants = checked(verifiers.time_loop)


@mixed_types
class YieldOp(Ktir.Operation, name="yield", traits=[ir.IsTerminatorTrait]):
    """End a kernel or a trip of a time loop, with the values that outlive it."""

    values: Sequence[Operand[DeviceTensor]]

    verify_region_invariants = checked(verifiers.terminator)


class EmptyOp(Ktir.Operation, name="empty"):
    """A device tensor with nothing in it yet, for ops to write `into`."""

    output: Result[DeviceTensor]

    verify_region_invariants = checked(verifiers.device_results, memory=MemoryAttr)


class UploadOp(Ktir.Operation, name="upload", traits=[ext.Pure]):
    """Copy a host tensor to the device, in row-major order and in the result's format.

    The shapes may differ if they hold as many elements. `resident` says that the value depends
    on no input, so it stays on the device between calls. `limit` makes it a tensor of indices,
    each of which must be at least 0 and less than the limit. `fill` goes in its padding.
    A `table` keeps its shape and has its first dim outermost, as a gather needs, even in a program
    that gathers nothing from it. So programs that read it in different ways can share it.
    """

    host: Operand[Any]
    output: Result[DeviceTensor]

    verify_region_invariants = checked(
        verifiers.upload, resident=ir.UnitAttr, table=ir.UnitAttr, memory=MemoryAttr, **_FILLING
    )


class DownloadOp(Ktir.Operation, name="download", traits=[ext.Pure]):
    """Copy a device tensor to the host, in row-major order and in the result's dtype."""

    source: Operand[DeviceTensor]
    host: Result[Any]

    verify_region_invariants = checked(verifiers.download)


@unsegmented
class WriteBackOp(Ktir.Operation, name="write_back"):
    """Copy a device tensor over an argument of the same shape, which the model has mutated.

    With `dim`, only some rows along it have changed: those that the host tensor `rows` lists,
    or else those in the half-open `range`.
    """

    source: Operand[DeviceTensor]
    host: Operand[Any]
    rows: Operand[Any] | None

    verify_region_invariants = checked(verifiers.write_back, **_ROWS)


class AllReduceOp(Ktir.Operation, name="all_reduce", traits=[ext.Pure]):
    """Give each card the sum of every card's tensor, added in float32 and rounded once.

    The host program does this between kernels, from LPDDR5 to LPDDR5. As with a copy, each side
    has a layout of its own, and `fill` goes in the result's padding.
    """

    source: Operand[DeviceTensor]
    output: Result[DeviceTensor]

    verify_region_invariants = checked(verifiers.collective, fill=ir.FloatAttr, memory=MemoryAttr)


class AllGatherOp(Ktir.Operation, name="all_gather", traits=[ext.Pure]):
    """Give each card every card's tensor, along a new first dim. Otherwise as `all_reduce`."""

    source: Operand[DeviceTensor]
    output: Result[DeviceTensor]

    verify_region_invariants = checked(verifiers.collective, fill=ir.FloatAttr, memory=MemoryAttr)


COLLECTIVES = (AllReduceOp, AllGatherOp)


class AssignOp(Ktir.Operation, name="assign"):
    """Copy a host tensor over an argument of the same type. The device has no 64-bit integers."""

    source: Operand[Any]
    host: Operand[Any]

    verify_region_invariants = checked(verifiers.assign)


EXITS = (DownloadOp, WriteBackOp, *COLLECTIVES)
"""The ops of the host program that read a device tensor, which must so be in LPDDR5."""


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

    verify_region_invariants = checked(verifiers.buffer, resident=ir.UnitAttr)


class CopyInOp(Ktir.Operation, name="copy_in"):
    """An upload, by the loop nests in `dci`. With `fill`, the buffer is set to that value first."""

    host: Operand[Any]
    pointer: Operand[Pointer]
    dci: ir.ArrayAttr

    verify_region_invariants = checked(verifiers.copy, **_FILLING)


class CopyOutOp(Ktir.Operation, name="copy_out"):
    """A download, by the loop nests in `dci`."""

    pointer: Operand[Pointer]
    dci: ir.ArrayAttr
    host: Result[Any]

    verify_region_invariants = checked(verifiers.copy)


@unsegmented
class CopyBackOp(Ktir.Operation, name="copy_back"):
    """A `write_back`, by the loop nests in `dci`, which describe the whole tensor."""

    pointer: Operand[Pointer]
    host: Operand[Any]
    rows: Operand[Any] | None
    dci: ir.ArrayAttr

    verify_region_invariants = checked(verifiers.copy, **_ROWS)


class ExchangeOp(Ktir.Operation, name="exchange"):
    """An `all_reduce` or an `all_gather`, in which each of the `cards` sends this many `elements`.

    `dci` reads them out of `source` in row-major order, and `result_dci` writes what arrives.
    """

    source: Operand[Pointer]
    result_pointer: Operand[Pointer]
    collective: ir.StringAttr
    elements: ir.IntegerAttr
    cards: ir.IntegerAttr
    dci: ir.ArrayAttr
    result_dci: ir.ArrayAttr

    verify_region_invariants = checked(verifiers.exchange, fill=ir.FloatAttr)


@unsegmented
class LaunchOp(Ktir.Operation, name="launch"):
    """Run `callee` on each core of its grid, and wait for all of them.

    LX keeps its contents from one launch to the next only within one `kernel`.
    """

    pointers: Sequence[Operand[Pointer]]
    callee: Any
    kernel: ir.IntegerAttr

    verify_region_invariants = checked(verifiers.launch)
