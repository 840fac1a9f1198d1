"""The weights of a saved program: a file for each card's shards, and one for what is whole."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ktir.dialect.attributes import HostInfo
from ktir.dialect.interface import Argument
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.options import MAX_CARDS
from ktir.runtime.cards import own_card
from ktir.runtime.parts import OwnShard
from ktir.support.arrays import read_arrays, write_arrays
from ktir.support.host import ArrayTensor, HostTensor

WEIGHTS = "weights.safetensors"
ALL_SHARDS = [f"shards-{card}.safetensors" for card in range(MAX_CARDS)]


def write_weights(
    folder: Path, weights: Mapping[str, HostTensor], arguments: Sequence[Argument], cards: int
) -> None:
    shards = {a.name: a.shard for a in arguments if a.shard and a.name in weights}
    write_arrays(folder / WEIGHTS, {n: x.array() for n, x in weights.items() if n not in shards})
    for card in range(cards if shards else 0):
        own = {n: shard.take(weights[n].array(), card, cards) for n, shard in shards.items()}
        write_arrays(folder / ALL_SHARDS[card], own)


def read_weights(
    folder: Path, held: Sequence[Argument], cards: int, verify: Callable[[Iterable[str]], None]
) -> dict[str, HostTensor]:
    """A rank of `torch.distributed` opens only its own card's file, so it needs no other."""
    arrays = _read(folder / WEIGHTS, {a.name: a.info for a in held if not a.shard})
    weights: dict[str, HostTensor] = {n: ArrayTensor(x, private=True) for n, x in arrays.items()}
    if not (shards := {a.name: a.shard for a in held if a.shard}):
        return weights
    infos = {a.name: HostInfo(a.shard.local(a.info.shape), a.info.dtype) for a in held if a.shard}
    own = own_card(cards)
    verify(files := ALL_SHARDS[:cards] if own is None else [ALL_SHARDS[own]])
    parts = [_read(folder / name, infos) for name in files]
    for name, shard in shards.items():
        mine = [part.pop(name) for part in parts]
        tensor = ArrayTensor(shard.join(mine) if own is None else mine[0], private=True)
        weights[name] = tensor if own is None else OwnShard(tensor)
    return weights


def _read(path: Path, expected: dict[str, HostInfo]) -> dict[str, Array]:
    arrays = read_arrays(path)
    for name, info in expected.items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != info:
            raise Error(f"{path.name} has no {name} of {info.dtype}{list(info.shape)}")
    return arrays
