"""The ops that one card runs: its part of each of the model's, and the collectives between."""

from collections.abc import Sequence
from math import prod

from torch_mlir import ir

from ktir.dialect.aten import Call, Slot, leaves, substitute
from ktir.machine.shards import Shard
from ktir.passes.aten.shard.division import Division, is_reshape, pieces_of, start_of
from ktir.passes.aten.shard.grid import Axis, CallList
from ktir.passes.aten.shard.labels import dims_of
from ktir.passes.torch_to_ktir.dims import (
    Cast,
    Constant,
    Expand,
    Interleave,
    Lookup,
    Mean,
    Permutation,
    Product,
    Slice,
)
from ktir.passes.torch_to_ktir.dtypes import BOOL, DEVICE_FLOATS, INT64

Shape = tuple[int, ...]


def local(slot: Slot, shard: Shard | None) -> Slot:
    return Slot(shard.local(slot.shape) if shard else slot.shape, slot.dtype)


class CardFunction(CallList):
    """Builds the function that each card runs, from the model's ops and their divisions.

    Every card runs the same ops. Only the arguments differ, one of which is the card's `number`.
    """

    def __init__(self, axis: Axis, location: ir.Location) -> None:
        super().__init__(location)
        self._axis, self._cards, self.number = axis, axis.size, axis.number
        self._forms: dict[Slot, dict[Shard | None, Slot]] = {}
        """For each of the model's tensors, the parts of it that this card has so far."""
        self.clean: set[Slot] = set()
        """The card's tensors whose padding holds zeros. Any other's may hold anything."""

    def bind(self, slot: Slot, shard: Shard | None) -> Slot:
        self._forms[slot] = {shard: (own := local(slot, shard))}
        return own

    def part(self, slot: Slot, shard: Shard | None) -> Slot:
        """Returns this card's part of one of the model's tensors, or with no shard the whole.

        The part is cut from what the card holds if possible. Otherwise the tensor is gathered.
        """
        forms = self._forms.setdefault(slot, {None: slot})  # a literal is whole
        if shard not in forms:
            first, own = next(iter(forms.items()))
            if first and not (shard and is_finer(shard, first)):
                if None not in forms:
                    forms[None] = self._gather(own, first, slot)
                first, own = None, forms[None]
            if shard:
                forms[shard] = self._take(own, shard, first.parts if first else 1)
        return forms[shard]

    def add(self, call: Call, division: Division | None) -> None:
        """Appends this card's share of an op, and an all-reduce if that is a term of a sum."""
        self._location = call.location
        shards = iter(division.shards if division else ())
        args = substitute(call.args, Slot, lambda slot: self.part(slot, next(shards, None)))
        results = [slot and self.bind(slot, next(shards, None)) for slot in call.results]
        own = call._replace(args=args, results=results)
        if division and division.is_partial:
            for result, term in zip(call.results, self._terms(call, own, division), strict=True):
                if result and term and None in self._forms[result]:
                    total = self._op("ktir.all_reduce", term, self._axis, like=term)
                    self._forms[result] = {None: total}
        else:
            self._append(_resized(own, call, division) if division else own)
            is_move = is_reshape(call) or isinstance(dims_of(call), Permutation | Cast)
            if is_move and self.clean.issuperset(leaves(args, Slot)):
                self.clean.update(filter(None, results))

    def _terms(self, whole: Call, call: Call, division: Division) -> Sequence[Slot | None]:
        """Appends an op whose results are sums over the cards, and returns this card's terms."""
        dims, result, first = dims_of(call), call.results[0], division.shards[0]
        if result and first and isinstance(dims, Lookup):
            return [self._lookup(call, first, result)]
        if isinstance(dims, Product):
            self._product(call, dims, division)
            return call.results
        shards = iter(division.shards)

        def cleaned(x: Slot) -> Slot:
            is_padded = (shard := next(shards)) and shard.is_padded and x.dtype in DEVICE_FLOATS
            return self._without_padding(x, shard) if shard and is_padded else x

        self._append(call._replace(args=substitute(call.args, Slot, cleaned)))
        if result and isinstance(dims, Mean):
            share = prod(call.args[0].shape) / prod(whole.args[0].shape)
            return [self._op("mul.Scalar", result, share, like=result)]
        return call.results

    def _product(self, call: Call, dims: Product, division: Division) -> None:
        """Appends this card's term of a product, to which only the first card adds the bias.

        Padding along the summed dim may hold anything, so it is cleared first.
        """
        args = list(call.args)
        first = len(list(leaves(args[: dims.left], Slot)))
        for n, other in (0, 1), (1, 0):
            factor, shard = args[dims.left + n], division.shards[first + n]
            # Only floats can hold what a zero in the other factor does not cancel.
            cancels = factor.dtype not in DEVICE_FLOATS and args[dims.left + other] in self.clean
            if shard and shard.is_padded and factor not in self.clean and not cancels:
                args[dims.left + n] = self._without_padding(factor, shard)
        if (at := dims.bias) is not None and (bias := args[at]) is not None:
            is_later = self._op("ne.Scalar", self._scalar(), 0, like=Slot((), BOOL))
            args[at] = self._op("masked_fill.Scalar", bias, is_later, 0, like=bias)
        self._append(call._replace(args=tuple(args)))

    def _without_padding(self, x: Slot, shard: Shard) -> Slot:
        """Returns a card's part of a tensor with zeros in its padding."""
        places = self._op(
            "add.Tensor", run := self._count(shard.run), self.number, shard.run, like=run
        )
        is_padding = self._op("ge.Scalar", places, shard.block, like=Slot(run.shape, BOOL))
        blocks = shard.blocks, shard.run
        is_padding = self._op("expand", is_padding, blocks, False, like=Slot(blocks, BOOL))
        is_padding = self._reshape(is_padding, (shard.width, *[1] * len(x.shape[shard.dim + 1 :])))
        return self._op("masked_fill.Scalar", x, is_padding, 0, like=x)

    def _lookup(self, call: Call, rows: Shard, result: Slot) -> Slot:
        """Looks up the rows that this card holds, and gives zeros for those of other cards.

        An index that no card holds stays out of range, so that the call still fails.
        """
        table, ids, *_ = call.args
        test = Slot(ids.shape, BOOL)

        def outside(values: Slot, size: int) -> Slot:
            inside = self._op("clamp", values, 0, size - 1, like=ids)
            return self._op("ne.Tensor", inside, values, like=test)

        own = self._op("sub.Tensor", ids, self._scalar(), rows.width, like=ids)
        is_foreign = outside(own, rows.width)
        own = self._op("masked_fill.Scalar", own, is_foreign, 0, like=ids)
        wrong = self._op("clamp_min", ids, rows.width, like=ids)
        own = self._op("where.self", outside(ids, rows.size), wrong, own, like=ids)
        found = self._op("embedding", table, own, -1, False, False, like=result)
        is_foreign = self._reshape(is_foreign, (*ids.shape, 1))
        return self._op("masked_fill.Scalar", found, is_foreign, 0, like=result)

    def _gather(self, own: Slot, shard: Shard, whole: Slot) -> Slot:
        """Joins every card's part into the whole tensor, in its own order and without padding."""
        before, after = own.shape[: shard.dim], own.shape[shard.dim + 1 :]
        like = Slot((self._cards, *own.shape), own.dtype)
        every = self._op("ktir.all_gather", own, self._axis, like=like)
        every = self._slice(every, 0, shard.parts, step=self._cards // shard.parts)
        outer, run = (*before, shard.blocks), (shard.run, *after)
        every = self._reshape(every, (shard.parts, *outer, *run))
        order = (*range(1, len(outer) + 1), 0, *range(len(outer) + 1, len(every.shape)))
        like = Slot((*outer, shard.parts, *run), own.dtype)
        joined = self._op("permute", every, order, like=like)
        joined = self._reshape(joined, (*outer, shard.parts * shard.run, *after))
        return self._reshape(self._slice(joined, len(outer), shard.block), whole.shape)

    def _take(self, held: Slot, shard: Shard, parts: int) -> Slot:
        """Cuts this card's part out of `held`, which is one of `parts` larger parts, or whole."""
        if not shard.is_padded and self._is_uniform(held, shard.dim):
            return self._slice(held, shard.dim, shard.width)
        number, block = self.number, held.shape[shard.dim] // shard.blocks
        which = self._op("floor_divide.Scalar", number, self._cards // shard.parts, like=number)
        which = self._op("remainder.Scalar", which, shard.parts // parts, like=number)
        own = self._op("add.Tensor", run := self._count(shard.run), which, shard.run, like=run)
        own = self._op("clamp_max", own, block - 1, like=run)
        blocks = self._reshape(self._count(shard.blocks), (shard.blocks, 1))
        own = self._op(
            "add.Tensor", own, blocks, block, like=Slot((shard.blocks, shard.run), INT64)
        )
        own = self._reshape(own, (shard.width,))
        return self._op("index_select", held, shard.dim, own, like=local(held, shard))

    def _is_uniform(self, slot: Slot, dim: int) -> bool:
        """Whether a dim is only a broadcast, as that of a repeated key-value head is."""
        if slot.shape[dim] == 1:
            return True
        if (call := self._makers.get(slot)) is None:
            return False
        if isinstance(dims_of(call), Expand):
            source, at = call.args[0], dim - len(slot.shape)
            return -at > len(source.shape) or self._is_uniform(source, at % len(source.shape))
        if is_reshape(call) or isinstance(dims_of(call), Interleave):
            source = call.args[0]
            if not is_reshape(call):
                return len(source.shape) == len(slot.shape) and self._is_uniform(source, dim)
            return all(
                self._is_uniform(source, n) for n in _covering(slot.shape, dim, source.shape)
            )
        return isinstance(dims_of(call), Constant)

    def _scalar(self) -> Slot:
        return self._reshape(self.number, ())

    def _reshape(self, x: Slot, shape: Shape) -> Slot:
        return x if x.shape == shape else self._op("reshape", x, shape, like=Slot(shape, x.dtype))

    def _slice(self, x: Slot, dim: int, count: int, step: int = 1) -> Slot:
        if count == x.shape[dim]:
            return x
        like = Slot((*x.shape[:dim], count, *x.shape[dim + 1 :]), x.dtype)
        return self._op("slice.Tensor", x, dim, 0, count * step, step, like=like)


def is_finer(shard: Shard, held: Shard) -> bool:
    """Whether each card finds its part of `shard` within the part that it holds."""
    is_alike = shard._replace(parts=held.parts) == held and shard.parts % held.parts == 0
    return is_alike and not shard.is_padded and not held.is_padded


def _covering(shape: Sequence[int], dim: int, other: Sequence[int]) -> list[int]:
    """Lists the dims of `other`, a reshape of `shape`, along which a step in `dim` may move."""
    low, high = prod(shape[dim + 1 :]), prod(shape[dim:])
    is_inside = (low % prod(other[n:]) == 0 for n in range(len(other)))
    is_outside = (prod(other[n + 1 :]) % high == 0 for n in range(len(other)))
    return [n for n, apart in enumerate(zip(is_inside, is_outside, strict=True)) if not any(apart)]


def _resized(own: Call, call: Call, division: Division) -> Call:
    """Rewrites the sizes among the arguments of a card's call to suit the card's own tensors."""
    x, result, shard = own.args[0], own.results[0], division.shards[-1]
    assert result is not None
    if is_reshape(call) or isinstance(dims_of(call), Expand):
        name, flags = ("reshape", ()) if is_reshape(call) else ("expand", (False,))
        return own._replace(name=f"aten.{name}", args=(x, result.shape, *flags))
    if isinstance(dims_of(call), Interleave):
        dim = own.args[2]
        return own._replace(args=(x, result.shape[dim] // x.shape[dim], dim, None))
    if shard is None or not pieces_of(call, shard.dim):
        return own
    if not isinstance(dims_of(call), Slice):
        return own._replace(name="aten.split.Tensor", args=(x, shard.width, shard.dim))
    start = start_of(call) // shard.size * shard.width
    return own._replace(args=(x, shard.dim, start, start + shard.width, 1))
