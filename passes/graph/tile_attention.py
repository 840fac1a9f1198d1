from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import prod

from torch_mlir import ir

from ktir.dialect.attention import Band, read_attention
from ktir.dialect.attributes import HOST_DTYPES, read_plan
from ktir.dialect.ops import AttentionOp
from ktir.layout import round_up
from ktir.passes.framework.base import Pass
from ktir.passes.graph import blockwise, gathered
from ktir.passes.graph.band_blocks import LANES
from ktir.passes.graph.row_sums import divided, product_pays, sums_by_product
from ktir.passes.graph.splicing import Reader, replace_ops
from ktir.passes.torch_to_ktir.dtypes import BOOL, FLOAT32
from ktir.passes.torch_to_ktir.loops import empty
from ktir.passes.torch_to_ktir.moves import arange, box, pad, update
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.rules.arithmetic import maximum
from ktir.passes.torch_to_ktir.rules.transcendentals import log
from ktir.passes.torch_to_ktir.scores import WIDEN, Change, Scores
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.view import View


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
    if len(op.results) == 1 and gathered.applies(paged := _read(op, reader, gathered.DEPTH)):
        made = ((gathered.gather_of(x), value.owner) for x, value in reader.values.items())
        plans = ((x, by.attributes) for x, by in made if x is not None)
        choices = {x: read_plan(stated["plan"]) for x, stated in plans if "plan" in stated}
        return [gathered.attend_in_lx(paged.with_offset(), lambda x: next(_at_once(x)), choices)]
    scores = _read(op, reader).with_offset()
    (*_, queries, keys), is_masked = scores.shape, scores.changes or scores.band != Band()
    if blockwise.pays(scores):
        results = iter(blockwise.blockwise(scores))
    elif keys % LANES and min(queries, keys) > 8 * LANES and not is_masked:
        results = _in_whole_sticks(scores)
    else:
        results = _at_once(scores)
    result, *logs = islice(results, len(op.results))
    return [result, *(x + scores.offset if scores.offset else x for x in logs)]


def _read(op: ir.Operation, reader: Reader, depth: int = 0) -> Scores:
    """The keys and the values come with so many of the ops that lead to them."""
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


def _at_once(a: Scores) -> Iterator[Tensor]:
    """Gives the result, and then the logsumexp, which is not even built unless the op has it."""
    scores = a.whole()
    terms, total = a.terms(scores)
    if a.shape[-1] > a.value.shape[-1] and terms.dtype == a.value.dtype:
        divisor = total
        if product_pays(a, prod(a.shape[:-1])):
            divisor = sums_by_product(terms.wide())
            divisor = maximum(divisor, 1) if a.may_see_nothing else divisor
        yield divided(matmul(terms.wide(), a.value), divisor)  # whichever has the shorter rows
    else:
        yield matmul((terms / total).to(a.value.dtype), a.value)
    yield reduce("max", scores, [-1]) + log(total.to(FLOAT32))


def _in_whole_sticks(a: Scores) -> Iterator[Tensor]:
    """Copies of the first key fill the last stick, so that no pass need clear the scores' tail.

    They change no maximum, their values are zeros, and a product leaves them out of the total.
    """
    matrix, heads = [len(a.shape) - 2, len(a.shape) - 1], a.shape[:-2]
    key, value = a.key.compact(matrix), a.value.compact(matrix)
    *batch, keys, width = key.shape
    shape = (*batch, round_up(keys, LANES), width)
    key = update(empty(key, shape), box(shape, len(batch), range(keys)), key)
    key = update(key, box(shape, len(batch), range(keys, shape[-2])), key.slice(-2, 0, 1).dense())
    value, real = pad(value, [(0, shape[-2] - keys), (0, 0)], 0), arange(key, 0, shape[-2]) < keys
    key, value = (x.expand((*heads, *x.shape[-2:])) for x in (key, value))
    scores = (a := replace(a, key=key, shape=(*a.shape[:-1], shape[-2]))).whole()
    weights = a.terms(scores)[0].wide()
    total = matmul(weights, real.to(weights.dtype).unsqueeze(1))
    yield matmul(weights, value) / total
    yield reduce("max", scores, [-1]) + log(total.to(FLOAT32))
