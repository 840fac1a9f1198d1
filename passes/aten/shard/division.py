"""How the cards divide one op, given how one of its tensors is divided."""

from math import prod
from typing import NamedTuple

from ktir.dialect.aten import Call, Slot
from ktir.machine.shards import Shard
from ktir.passes.aten.shard.labels import dims_of, labels_of, tensors_of
from ktir.passes.torch_to_ktir.dims import (
    Attention,
    AttentionGradient,
    Interleave,
    Lookup,
    Product,
    Reshape,
    Slice,
    Split,
)
from ktir.passes.torch_to_ktir.dtypes import DEVICE_FLOATS


class Division(NamedTuple):
    shards: list[Shard | None]
    """The shard of each of the op's tensors, operands first. None stands for the whole tensor."""
    is_partial: bool = False
    """Whether each card gives only a term of the results that have no shard."""


class Misfit(Exception):
    """A dim is not divided as the op needs, but the `better` shard would do."""

    def __init__(self, better: Shard) -> None:
        self.better = better


def is_reshape(call: Call) -> bool:
    if isinstance(dims_of(call), Slice):
        return len({each.shape for each in tensors_of(call)}) == 1
    return isinstance(dims_of(call), Reshape) and len(tensors_of(call)) == 2


def divide(call: Call, position: int, shard: Shard, cards: int) -> Division | None:
    """Returns the division in which the tensor at `position` has this shard, if the op has one.

    It raises `Misfit` if the op would allow a slightly different shard.
    """
    tensors = tensors_of(call)
    if any(0 in each.shape for each in call.results if each):
        return None
    if is_reshape(call):
        other = _reshaped(shard, tensors[position].shape, tensors[1 - position].shape)
        return other and Division([other, shard] if position else [shard, other])
    if pieces := pieces_of(call, shard.dim):
        return _cut(tensors, position, shard, pieces)
    if (labels := labels_of(call)) is None or (label := labels[position][shard.dim]) is None:
        return None
    shards: list[Shard | None] = []
    for tensor, own in zip(tensors, labels, strict=True):
        dim = own.index(label) if label in own else None
        shards.append(None if dim is None else shard._replace(dim=dim, size=tensor.shape[dim]))
    if any(each and each.size != shard.size for each in shards):
        # Cards that share a head would each have only a term of its gradient.
        may_share = isinstance(dims_of(call), Attention | Interleave)
        is_grouped = may_share or isinstance(dims_of(call), AttentionGradient)
        return _grouped(shards, shard, may_share) if is_grouped else None
    terms = [x for x, own in zip(tensors, shards, strict=True) if x in call.results and not own]
    if not isinstance(dims_of(call), Product) and any(x.dtype not in DEVICE_FLOATS for x in terms):
        return None
    is_partial = bool(terms)
    if is_partial and shard.parts < cards:
        return None  # cards with the same part would count its terms twice
    if is_partial and shard.blocks > 1 and isinstance(dims_of(call), Lookup):
        return None  # a card finds its rows by their offset
    return Division(shards, is_partial)


def scaled(shard: Shard, other: Shard) -> Shard | None:
    """Gives `other` the runs of `shard`, in proportion: 2 heads of 3 are 128 features of 192."""
    if other.size % other.blocks or shard.run * other.block % shard.block:
        return None
    return other._replace(parts=shard.parts).with_run(shard.run * other.block // shard.block)


def regrouped(shard: Shard, before: tuple[int, ...], after: tuple[int, ...]) -> Shard | None:
    """Finds the dim that a shard divides after a reshape, or returns None if there is none.

    [2, 512] in 4 parts along dim 1 becomes [2, 8, 64] in 4 parts along dim 1.
    """
    outer = prod(before[: shard.dim]) * shard.blocks
    dim = next((n for n in range(len(after)) if prod(after[: n + 1]) > outer), None)
    if dim is None or outer % prod(after[:dim]) or prod(after[: dim + 1]) % outer:
        return None
    return Shard(dim, after[dim], shard.parts, outer // prod(after[:dim]))


def _reshaped(shard: Shard, before: tuple[int, ...], after: tuple[int, ...]) -> Shard | None:
    """Returns the shard after a reshape, or raises `Misfit` if that would cut a head in two.

    A reshape into heads needs whole heads on each card, so the better shard shares or pads them.
    """
    if (groups := regrouped(shard, before, after)) is None:
        return None
    if result := scaled(shard, groups):
        return result
    if shard.parts % groups.block == 0:
        groups = groups._replace(parts=groups.block)
    if better := scaled(groups.with_run(-(-groups.block // groups.parts)), shard):
        raise Misfit(better)
    return None


def pieces_of(call: Call, dim: int) -> int | None:
    """Counts the equal pieces into which a split or a slice cuts a dim, if it cuts it so."""
    if not isinstance(dims_of(call), Split | Slice):
        return None
    whole, *pieces = (each.shape for each in tensors_of(call))
    length = pieces[0][dim]
    if length == whole[dim] or whole[dim] % length or len(set(pieces)) > 1:
        return None
    if isinstance(dims_of(call), Slice) and (call.args[4] != 1 or start_of(call) % length):
        return None
    return whole[dim] // length


def start_of(call: Call) -> int:
    """Returns the position at which a slice begins."""
    x, dim, start, *_ = call.args
    return int(slice(start, None).indices(x.shape[dim])[0])


def _cut(tensors: list[Slot], position: int, shard: Shard, pieces: int) -> Division | None:
    """Divides an op that cuts the divided dim into equal pieces.

    Each piece must be a block of the shard. So if one matrix holds the gate and up projections,
    each card has a part of both.
    """
    size = tensors[0].shape[shard.dim]
    if position:
        shard = shard._replace(size=size, blocks=shard.blocks * pieces)
    elif shard.blocks % pieces:
        if shard.block % pieces:
            return None
        raise Misfit(shard._replace(blocks=shard.blocks * pieces, pitch=0))
    piece = shard._replace(size=size // pieces, blocks=shard.blocks // pieces)
    return Division([shard, *[piece] * (len(tensors) - 1)])


def _grouped(shards: list[Shard | None], given: Shard, may_share: bool) -> Division | None:
    """Divides tensors whose numbers of heads differ, as in grouped-query attention.

    A card gets the key-value heads that its own heads read. With `may_share`, neighbouring cards
    may hold the same one.
    """
    divided = []
    for shard in shards:
        own = shard and scaled(given, shard)
        if shard and not own:
            is_shared = may_share and shard.blocks == 1 and shard.parts % shard.size == 0
            if given.is_padded or shard is shards[-1] or not is_shared:
                return None
            own = Shard(shard.dim, shard.size, shard.size)
        divided.append(own if own and own.parts > 1 else None)
    return Division(divided)
