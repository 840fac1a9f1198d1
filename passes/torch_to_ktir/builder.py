"""Records device ops and host calls, each distinct one once."""

from collections.abc import Hashable, Sequence
from math import isfinite, prod
from typing import TypeVar, cast

import numpy as np
from torch_mlir import ir

from ktir.compute import Access, Choice, Compute, plain_access
from ktir.dialect.aten import Call, Slot, leaves, substitute
from ktir.dialect.attention import Attention
from ktir.dialect.verifiers import MAX_LOOPS
from ktir.machine.formats import BF16, DL16, F16, F32, Format
from ktir.machine.options import Options
from ktir.opfuncs import IDENTITY, OPFUNCS, OpFunc
from ktir.passes.torch_to_ktir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from ktir.passes.torch_to_ktir.values import (
    Attending,
    Computed,
    DeviceValue,
    Host,
    HostWork,
    NoLowering,
    Origin,
    Ready,
    Repeat,
    Returned,
    Shape,
    Upload,
    Work,
)
from ktir.passes.torch_to_ktir.view import View, common_loops, flat
from ktir.target import Target

Known = TypeVar("Known")

NORMAL_RANGES = {F16: (2.0**-14, 65504.0), DL16: (2.0**-30, 2.0**32)}


def storage_shape(shape: Shape) -> Shape:
    """Returns a buffer's shape, with no dims of size 1, and no more dims than an op can walk."""
    sizes = tuple(size for size in shape if size != 1)
    return sizes if len(sizes) <= MAX_LOOPS else (prod(sizes[:-3]), *sizes[-3:])


class Builder:
    """The record of the work that one function needs, on the host and on the device.

    Nothing here builds IR. Asking twice for the same op gives the same value, and work that no
    result needs is dropped later, so a rule need not avoid either.
    """

    def __init__(self, options: Options, target: Target, location: ir.Location) -> None:
        self.options, self.target, self.origin = options, target, Origin("", location)
        self.unrounded: dict[DeviceValue, DeviceValue] = {}
        """For floats rounded to int8 or float8, the unrounded ones, which quantise the same."""
        self.ranges: dict[DeviceValue | Host | float, tuple[float, float]] = {}
        self.checks: list[Host] = []
        """Results that nothing reads, of host work that fails if an index is out of range."""
        self.steps: list[Work] = []
        """All the work recorded, in order."""
        self.hidden_macs = 0
        """Multiply-adds of the model whose results a constant mask throws away."""
        self.choices: dict[Computed, Choice] = {}
        """Sticks that a rule has settled, since it knows what will stay in LX."""
        self.heads: set[Slot] = set()
        """The results of the products that keep 8 bits under `quantize="int4"`."""
        self.expert_products: dict[DeviceValue, object] = {}
        """The operands of each product of experts, which a later one may take over."""
        self.open_loops: list[Repeat] = []
        self.hoists = True
        """Whether an op is made once, and before the open time loops if it depends on no trip."""
        self._known: dict[Hashable, object] = {}
        self._called: dict[Hashable, list[Host | None]] = {}
        ieee = options.numerics == "ieee"
        self._formats = {FLOAT16: F16 if ieee else DL16, BFLOAT16: BF16 if ieee else DL16}
        self._formats[BOOL] = self._formats[FLOAT16]

    def format_of(self, dtype: DType) -> Format:
        return self._formats.get(dtype, F32)

    # The host

    def literal(self, number: float, dtype: DType) -> Host:
        with np.errstate(over="ignore", invalid="ignore"):
            value = np.asarray(number).astype(dtype)
        return self._once((value.tobytes(), dtype), Host((), dtype, value))

    def call(
        self, call: Call, reason: str = "", draws: bool = False, ready: Ready | None = None
    ) -> Sequence[Host | None]:
        """Record host work on `Host` tensors. With a `reason` it is a graph break.

        One that `draws` random numbers is like no other, and is made anew on each call. The results
        are `ready` when the last operand is, by default.
        """
        args = repr(substitute(call.args, Host, id))  # in which 1 is not 1.0
        key = (call.name, args, *map(id, call.bodies))
        results = None if reason or draws else self._called.get(key)
        if results is None:
            operands = list(leaves(call.args, Host))
            latest = max((host.ready for host in operands), default=Ready.LOAD)
            if ready is None:
                ready = Ready.HOST if reason else max(latest, Ready.PREP) if draws else latest
            learned = any(host.learned for host in operands)
            work = HostWork(call, ready, self.origin, reason)
            results = self._called[key] = [
                Host(slot.shape, slot.dtype, None, ready, work, learned=learned) if slot else None
                for slot in call.results
            ]
            work.call = call._replace(results=results)
            self.steps.append(work)
        return results

    def aten(self, name: str, args: tuple[object, ...], shape: Shape, dtype: DType) -> Host:
        """Record a call with one result, of an ATen op or of one of ktir's own."""
        name = name if name.startswith("ktir.") else f"aten.{name}"
        call = Call(name, args, [Slot(shape, dtype)], self.origin.location)
        return self.result_of(call)

    def prepared(self, argument: Host, shape: Shape) -> Host:
        """Gives an input in a shape, for the host to rearrange before the first launch."""
        slot = Slot(shape, argument.dtype)
        call = Call("aten.reshape", (argument, shape), [slot], self.origin.location)
        (result,) = self.call(call, ready=Ready.PREP)
        assert result is not None
        return result

    def result_of(self, call: Call, reason: str = "") -> Host:
        """Records a call, and gives its one result."""
        (result,) = self.call(call, reason)
        assert result is not None
        return result

    # Copies between the host and the device

    def upload(
        self,
        host: Host,
        shape: Shape,
        format: Format | None = None,
        limit: int | None = None,
        is_table: bool = False,
    ) -> Upload:
        # An upload can take any shape, so the host need not reshape for it.
        while isinstance(host.source, HostWork) and host.source.call.name == "aten.reshape":
            if (inner := host.source.call.args[0]).ready != host.ready or inner.mutated:
                break
            host = inner
        format = format or self.format_of(host.dtype)
        fields = shape, format, host, limit, is_table
        return self._once(fields, Upload(*fields))

    def download(self, view: View, dtype: DType) -> Host:
        """Returns the host tensor that a view is downloaded to, after a copy if it needs one."""
        shape = view.shape
        if view.advances or view.buffer.loop:
            raise NoLowering("a time loop cannot stop for the host")
        if not view.is_row_major:
            view = self.dense(view.regroup(tuple(axis.size for axis in view.axes)))
        host = Host(shape, dtype, None, Ready.LATE, view.buffer)
        return self._once((view.buffer, shape, dtype), host)

    def scalar(self, number: float, format: Format) -> View:
        """Uploads a number for an op in this format, or in one of more range if it needs that."""
        if number and isfinite(number) and self._formats[FLOAT16] is F16:
            for narrow, wider in ((F16, DL16), (DL16, BF16)):
                low, high = NORMAL_RANGES[narrow]
                if format is narrow and not low <= abs(number) <= high:
                    format = wider
        return View.of(self.upload(self.literal(number, FLOAT32), (), format))

    # The device

    def compute(
        self,
        compute: Compute,
        operands: Sequence[DeviceValue],
        shape: Shape,
        format: Format,
        into: DeviceValue | None = None,
    ) -> DeviceValue:
        loop = self._loop_for(compute.accesses, [*operands, into]) if self.open_loops else None
        key = (compute, *operands, shape, format, into, loop)
        if 0 in compute.sizes or any(0 in operand.shape for operand in operands):
            raise NoLowering("an operand is empty")
        step = Computed(shape, format, compute, tuple(operands), into, self.origin, loop)
        if (known := self._once(key, step) if self.hoists else step) is step:
            self.steps.append(step)
        return known

    def attend(self, attention: Attention, views: Sequence[View], format: Format) -> list[Returned]:
        """Records a `ktir.attention` of views that have a dim for each of their loops in it.

        It gives the result, which has this format, and the logsumexp.
        """
        count, results = len(attention.sizes), attention.result_loops
        pairs = zip(views, attention.loops[:-1], strict=True)
        accesses = [view.along(loops, count).access() for view, loops in pairs]
        accesses.append(plain_access(results[0]))
        operands = [view.buffer for view in views]
        loop = self._loop_for(accesses, operands) if self.open_loops else None
        step = Attending(attention, operands, accesses, self.origin, loop)
        for position, (loops, own) in enumerate(zip(results, (format, F32), strict=True)):
            shape = tuple(attention.sizes[n] for n in loops)
            step.results.append(Returned(shape, own, step, position))
        if (known := self._once((attention, *operands, *accesses, loop), step)) is step:
            self.steps.append(step)
        return known.results

    def _loop_for(
        self, accesses: Sequence[Access], reads: Sequence[DeviceValue | None]
    ) -> Repeat | None:
        """Returns the time loop for a new op, which is the innermost on whose trip it depends."""
        depths = [len(value.loop.outer) for value in reads if value and value.loop]
        depths += (a.depth for access in accesses for s in access for a in s.advances)
        if not self.hoists:
            return self.open_loops[-1]
        return self.open_loops[max(depths)] if depths else None

    def apply(
        self,
        opfunc: OpFunc,
        views: Sequence[View],
        format: Format,
        reduced: Sequence[int] = (),
        constants: Sequence[float] = (),
    ) -> View:
        """Records an op with a loop for each dim of views that have one shape and single axes.

        Reduced dims stay, with size 1. A broadcast that every view shares stays a broadcast.
        """
        shape = views[0].shape
        loops = [dim for dim in range(len(shape)) if any(view.moves(dim) for view in views)]
        parallel = [n for n, dim in enumerate(loops) if dim not in reduced]
        compute = Compute(
            opfunc,
            tuple(shape[dim] for dim in loops),
            tuple(view.permute(loops).access() for view in views),
            plain_access(parallel),
            tuple(n for n, dim in enumerate(loops) if dim in reduced),
            constants=tuple(map(float, constants)),
        )
        stored = tuple(compute.sizes[loop] for loop in parallel)
        result = View.of(self.compute(compute, [view.buffer for view in views], stored, format))
        axes = {loops[loop]: axes for loop, axes in zip(parallel, result.dims, strict=True)}
        result = result._replace(dims=tuple(axes.get(dim, ()) for dim in range(len(shape))))
        return result.expand(tuple(1 if dim in reduced else n for dim, n in enumerate(shape)))

    def copy(self, source: View, target: View) -> DeviceValue:
        """Records a write of `source` through `target`, and returns the target's new buffer."""
        loops = common_loops([source, target])
        if loops is None:
            return self.copy(self.dense(source), target)
        sizes, buffer = flat(loops), target.buffer
        source, target = source.regroup(sizes), target.regroup(sizes)
        if len(sizes) > MAX_LOOPS:
            loop = sizes.index(min(sizes))
            for position in range(sizes[loop]):
                part, place = source.slice(loop, position, 1), target.slice(loop, position, 1)
                assert part is not None and place is not None
                buffer = self.copy(part, place._replace(buffer=buffer))
            return buffer
        compute = Compute(IDENTITY, sizes, (source.access(),), target.access())
        last = (buffer.compute, *buffer.operands) if isinstance(buffer, Computed) else None
        if last == (compute, source.buffer):
            return buffer  # Python's `x[i] += y` writes twice
        into = None if target.is_whole else buffer
        return self.compute(compute, [source.buffer], buffer.shape, buffer.format, into)

    def dense(self, view: View, stored: Shape | None = None) -> View:
        """Returns the same elements in row-major order, by a copy if need be.

        The buffer has the shape `stored`, which by default follows from the view's.
        """
        shape = view.shape
        stored = storage_shape(shape) if stored is None else stored
        if view.buffer.shape != stored or not view.is_row_major:
            target = View.of(DeviceValue(stored, view.buffer.format), shape)
            return target._replace(buffer=self.copy(view, target))
        return view

    def convert(self, view: View, format: Format) -> View:
        """Returns the same elements in another format.

        Where it can, it has the upload or the op that makes them use that format, and adds no op.
        """
        buffer = view.buffer
        if buffer.format is format:
            return view
        if isinstance(buffer, Upload) and buffer.host.ready <= Ready.PREP:
            return view._replace(buffer=self.upload(buffer.host, buffer.shape, format))
        if buffer.format.bits == format.bits and self.is_fresh(buffer):
            assert isinstance(buffer, Computed)
            buffer = self.compute(buffer.compute, buffer.operands, buffer.shape, format)
            return view._replace(buffer=buffer)
        names = {(16, 16): "identity", (16, 32): "dl16tofp32", (32, 16): "fp32todl16"}
        opfunc = OPFUNCS[names[buffer.format.bits, format.bits]]
        sizes = tuple(axis.size for axis in view.axes)
        if len(sizes) <= MAX_LOOPS:
            return self.apply(opfunc, [view.regroup(sizes)], format).regroup(view.shape)
        whole = self.dense(view)
        converted = self.apply(opfunc, [View.of(whole.buffer)], format)
        return whole._replace(buffer=converted.buffer)

    def is_fresh(self, buffer: DeviceValue) -> bool:
        """Tells whether the rule in progress made a buffer, and so may still choose its format."""
        return isinstance(buffer, Computed) and buffer.origin is self.origin and not buffer.into

    def _once(self, key: Hashable, value: Known) -> Known:
        return cast(Known, self._known.setdefault(key, value))
