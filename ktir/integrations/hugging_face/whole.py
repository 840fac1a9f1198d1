"""A call as the user made it: at its exact size, over the cache that transformers would give it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils as hf
from transformers.modeling_outputs import BaseModelOutput

from ktir.errors import UnsupportedError
from ktir.integrations.hugging_face.cache import State, read_rows, tables_by_layer, write_rows
from ktir.integrations.hugging_face.media import Media
from ktir.integrations.hugging_face.pages import Tables
from ktir.integrations.hugging_face.steps import Keep, Stateful, kept
from ktir.integrations.hugging_face.storage import Pair, in_dtypes_of, pools_of

Update = Callable[..., Pair]


class Whole(Stateful):
    """A call of the model with no padding and no chunks.

    Padded steps are compared with it, and it runs in their place unless they are proven to agree.
    """

    def run(
        self,
        state: State,
        *,
        tokens: dict[str, Tensor],
        mask: Tensor | None,
        encoded: tuple[Tensor, Tensor | None] | None,
        media: dict[str, Any],
        tables: Sequence[Tables],
        frequencies: Sequence[Tensor],
        rows: int,
        count: int,
        keep: Keep,
        keeps_cache: bool,
    ) -> Tensor:
        """The `tables` read the `rows` of earlier tokens, and write the `count` new ones."""
        arguments: dict[str, object] = {self.prefix + name: each for name, each in tokens.items()}
        arguments |= {} if mask is None else {f"{self.prefix}attention_mask": mask}
        arguments |= Media(**media).arguments()
        if encoded is not None:
            arguments["encoder_outputs"] = BaseModelOutput(encoded[0])
            arguments |= {} if encoded[1] is None else {"attention_mask": encoded[1]}
        if picks := keep != 0 and "logits_to_keep" in self.takes:
            arguments["logits_to_keep"] = keep if isinstance(keep, int) else list(keep)
        if not keeps_cache:
            logits = self.logits(arguments, None, frequencies)
        else:
            cache = own = self._past(state, tables, rows)
            if encoded is not None:
                cross = _cross(state, len(own), encoded[0].shape[1] if rows else 0)
                cache = hf.EncoderDecoderCache(own, cross)
            logits = self.logits(arguments, cache, frequencies)
            for index, layer in enumerate(own.layers):
                if getattr(layer, "keys", None) is not None and not pools_of(state, index):
                    raise UnsupportedError(f"layer {index} caches keys that are not a token's")
            for name, tensor in state.items():
                if name.startswith(("conv_", "recurrent_")):
                    kind, number, n = name.split("_")
                    new = getattr(own.layers[int(number)], f"{kind}_states")[int(n)]
                    tensor.copy_(tensor if new is None else new)
        return logits if picks else kept(logits, keep)

    def _past(self, state: State, tables: Sequence[Tables], rows: int) -> hf.Cache:
        cache = hf.DynamicCache(config=self.hf_model.config)
        own = tables_by_layer(self.paging.groups, tables)
        layer: Any
        for number, layer in enumerate(cache.layers):
            for n in range(self.kinds[number][1] if rows else 0):
                for kind in "conv", "recurrent":
                    if (held := state.get(f"{kind}_{number}_{n}")) is not None:
                        getattr(layer, f"update_{kind}_state")(held, n)
                layer.cumulative_length_linear = torch.tensor(rows)
            if names := pools_of(state, number):
                reads, writes = own[number]
                if rows:
                    earlier = [read_rows(state, name, reads) for name in names]
                    layer.update(*self.storage.restored(number, earlier))
                layer.update = partial(self._keeping, layer.update, state, number, writes)
        return cache

    def _keeping(
        self,
        update: Update,
        state: State,
        layer: int,
        slots: Tensor,
        *args: Tensor,
        **kwargs: object,
    ) -> Pair:
        """The model attends to its new rows as the pools hold them, just as it does in a step."""
        if (count := args[0].shape[2]) != slots.shape[1]:
            raise UnsupportedError(f"layer {layer} caches {count} rows for {slots.shape[1]} tokens")
        stored = self.storage.stored(layer, *args[:2])
        for name, rows in stored.items():
            write_rows(state, name, slots, rows)
        held = self.storage.restored(layer, [*stored.values()])
        return in_dtypes_of(args, update(*held, *args[2:], **kwargs))


def _cross(state: State, layers: int, filled: int) -> hf.Cache:
    def keeping(
        update: Update, held: list[Tensor], *args: Tensor, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        for tensor, rows in zip(held, args[:2], strict=True):
            tensor.copy_(nn.functional.pad(rows, (0, 0, 0, tensor.shape[2] - rows.shape[2])))
        return update(*args, **kwargs)

    cache = hf.Cache([hf.DynamicLayer() for _ in range(layers)])
    layer: Any
    for number, layer in enumerate(cache.layers):
        if f"cross_keys_{number}" in state:
            pair = [state[f"cross_{kind}_{number}"] for kind in ("keys", "values")]
            if filled:
                layer.update(*(each[:, :, :filled] for each in pair))
            layer.update = partial(keeping, layer.update, pair)
    return cache
