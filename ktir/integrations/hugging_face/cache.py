"""What a model takes for its cache while one step is traced: layers over pools of fixed size."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import cache_utils as hf

from ktir.errors import UnsupportedError
from ktir.frontend.operators import paged_read, paged_write
from ktir.integrations.hugging_face.pages import Group, Tables
from ktir.integrations.hugging_face.storage import Storage, in_dtypes_of

State = dict[str, Tensor]
"""The tensors of a cache, by names such as `keys_3`, `cross_values_0` and `conv_2_0`."""

ROWS = ("keys_", "values_")
"""The pools that have a slot for each token."""
RECURRENT = ("conv_", "recurrent_")


def layer_of(name: str) -> int:
    """Gives the number of the layer that a tensor of the state belongs to."""
    return next(int(part) for part in name.split("_") if part.isdigit())


def read_rows(state: State, name: str, slots: Tensor) -> Tensor:
    rows: Tensor = paged_read(state[name], slots)
    return rows


def write_rows(state: State, name: str, slots: Tensor, rows: Tensor) -> None:
    # Recurrent states are too large to write on one core, so theirs have a waste slot each.
    state[name].copy_(paged_write(state[name], slots, rows, name.startswith(RECURRENT)))


def tables_by_layer(
    groups: Sequence[Group], tables: Sequence[Tables], recurs: bool = False
) -> dict[int, Tables]:
    pairs = zip(groups, tables, strict=True)
    return {n: own for group, own in pairs if group.recurs == recurs for n in group.layers}


@dataclass
class Window:
    """Where a step's tokens go."""

    state: State
    storage: Storage
    groups: Sequence[Group]
    tables: Sequence[Tables]
    start: Tensor | None
    """How many tokens came before. Without it, the model is told how many rows come before."""
    bucket: int
    """How many rows the mask covers."""
    is_real: Tensor
    """For each of the step's tokens, whether it is the user's, and not padding that ktir adds."""
    ends_with_step: bool
    """Whether attention gets the unused rows first, like the padding of a left-padded batch."""
    scans: list[list[nn.Module]] | None = None
    """A probe lists here the modules that are running, inmost first, at each recurrent update."""
    unwritten: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The recurrent states that were read from a pool, with the slots that they go back to."""

    def __post_init__(self) -> None:
        self.of_rows = tables_by_layer(self.groups, self.tables)
        self.of_states = tables_by_layer(self.groups, self.tables, recurs=True)

    @property
    def probing(self) -> bool:
        """Whether tensors that are missing from `state` are added to it."""
        return self.scans is not None

    def note_scan(self) -> None:
        if self.scans is not None:
            frames = (frame for frame, _ in walk_stack(sys._getframe()))
            callers = (x.f_locals.get("self") for x in frames if x.f_code.co_name == "forward")
            self.scans.append([x for x in callers if isinstance(x, nn.Module)])

    @property
    def length(self) -> int | Tensor:
        """A probe has no values, so it gives a number on which the model can branch."""
        if self.probing:
            return 0
        return self.bucket - len(self.is_real) if self.start is None else self.start

    @property
    def offset(self) -> Any:
        """Where attention finds the step's first row."""
        return self.bucket - len(self.is_real) if self.ends_with_step else self.length

    def finish(self) -> None:
        """Puts back the recurrent states that the model has changed in place."""
        while self.unwritten:
            name, (slots, value) = self.unwritten.popitem()
            write_rows(self.state, name, slots, value.unsqueeze(2))


class _Attention(hf.CacheLayerMixin):
    is_compileable = True

    def __init__(self, window: Window, number: int, is_sliding: bool = False) -> None:
        self._window, self._number, self.is_sliding = window, number, is_sliding
        self.keys = self.values = None
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        state, (reads, writes) = self._window.state, self._window.of_rows[self._number]

        def written(name: str, rows: Tensor) -> Tensor:
            if self._window.probing:
                state[name] = rows.new_zeros(rows.shape[1], 1, rows.shape[3])
            write_rows(state, name, writes, rows)
            return read_rows(state, name, reads)

        storage, given = self._window.storage, (key_states, value_states)
        rows = [written(*each) for each in storage.stored(self._number, *given).items()]
        self.keys, self.values = in_dtypes_of(given, storage.restored(self._number, rows))
        return self.keys, self.values

    def lazy_initialization(self, *_: object, **__: object) -> None:
        pass

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        width = self._window.of_rows[self._number].reads.shape[1]
        return width, self._window.bucket - width

    def get_seq_length(self) -> Any:
        return self._window.length

    def get_max_length(self) -> int:
        return self._window.bucket


class _Cross(_Attention):
    """The keys and values of the encoder's output."""

    def __init__(self, window: Window, number: int) -> None:
        super().__init__(window, number)
        self._names = f"cross_keys_{number}", f"cross_values_{number}"
        self.keys, self.values = map(window.state.get, self._names)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        for name, rows in zip(self._names, (key_states, value_states), strict=True):
            if self._window.probing:
                self._window.state[name] = torch.zeros_like(rows)
            self._window.state[name].copy_(rows)
        return key_states, value_states

    def get_seq_length(self) -> int:
        return 0


class _OnDemand(dict[int, Tensor | None]):
    """Reads a state when the model asks for it, so that the read is one of its layer's ops."""

    def __init__(self, read: Callable[[int], Tensor | None]) -> None:
        self._read = read

    def __missing__(self, number: int) -> Tensor | None:
        return self.setdefault(number, self._read(number))


class _Recurrent(hf.LinearAttentionLayer):
    """A sequence begins with a state of zeros, so its first step is like any other."""

    def __init__(self, window: Window, number: int, states: int) -> None:
        hf.LinearAttentionLayer.__init__(self, states)
        self._window, self._number, self._tables = window, number, window.of_states.get(number)
        self.conv_states = _OnDemand(lambda n: self._held(f"conv_{number}_{n}"))
        self.recurrent_states = _OnDemand(lambda n: self._held(f"recurrent_{number}_{n}"))
        for n in range(states):
            conv, recurrent = (window.state.get(f"{k}{number}_{n}") for k in RECURRENT)
            self.is_conv_states_initialized[n] = conv is not None
            self.is_recurrent_states_initialized[n] = recurrent is not None
            self.conv_kernel_size[n] = None if conv is None else conv.shape[-1]
            self.has_previous_state[n] = not window.probing

    def _held(self, name: str) -> Tensor | None:
        window = self._window
        if self._tables is None or name not in window.state:
            return window.state.get(name)
        value = read_rows(window.state, name, self._tables.reads).squeeze(2).clone()
        window.unwritten[name] = self._tables.writes, value
        return value

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, *_: object, **k: Any
    ) -> Tensor:
        self._window.note_scan()
        # A projection's bias would make padding count.
        real = torch.where(self._window.is_real, conv_states, 0)
        result = super().update_conv_state(real, state_idx, **k)
        if self._window.probing and (kept := self.conv_states[state_idx]) is not None:
            self._window.state[f"conv_{self._number}_{state_idx}"] = kept
        return result

    def update_recurrent_state(
        self, recurrent_states: Tensor | list[Tensor], state_idx: int = 0, **k: object
    ) -> Tensor:
        window, name = self._window, f"recurrent_{self._number}_{state_idx}"
        window.note_scan()
        if self._tables and isinstance(recurrent_states, Tensor):
            window.unwritten.pop(name, None)
            new = self.recurrent_states[state_idx] = recurrent_states.to(window.state[name].dtype)
            write_rows(window.state, name, self._tables.writes, new.unsqueeze(2))
            return new
        result = super().update_recurrent_state(recurrent_states, state_idx, **k)
        if window.probing:
            window.state[name] = result
        return result

    def get_seq_length(self) -> Any:
        return self._window.length


class _Hybrid(_Recurrent, _Attention):  # type: ignore[override]
    def __init__(self, window: Window, number: int, states: int, is_sliding: bool) -> None:
        _Attention.__init__(self, window, number, is_sliding)
        _Recurrent.__init__(self, window, number, states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        _Recurrent.lazy_initialization(self, *args, **kwargs)

    def get_max_length(self) -> int:
        return self._window.bucket


_ATTENDING = {"full_attention": False, "sliding_attention": True, "chunked_attention": True}
_RECURRING = ("conv", "linear_attention")
_HYBRID = {"hybrid": False, "hybrid_sliding": True}
ATTENDS = {*_ATTENDING, *_HYBRID}


def layer_kinds(config: PreTrainedConfig) -> list[tuple[str, int]]:
    """Each layer's kind, and how many recurrent states it has."""
    kinds, options = hf.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if unknown := sorted(set(kinds) - {*_ATTENDING, *_RECURRING, *_HYBRID, "dummy"}):
        known = ", ".join([*_ATTENDING, *_RECURRING, *_HYBRID])
        raise UnsupportedError(f"ktir knows no cache for {unknown[0]} layers, only for {known}")
    return [(k, each.get("number_of_states", 0)) for k, each in zip(kinds, options, strict=True)]


def windows_of(config: PreTrainedConfig) -> list[int | None]:
    """Gives, for each layer, the rows after which the model's own cache drops old ones."""
    _, options = hf.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    return [each.get("sliding_window") or None for each in options]


def attention_groups(config: PreTrainedConfig) -> tuple[Group, ...]:
    """Gives one group of the layers that see every token, and one of those that slide.

    A model makes one mask for all of its sliding layers, so they read as many rows as each other.
    """
    kinds, windows = layer_kinds(config), windows_of(config)
    attending = [n for n, (kind, _) in enumerate(kinds) if kind in ATTENDS]
    sliding = tuple(n for n in attending if windows[n] and not config.is_encoder_decoder)
    widest = max((windows[n] or 0 for n in sliding), default=None)
    groups = Group(tuple(n for n in attending if n not in sliding)), Group(sliding, widest)
    return tuple(group for group in groups if group.layers)


def cache_over(
    window: Window, kinds: list[tuple[str, int]], has_cross: bool | None = None
) -> hf.Cache:
    """`has_cross` is for an encoder-decoder: whether an earlier step has filled that part."""

    def layer(
        number: int, kind: str, states: int
    ) -> hf.CacheLayerMixin | hf.LinearAttentionLayer | hf.DummyLayer:
        if kind in _ATTENDING:
            return _Attention(window, number, _ATTENDING[kind])
        if kind in _HYBRID:
            return _Hybrid(window, number, states, _HYBRID[kind])
        return _Recurrent(window, number, states) if states else hf.DummyLayer()

    cache = hf.Cache(layers=[layer(number, *kind) for number, kind in enumerate(kinds)])
    if has_cross is not None:
        cross = hf.Cache([_Cross(window, n) for n in range(len(kinds))])
        cache = hf.EncoderDecoderCache(cache, cross)
        cache.is_updated = dict.fromkeys(cache.is_updated, has_cross)
    if window.ends_with_step:
        cache.get_query_offset = lambda layer_idx=0: window.offset  # type: ignore[method-assign]
    return cache
