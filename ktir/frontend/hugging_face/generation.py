"""Hugging Face's `generate` over compiled programs: a copy of the model with another `forward`."""

import copy
import inspect
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from ktir.errors import Error, UnsupportedError
from ktir.frontend.calls import Call
from ktir.frontend.hugging_face.cache import ATTENDS, RECURRENT, State
from ktir.frontend.hugging_face.rotary import require_fixed_frequencies
from ktir.frontend.hugging_face.sequence import CardCache
from ktir.frontend.hugging_face.steps import (
    SHORT_CHUNK,
    Compile,
    Decoder,
    Step,
    bucket_for,
    next_step,
)

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_CACHES = ("cache", "past_key_values", "cache_params")


def generator_of(
    model: Any, max_length: int, compile: Compile, read_back: Callable[[], None]
) -> Any:
    engine, generator = Engine(model, max_length, compile, read_back), copy.copy(model)
    for name, value in vars(model).items():  # its hooks and its tables of modules
        if isinstance(value, dict | set):
            vars(generator)[name] = copy.copy(value)
    generator._forward_hooks.clear()  # which the programs hold already
    generator._forward_pre_hooks.clear()
    generator.generation_config = copy.deepcopy(model.generation_config)
    generator.generation_config.cache_implementation = None
    generator.forward = _in_place_of(model.forward, engine.forward)
    generator._prepare_cache_for_generation = engine.prepare_cache
    if model.config.is_encoder_decoder:
        encoder = nn.Module()
        encoder.forward = _in_place_of(model.get_encoder().forward, engine.encode)
        generator.get_encoder = lambda modality=None: encoder
    return generator


def _in_place_of(original: Callable[..., Any], run: Callable[[dict[str, Any]], Any]) -> Any:
    """`generate` reads a signature to see what to pass."""
    names = list(inspect.signature(original).parameters)

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        as_dict = given.pop("return_dict", None) is not False
        result = run({name: value for name, value in given.items() if value is not None})
        return result if as_dict else result.to_tuple()

    return call


class Engine:
    """Compiles each kind of step when it is first needed, and lends state to sequences."""

    def __init__(
        self, model: Any, max_length: int, compile: Compile, read_back: Callable[[], None]
    ) -> None:
        if not issubclass(type(model), GenerationMixin) or not model.can_generate():
            kind = type(model).__name__
            raise Error(f"expected a Hugging Face model that can generate, but got a {kind}")
        if type(max_length) is not int or max_length < 1:
            raise Error(f"max_length must be a positive whole number, but is {max_length!r}")
        if not model._supports_default_dynamic_cache():
            raise UnsupportedError(f"{type(model).__name__} has a cache of a kind of its own")
        if not _is_causal(model):
            raise UnsupportedError("a model that is not causal cannot take its prompt in chunks")
        require_fixed_frequencies(model, max_length)
        self.model: Any = model
        self.max_length, self.read_back, self.lock = max_length, read_back, threading.RLock()
        self._compile, self._decoder = compile, Decoder(model)
        self.recurs, self.takes_positions = self._decoder.recurs, self._decoder.takes_positions
        self._attends = any(kind in ATTENDS for kind, _ in self._decoder.kinds)
        self.capacity = (-(-max_length // SHORT_CHUNK) + self.recurs) * SHORT_CHUNK
        self._takes_chunks = True
        """Some models begin anew, whatever their state, if they are given several tokens."""
        self._decoders: dict[Hashable, Decoder] = {}
        self._spare = defaultdict[Hashable, list[State]](list)
        self._programs: dict[Hashable, Any] = {}

    def prepare_cache(self, config: Any, arguments: dict[str, Any], *_: Any, **__: Any) -> None:
        if config.cache_implementation not in (None, "dynamic", "static"):
            kind = config.cache_implementation
            raise UnsupportedError(f"the cache is on the card, so it cannot be {kind!r}")
        if arguments.get("cache") is None and config.use_cache is not False:
            arguments["cache"] = CardCache(self.read_back, self.recurs)

    def encode(self, given: dict[str, Any]) -> BaseModelOutput:
        _refuse_others({name: x for name, x in given.items() if not isinstance(x, Tensor)})
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        sizes = None
        if "input_ids" in tensors:
            self._require_room(tensors["input_ids"].shape[1])
            tensors.setdefault("attention_mask", torch.ones_like(tensors["input_ids"]))
            length = torch.export.Dim("length", max=self.capacity)
            sizes = {name: {1: length} for name in tensors}
        with self.lock:
            if (key := tuple(sorted(tensors))) not in self._programs:
                self._programs[key] = self._compile(self.model.get_encoder(), dynamic_shapes=sizes)
            return BaseModelOutput(self._programs[key](**tensors)[0])

    def forward(self, given: dict[str, Any]) -> Any:
        prefix, keep = self._decoder.prefix, given.pop("logits_to_keep", 0)
        caches = [given.pop(name) for name in _CACHES if name in given]
        is_kept = given.pop("use_cache", True) or bool(caches)
        tokens = {name: given.pop(prefix + name) for name in _PER_TOKEN if prefix + name in given}
        mask = given.pop(f"{prefix}attention_mask", None)
        encoded = self._encoded(given) if prefix else None
        _refuse_others(given)
        cache = caches[0] if caches else CardCache(self.read_back, self.recurs)
        if not isinstance(cache, CardCache) or cache.read_back != self.read_back:
            kind = type(cache).__name__
            raise UnsupportedError(f"pass no cache, or one that this generator gave, not a {kind}")
        tokens, mask = self._checked(tokens, mask, cache)
        only_last = type(keep) is int and keep == 1
        with self.lock:
            pieces, done = [], 0
            count = next(iter(tokens.values())).shape[1]
            while done < count:
                step, rest = (
                    self.next_step(cache.rows, count - done),
                    {n: x[:, done:] for n, x in tokens.items()},
                )
                decoder, call = self.call_for(cache, step, rest, mask, only_last, encoded)
                program = self._program_for(decoder, call)
                if step != self.next_step(cache.rows, count - done):
                    continue  # its program has shown that the model cannot take chunks
                logits = program(**call)
                pieces.append(logits if only_last else logits[:, step.real])
                cache.advance(step)
                done += step.count
        logits = pieces[-1] if only_last else torch.cat(pieces, 1)
        logits = logits[:, -keep:] if isinstance(keep, int) else logits[:, keep]
        output: Any = Seq2SeqLMOutput if prefix else CausalLMOutputWithPast
        return output(logits=logits, cache=cache if is_kept else None)

    def next_step(self, start: int, count: int) -> Step:
        if self._takes_chunks:
            return next_step(start, count, self.capacity, self.recurs)
        whole = Step(0, count, -(-count // SHORT_CHUNK) * SHORT_CHUNK, pads_left=True)
        return Step(start, 1, 1) if start else whole

    def call_for(
        self,
        cache: CardCache,
        step: Step,
        tokens: dict[str, Tensor],
        mask: Tensor,
        only_last: bool = True,
        encoded: tuple[Tensor, Tensor | None] | None = None,
    ) -> tuple[Decoder, dict[str, Any]]:
        """What takes a step, and its arguments."""
        bucket = bucket_for(step.start + step.size, self.capacity)
        if self.recurs and bucket >= self.capacity - SHORT_CHUNK:
            bucket = self.capacity
        first, before = step.start + step.real.start, cache.get_seq_length()
        visible = torch.zeros(len(mask), bucket, dtype=torch.bool)
        visible[:, first - before : first + step.count] = mask[:, : before + step.count]
        is_real = torch.zeros(step.size, dtype=torch.bool)
        is_real[step.real] = True
        if self.recurs and step.size == 1 and not visible[:, first].all():
            raise UnsupportedError("a recurrent model takes padding only at a sequence's start")
        own = visible[:, step.start : step.start + step.size]
        if self._decoder.ends_with_step:
            visible = visible.roll(-step.start - step.size, 1)
        bucket *= self._attends
        call: dict[str, Any] = {
            "tokens": {name: step.padded(x) for name, x in tokens.items()},
            "start": torch.tensor(step.start),
            "mask": torch.cat([visible[:, :bucket], own], 1) if self.recurs else visible,
            "is_real": is_real,
            "last": torch.tensor([step.real.stop - 1]) if only_last and step.size > 1 else None,
            "encoded": encoded,
        }
        call["bucket"] = bucket
        return self._decoder_of(cache, call), call | {"order": cache.order}

    def _program_for(self, decoder: Decoder, call: dict[str, Any]) -> Any:
        if (key := (decoder, Call(decoder, (), call).key)) not in self._programs:
            program = self._compile(decoder, kwargs=call)
            _require_own_state(program, decoder)
            self._takes_chunks &= all(
                program.executable.reads(name)
                for name in decoder._buffers
                if name.startswith(RECURRENT)
            )
            self._programs[key] = program
        return self._programs[key]

    def _decoder_of(self, cache: CardCache, call: dict[str, Any]) -> Decoder:
        """One whose buffers are the sequence's. They serve another once its cache is dropped."""
        key = len(call["mask"]), call["encoded"] and call["encoded"][0].shape
        if cache.key not in (None, key):
            raise Error("this cache belongs to a batch, or an encoder's output, of another size")
        if cache.key is None:
            spare = self._spare[key]
            cache.state = spare.pop() if spare else self._decoder.state_for(self.capacity, **call)
            cache.key = key
            for tensor in cache.state.values():
                tensor.zero_()
            weakref.finalize(cache, spare.append, cache.state)
        if key not in self._decoders:
            self._decoders[key] = Decoder(self.model)
        self._decoders[key]._buffers.update(cache.state)
        return self._decoders[key]

    def _encoded(self, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The encoder's output and its mask. That of a text is padded to a bucket."""
        inputs = {name: given.pop(name) for name, x in list(given.items()) if isinstance(x, Tensor)}
        _refuse_others({"labels": inputs.pop("labels", None)})
        states = (given.pop("encoder_outputs", None) or self.encode(inputs))[0]
        mask, length = inputs.get("attention_mask"), states.shape[1]
        if self.model.main_input_name != "input_ids":
            return states, mask
        missing = max(bucket_for(length, self.capacity) - length, 0)
        mask = torch.ones(states.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        return nn.functional.pad(states, (0, 0, 0, missing)), nn.functional.pad(mask, (0, missing))

    def _checked(
        self, tokens: dict[str, Tensor], mask: Any, cache: CardCache
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The same with a row for each sequence, and with the positions that the model implies."""
        main = [tokens[name] for name in _PER_TOKEN[:2] if name in tokens]
        if len(main) != 1 or main[0].ndim < 2 or 0 in main[0].shape:
            raise Error("expected either input_ids or inputs_embeds, as [batch, at least 1 token]")
        (batch, count), before = main[0].shape[:2], cache.get_seq_length()
        self._require_room(before + count)
        mask = torch.ones(batch, before + count) if mask is None else mask
        if not isinstance(mask, Tensor) or mask.shape != (batch, before + count):
            raise Error(f"the attention mask must be a tensor of shape {[batch, before + count]}")
        counts_from_zero = self.takes_positions and not self._decoder.ends_with_step
        if counts_from_zero and (self.recurs or mask.all()):
            tokens.setdefault("position_ids", torch.arange(before, before + count)[None])
        at = tokens.get("position_ids")
        if at is not None and at.ndim == 3 and (at == at[0]).all():  # one for each axis of an image
            tokens["position_ids"] = at[0]
        if any(x.ndim != 2 for name, x in tokens.items() if name != "inputs_embeds"):
            raise UnsupportedError("ids and positions must have two dims: batch and tokens")
        return {n: x.expand(batch, *x.shape[1:]) for n, x in tokens.items()}, mask.bool()

    def _require_room(self, length: int) -> None:
        if length > self.max_length:
            raise Error(
                f"the sequence has reached {length} tokens, but max_length is {self.max_length}; "
                "give compile_generator a larger one, or use a shorter prompt or fewer new tokens"
            )


def _is_causal(model: Any) -> bool:
    # An encoder under a language-model head, such as BERT without `is_decoder`, looks both ways.
    roles = {getattr(each, "is_decoder", None) for each in model.modules()}
    masks = any(getattr(each, "is_causal", False) for each in model.modules())
    if False in roles and True not in roles and not masks:
        return False
    return all(
        getattr(each, "is_causal", True)
        and getattr(each, "use_bidirectional_attention", False) not in (True, "all")
        for each in (model.config, model.config.get_text_config(decoder=True))
    )


def _refuse_others(given: dict[str, Any]) -> None:
    for name, value in given.items():
        is_empty = isinstance(value, dict) and all(each is None for each in value.values())
        if value is not None and value is not False and not is_empty:
            raise UnsupportedError(f"a generator gives only logits for tokens, and takes no {name}")


def _require_own_state(program: Any, decoder: Decoder) -> None:
    executable = program.executable
    written = [a.name for a in executable.arguments if a.kind == "buffer"]
    changed = [effect.name for effect in executable.signature.effects if effect.is_on_model]
    if others := [name for name in written + changed if name not in decoder._buffers]:
        raise UnsupportedError(f"the model keeps state outside its cache, in {others[0]}")
