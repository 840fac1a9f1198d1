"""Attention of a few queries to keys and values that are gathered, as from a paged cache.

Such attention takes as long as its gathers, provided that what they give stays in LX. The cores
share a gather only by its rows, and an op reads a tile in LX only if it reads all of it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from ktir.compute import Choice
from ktir.passes.graph.band_blocks import LANES
from ktir.passes.torch_to_ktir.loops import Trip, empty, repeat
from ktir.passes.torch_to_ktir.moves import pad
from ktir.passes.torch_to_ktir.primitives import matmul, reduce
from ktir.passes.torch_to_ktir.recompute import through
from ktir.passes.torch_to_ktir.rules.arithmetic import maximum
from ktir.passes.torch_to_ktir.scores import Scores
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Computed, DeviceValue
from ktir.passes.torch_to_ktir.view import Axis, View
from ktir.planning.folds.splits import largest_divisor

DEPTH = 2
"""How many of the ops that lead to keys and values are looked at: a gather, and a scale."""
LX_SHARE = 3
"""A trip's keys take one part in this many of LX. Their relayout and the values need the rest."""

Attend = Callable[[Scores], Tensor]


def gather_of(buffer: object) -> Computed | None:
    """Gives the op that makes a buffer, if it is a gather that the cores share."""
    return buffer if isinstance(buffer, Computed) and buffer.compute.spread else None


def _is_narrow_gather(buffer: DeviceValue) -> bool:
    """Whether a buffer's rows were fp8, and so hold nothing that is infinite or even large."""
    return (gather := gather_of(buffer)) is not None and gather.operands[0].format.is_narrow


def applies(a: Scores) -> bool:
    """Whether the keys are gathered, and outweigh the scores."""
    is_gathered = gather_of(_unscaled(a.key)[0].view.buffer) is not None
    return is_gathered and a.value.dtype.itemsize == 2 and a.key.view.distinct >= 2 * prod(a.shape)


def attend_in_lx(a: Scores, attend: Attend, choices: Mapping[Computed, Choice]) -> Tensor:
    """Gives attention's result, in a form that keeps the gathered rows in LX.

    `attend` is the plain form. `choices` has the sticks that are settled for the gathers.
    """
    (key, of_keys), (value, of_values) = _unscaled(a.key), _unscaled(a.value)
    query = a.query if of_keys is None else a.query * of_keys
    (key, before_keys), (value, before_values) = _whole_rows(key), _whole_rows(value)
    # Zeros in the queries meet whatever lies beside the keys.
    query = pad(query, [(before_keys, key.shape[-1] - before_keys - query.shape[-1])], 0)
    result = _by_sequences(replace(a, query=query, key=key, value=value), attend, choices)
    result = result.slice(-1, before_values, a.value.shape[-1])
    return result if of_values is None else result * of_values


def _unscaled(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Takes gathered rows apart from a factor for each head, which costs less elsewhere."""
    step = x.view.buffer
    if not isinstance(step, Computed) or step.compute.opfunc.name != "mul":
        return x, None
    operands = zip(step.operands, step.compute.inputs, strict=True)
    rows, scale = (x.with_view(through(x.view, *each)) for each in operands)
    if not _is_narrow_gather(rows.view.buffer) or scale.view.moves(-1) or scale.view.moves(-2):
        return x, None
    return rows, scale.compact()


def _whole_rows(x: Tensor) -> tuple[Tensor, int]:
    """Widens a view to the ends of its gather's rows, and tells how much that has put before it."""
    view, last = x.view, len(x.view.buffer.shape) - 1
    walks = [axis for axis in view.axes if axis.dim == last]
    is_part = walks == [*view.dims[-1]] == [Axis(x.shape[-1], last, 1)]
    if not is_part or not _is_narrow_gather(view.buffer):
        return x, 0
    dims = (*view.dims[:-1], View.of(view.buffer).dims[last])
    return x.with_view(view._replace(dims=dims, offsets=(*view.offsets[:-1], 0))), view.offsets[-1]


def _by_sequences(a: Scores, attend: Attend, choices: Mapping[Computed, Choice]) -> Tensor:
    """Attends in a time loop, each trip of which gathers the rows of a few sequences.

    The planner's own loops would end at the softmax, and send all the scores through LPDDR5.
    """
    pair, target, count = (a.key, a.value), a.query.builder.target, a.shape[0]
    if len(a.shape) < 3 or not all(map(_is_gathered_by_sequence, pair)):
        return attend(a)
    size = max(prod(x.view.buffer.shape) * x.view.buffer.format.bits // 8 for x in pair) // count
    fitting = target.lx_bytes * target.cores // (LX_SHARE * size)
    if not 0 < fitting < count:
        return attend(a)
    together = largest_divisor(count, fitting)
    if together * _runs(together, a) < target.cores:  # The cores' shares would not be whole sticks.
        return attend(a)
    a = replace(a, query=a.query * a.scale, scale=1)

    def body(trip: Trip, *results: Tensor) -> list[Tensor]:
        def own(x: Tensor) -> Tensor:
            return trip.slice(x.with_view(x.view), 0, together) if x.shape[0] > 1 else x

        key, value = (_gathered_on(trip, x, together, choices) for x in pair)
        changes = tuple(change.of(own) for change in a.changes)
        shape = (together, *a.shape[1:])
        part = replace(a, query=own(a.query), key=key, value=value, shape=shape, changes=changes)
        pairs = zip(results, _sums(part), strict=True)
        buffers = (x.builder.copy(x.view, own(whole).view) for whole, x in pairs)
        return [x.with_view(View.of(new, x.shape)) for x, new in zip(results, buffers, strict=True)]

    results = (empty(a.value.wide(), (*a.shape[:-1], n)) for n in (a.value.shape[-1], 1))
    sums, total = repeat(count // together, body, *results)
    return sums / (maximum(total, 1) if a.is_safe else total)


def _runs(sequences: int, a: Scores) -> int:
    """Gives into how many runs of whole sticks the cores can cut the keys of each sequence."""
    keys, most = a.shape[-1], max(a.query.builder.target.cores // sequences, 1)
    return 1 if keys % LANES else largest_divisor(keys // LANES, most)


def _sums(a: Scores) -> list[Tensor]:
    """Gives each query's weighted sum of the values, and the sum of its weights.

    A core holds one run of one sequence's rows. Cores that share a matmul's sum work at half their
    rate, so each run is a matrix of its own, and the runs' results are added afterwards.
    """
    (count, *heads, queries, keys), width = a.shape, a.value.shape[-1]
    runs = _runs(count, a)
    terms = a.terms(a.whole())[0].to(a.value.dtype).wide().movedim(0, -2)
    terms = terms.reshape((*heads, queries, count * keys)).dense()
    total = reduce("sum", terms.reshape((*heads, queries, count, keys)), [-1])
    terms = terms.reshape((*heads, queries, count * runs, keys // runs)).transpose(-3, -2)
    values = a.value.movedim(0, -3).reshape((*heads, count * runs, keys // runs, width))
    parts = matmul(terms, values).reshape((*heads, count, runs, queries, width))
    sums = reduce("sum", parts, [-3]).select(-3, 0)
    return [sums.movedim(-3, 0), total.movedim(-2, 0)]


def _is_gathered_by_sequence(x: Tensor) -> bool:
    """Whether the first dim of a view cuts the one list of its gather's indices into equal runs."""
    gather = gather_of(x.view.buffer)
    if gather is None or gather.loop or len(gather.operands[-1].shape) != 1:
        return False
    match x.view.dims[0], gather.compute.index:
        case (Axis(count, int(dim), step),), (index,) if index == gather.compute.result[dim]:
            return count * step == gather.shape[dim] == gather.operands[-1].shape[0]
    return False


def _gathered_on(trip: Trip, x: Tensor, count: int, choices: Mapping[Computed, Choice]) -> Tensor:
    """Gathers just the rows of a trip's `count` sequences."""
    gather, ((_, dim, step),) = gather_of(x.view.buffer), x.view.dims[0]
    assert gather is not None and dim is not None
    sizes = tuple(count * step if n == dim else size for n, size in enumerate(gather.shape))
    indices = trip.slice(x.with_view(View.of(gather.operands[-1])), 0, sizes[dim]).view
    compute = replace(gather.compute, sizes=sizes, index=indices.along([dim], len(sizes)).access())
    rows = x.builder.compute(compute, gather.operands, sizes, gather.format)
    if isinstance(rows, Computed) and gather in choices:
        x.builder.choices[rows] = choices[gather]
    return x.with_view(x.slice(0, 0, count).view._replace(buffer=rows))
