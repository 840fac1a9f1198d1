"""Cards in processes of their own, which meet through `torch.distributed`."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.sim.links import SharedError

_PATIENCE = "KTIR_RANK_TIMEOUT"
_HEADER_BYTES = 512
_SENDS, _FAILED = b"sends ", b"failed: "


def rank_among(cards: int) -> int | None:
    """Gives this process's rank if there is one process for each card, and otherwise None.

    The script need not have set up a process group.
    """
    if not dist.is_available():
        return None
    if dist.is_initialized():
        is_real = dist.get_world_size() == cards and dist.get_backend() != "fake"
        return dist.get_rank() if is_real else None
    rank = os.environ.get("RANK", "")
    is_launched = os.environ.get("WORLD_SIZE") == str(cards) and "MASTER_ADDR" in os.environ
    return int(rank) if is_launched and rank in map(str, range(cards)) else None


class Ranks(NamedTuple):
    """A link over gloo. Ranks first tell each other what they send, or that they have failed."""

    cards: int
    card: int

    @property
    def own(self) -> list[int]:
        return [self.card]

    def gather(self, sent: Sequence[Array]) -> Sequence[Array]:
        array = np.ascontiguousarray(sent[0])
        headers = self._announce(_SENDS + f"{array.dtype}{list(array.shape)}".encode())
        for rank, header in sorted(enumerate(headers), key=lambda h: h[1].startswith(_SENDS)):
            if header != headers[self.card]:
                theirs = header.decode(errors="replace")
                ours = f", but rank {self.card} {headers[self.card].decode()}"
                raise SharedError(f"rank {rank} {theirs}{ours * header.startswith(_SENDS)}")
        received = self._exchange(array.reshape(-1).view(np.uint8)) if array.size else None
        every = [array] * self.cards if received is None else received
        return [each.view(array.dtype).reshape(sent[0].shape) for each in every]

    def abandon(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, SharedError):
            try:
                self._announce(_FAILED + str(error).encode(errors="replace"))
            except SharedError:
                return  # the others have gone, and the first error says more

    def _announce(self, text: bytes) -> list[bytes]:
        header = np.frombuffer(text[:_HEADER_BYTES].ljust(_HEADER_BYTES, b"\0"), np.uint8)
        return [each.tobytes().rstrip(b"\0") for each in self._exchange(header)]

    def _exchange(self, data: Array) -> list[Array]:
        own, timeout = torch.from_numpy(data.copy()), _timeout()
        every = [torch.empty_like(own) for _ in range(self.cards)]
        try:
            _group(self.cards, self.card).allgather([every], [own]).wait(timeout)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise SharedError(
                f"rank {self.card} has lost another rank, which has ended or has not come within "
                f"{timeout.total_seconds():g} s (${_PATIENCE}): {cause}"
            ) from None
        return [each.numpy() for each in every]


def _group(cards: int, card: int) -> Any:
    """The script's own group is connected already, and so notices at once that a rank has died."""
    if dist.is_initialized() and "gloo" in dist.get_backend_config():
        return dist.group.WORLD
    return _private_group(cards, card)


@cache
def _private_group(cards: int, card: int) -> "dist.ProcessGroupGloo":
    """Makes a group unknown to `torch.distributed`, so the script can still set up its own."""
    store, *_ = next(dist.rendezvous("env://", card, cards, timeout=_timeout()))  # type: ignore[attr-defined]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    own = dist.PrefixStore(f"ktir{attempt}", store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(own, card, cards, _timeout())


def _timeout() -> timedelta:
    text = os.environ.get(_PATIENCE, "").strip() or "120"
    try:
        if 0 < float(text) < inf:
            return timedelta(seconds=float(text))
    except (ValueError, OverflowError):
        pass
    raise Error(f"{_PATIENCE} must be a positive number of seconds, but is {text!r}")
