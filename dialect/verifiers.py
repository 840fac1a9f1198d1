"""What each `ktir` op must satisfy on its own, at any stage."""

from dataclasses import replace
from math import prod

from torch_mlir import ir

from ktir.compute import Access, Compute, Sizes, loops_of, plain_access
from ktir.dialect.attention import read_attention
from ktir.dialect.attributes import (
    TensorInfo,
    host_info,
    integers,
    read_dci,
    read_fold,
    tensor_info,
)
from ktir.dialect.bindings import attribute_of, body, ops_in
from ktir.dialect.compute import operands_of, read_compute
from ktir.errors import Error
from ktir.machine.formats import DL16, F32, FORMATS, FP8, I32
from ktir.opfuncs import IDENTITY, MOMENTS, NORM_SCALE, Kind
from ktir.support.memo import memoized
from ktir.target import MAX_TRIPS

MAX_LOOPS = 6
"""SuperDSC has eight dim names for a pointwise op, and the emitter may need two of its own."""


def compute(op: ir.Operation) -> None:
    compute, (operands, into) = read_compute(op), operands_of(op)
    tensors = tuple(tensor_info(value.type) for value in (*operands, op.result))
    if into is not None and _stored(tensor_info(into.type)) != _stored(tensors[-1]):
        raise Error(f"writes into {into.type} but gives {op.result.type}")
    _verify_compute(compute, tensors, bool(into))
    if compute.opfunc is NORM_SCALE and not _holds_moments(operands[0]):
        raise Error(f"expects the result of {MOMENTS}, since a copy of that loses its second lane")
    if (fold := op.attributes.get("fold")) is not None:
        read_fold(fold, len(compute.sizes))


def _holds_moments(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and attribute_of(value.owner, "opfunc") == MOMENTS.name


def _stored(tensor: TensorInfo) -> TensorInfo:
    """Drops what is known of a tensor's padding, which a write may spoil."""
    return tensor._replace(layout=tensor.layout and replace(tensor.layout, padding=()))


@memoized
def _verify_compute(compute: Compute, tensors: tuple[TensorInfo, ...], into: bool) -> None:
    opfunc, sizes = compute.opfunc, compute.sizes
    if len(compute.inputs) != opfunc.arity:
        raise Error(f"expects {opfunc.arity} inputs for {opfunc}, but has {len(compute.inputs)}")
    limit = MAX_LOOPS + (opfunc.kind is Kind.CONTRACTION and opfunc.windowed)
    if len(sizes) > limit or min(sizes, default=1) < 1:
        raise Error(f"expects at most {limit} loops of positive size, but has {list(sizes)}")
    _verify_loops(compute)
    _verify_formats(compute, tensors)
    windows = {dim for dim, _, _ in compute.windows()}
    for position, (access, tensor) in enumerate(zip(compute.accesses, tensors, strict=True)):
        _verify_access(access, tensor, sizes, windows if position == 0 else set())
    result = tensors[-1]
    if (opfunc.kind is Kind.SHUFFLE) != (compute.source is not None):
        raise Error("expects a source fold on a shuffle, and on nothing else")
    written = prod(sizes[loop] for loop in compute.parallel)
    if not into and (written < prod(result.shape) or any(s.indirect for s in compute.result)):
        raise Error("writes only part of its result, so it needs a tensor to write into")
    if result.layout is None and opfunc is not IDENTITY:
        plain = plain_access(loops_of(compute.result))
        if into or compute.result != plain or compute.mask is not None:
            raise Error("has a result view, a destination or a mask before it has a layout")


def _verify_loops(compute: Compute) -> None:
    """Checks that an op's loops play the roles that its OpFunc allows."""
    opfunc, reduced = compute.opfunc, compute.reduced
    scatters = any(subscript.indirect for subscript in compute.result)
    written = {*loops_of(compute.result), *(loops_of(compute.index or ()) if scatters else ())}
    if opfunc.kind is Kind.SHUFFLE:  # its last loop may count the cores that get the same box
        written |= set(range(len(compute.sizes))[-1:])
    if sorted([*written, *reduced]) != list(range(len(compute.sizes))):
        raise Error("expects each loop to be either reduced or in the result's map")
    indirect = sum(subscript.indirect for access in compute.accesses for subscript in access)
    may_index = opfunc is IDENTITY or (opfunc.name == "fp8todl16" and not scatters)
    if indirect != (compute.index is not None) or (indirect and not may_index):
        raise Error(
            "expects one s0 with an index operand, and only on identity or a widening gather"
        )
    if compute.spread and not indirect:
        raise Error("is marked spread, but is neither a gather nor a scatter")
    if any(subscript.indirect for subscript in compute.index or ()):
        raise Error("cannot look its index operand up by itself")
    taps = len(list(compute.windows()))
    expected = taps + (opfunc.kind in (Kind.REDUCTION, Kind.CONTRACTION))
    if len(reduced) != expected or (opfunc.windowed and taps not in (1, 2)):
        raise Error(f"has {len(reduced)} reduced loops and {taps} windows, which {opfunc} cannot")
    if not all(set(reduced) <= set(loops_of(access)) for access in compute.inputs):
        raise Error("expects every input to vary along the reduced loops")
    if opfunc.kind is Kind.CONTRACTION:
        roles = compute.roles()
        if len(roles.n) > 1 or len(roles.m) > 2 + opfunc.windowed or len(roles.batch) > 2:
            found = f"{len(roles.batch)}, {len(roles.m)} and {len(roles.n)}"
            raise Error(f"expects at most 2 batch, 2 M and 1 N loops, but has {found}")
    read = {*loops_of(compute.inputs[0]), *loops_of(compute.index or ())}
    if opfunc.packings and opfunc.kind is Kind.CONTRACTION and not all(compute.roles()[1:]):
        raise Error(f"expects an M loop and an N loop for {opfunc}, even if their size is 1")
    if opfunc.packings and (packing := opfunc.packings[-1]):
        last = compute.result[-len(dict(packing.parts)) :]
        if len(last) < len(dict(packing.parts)) or not all(each.loops for each in last):
            raise Error(f"expects a loop in each dim that {opfunc} packs into a stick")
    elif opfunc.kind not in (Kind.POINTWISE, Kind.SHUFFLE):
        free = compute.roles().n if opfunc.kind is Kind.CONTRACTION else ()
        if len(read) + len(free) != len(compute.sizes):
            raise Error(f"cannot broadcast the first input of {opfunc}")


def _verify_formats(compute: Compute, tensors: tuple[TensorInfo, ...]) -> None:
    opfunc = compute.opfunc
    formats = [tensor.format for tensor in tensors]
    if compute.index is not None and formats.pop(-2) is not I32:
        raise Error(f"expects an index operand of i32, not {tensors[-2].format}")
    names = {format.superdsc for format in formats}
    if opfunc.packings:
        legal = all(
            format is packing.format if packing else format.bits == 16
            for format, packing in zip(formats, opfunc.packings, strict=True)
        ) and (opfunc.kind is not Kind.CONTRACTION or formats[-1] is DL16)
    elif any(format.is_narrow for format in formats):
        may_move = compute.index is None or formats[0] is FP8
        legal = len(names) == 1 and opfunc is IDENTITY and may_move
    elif opfunc.kind is Kind.CONVERSION:
        wide, narrow = formats[::-1] if opfunc.name == "dl16tofp32" else formats
        legal = wide is F32 and narrow.bits == 16
    elif opfunc.name == "fp32toint32":
        legal = formats == [F32, I32]
    elif I32 in formats:
        legal = len(names) == 1 and (opfunc is IDENTITY or opfunc.kind is Kind.RESTICKIFY)
    else:
        legal = len(names) == 1 and (opfunc.float32 or F32 not in formats)
    if not legal:
        raise Error(f"has no form of {opfunc} from {formats[:-1]} to {formats[-1]}")


def _verify_access(access: Access, tensor: TensorInfo, sizes: Sizes, windows: set[int]) -> None:
    if len(access) != len(tensor.shape):
        raise Error(
            f"has a map with {len(access)} results for a tensor of rank {len(tensor.shape)}"
        )
    if len(set(loops_of(access))) != len(loops_of(access)):
        raise Error("uses one loop in two dims of a tensor")
    for dim, subscript in enumerate(access):
        # Once a tensor has padding, an op may reach into it on purpose.
        limit = tensor.layout.extent(dim) if tensor.layout else tensor.shape[dim]
        if (last := subscript.last(sizes)) >= limit:
            raise Error(f"reaches position {last} of a dim of size {limit}")
        if dim not in windows and not subscript.nests(sizes):
            raise Error(f"has loops in dim {dim} whose steps do not nest")


def attention(op: ir.Operation) -> None:
    attention, accesses = read_attention(op)
    count, sizes = len(attention.loops) - 1, attention.sizes
    if (len(op.operands), len(accesses) - 1) != (count, count) or len(op.results) not in (1, 2):
        found = f"{len(op.operands)}, {len(accesses)} and {len(op.results)}"
        raise Error(f"expects {count} inputs, {count + 1} maps and 1 or 2 results, but has {found}")
    tensors = [tensor_info(value.type) for value in (*op.operands, *op.results)]
    if any(each.layout or each.format.is_narrow or each.format is I32 for each in tensors):
        raise Error("expects tensors of 16-bit or 32-bit floats, with no layout")
    for position in range(count):
        access, loops = accesses[position], attention.loops[position]
        if any(subscript.indirect for subscript in access) or not {*loops_of(access)} <= {*loops}:
            raise Error(f"expects input {position} to vary only along the loops {list(loops)}")
        _verify_access(access, tensors[position], sizes, set())
    for tensor, loops in zip(tensors[count:], attention.result_loops, strict=False):
        if (shape := [sizes[loop] for loop in loops]) != list(tensor.shape):
            raise Error(f"expects a result of shape {shape}, but has {list(tensor.shape)}")
    if accesses[-1] != plain_access(loops := attention.result_loops[0]):
        raise Error(f"expects the result's map to be the loops {list(loops)}")


def kernel(op: ir.Operation) -> None:
    _verify_body(op, [])
    if op.parent.name != "func.func":
        raise Error("must be directly inside a function")


def time_loop(op: ir.Operation) -> None:
    carried = [value.type for value in op.operands]
    _verify_body(op, carried)
    if not 1 <= (trips := attribute_of(op, "trips")) <= MAX_TRIPS:
        raise Error(f"expects from 1 to {MAX_TRIPS} trips, but has {trips}")
    if [value.type for value in op.results][: len(carried)] != carried:
        raise Error("expects to yield a value of the same type for each that it carries")


def _verify_body(op: ir.Operation, arguments: list[ir.Type]) -> None:
    if len(op.regions[0].blocks) != 1 or list(body(op).arguments.types) != arguments:
        raise Error(f"expects one block, with an argument for each of {len(arguments)} operands")
    *ops, end = ops_in(op) or [op]
    yielded = [value.type for value in end.operands] if end.name == "ktir.yield" else None
    if yielded != [value.type for value in op.results]:
        raise Error("expects to end by yielding a value of the type of each result")
    allowed = ("ktir.compute", "ktir.attention", "ktir.time_loop")
    if not ops or any(inner.name not in allowed for inner in ops):
        raise Error("expects to hold device ops and time loops, at least one, and nothing else")


def terminator(op: ir.Operation) -> None:
    if op.parent.name not in ("ktir.kernel", "ktir.time_loop"):
        raise Error("must end a kernel or a time loop")


def device_results(op: ir.Operation) -> None:
    for result in op.results:
        tensor_info(result.type)


def _same_count(host: ir.Value, device: ir.Value) -> None:
    counts = prod(host_info(host.type).shape), prod(tensor_info(device.type).shape)
    if counts[0] != counts[1]:
        raise Error(f"has {counts[0]} elements on the host but {counts[1]} on the device")


def upload(op: ir.Operation) -> None:
    _same_count(op.operands[0], op.result)


def download(op: ir.Operation) -> None:
    _same_count(op.result, op.operands[0])


def write_back(op: ir.Operation) -> None:
    if tensor_info(op.operands[0].type).shape != host_info(op.operands[1].type).shape:
        raise Error("expects the same shape on the device and on the host")
    _verify_rows(op)


def collective(op: ir.Operation) -> None:
    source, result = tensor_info(op.operands[0].type), tensor_info(op.result.type)
    gathers = op.name == "ktir.all_gather"
    if result.shape[gathers:] != source.shape or len(result.shape) < gathers:
        wanted = "a dim for the cards and then " * gathers + f"shape {list(source.shape)}"
        raise Error(f"expects a result with {wanted}, but has {list(result.shape)}")
    if source.format is not result.format or source.format.is_narrow or source.format is I32:
        raise Error(f"expects one format of floats, but has {source.format} and {result.format}")


def assign(op: ir.Operation) -> None:
    source, argument = op.operands
    if host_info(source.type) != host_info(argument.type):
        raise Error("expects two host tensors of one type")
    if not isinstance(argument, ir.BlockArgument):
        raise Error("expects to write to an argument")


def _verify_rows(op: ir.Operation) -> None:
    shape, dim = host_info(op.operands[1].type).shape, attribute_of(op, "dim")
    if not isinstance(op.operands[1], ir.BlockArgument):
        raise Error("expects to write to an argument")
    if dim is None and len(op.operands) == 2:
        return
    if type(dim) is not int or dim not in range(len(shape)):
        raise Error(f"expects a dim of a tensor of rank {len(shape)}, but has {dim}")
    if len(op.operands) == 3:
        if host_info(op.operands[2].type).dtype.kind not in "iu":
            raise Error("expects rows that are integers")
        return
    rows = integers(attribute_of(op, "range"), "range")
    if len(rows) != 2 or not 0 <= rows[0] < rows[1] <= shape[dim]:
        raise Error(f"expects a range within {shape[dim]} rows, but has {list(rows)}")


def buffer(op: ir.Operation) -> None:
    space, format = attribute_of(op, "space"), attribute_of(op, "format")
    if space not in ("ddr", "lx") or format not in FORMATS:
        raise Error(f"has an unknown space or format in '{space}', '{format}'")
    if attribute_of(op, "address") < 0 or attribute_of(op, "size") < 1:
        raise Error("expects an address that is not negative and a positive size")


def copy(op: ir.Operation) -> None:
    count = prod(host_info(op.opview.host.type).shape)
    _verify_nests(op.opview.pointer, op.attributes["dci"], count)
    if op.name == "ktir.copy_back":
        _verify_rows(op)


def exchange(op: ir.Operation) -> None:
    kind, count, cards = (attribute_of(op, name) for name in ("collective", "elements", "cards"))
    if kind not in ("all_reduce", "all_gather") or count < 1 or cards < 2:
        found = f"{kind} of {count} on {cards}"
        raise Error(f"expects all_reduce or all_gather of elements on cards, but has {found}")
    received = count * cards if kind == "all_gather" else count
    _verify_nests(op.operands[0], op.attributes["dci"], count)
    _verify_nests(op.operands[1], op.attributes["result_dci"], received)


def _verify_nests(pointer: ir.Value, dci: ir.Attribute, count: int) -> None:
    if isinstance(pointer, ir.BlockArgument) or pointer.owner.name != "ktir.buffer":
        raise Error("expects a pointer that comes straight from a ktir.buffer")
    for nest in read_dci(dci):
        steps = zip(nest.sizes, nest.host_strides, strict=True)
        last = nest.host_offset + sum((size - 1) * stride for size, stride in steps)
        if last >= count:
            raise Error(f"reaches element {last} of a host tensor of {count}")


def launch(op: ir.Operation) -> None:
    if not isinstance(op.attributes["callee"], ir.FlatSymbolRefAttr):
        raise Error("expects callee to name a function")
