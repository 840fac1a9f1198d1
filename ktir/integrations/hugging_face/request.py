"""Reads the arguments of a user's call, and checks them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ktir.errors import Error, UnsupportedError
from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.media import FEATURES, Media, dealt_out
from ktir.integrations.hugging_face.pages import SMALLEST_BUCKET
from ktir.integrations.hugging_face.rotary import Frequencies
from ktir.integrations.hugging_face.sequence import CardCache, undo_on_failure
from ktir.integrations.hugging_face.steps import Arguments, Decoder

MAIN = ("input_ids", "inputs_embeds")
TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = (*MAIN, "position_ids", *TYPES)
CACHES = ("cache", "past_key_values", "cache_params")

Encoded = tuple[Tensor, Tensor | None]
"""The output of an encoder, and its mask."""


@dataclass(frozen=True)
class Request:
    """The tokens of one call, in the form that steps take them."""

    tokens: dict[str, Tensor]
    mask: Tensor
    """The attention mask, which covers the earlier tokens too."""
    only_last: bool = True
    encoded: Encoded | None = None
    frequencies: Sequence[Tensor] = ()
    by_row: dict[str, Tensor] = field(default_factory=dict)
    """The token types that the model reads as it reads the mask, from the sequence's start."""
    own: Arguments = field(default_factory=dict)
    """The call as the user made it, in the form that a `Whole` takes."""

    def with_types_by_row(self) -> "Request":
        """Gives the other reading of its token types, in which they shape the mask."""
        rows = self.mask.shape[1]
        types = {name: x for name, x in self.own["tokens"].items() if name in TYPES}
        by_row = {
            name: nn.functional.pad(x, (0, rows - x.shape[1])).expand(self.mask.shape)
            for name, x in types.items()
        }
        tokens = {name: x for name, x in self.tokens.items() if name not in TYPES}
        return replace(self, tokens=tokens, by_row=by_row)


class Reader:
    """Turns the calls of one model into requests."""

    def __init__(self, decoder: Decoder, max_length: int, capacity: int) -> None:
        self._decoder, self._model = decoder, decoder.hf_model
        self._max_length, self._capacity = max_length, capacity
        self._frequencies = Frequencies(self._model)

    def read(
        self,
        given: dict[str, Any],
        cache: CardCache,
        has_cache: bool,
        encode: Callable[[dict[str, object]], BaseModelOutput],
    ) -> Request:
        """`given` has every argument but the cache. `encode` runs an encoder, if one is needed."""
        given, prefix, config = dict(given), self._decoder.prefix, self._model.config
        keep = given.pop("logits_to_keep", 0)
        keep = keep if isinstance(keep, int) else tuple(torch.as_tensor(keep).view(-1).tolist())
        config = config if prefix else config.get_text_config(decoder=True)
        keeps_cache = bool(given.pop("use_cache", getattr(config, "use_cache", True)) or has_cache)
        tokens = {name: given.pop(prefix + name) for name in _PER_TOKEN if prefix + name in given}
        mask, encoded = given.pop(f"{prefix}attention_mask", None), None
        refuse_others({"labels": given.get("labels")})
        if prefix:
            inputs = _taken(given, lambda _, x: isinstance(x, Tensor))
            states = (given.pop("encoder_outputs", None) or encode(inputs))[0]
            encoded = states, inputs.get("attention_mask")
        media = Media.of(_taken(given, self._is_media))
        refuse_others(given)
        request = self.request(tokens, mask, cache, keep == 1, encoded)
        if "input_ids" in tokens:
            request.tokens.update(dealt_out(self._model, tokens["input_ids"], media))
        own = {"media": media._asdict(), "keep": keep, "keeps_cache": keeps_cache}
        return replace(request, own=request.own | own)

    def _is_media(self, name: str, value: object) -> bool:
        if name == FEATURES:
            return isinstance(value, dict) and any(value.values())
        is_text_only = self._model.input_modalities in ("text", ("text",), ["text"])
        return isinstance(value, Tensor) and not is_text_only

    def request(
        self,
        tokens: dict[str, Tensor],
        mask: object,
        cache: CardCache,
        only_last: bool = True,
        encoded: Encoded | None = None,
    ) -> Request:
        """Gives a call a row for each sequence, and the positions that the model implies."""
        own = {"tokens": tokens, "mask": mask, "encoded": encoded, "keep": int(only_last)}
        own |= {"media": Media.of({})._asdict(), "keeps_cache": True}
        tokens, decoder = dict(tokens), self._decoder
        main = [tokens[name] for name in MAIN if name in tokens]
        if len(main) != 1 or main[0].ndim < 2 or 0 in main[0].shape:
            raise Error("expected either input_ids or inputs_embeds, as [batch, at least 1 token]")
        (batch, count), before = main[0].shape[:2], cache.get_seq_length()
        self.require_room(before + count)
        mask = torch.ones(batch, before + count) if mask is None else mask
        if not isinstance(mask, Tensor) or mask.shape != (batch, before + count):
            raise Error(f"the attention mask must be a tensor of shape {[batch, before + count]}")
        if cache.key and cache.key[0] != batch:
            raise Error(f"this cache belongs to a batch of {cache.key[0]}, not of {batch}")
        # A model that was not written for a cache of fixed size may count from another number.
        if decoder.takes_positions and (
            decoder.recurs or (self._model._can_compile_fullgraph and mask.all())
        ):
            tokens.setdefault("position_ids", torch.arange(before, before + count)[None])
        at = tokens.get("position_ids")
        if at is not None and at.ndim == 3:  # It has one for each axis of an image.
            tokens["position_ids"] = at.movedim(0, -1)
        for name, x in tokens.items():
            if x.ndim != 2 and (x.ndim != 3 or name not in ("inputs_embeds", "position_ids")):
                raise UnsupportedError("ids and positions must have two dims: batch and tokens")
            if name in TYPES and x.shape[1] == before + count:
                x = x[:, before:]
            if x.shape[0] not in (1, batch) or x.shape[1] not in (1, count):
                raise Error(f"{name} has the shape {list(x.shape)}, for tokens of {[batch, count]}")
            tokens[name] = x.expand(batch, count, *x.shape[2:])
        undo_on_failure(self._frequencies.checkpoint())
        frequencies = self._frequencies.up_to(before + count - 1 if at is None else int(at.max()))
        return Request(tokens, mask.bool(), only_last, self._padded(encoded), frequencies, own=own)

    def _padded(self, encoded: Encoded | None) -> Encoded | None:
        """Pads the encoder's output for a text to a bucket."""
        if encoded is None or self._model.main_input_name != "input_ids":
            return encoded
        (states, mask), length = encoded, encoded[0].shape[1]
        missing = max(bucket_for(length, SMALLEST_BUCKET, self._capacity) - length, 0)
        mask = torch.ones(states.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        return nn.functional.pad(states, (0, 0, 0, missing)), nn.functional.pad(mask, (0, missing))

    def require_room(self, length: int) -> None:
        if length > self._max_length:
            raise Error(
                f"the sequence has reached {length} tokens, but max_length is {self._max_length}; "
                "give compile_generator a larger one, or use a shorter prompt or fewer new tokens"
            )


def _taken(given: dict[str, Any], wanted: Callable[[str, object], bool]) -> dict[str, Any]:
    return {name: given.pop(name) for name, x in list(given.items()) if wanted(name, x)}


def refuse_others(given: dict[str, object]) -> None:
    for name, value in given.items():
        is_empty = isinstance(value, dict) and all(each is None for each in value.values())
        if value is not None and value is not False and not is_empty:
            raise UnsupportedError(f"a generator gives only logits for tokens, and takes no {name}")
