"""The form in which a layer's keys and values lie in its pools: as they are, or in fp8.

An fp8 pool holds `rows / scale`, which saturates at 448. Its sticks have 128 elements, so a head
of 64 would leave half of each one empty. Such keys and values lie side by side in a single pool.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ktir.errors import Error
from ktir.frontend.quantised.compressed import layers_with_cache_scales
from ktir.layout import round_up
from ktir.machine.formats import FP8

Pair = tuple[Tensor, Tensor]
"""A layer's keys and its values, each of `[batch, heads, rows, width]`."""

_FLOAT8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FLOAT8).max


def require_cache_dtype(cache_dtype: object) -> None:
    if cache_dtype is not None and not (isinstance(cache_dtype, str) and cache_dtype == "fp8"):
        raise Error(f"cache_dtype must be None or 'fp8', but is {cache_dtype!r}")


def pools_of(state: Mapping[str, Tensor], layer: int) -> list[str]:
    """Gives the names of a layer's pools: two, one for both keys and values, or none."""
    names = f"keys_{layer}", f"values_{layer}", f"keys_values_{layer}"
    return [name for name in names if name in state]


class Storage:
    """Turns a model's keys and values into the rows of its pools, and back."""

    def __init__(self, model: nn.Module, cache_dtype: str | None) -> None:
        require_cache_dtype(cache_dtype)
        self._model, self.is_narrow = model, cache_dtype is not None
        self._scaled = layers_with_cache_scales(model) if self.is_narrow else {}

    def stored(self, layer: int, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        """Gives the rows for each of a layer's pools, by its name."""
        rows = {f"keys_{layer}": keys, f"values_{layer}": values}
        if not self.is_narrow:
            return rows
        for name, scale in zip(rows, self._scales(layer), strict=False):
            rows[name] = rows[name] / scale
        width = keys.shape[-1]
        saves_sticks = round_up(2 * width, FP8.lanes) < 2 * round_up(width, FP8.lanes)
        if saves_sticks and keys.shape == values.shape:
            rows = {f"keys_values_{layer}": torch.cat([*rows.values()], -1)}
        return {name: x.clamp(-_LARGEST, _LARGEST).to(_FLOAT8) for name, x in rows.items()}

    def restored(self, layer: int, rows: Sequence[Tensor]) -> Pair:
        """Gives the keys and values that rows of a layer's pools stand for."""
        if self.is_narrow:
            rows = [x.to(cast(torch.dtype, self._model.dtype)) for x in rows]
        keys, values = rows if len(rows) == 2 else rows[0].chunk(2, -1)
        if scales := self._scales(layer):
            return keys * scales[0].to(keys.dtype), values * scales[1].to(values.dtype)
        return keys, values

    def _scales(self, layer: int) -> Sequence[Tensor]:
        """Gives the checkpoint's scales for keys and for values, of `[1]` or `[heads, 1, 1]`."""
        if layer not in self._scaled:
            return ()
        attention = self._model.get_submodule(self._scaled[layer])
        return cast(Tensor, attention.k_scale), cast(Tensor, attention.v_scale)


def in_dtypes_of(given: Sequence[Tensor], pair: Pair) -> Pair:
    """Casts restored rows for a model that attends in another dtype than that of its weights."""
    return pair[0].to(given[0].dtype), pair[1].to(given[1].dtype)
