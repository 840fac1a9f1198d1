"""A probe for each reading of the back end that is unconfirmed, or that the interpreter picked.

Each runs one tiny bundle, and gives what it found beside what the reading predicts. Values are
mostly small integers, which every format holds exactly, so that a probe rests on one reading alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ktir.compute import Access, Compute, Subscript, plain_access
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import DL16, DL16_MAX, F32, FP8, I4, I8, I32, Array, Format
from ktir.machine.geometry import Geometry, geometry_of
from ktir.machine.ring import shuffle_between
from ktir.opfuncs import BY_PACKINGS, LEFT, OPFUNCS, RIGHT, Packing
from ktir.probe.bench import Bench, Op, Tensor
from ktir.superdsc.emit.formats import constant_bits
from ktir.superdsc.emit.model import ABSENT, Axis, Constant, Dim

ROW, BOTH = plain_access((0,)), plain_access((0, 1))
_PICKED = Subscript(indirect=True), Subscript.of(1)
_PRODUCT = plain_access((0, 2)), plain_access((2, 1))


class Finding(NamedTuple):
    found: ArrayLike
    expected: ArrayLike
    tolerance: float = 0
    """How far each value may be off, as a share of the expected one."""


class Probe(NamedTuple):
    reading: str
    run: Callable[[Bench], Finding]


PROBES: dict[str, Probe] = {}


def _probe(name: str, reading: str) -> Callable[[Callable[[Bench], Finding]], None]:
    """Registers a probe. For an unconfirmed reading, `name` is the one that reports give it."""
    return lambda run: PROBES.update({name: Probe(reading, run)})


def _integers(*shape: int, below: int = 4) -> Array:
    return np.random.default_rng(sum(shape)).integers(1 - below, below, shape).astype(np.float32)


def _dense(values: Array, format: Format = DL16, lx: int | None = None) -> Tensor:
    return Tensor(Layout.of(values.shape, format), values, lx)


def _blank(*shape: int, format: Format = DL16, lx: int | None = None) -> Tensor:
    return Tensor(Layout.of(shape, format), lx=lx)


def _sparse(rows: int, sticks: Array | None = None, format: Format = DL16) -> Tensor:
    """Gives a tensor with one value in each stick. With `sticks`, the host sees all their lanes."""
    layout = Layout.of((rows,), format, (0, UNIT))
    if sticks is None:
        return Tensor(layout)
    return Tensor(layout, sticks, seen_as=Layout.of((rows, format.lanes), format))


def _geometry(
    opfunc: str,
    sizes: tuple[int, ...],
    layouts: Sequence[Layout],
    maps: Sequence[Access],
    fold: Fold | None = None,
    **fields: Any,
) -> Geometry:
    compute = Compute(OPFUNCS[opfunc], sizes, tuple(maps[:-1]), maps[-1], **fields)
    return geometry_of(compute, tuple(layouts), fold or Fold())


def _op(
    opfunc: str,
    *tensors: Tensor,
    maps: Sequence[Access] = (),
    sizes: tuple[int, ...] = (),
    **fields: Any,
) -> Op:
    """Builds an op. By default it loops over its operand of highest rank, with plain accesses."""
    layouts = [each.layout for each in tensors]
    maps = maps or [plain_access(range(len(layout.shape))) for layout in layouts]
    sizes = sizes or max((layout.shape for layout in layouts), key=len)
    return Op.of(_geometry(opfunc, sizes, layouts, maps, **fields), tensors)


def _matmul(opfunc: str, left: Tensor, right: Tensor, fold: Fold | None = None) -> Op:
    (m, k), (_, n) = left.layout.shape, right.layout.shape
    tensors = left, right, _blank(m, n)
    return _op(opfunc, *tensors, maps=(*_PRODUCT, BOTH), sizes=(m, n, k), reduced=(2,), fold=fold)


def _results(bench: Bench, *ops: Op) -> Array:
    return bench.run(*ops, read=[op.tensors[-1] for op in ops])


def _renamed(op: Op, opfunc: str, **constants: float) -> Op:
    """Gives an op of the same form for an OpFunc that the compiler never emits."""
    listed = tuple(Constant(name, constant_bits(x, DL16)) for name, x in constants.items())
    return op._replace(sdsc=replace(op.sdsc, opfunc=opfunc, constants=listed))


def _gather(
    rows: Tensor, table: Tensor, result: Tensor, opfunc: str = "identity", **fields: Any
) -> Op:
    sizes = result.layout.shape
    return _op(opfunc, table, rows, result, maps=(_PICKED, BOTH), sizes=sizes, index=ROW, **fields)


def _scatter(rows: Tensor, source: Tensor, table: Tensor, **fields: Any) -> Op:
    return _op("identity", source, rows, table, maps=(BOTH, _PICKED), index=ROW, **fields)


def _there_and_back(bench: Bench, order: Array, rows: Tensor, *first: Op, **fields: Any) -> Finding:
    """Gathers a table's rows in some order, and scatters them in the same one."""
    x = _integers(len(order), 64, below=500)
    ops = (
        _gather(rows, _dense(x), _blank(*x.shape), **fields),
        _scatter(rows, _dense(x), _blank(*x.shape), **fields),
    )
    found = bench.run(*first, *ops, read=[op.tensors[-1] for op in ops])
    return Finding(found, [x[order], x[np.argsort(order)]])


def _permutation(count: int) -> Array:
    return np.random.default_rng(count).permutation(count)


def _packed(packing: Packing, shape: tuple[int, ...], values: Array | float = 0.0) -> Tensor:
    parts = packing.over(len(shape) - 1, len(shape) - 2)
    return Tensor(Layout.of(shape, packing.format, parts=parts), values)


def _quantise(values: Array, packing: Packing) -> Op:
    name, result = BY_PACKINGS[None, packing].name, _packed(packing, values.shape)
    return _op(name, _dense(values), result, constants=(1.0, 0.0))


@_probe("restickify-32-bit", "a restickify takes 32-bit data")
def _(bench: Bench) -> Finding:
    x = _integers(32, 32, below=2**23)
    transposed = Tensor(Layout.of(x.shape, F32, (1, 0)))
    return Finding(bench.run(_op("ReStickifyOpHBM", _dense(x, F32), transposed)), x)


@_probe("restickify-from-lx", "a restickify can read LX")
def _(bench: Bench) -> Finding:
    x = _integers(64, 64, below=500)
    held, transposed = _blank(64, 64, lx=0), Tensor(Layout.of(x.shape, DL16, (1, 0)))
    ops = _op("identity", _dense(x), held), _op("ReStickifyOpHBM", held, transposed)
    return Finding(bench.run(*ops), x)


@_probe("long-bundle", "a bundle can be compiled without unrolling its loops")
def _(bench: Bench) -> Finding:
    x = _integers(16, 64, below=500)
    op = _op("neg", _dense(x), _blank(16, 64), fold=Fold(time=((0, 16),)))
    return Finding(bench.run(op, rolled=True), -x)


@_probe("split-gather", "cores can share the indices of a gather or a scatter")
def _(bench: Bench) -> Finding:
    order = _permutation(64)
    return _there_and_back(bench, order, _dense(order, I32), spread=True, fold=Fold(((0, 2),)))


@_probe("fp8-gather", "a scatter and a gather can move fp8, and fp8todl16 can gather its input")
def _(bench: Bench) -> Finding:
    x, order = _integers(32, 128, below=16), _permutation(32)
    rows, table = _dense(order, I32), _packed(LEFT[FP8], x.shape, x)
    found = _results(
        bench,
        _scatter(rows, table, _packed(LEFT[FP8], x.shape)),
        _gather(rows, table, _packed(LEFT[FP8], x.shape)),
        _gather(rows, table, _blank(*x.shape), "fp8todl16"),
    )
    return Finding(found, [x[np.argsort(order)], x[order], x[order]])


@_probe("shuffle-broadcast", "a shuffle can send one tile to several cores")
def _(bench: Bench) -> Finding:
    """Two cores hold a row each, and four cores each want one of those rows."""
    x, halves, quarters = _integers(2, 64, below=500), Fold(((0, 2),)), Fold(((0, 2), (2, 2)))
    source, held, moved = _dense(x), _blank(2, 64, lx=0), _blank(2, 64, lx=128)
    twice, cube = Tensor(Layout.of((2, 64, 2), DL16, (2, 0, 1))), plain_access((0, 1, 2))
    first = _geometry("identity", x.shape, [held.layout] * 2, (BOTH, BOTH), halves)
    last = _geometry("identity", (2, 64, 2), (moved.layout, twice.layout), (BOTH, cube), quarters)
    before, after = first.result.ownership, last.first.ownership
    assert before is not None and after is not None
    shuffle = shuffle_between(held.layout, before, after)
    assert shuffle is not None
    ops = Op.of(first, (source, held)), Op.of(shuffle, (held, moved)), Op.of(last, (moved, twice))
    return Finding(bench.run(*ops), x.repeat(2))


@_probe("device-indices", "fp32toint32 makes indices that a gather or a scatter can use")
def _(bench: Bench) -> Finding:
    order, rows = _permutation(32), _blank(32, format=I32)
    return _there_and_back(bench, order, rows, _op("fp32toint32", _dense(order, F32), rows))


@_probe("float32-broadcast", "a float32 op can broadcast its first input along the stick")
def _(bench: Bench) -> Finding:
    column, x = _integers(4, 1, below=500), _integers(4, 32)
    op = _op("sub", _sparse(4, column, F32), _dense(x, F32), _blank(4, 32, format=F32))
    return Finding(bench.run(op), column - x)


@_probe("gelu-form", "gelufwd is the tanh form")
def _(bench: Bench) -> Finding:
    """Around -3, the form with erf is 7% to 16% away."""
    x = np.arange(-3.125, -2.875, 2**-8)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return Finding(bench.run(_op("gelufwd", _dense(x), _blank(64))), expected, 0.03)


@_probe("unused-opfunc", "maxpoolfwd and mish exist")
def _(bench: Bench) -> Finding:
    x = np.abs(_integers(4, 64)) + 1
    windows = (Subscript(((0, 2), (2, 1))), Subscript.of(1)), BOTH
    pool = _op("maxpoolfwd", _dense(x), _blank(2, 64), maps=windows, sizes=(2, 64, 2), reduced=(2,))
    found = _results(bench, _op("mish", _dense(x), _blank(4, 64)), pool)
    expected = x * np.tanh(np.log1p(np.exp(x))), np.maximum(x[::2], x[1::2])
    return Finding(found, np.concatenate(expected), 0.02)


@_probe("integer-formats", "int8 and int4 round to even, saturate, and are packed as fp8 is")
def _(bench: Bench) -> Finding:
    """The host packs the int8 weights. The device packs those in int4, whatever its nibbles.

    The left operand has ties, and values beyond either range. The weights are so small that DL16
    holds each sum exactly.
    """
    a, b = _integers(2, 128, below=12) / 2, _integers(128, 64, below=2)
    a[:, :2] = [[200, 0.75], [-0.75, -200]]
    left8, left4, right4 = _quantise(a, LEFT[I8]), _quantise(a, LEFT[I4]), _quantise(b, RIGHT[I4])
    products = (
        _matmul("batchmatmulint8", left8.tensors[-1], _packed(RIGHT[I8], b.shape, b)),
        _matmul("batchmatmulint4", left4.tensors[-1], right4.tensors[-1]),
    )
    found = bench.run(left8, left4, right4, *products, read=[x.tensors[-1] for x in products])
    return Finding(found, [np.rint(a).clip(-limit, limit - 1) @ b for limit in (128, 8)])


@_probe("nibble-order", "the first int4 of a byte is in its low bits")
def _(bench: Bench) -> Finding:
    x = _integers(4, 64, below=8)
    return Finding(bench.run(_quantise(x, RIGHT[I4])), x)


@_probe("narrow-batch", "a narrow matmul can have a batch dim")
def _(bench: Bench) -> Finding:
    a, b = _integers(2, 2, 128), _integers(2, 128, 64)
    tensors = _packed(LEFT[FP8], a.shape, a), _packed(RIGHT[FP8], b.shape, b), _blank(2, 2, 64)
    maps = [plain_access(loops) for loops in ((0, 1, 3), (0, 3, 2), (0, 1, 2))]
    op = _op("batchmatmulfp8", *tensors, maps=maps, sizes=(2, 2, 64, 128), reduced=(3,))
    return Finding(bench.run(op), a @ b)


@_probe("narrow-rate", "an 8-bit matmul is about twice as fast as a 16-bit one")
def _(bench: Bench) -> Finding:
    """One core multiplies so many rows that the matrix unit sets the time."""
    m, n, k = sizes = 1024, 256, 4096
    result, maps = Layout.of((m, n), DL16), (*_PRODUCT, BOTH)
    wide = Layout.of((m, k), DL16), Layout.of((k, n), DL16)
    narrow = _packed(LEFT[FP8], (m, k)).layout, _packed(RIGHT[FP8], (k, n)).layout
    slow, fast = (
        bench.time_us(_geometry(name, sizes, (*inputs, result), maps, reduced=(2,)))
        for name, inputs in (("batchmatmul", wide), ("batchmatmulfp8", narrow))
    )
    return Finding(fast / slow, 0.5, 0.25)


@_probe("sparse-lanes", "only lane 0 of a sparse stick is read")
def _(bench: Bench) -> Finding:
    x, sticks = _integers(4, 64), np.arange(256).reshape(4, 64)
    op = _op("add", _dense(x), _sparse(4, sticks), _blank(4, 64))
    return Finding(bench.run(op), x + sticks[:, :1])


@_probe("accumulator-unread", "a reduction does not read the output that it lists as an input")
def _(bench: Bench) -> Finding:
    x, total = _integers(4, 64), replace(_sparse(4), values=100.0)
    return Finding(bench.run(_op("sum", _dense(x), total, reduced=(1,))), x.sum(1))


@_probe("mean-factor", "mean is the sum times scaling_factor, whatever the count")
def _(bench: Bench) -> Finding:
    x = _integers(4, 64)
    op = _op("mean", _dense(x), _sparse(4), reduced=(1,), constants=(0.25,))
    return Finding(bench.run(op), x.sum(1) / 4)


@_probe("comparison-values", "a comparison gives 1 or 0")
def _(bench: Bench) -> Finding:
    a, b = _integers(2, 64)
    tests = {"equal": a == b, "notequal": a != b, "greaterequal": a >= b, "lesserequal": a <= b}
    tests |= {"greaterthan": a > b, "lesserthan": a < b}
    ops = (_op(name, _dense(a), _dense(b), _blank(64)) for name in tests)
    return Finding(_results(bench, *ops), [*tests.values()])


@_probe("exx2-lanes", "exx2 puts its scaled sums in lanes 0 and 1, where the layer norm finds them")
def _(bench: Bench) -> Finding:
    x, moments, scale = np.abs(_integers(4, 64)), _sparse(4, np.zeros(1)), _sparse(4)
    gain, bias = _integers(64), _integers(64)[::-1] + 32
    operands = _dense(x), moments, scale, _dense(gain), _dense(bias), _blank(4, 64)
    column = plain_access((1,))
    ops = (
        _op("exx2", _dense(x), moments, reduced=(1,), constants=(1 / 128, 0)),
        _op("layernormscale", moments, scale, constants=(0.5,)),
        _op("layernormnorm", *operands, maps=(BOTH, ROW, ROW, column, column, BOTH)),
    )
    lanes, scales, norm = np.split(_results(bench, *ops), [256, 260])
    mean, squares = x.sum(1, keepdims=True) / 128, (x * x).sum(1, keepdims=True) / 128
    inverse = (squares - mean * mean + 0.5) ** -0.5
    expected = mean, squares, inverse, (x - mean) * inverse * gain + bias
    found = lanes[::64], lanes[1::64], scales, norm
    return Finding(np.concatenate(found), np.concatenate(expected, axis=None), 0.02)


@_probe("topk-order", "top-k gives the largest first, and the lower index first among equals")
def _(bench: Bench) -> Finding:
    """The compiler has no top-k, so this is a maximum whose result gains a dim for the ranks."""
    x = _integers(8, 64)
    maps = BOTH, plain_access((1,))
    sdsc = _op("max", _dense(x), _blank(64), maps=maps, reduced=(0,)).sdsc
    source, result = sdsc.operands
    ranked = replace(
        sdsc,
        dims={"y": Dim(4), **sdsc.dims},
        slices=({"y": 0, **sdsc.slices[0]},),
        operands=(
            replace(source, axes=source.axes | {"y": Axis(ABSENT)}),
            replace(result, axes={"y": Axis(), **result.axes}),
        ),
    )
    op = Op(ranked, (_dense(x), _blank(4, 64)))
    found = bench.run(_renamed(op, "topkindex"))
    return Finding(found, np.argsort(-x, 0, kind="stable")[:4])


@_probe("dl16-subnormals", "DL16 has no subnormals: its least exponent is a normal one")
def _(bench: Bench) -> Finding:
    tiny, factor = np.full(64, 1.5 * 2**-31), np.full(64, 2.0**20)
    return Finding(bench.run(_op("mul", _dense(tiny), _dense(factor), _blank(64))), tiny * factor)


@_probe("dl16-ties", "a tie in DL16 rounds away from zero")
def _(bench: Bench) -> Finding:
    signs = np.resize([1.0, -1.0], 64)
    op = _op("add", _dense(1024 * signs), _dense(signs), _blank(64))
    return Finding(bench.run(op), 1026 * signs)


@_probe("dl16-saturation", "a product beyond DL16's range becomes its largest value")
def _(bench: Bench) -> Finding:
    x = np.resize([2.0**20, -(2.0**20)], 64)
    op = _op("mul", _dense(x), _dense(np.abs(x)), _blank(64))
    return Finding(bench.run(op), np.sign(x) * DL16_MAX)


@_probe("exp-saturation", "an exp beyond DL16's range becomes its largest value")
def _(bench: Bench) -> Finding:
    op = _op("exp", _dense(np.arange(24.0, 88.0)), _blank(64))
    return Finding(bench.run(op), np.full(64, DL16_MAX))


@_probe("float32-sums", "sums are kept in float32, across cores too, and rounded once")
def _(bench: Bench) -> Finding:
    """In 16 bits, the ones would be lost beside either of the large terms."""
    x, two_cores = np.ones((1, 128)), Fold(((2, 2),))
    x[0, [0, -1]] = 2**16, -(2**16)
    ones = np.ones((128, 64))
    ops = (
        _op("sum", _dense(x), _sparse(1), reduced=(1,)),
        _matmul("batchmatmul", _dense(x), _dense(ones)),
        _matmul("batchmatmul", _dense(x), _dense(ones), two_cores),
    )
    return Finding(_results(bench, *ops), np.full(129, 126))


@_probe("function-accuracy", "exp and the like are right to one bit, in their fast forms too")
def _(bench: Bench) -> Finding:
    x = np.arange(9, 73) / 8
    meanings = {"exp": np.exp(x), "log": np.log(x), "tanh": np.tanh(x), "rsqrt": x**-0.5}
    meanings |= {"sigmoid": 1 / (1 + np.exp(-x)), "reciprocal": 1 / x}
    fast = {f"fast{name}": meanings[name] for name in ("exp", "sigmoid")}
    ops = [_op(name, _dense(x), _blank(64)) for name in meanings]
    ops += [_renamed(_op("neg", _dense(x), _blank(64)), name) for name in fast]
    return Finding(_results(bench, *ops), [*(meanings | fast).values()], 2**-9)
