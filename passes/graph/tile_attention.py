from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import prod

from torch_mlir import ir

from ktir.dialect.attention import Band, read_attention
from ktir.dialect.attributes import HOST_DTYPES, read_plan
from ktir.dialect.bindings import users
from ktir.dialect.ops import AttentionOp, ComputeOp
from ktir.opfuncs import IDENTITY
from ktir.passes.framework.base import Pass
from ktir.passes.graph import blockwise, gathered, ragged_keys
from ktir.passes.graph.band_blocks import LANES
from ktir.passes.graph.row_sums import divided, product_pays, sums_by_product
from ktir.passes.graph.splicing import Reader, replace_ops
from ktir.passes.torch_to_ktir.dtypes import BOOL, FLOAT32
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import maximum
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.scores import WIDEN, Change, Scores
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Parameter
from ktir.passes.torch_to_ktir.view import View

LONG = 8 * LANES
"""Beyond so many keys, it pays to save a pass over them, or over their scores."""
_ENDS = "func.return", "ktir.download"


class TileAttention(Pass):
    """Spell out each `ktir.attention` as device ops, in blocks if its scores are too long for LX.

    Before:  ktir.attention(%q[h, i, d], %k[h, j, d], %v[h, j, e]) band(-inf, 0)
    After:   if it is short, a batchmatmul, a where3, a softmax and a batchmatmul;
             if it is long, time loops that take tiles of queries through the blocks of keys that
             the band leaves, and carry an online softmax;
             if a few queries meet gathered keys, a time loop that gathers for some sequences

    The host makes the band's mask, or the positions from which the device makes that of a block.
    """

    name = "ktir-tile-attention"
    accepts = ("graph",)

    def run(self, module: ir.Operation) -> None:
        replace_ops(module, AttentionOp, _spelled_out)


def _spelled_out(op: ir.Operation, reader: Reader) -> Sequence[Tensor]:
    """Picks the form for one `ktir.attention`, and gives its results in that form."""
    if len(op.results) == 1 and gathered.applies(paged := _read(op, reader, gathered.DEPTH)):
        made = ((gathered.gather_of(x), value.owner) for x, value in reader.values.items())
        plans = ((x, by.attributes) for x, by in made if x is not None)
        choices = {x: read_plan(stated["plan"]) for x, stated in plans if "plan" in stated}
        return [gathered.attend_in_lx(paged.with_offset(), lambda x: next(_at_once(x)), choices)]
    scores = _read(op, reader).with_offset()
    (*_, queries, keys), is_masked = scores.shape, scores.changes or scores.band != Band()
    if blockwise.pays(scores):
        results = iter(blockwise.blockwise(scores))
    elif keys % LANES and min(queries, keys) > LONG and not is_masked:
        results = ragged_keys.in_whole_sticks(scores)
    elif queries < LANES and keys > LONG:
        key, value = (_from_copy(x, op, reader) for x in (scores.key, scores.value))
        results = _at_once(replace(scores, key=key, value=value), ragged_keys.weighed)
    else:
        results = _at_once(scores)
    result, *logs = islice(results, len(op.results))
    return [result, *(x + scores.offset if scores.offset else x for x in logs)]


def _read(op: ir.Operation, reader: Reader, depth: int = 0) -> Scores:
    """Reads an op as `Scores`. The keys and values come with `depth` of the ops that make them."""
    attention, accesses = read_attention(op)
    buffers = (reader.buffer(x, depth * (n in (1, 2))) for n, x in enumerate(op.operands))
    views = (
        View.through(buffer, access, attention.sizes).permute(loops)
        for buffer, access, loops in zip(buffers, accesses, attention.loops, strict=False)
    )
    dtype, changes = HOST_DTYPES[attention.dtype], []
    query, key, value = (reader.tensor(view, dtype) for view in islice(views, 3))
    for step in attention.steps:
        dtype = FLOAT32 if step == WIDEN.step else dtype
        dtypes = [BOOL if step.tests and not n else dtype for n in range(step.operands)]
        operands = [reader.tensor(next(views), each) for each in dtypes]
        changes.append(Change(step.name, (*operands, *step.numbers)))
    shape, band = attention.sizes[:-2], attention.band
    if band.seen(*shape[-2:]).min() == shape[-1]:
        band = Band()
    return Scores(query, key, value, shape, attention.scale, band, (*changes,), attention.is_safe)


def _from_copy(x: Tensor, op: ir.Operation, reader: Reader) -> Tensor:
    """Reads keys or values from the copy that their function returns, such as a new cache.

    They would pass through LPDDR5 in any case, and so are written there once, and not twice.
    """
    buffer = x.view.buffer
    for user in users(reader.values[buffer]) if isinstance(buffer, Parameter) else ():
        copy = user.opview
        if not isinstance(copy, ComputeOp) or copy.compute.opfunc is not IDENTITY:
            continue
        is_kept = any(each.name in _ENDS for each in users(copy.result))
        if not is_kept or len(user.operands) > 1 or user.block != op.block:
            continue
        compute = copy.compute
        read = View.through(buffer, compute.inputs[0], compute.sizes)
        written = View.through(reader.buffer(copy.result), compute.result, compute.sizes)
        places = dict(zip(read.axes, written.axes, strict=True))
        is_same = read.is_whole and written.buffer.format is buffer.format
        if is_same and places.keys() == {axis for axis in x.view.axes if axis.dim is not None}:
            if op.is_before_in_block(user):
                user.move_before(op)
            dims = tuple(tuple(places.get(axis, axis) for axis in axes) for axes in x.view.dims)
            return x.with_view(written._replace(dims=dims))
    return x


def _at_once(a: Scores, weighed: Callable[[Tensor, Tensor], Tensor] = matmul) -> Iterator[Tensor]:
    """Gives the result, and then the logsumexp, which is not even built unless the op has it."""
    scores = a.whole()
    terms, total = a.terms(scores)
    if a.shape[-1] > a.value.shape[-1] and terms.dtype == a.value.dtype:
        divisor = total
        if product_pays(a, prod(a.shape[:-1])):
            divisor = sums_by_product(terms.wide())
            divisor = maximum(divisor, 1) if a.may_see_nothing else divisor
        # The result has shorter rows than the weights, so it is the cheaper one to divide.
        yield divided(weighed(terms.wide(), a.value), divisor)
    else:
        yield matmul((terms / total).to(a.value.dtype), a.value)
    yield reduce("max", scores, [-1]) + log(total.to(FLOAT32))
