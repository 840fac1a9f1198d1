"""What a model takes for its cache while one step is traced: layers over tensors of fixed size."""

import sys
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import cache_utils as hf

from ktir.errors import UnsupportedError

State = dict[str, Tensor]
"""A sequence's tensors, by names such as `keys_3`, `cross_values_0` and `conv_2_0`."""

ROWS = ("keys_", "values_")
"""The tensors that have a row for each token, along dim 2."""
RECURRENT = ("conv_", "recurrent_")


@dataclass
class Window:
    """Where a step's tokens go."""

    state: State
    start: Tensor
    bucket: int
    """How many rows attention reads."""
    is_real: Tensor
    """For each of the step's tokens, whether it is the user's, and not padding that ktir adds."""
    ends_with_step: bool = False
    """Whether attention gets the unused rows first, like the padding of a left-padded batch."""
    scans: list[list[nn.Module]] | None = None
    """A probe lists here the modules that are running, inmost first, at each recurrent update."""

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
        return 0 if self.probing else self.start

    @property
    def offset(self) -> Any:
        """Where attention finds the step's first row."""
        return self.bucket - len(self.is_real) if self.ends_with_step else self.length


class _Attention(hf.CacheLayerMixin):
    """A sliding layer keeps every row too. Its mask hides the old ones."""

    is_compileable = True

    def __init__(self, window: Window, number: int, is_sliding: bool = False) -> None:
        self._window, self._number, self.is_sliding = window, number, is_sliding
        self.keys = self.values = None
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        window = self._window
        positions = torch.arange(key_states.shape[2], device=key_states.device) + window.start

        def written(name: str, rows: Tensor) -> Tensor:
            if window.probing:
                window.state[name] = rows.new_zeros(*rows.shape[:2], window.bucket, rows.shape[3])
            if len(window.is_real) > 1:  # a mask would not hide a NaN that padding left here
                rows = torch.where(window.is_real[:, None], rows, 0)
            used = window.state[name].index_copy_(2, positions, rows)[:, :, : window.bucket]
            if not window.ends_with_step:
                return used
            order = torch.arange(window.bucket, device=rows.device) + window.start - window.offset
            return used.index_select(2, order.clamp(min=0))

        self.keys = written(f"keys_{self._number}", key_states)
        self.values = written(f"values_{self._number}", value_states)
        return self.keys, self.values

    def lazy_initialization(self, *_: object, **__: object) -> None:
        pass

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._window.bucket, 0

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


class _Recurrent(hf.LinearAttentionLayer):
    """A sequence begins with a state of zeros, so its first step is like any other."""

    def __init__(self, window: Window, number: int, states: int) -> None:
        hf.LinearAttentionLayer.__init__(self, states)
        self._window, self._number = window, number
        for n in range(states):
            conv, recurrent = (window.state.get(f"{k}_{number}_{n}") for k in ("conv", "recurrent"))
            self.conv_states[n], self.recurrent_states[n] = conv, recurrent
            self.is_conv_states_initialized[n] = conv is not None
            self.is_recurrent_states_initialized[n] = recurrent is not None
            self.conv_kernel_size[n] = None if conv is None else conv.shape[-1]
            self.has_previous_state[n] = not window.probing

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, *_: object, **k: Any
    ) -> Tensor:
        self._window.note_scan()
        # A projection's bias would make padding count.
        real = torch.where(self._window.is_real, conv_states, 0)
        result = super().update_conv_state(real, state_idx, **k)
        if (kept := self.conv_states[state_idx]) is not None:
            self._window.state[f"conv_{self._number}_{state_idx}"] = kept
        return result

    def update_recurrent_state(
        self, recurrent_states: Tensor | list[Tensor], state_idx: int = 0, **k: object
    ) -> Tensor:
        self._window.note_scan()
        result = super().update_recurrent_state(recurrent_states, state_idx, **k)
        self._window.state[f"recurrent_{self._number}_{state_idx}"] = result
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


def sliding_windows(config: PreTrainedConfig) -> list[int]:
    """Gives the numbers of rows after which layers of the model's own cache drop old ones."""
    _, options = hf.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    return sorted({each["sliding_window"] for each in options if each.get("sliding_window")})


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
