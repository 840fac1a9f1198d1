"""What `generate` and its caller hold for a cache that is on the card."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, NoReturn, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import cache_utils as hf

from ktir.errors import Error, UnsupportedError
from ktir.frontend.tensors import source_of
from ktir.integrations.hugging_face.cache import ROWS, State, layer_of
from ktir.integrations.hugging_face.lending import Lender, Loan
from ktir.integrations.hugging_face.pages import (
    BLANK,
    FIRST_SLOT,
    LONG_CHUNK,
    WASTE,
    Group,
    Tables,
)
from ktir.integrations.hugging_face.storage import Storage, pools_of
from ktir.support.activity import unannounced
from ktir.support.host import HostTensor

ReadBack = Callable[[Iterable[HostTensor]], None]
Result = TypeVar("Result")
_COVERED = ContextVar[WeakSet["CardCache"]]("covered")
"""The caches that the running call of the user's would put back, or drop, if it failed."""
_UNDOS = ContextVar[list[Callable[[], None]]]("undos")


class Home(NamedTuple):
    """What all the caches of a model have in common."""

    read_back: ReadBack
    lender: Lender
    device: torch.device
    groups: Sequence[Group]
    capacity: int
    layers: int
    recurs: bool
    storage: Storage

    def span(self, group: Group) -> int:
        """Gives a sequence's number of slots. A sliding layer uses its own round and round."""
        return min(self.capacity, group.width(LONG_CHUNK, self.capacity))

    def group_of(self, name: str) -> Group:
        return next(group for group in self.groups if layer_of(name) in group.layers)


class Extent(NamedTuple):
    """How much of its state a batch of sequences uses."""

    rows: int = 0
    furthest: int = 0
    """The most rows that it has had, which is more if it was cropped."""
    writers: Tensor | None = None
    """For each beam and each of its first rows, the beam that wrote that row, in its own slot."""
    order: Tensor | None = None
    """The new order of the beams, which the next step applies to the state that is not paged."""

    def after(self, count: int) -> "Extent":
        return Extent(self.rows + count, max(self.furthest, self.rows + count), self.writers)


class CardCache(hf.Cache):
    """Pass it back to its generator to go on. Reading its `layers` copies them from the card.

    Each sequence of the batch writes to a range of slots of its own. A beam that takes over from
    another reads that one's slots, so reordering moves no rows.
    """

    is_compileable = False

    def __init__(self, home: Home) -> None:
        self.home, self.offloading, self._loan = home, False, Loan()
        self.key: tuple[int, torch.Size | None] | None = None
        """The batch and the shape of the encoder's output, once `state` has tensors for those."""
        self.extent = Extent()
        self.has_gradient = False
        """Whether PyTorch's cache would have one."""
        self._lent: dict[str, Any] = {}
        """The copies of `state` that `layers` has given out since the cache last changed."""
        _COVERED.get(WeakSet()).add(self)

    @property
    def state(self) -> State:
        return self._loan.state

    def shapes_for(self, like: State, batch: int) -> State:
        """Gives the tensors of a batch, on `meta`, from those of any other."""
        shapes = State()
        for name, x in like.items():
            shape = (batch, *x.shape[1:])
            if name.startswith(ROWS):
                slots = FIRST_SLOT + batch * self.home.span(self.home.group_of(name))
                shape = (x.shape[0], slots, *x.shape[2:])
            shapes[name] = torch.empty(shape, dtype=x.dtype, device="meta")
        return shapes

    def borrow(self, like: State, key: tuple[int, torch.Size | None]) -> None:
        loan = self.home.lender.lend(self.shapes_for(like, key[0]), self.home.device)
        self._loan, self.key = loan, key

    def slots(self, group: Group, batch: int, stop: int) -> Tensor:
        """Gives the slot of each of the first rows, whether or not it is there."""
        span = self.home.span(group)
        return FIRST_SLOT + self._writers(batch, stop) * span + torch.arange(stop) % span

    def tables(self, group: Group, batch: int, count: int) -> Tables:
        """Gives those of a call that reads all the earlier rows first, and then writes its own."""
        rows = self.extent.rows
        reads, writes = self.slots(group, batch, rows + count).split([rows, count], 1)
        reads[:, : group.first_seen(rows)] = BLANK
        writes[:, : -self.home.span(group)] = WASTE
        return Tables(reads.contiguous(), writes.contiguous())

    def _writers(self, batch: int, stop: int) -> Tensor:
        writers = torch.arange(batch)[:, None].repeat(1, stop)
        if (known := self.extent.writers) is not None:
            writers[:, : known.shape[1]] = known[:, :stop]
        return writers

    def advance(self, extent: Extent) -> None:
        self.extent, self._lent = extent, {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.extent.rows

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.key is None or len(beam_idx) != self.key[0]:
            self.batch_select_indices(beam_idx)
            return
        self.settle()
        beams, extent = self._chosen(beam_idx), self.extent
        order = beams if extent.order is None else extent.order[beams]
        self.advance(
            extent._replace(writers=self._writers(len(beams), extent.rows)[beams], order=order)
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.key:
            self.settle()
            vars(self).update(vars(self._copy(self._chosen(indices))))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.key:
            self.batch_select_indices(torch.arange(self.key[0]).repeat_interleave(repeats))

    def __deepcopy__(self, memo: object) -> "CardCache":
        self.settle()
        return self._copy(self._chosen(slice(None))) if self.key else CardCache(self.home)

    def _chosen(self, indices: Tensor | slice) -> Tensor:
        assert self.key is not None
        try:
            chosen = torch.arange(self.key[0])[indices]
        except IndexError as error:
            raise Error(f"the cache has {self.key[0]} sequences: {error}") from None
        if chosen.ndim != 1 or not len(chosen):
            raise Error("a cache must keep a list of at least one sequence")
        return chosen

    def _copy(self, chosen: Tensor) -> "CardCache":
        """Gives a cache in which these sequences have rows of their own. It goes by the host."""
        assert self.key is not None
        (batch, encoded), (rows, furthest, _, order) = self.key, self.extent
        copy = CardCache(self.home)
        copy.borrow(self.state, (len(chosen), encoded and torch.Size([len(chosen), *encoded[1:]])))
        copy.extent, copy.has_gradient = Extent(rows, furthest), self.has_gradient
        self._fetch()
        for name, tensor in self.state.items():
            if name.startswith(ROWS):
                group = self.home.group_of(name)
                old, new = (
                    self.slots(group, batch, rows)[chosen],
                    copy.slots(group, len(chosen), rows),
                )
                held = slice(-self.home.span(group), None)
                copy.state[name][:, new[:, held]] = tensor[:, old[:, held]]
            else:
                copy.state[name].copy_(tensor[chosen if order is None else order[chosen]])
        return copy

    @property
    def is_croppable(self) -> bool:
        return not self.home.recurs

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is removed, and a positive one is kept."""
        end, furthest, writers, order = self.extent
        rows = max(int(tokens_to_remove if tokens_to_remove > 0 else end + tokens_to_remove), 0)
        if rows >= end:
            return
        if self.home.recurs:
            raise UnsupportedError("a recurrent state cannot be wound back")
        if rows and any(
            furthest - self.home.span(g) > g.first_seen(rows) for g in self.home.groups
        ):
            raise UnsupportedError(f"a sliding layer no longer has its window at token {rows}")
        self.settle()
        lent, writers = self._lent, None if writers is None else writers[:, :rows]
        self.advance(Extent(rows, furthest if rows else 0, writers, order))
        self._lent = {
            name: x[:, :, :rows] if name.startswith(ROWS) else x
            for name, x in lent.items()
            if not (name.startswith(ROWS) and self.home.group_of(name).first_seen(end))
        }

    def reset(self) -> None:
        vars(self).update(vars(CardCache(self.home)))

    def activate_past_recording(self, **kwargs: object) -> None:
        pass

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError("a cache on the card cannot be pickled, resized or added to")

    __reduce_ex__ = update = _refuse

    @property
    def layers(self) -> tuple[Any, ...]:  # type: ignore[override]
        """What is written to their keys and values reaches the card with the next call."""
        return self._layers("")

    @property
    def self_attention_cache(self) -> "CardCache":
        return self

    @property
    def cross_attention_cache(self) -> hf.Cache:
        return hf.Cache(self._layers("cross_"))  # type: ignore[arg-type]

    def lend(self, name: str) -> Any:
        if not (
            pools_of(self.state, layer_of(name)) if name.startswith(ROWS) else name in self.state
        ):
            raise UnsupportedError(
                "this layer keeps no keys and values, and its state is not shown"
            )
        if name not in self._lent:
            self._fetch()
            self._lent[name] = self._shown(name)
        return self._lent[name]

    def take(self, name: str, value: object) -> None:
        """Puts another tensor in place of one that was lent."""
        if not isinstance(value, Tensor) or value.shape != self.lend(name).shape:
            self._refuse()
        self._lent[name] = value

    def settle(self) -> None:
        """Carries over what the caller has written to the tensors that were lent."""
        changed = {n: x for n, x in self._lent.items() if not torch.equal(x, self._shown(n))}
        if any(x.shape != self._shown(name).shape for name, x in changed.items()):
            self._refuse()
        if changed and self.extent.writers is not None:  # Beams must not share what is written.
            vars(self).update(vars(self._copy(self._chosen(slice(None)))), _lent=self._lent)
        for name, x in changed.items():
            if name.startswith(ROWS):
                pair = (self._lent.get(n, old) for n, old in self._shown_rows(name).items())
                for pool, rows in self.home.storage.stored(layer_of(name), *pair).items():
                    self.state[pool][:, self._shown_slots(name)] = rows.detach().transpose(0, 1)
            else:
                self.state[name].copy_(x.detach())

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that puts the cache back as it is now."""
        fields, saved = dict(vars(self)), State()
        if self.extent.rows:
            with unannounced():  # the copy is the simulator's safeguard, and no traffic of a card's
                self._fetch()
            saved = {name: tensor.clone() for name, tensor in self.state.items()}

        def restore() -> None:
            vars(self).update(fields)
            for name, tensor in self.state.items():
                tensor.copy_(saved[name]) if saved else tensor.zero_()

        return restore

    def _fetch(self) -> None:
        """Reads back this cache alone, since a failed call may have spoiled another."""
        self.home.read_back([source_of(each) for each in self.state.values()])

    def _shown_slots(self, name: str) -> Tensor:
        """Gives those of the rows that PyTorch's own layer would still have."""
        assert self.key is not None
        group, rows = self.home.group_of(name), self.extent.rows
        return self.slots(group, self.key[0], rows)[:, group.first_seen(rows) :]

    def _shown_rows(self, name: str) -> State:
        """Gives both the keys and the values of the layer that a name belongs to."""
        layer, slots = layer_of(name), self._shown_slots(name)
        rows = [self.state[pool][:, slots].transpose(0, 1) for pool in pools_of(self.state, layer)]
        keys, values = self.home.storage.restored(layer, rows)
        return {f"keys_{layer}": keys, f"values_{layer}": values}

    def _shown(self, name: str) -> Tensor:
        if name.startswith(ROWS):
            return self._shown_rows(name)[name].detach().contiguous()
        tensor, order = self.state[name], self.extent.order
        return tensor.clone() if order is None else tensor[order]

    def _layers(self, prefix: str) -> tuple["_Layer", ...]:
        return tuple(
            _Layer(self, prefix, number) for number in range(self.home.layers * bool(self.state))
        )


class _Layer(hf.DynamicLayer):
    """One layer of a cache that is on the card. It holds nothing itself."""

    is_initialized = True

    def __init__(self, cache: CardCache, prefix: str, number: int) -> None:
        vars(self).update(_cache=cache, _name=f"{prefix}{{}}_{number}")

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values", "conv_states", "recurrent_states"):
            return self._cache.lend(self._name.format(name))
        raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        self._cache.take(self._name.format(name), value)


def undo_on_failure(undo: Callable[[], None]) -> None:
    """Has `atomically` take back a change that is not to a cache, if the running call fails."""
    _UNDOS.get([]).append(undo)


def atomically(run: Callable[[], Result], cache: CardCache | None = None) -> Result:
    """Makes a call of the user's. If it fails anywhere, the cache that they gave is put back."""

    def covering() -> Result:
        covered, undos, restores = _COVERED.get(WeakSet()), _UNDOS.get([]), []
        if cache is not None and cache not in covered:
            covered, restores = WeakSet([*covered, cache]), [cache.checkpoint()]
        _COVERED.set(covered)
        _UNDOS.set(undos)
        earlier = len(undos)
        try:
            return run()
        except BaseException:
            for undo in *restores, *reversed(undos[earlier:]):
                undo()
            raise

    # No interrupt can leave a mark behind in a copy of the context.
    return copy_context().run(covering)
