"""What `generate` and its caller hold for a cache that is on the card."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, NoReturn, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import cache_utils as hf

from ktir.errors import UnsupportedError
from ktir.frontend.tensors import source_of
from ktir.integrations.hugging_face.cache import ROWS, State
from ktir.integrations.hugging_face.steps import Step
from ktir.support.activity import unannounced
from ktir.support.host import HostTensor

ReadBack = Callable[[Iterable[HostTensor]], None]
Result = TypeVar("Result")
_COVERED = ContextVar[WeakSet["CardCache"]]("covered")
"""The caches that the running call of the user's would put back, or drop, if it failed."""


class Extent(NamedTuple):
    """How much of its state a sequence uses."""

    padding: int = 0
    """The rows before the first token."""
    rows: int = 0
    order: Tensor | None = None
    """That of the beams, which the next step puts into effect."""

    def after(self, step: Step) -> "Extent":
        return Extent(self.padding + step.real.start, step.stop)


class CardCache(hf.Cache):
    """Pass it back to its generator to go on. Reading its `layers` copies them from the card.

    The rows after those in use are always zeros, since a mask would not hide a NaN in them.
    """

    is_compileable = False

    def __init__(self, read_back: ReadBack, recurs: bool, layers: int) -> None:
        self.read_back, self.offloading = read_back, False
        self._recurs, self._count = recurs, layers
        self.state: State = {}
        self.key: tuple[int, torch.Size | None] | None = None
        """The batch and the shape of the encoder's output, once `state` has tensors for those."""
        self.extent = Extent()
        self.has_gradient = False
        """Whether PyTorch's cache would have one."""
        self._lent: dict[str, Any] = {}
        """The copies of `state` that `layers` has given out since the cache last changed."""
        _COVERED.get(WeakSet()).add(self)

    def advance(self, extent: Extent) -> None:
        self.extent, self._lent = extent, {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.extent.rows - self.extent.padding

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.settle()
        order = self.extent.order
        self.advance(
            self.extent._replace(
                order=beam_idx.long().clone() if order is None else order[beam_idx]
            )
        )

    @property
    def is_croppable(self) -> bool:
        return not self._recurs

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is removed, and a positive one is kept."""
        end = self.extent.rows
        rows = max(int(tokens_to_remove if tokens_to_remove > 0 else end + tokens_to_remove), 0)
        if rows < end and self._recurs:
            raise UnsupportedError("a recurrent state cannot be wound back")

        def cut() -> None:
            self.settle()
            self._fetch()
            for name, tensor in self.state.items():
                if name.startswith(ROWS):
                    tensor[:, :, rows:end] = 0
            lent, length = self._lent, rows - self.extent.padding
            self.advance(self.extent._replace(rows=rows))
            self._lent = {n: x[:, :, :length] if n.startswith(ROWS) else x for n, x in lent.items()}

        if rows < end:
            atomically(cut, self)

    def reset(self) -> None:
        self._lent, self.has_gradient = {}, False
        atomically(lambda: self._restore(Extent(), {}), self)

    def activate_past_recording(self, **kwargs: object) -> None:
        pass

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError("a cache on the card cannot be copied, resized or added to")

    __reduce_ex__ = batch_repeat_interleave = batch_select_indices = update = _refuse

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
        if name not in self.state:
            raise UnsupportedError(
                "this layer keeps no keys and values, and its state is not shown"
            )
        if name not in self._lent:
            self._fetch()
            order = self.extent.order
            self._lent[name] = self._shown(name)[slice(None) if order is None else order].clone()
        return self._lent[name]

    def take(self, name: str, value: object) -> None:
        """Puts another tensor in place of one that was lent."""
        if not isinstance(value, Tensor) or value.shape != self.lend(name).shape:
            self._refuse()
        self._lent[name] = value

    def settle(self) -> None:
        """Carries over what the caller has written to the tensors that were lent."""
        order = self.extent.order
        beams = slice(None) if order is None else order
        changed = {n: x for n, x in self._lent.items() if not torch.equal(x, self._shown(n)[beams])}
        if changed and order is not None:
            raise UnsupportedError("a cache cannot be written to between a reordering and a step")
        for name, tensor in changed.items():
            if tensor.shape != self._shown(name).shape:
                self._refuse()
            self._shown(name).copy_(tensor.detach())

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that puts the cache back as it is now."""
        extent, lent, saved = self.extent, self._lent, State()
        if extent.rows:
            with unannounced():  # the copy is the simulator's safeguard, and no traffic of a card's
                self._fetch()
            saved = {name: self._shown(name).clone() for name in self.state}

        def restore() -> None:
            self._restore(extent, saved)
            self._lent = lent

        return restore

    def _fetch(self) -> None:
        """It leaves other sequences alone, since a failed call may have spoiled one of them."""
        self.read_back([source_of(each) for each in self.state.values()])

    def _restore(self, extent: Extent, saved: State) -> None:
        self.advance(extent)
        for name, tensor in self.state.items():
            tensor.zero_()
            if saved:
                self._shown(name).copy_(saved[name])

    def _shown(self, name: str) -> Tensor:
        tensor = self.state[name]
        return (
            tensor[:, :, self.extent.padding : self.extent.rows]
            if name.startswith(ROWS)
            else tensor
        )

    def _layers(self, prefix: str) -> tuple["_Layer", ...]:
        return tuple(
            _Layer(self, prefix, number) for number in range(self._count * bool(self.state))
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


def atomically(run: Callable[[], Result], cache: CardCache | None = None) -> Result:
    """Makes a call of the user's. If it fails anywhere, the cache that they gave is put back."""

    def covering() -> Result:
        covered = _COVERED.get(WeakSet())
        if cache is None or cache in covered:
            _COVERED.set(covered)
            return run()
        _COVERED.set(WeakSet([*covered, cache]))
        restore = cache.checkpoint()
        try:
            return run()
        except BaseException:
            restore()
            raise

    # No interrupt can leave a mark behind in a copy of the context.
    return copy_context().run(covering)
