"""How the cards divide one op, given how one of its tensors is divided."""

from math import prod
from typing import NamedTuple

from ktir.dialect.aten import Call, Slot
from ktir.machine.shards import Shard
from ktir.passes.aten.shard.labels import dims_of, labels_of, tensors_of
from ktir.passes.torch_to_ktir.dims import Attention, Interleave, Lookup, Reshape, Slice, Split


class Division(NamedTuple):
    shards: list[Shard | None]
    """One for each of the op's tensors, operands first. None is the whole tensor."""
    is_partial: bool = False
    """Whether each card gives only a term of the result."""


class Misfit(Exception):
    """A dim does not divide as the op needs, but might with these `parts` or `blocks`."""

    def __init__(self, message: str, better: Shard | None = None) -> None:
        super().__init__(message)
        self.better = better


class Unsummable(Misfit):
    """The cards' terms would not add up. Unless the plan asks for that sum, a gather will do."""


def is_reshape(call: Call) -> bool:
    if isinstance(dims_of(call), Slice):
        return len({each.shape for each in tensors_of(call)}) == 1
    return isinstance(dims_of(call), Reshape) and len(tensors_of(call)) == 2


def divide(call: Call, position: int, shard: Shard, cards: int) -> Division | None:
    """The division in which the tensor at `position` has this shard, if the op allows one."""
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
        return _grouped(shards) if isinstance(dims_of(call), Attention | Interleave) else None
    is_partial = shards[-1] is None
    if is_partial and shard.parts < cards:
        raise Unsummable(f"its input has only {shard.parts} heads or other parts")
    if is_partial and shard.is_padded and not isinstance(dims_of(call), Lookup):
        raise Unsummable(f"it sums over {shard.size} features")
    if is_partial and shard.blocks > 1 and isinstance(dims_of(call), Lookup):
        return None  # a card finds its rows by their offset
    return Division(shards, is_partial)


def regrouped(shard: Shard, before: tuple[int, ...], after: tuple[int, ...]) -> Shard | None:
    """[2, 512] in 4 parts along dim 1 is [2, 8, 64] in 4 parts along dim 1."""
    outer = prod(before[: shard.dim]) * shard.blocks
    dim = next((n for n in range(len(after)) if prod(after[: n + 1]) > outer), None)
    if dim is None or outer % prod(after[:dim]) or prod(after[: dim + 1]) % outer:
        return None
    return Shard(dim, after[dim], shard.parts, outer // prod(after[:dim]))


def _reshaped(shard: Shard, before: tuple[int, ...], after: tuple[int, ...]) -> Shard | None:
    if (result := regrouped(shard, before, after)) is None:
        return None
    count = result.size // result.blocks
    if (result.size, result.blocks) == (shard.size, shard.blocks):
        return result
    if shard.is_padded and count >= shard.size:
        return None  # merged with other dims, which would leave padding in between
    if shard.is_padded or result.is_padded:
        shares = not shard.is_padded and shard.parts % count == 0
        better = shard._replace(parts=count) if shares else None
        raise Misfit(f"its {shard.size} features form {count} heads or other groups", better)
    return result


def pieces_of(call: Call, dim: int) -> int | None:
    """The number of equal pieces, if the op cuts a dim into those and gives some of them."""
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
    """Where a slice begins."""
    x, dim, start, *_ = call.args
    return int(slice(start, None).indices(x.shape[dim])[0])


def _cut(tensors: list[Slot], position: int, shard: Shard, pieces: int) -> Division | None:
    """Gate and up projections in one matrix are two blocks, so each card has a part of both."""
    size = tensors[0].shape[shard.dim]
    if position:
        shard = shard._replace(size=size, blocks=shard.blocks * pieces)
    elif shard.blocks % pieces:
        better = shard._replace(blocks=shard.blocks * pieces)
        if better.is_padded:
            return None
        raise Misfit(f"its features are cut into pieces of {size // pieces}", better)
    piece = shard._replace(size=size // pieces, blocks=shard.blocks // pieces)
    return None if shard.is_padded else Division([shard, *[piece] * (len(tensors) - 1)])


def _grouped(shards: list[Shard | None]) -> Division | None:
    """With fewer key-value heads than cards, a card has the one that its own heads read."""
    divided = []
    for shard in shards:
        if shard and shard.blocks == 1 and shard.parts % shard.size == 0 and shard != shards[-1]:
            shard = shard._replace(parts=shard.size)
        if shard and shard.is_padded:
            raise Misfit(f"it has {shard.size} heads")
        divided.append(shard if shard and shard.parts > 1 else None)
    return Division(divided)
