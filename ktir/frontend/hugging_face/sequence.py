"""What `generate` and its caller hold for a cache that is on the card."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from torch import Tensor
from transformers import cache_utils as hf

from ktir.errors import UnsupportedError
from ktir.frontend.hugging_face.cache import State
from ktir.frontend.hugging_face.steps import Step


class CardCache(hf.Cache):
    """Pass it back to its generator to go on. Reading its `layers` copies them from the card."""

    is_compileable = False

    def __init__(self, read_back: Callable[[], None], recurs: bool) -> None:
        self.read_back, self.offloading, self._recurs = read_back, False, recurs
        self.state: State = {}
        self.key: Hashable = None
        """What decides the shapes of `state`, once it has any."""
        self.rows = 0
        self.order: Tensor | None = None
        """That of the beams, which the next step puts into effect."""
        self._padding = 0

    def advance(self, step: Step) -> None:
        self.rows, self.order = step.stop, None
        self._padding += step.real.start

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.rows - self._padding

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.order = beam_idx.long() if self.order is None else self.order[beam_idx]

    @property
    def is_croppable(self) -> bool:
        return not self._recurs

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is removed, and a positive one is kept."""
        rows = tokens_to_remove if tokens_to_remove > 0 else self.rows + tokens_to_remove
        if rows < self.rows and self._recurs:
            raise UnsupportedError("a recurrent state cannot be wound back")
        self.rows = max(min(int(rows), self.rows), 0)

    def reset(self) -> None:
        self.rows, self.order, self._padding = 0, None, 0
        for tensor in self.state.values():
            tensor.zero_()

    def activate_past_recording(self, **kwargs: Any) -> None:
        pass

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("a cache on the card cannot be copied, resized or written to")

    __reduce_ex__ = batch_repeat_interleave = batch_select_indices = update = _refuse  # type: ignore[assignment]

    @property
    def layers(self) -> list[Any]:  # type: ignore[override]
        """Those that attend."""
        return self._on_host("", slice(self._padding, self.rows)).layers

    @property
    def self_attention_cache(self) -> hf.Cache:
        return hf.Cache(self.layers)

    @property
    def cross_attention_cache(self) -> hf.Cache:
        return self._on_host("cross_", slice(None))

    def _on_host(self, prefix: str, rows: slice) -> hf.Cache:
        self.read_back()
        beams = slice(None) if self.order is None else self.order
        pairs = [
            (keys[beams, :, rows], self.state[name.replace("keys", "values")][beams, :, rows])
            for name, keys in self.state.items()
            if name.startswith(f"{prefix}keys_")
        ]
        return hf.DynamicCache(pairs)
