"""The entry points of a generator's program, and which of them each call runs."""

import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from ktir.errors import Error, RecompileWarning, UnsupportedError, warn
from ktir.frontend.calling.backward import refusing_backward
from ktir.frontend.calling.calls import Call
from ktir.frontend.python_state.snapshot import Snapshot
from ktir.frontend.tensors import to_numpy
from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.cache import RECURRENT, ROWS, attention_groups, windows_of
from ktir.integrations.hugging_face.lending import Lender, forms_of
from ktir.integrations.hugging_face.pages import (
    SHORT_CHUNK,
    SMALLEST_BUCKET,
    Paging,
    Step,
    next_step,
)
from ktir.integrations.hugging_face.proof import Prover
from ktir.integrations.hugging_face.rotary import Frequencies
from ktir.integrations.hugging_face.sequence import CardCache, Extent, Home
from ktir.integrations.hugging_face.steps import Arguments, Decoder, Needs, Stateful, kept
from ktir.integrations.hugging_face.whole import Whole
from ktir.layout import round_up
from ktir.program import Program
from ktir.runtime.entry import Entry
from ktir.runtime.tracer import traced
from ktir.runtime.variant import Variant
from ktir.support.host import digest_of

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_CACHES = ("cache", "past_key_values", "cache_params")
_KEPT_VERDICTS, _KEPT_WHOLE_CALLS = 1024, 8

log = logging.getLogger("ktir")


@dataclass(frozen=True)
class Setup:
    """What all the engines of a generator share."""

    program: Program
    new_entry: Callable[..., Entry]
    """Makes an entry point for a module, with the user's options."""
    lender: Lender
    cache_dtype: str | None = None


@dataclass(frozen=True)
class Request:
    """The tokens of one call, in the form that steps take them."""

    tokens: dict[str, Tensor]
    mask: Tensor
    """It covers the earlier tokens too."""
    only_last: bool = True
    encoded: tuple[Tensor, Tensor | None] | None = None
    frequencies: Sequence[Tensor] = ()


class Engine:
    """Runs a model while it stays in one state, and lends state to its sequences.

    A call runs as padded steps, whose variants serve any length, if those are proven to do what
    the call would. Otherwise it runs whole, by a variant for its exact size.
    """

    def __init__(self, model: Any, setup: Setup) -> None:
        if type(max_length := setup.lender.max_length) is not int or max_length < 1:
            raise Error(f"max_length must be a positive whole number, but is {max_length!r}")
        if max_length > setup.lender.memory_bytes:
            raise Error(f"no cache for a max_length of {max_length:,} could fit on the card")
        if not model._supports_default_dynamic_cache():
            raise UnsupportedError(f"{type(model).__name__} has a cache of a kind of its own")
        self.model, self.max_length, self._setup = model, max_length, setup
        self._paging = Paging(attention_groups(model.config), cache_dtype=setup.cache_dtype)
        self._decoder = decoder = Decoder(model, self._paging)
        self.recurs, self.takes_positions = decoder.recurs, decoder.takes_positions
        self.capacity = round_up(max_length, SHORT_CHUNK)
        self._windows = sorted(filter(None, set(windows_of(model.config))))
        self.groups = decoder.paging.groups
        self._frequencies = Frequencies(model)
        self._home = Home(
            setup.program.cards.read_back,
            setup.lender,
            model.device,
            self.groups,
            self.capacity,
            len(decoder.kinds),
            self.recurs,
            decoder.storage,
        )
        self._takes_chunks = True
        """Some models begin anew, whatever their state, if they are given several tokens."""
        self._needs: dict[Hashable, Needs] = {}
        self._callers: dict[tuple[type[Stateful], Hashable], Stateful] = {}
        self.entries: dict[str, Entry] = {}
        """Those of the program, for as long as the model is in this engine's state."""
        self._vetted = weakref.WeakSet[Variant]()
        self._objections: dict[Hashable, str | None] = {}

    def follow(self, snapshot: Snapshot) -> None:
        """Takes the model's latest snapshot. All that one engine is given have equal keys."""
        self.snapshot, self._prover = snapshot, Prover(self.model, snapshot, self._paging)
        self.has_own_code = self._prover.has_own_code

    def bucket_for(self, rows: int) -> int:
        return bucket_for(rows, SMALLEST_BUCKET, self.capacity)

    def new_cache(self) -> CardCache:
        return CardCache(self._home)

    def encode(self, given: dict[str, object]) -> BaseModelOutput:
        _refuse_others({name: x for name, x in given.items() if not isinstance(x, Tensor)})
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        sizes = None
        if "input_ids" in tensors:
            self._require_room(tensors["input_ids"].shape[1])
            length = torch.export.Dim("length", max=self.capacity)
            sizes = {name: {1: length} for name in tensors}
        # Each set of arguments has sizes of its own to vary, and so is an entry point of its own.
        others = sorted(tensors.keys() - {self.model.main_input_name, "attention_mask"})
        name = "_".join(["encoder", *["unmasked"] * ("attention_mask" not in tensors), *others])
        if self.model.main_input_name not in tensors:
            name += "_only"
        if name not in self.entries:
            self.entries[name] = self._setup.new_entry(self.model.get_encoder(), sizes)
        program, call = self._setup.program, dict[str, object](tensors)
        return BaseModelOutput(
            program.run(program.select(self.entries[name], (), call), (), call)[0]
        )

    def forward(self, given: dict[str, Any]) -> Any:
        prefix, keep = self._decoder.prefix, given.pop("logits_to_keep", 0)
        caches = [given.pop(name) for name in _CACHES if name in given]
        config = (
            self.model.config.get_text_config(decoder=True) if not prefix else self.model.config
        )
        is_kept = bool(given.pop("use_cache", getattr(config, "use_cache", True)) or caches)
        tokens = {name: given.pop(prefix + name) for name in _PER_TOKEN if prefix + name in given}
        mask = given.pop(f"{prefix}attention_mask", None)
        encoded = self._encoded(given) if prefix else None
        _refuse_others(given)
        cache = caches[0] if caches else self.new_cache()
        if not isinstance(cache, CardCache) or cache.home.lender is not self._home.lender:
            kind = type(cache).__name__
            raise UnsupportedError(f"pass no cache, or one that this generator gave, not a {kind}")
        keep = keep if isinstance(keep, int) else tuple(torch.as_tensor(keep).view(-1).tolist())
        cache.settle()
        request = self.request(tokens, mask, cache, keep == 1, encoded)
        whole = self._whole(cache, request) | {"tokens": tokens, "mask": mask, "encoded": encoded}
        logits = self._run(cache, request, whole | {"keep": keep, "keeps_cache": is_kept})
        if logits.requires_grad:
            cache.has_gradient = True
        elif cache.has_gradient:  # in PyTorch, one would reach what the earlier tokens came from
            source = {0: torch.empty(0, requires_grad=True)}
            logits = cast(Tensor, refusing_backward([logits], source, (), None)[0])
        output: Any = Seq2SeqLMOutput if prefix else CausalLMOutputWithPast
        return output(logits=logits, cache=cache if is_kept else None)

    def _whole(self, cache: CardCache, request: Request) -> Arguments:
        """Gives those arguments of a `Whole` that are not the user's own."""
        (batch, stop), rows = request.mask.shape, cache.get_seq_length()
        tables = [cache.tables(group, batch, stop - rows) for group in self.groups]
        sizes = {"rows": rows, "count": stop - rows}
        return {**sizes, "tables": tables, "frequencies": request.frequencies}

    def _steps(self, cache: CardCache, request: Request) -> list[tuple[Step, Arguments]]:
        steps, first, stop = [], cache.get_seq_length(), request.mask.shape[1]
        start = first
        while start < stop:
            step = self.next_step(start, stop - start)
            tokens = {name: x[:, start - first :] for name, x in request.tokens.items()}
            steps.append((step, self.call_for(cache, step, replace(request, tokens=tokens))))
            start = step.stop
        return steps

    def _example(self, start: int, count: int) -> tuple[CardCache, Request]:
        """Gives a cache with no tensors, and a call for one sequence as `generate` makes it."""
        cache, tokens = self.new_cache(), {"input_ids": torch.zeros(1, count, dtype=torch.long)}
        cache.advance(Extent().after(start))
        if self.takes_positions:
            tokens["position_ids"] = torch.arange(start, start + count)[None]
        return cache, self.request(tokens, None, cache)

    def needs_of_one(self) -> Needs:
        """Gives what the model keeps for one sequence."""
        return self._needs_for(self._steps(*self._example(0, 2))[0][1])

    def objection_to(self, start: int, count: int) -> str | None:
        """Gives the proof's verdict on `count` tokens after `start` others, and runs nothing."""
        cache, request = self._example(start, count)
        given = {"tokens": request.tokens, "mask": request.mask, "encoded": None}
        whole = self._whole(cache, request) | given | {"keep": 1, "keeps_cache": True}
        steps = self._steps(cache, request)
        return self._prover.objection(*self._needs_for(steps[0][1]), whole, steps)

    def _run(self, cache: CardCache, request: Request, whole: Arguments) -> Tensor:
        steps = self._steps(cache, request)
        needs = self.lend_state(cache, steps[0][1])
        objection = self._objection(needs, whole, steps)
        if objection and whole["count"] == 1 < steps[0][0].size:
            # One token needs no padding, but that takes a program which no other prompt could use.
            step = Step(cache.extent.rows, 1, 1)
            steps = [(step, self.call_for(cache, step, request))]
            objection = self._objection(needs, whole, steps)
        if objection:
            return self._run_whole(cache, whole, objection)
        pieces, took_chunks = list[Tensor](), self._takes_chunks
        for step, call in steps:
            call = call | {"order": _order_of(cache)}
            try:
                name = "decode" if step.size == 1 else "prefill"
                variant = self._variant(self._entry(name, Decoder, cache), call)
            except UnsupportedError:
                if pieces or step.size == 1:
                    raise
                return self._run_whole(cache, whole, "a chunk of it cannot be compiled")
            if took_chunks and not self._takes_chunks and not pieces:
                return self._run(cache, request, whole)  # its program has shown that it takes none
            logits = self._setup.program.run(variant, (), call)
            pieces.append(logits if request.only_last else logits[:, step.real])
            cache.advance(cache.extent.after(step.count))
        return pieces[-1] if request.only_last else kept(torch.cat(pieces, 1), whole["keep"])

    def _objection(
        self, needs: Needs, whole: Arguments, steps: list[tuple[Step, Arguments]]
    ) -> str | None:
        """Gives the proof's verdict. One for a step of one token serves its program's later ones.

        Such a step has the user's own size and no padding. It is judged anew when a sliding
        layer of the model's own cache begins to drop rows, and at every position if the model
        runs code of the user's.
        """
        (step, call), mask = steps[0], whole["mask"]
        if step.size == whole["count"] == 1 and not self.has_own_code:
            forms = (
                Call(self._decoder, (), call).key,
                *whole["tokens"],
                whole["keeps_cache"],
                whole["keep"],
            )
            slides = (step.start >= window for window in self._windows)
            key: Hashable = *forms, *slides, mask is None or bool(mask.all()), mask is None
        else:
            known = [whole["tokens"].get(name) for name in _PER_TOKEN[2:]]
            known += [mask, whole["encoded"] and whole["encoded"][1]]
            values = (None if x is None else digest_of(to_numpy(x.contiguous())) for x in known)
            key = Call(self._decoder, (), whole).key, *values, self._takes_chunks
        if (key := (key, self._prover.premises())) not in self._objections:
            self._objections[key] = self._prover.objection(*needs, whole, steps)
            if len(self._objections) > _KEPT_VERDICTS:
                del self._objections[next(iter(self._objections))]
        return self._objections[key]

    def _run_whole(self, cache: CardCache, whole: Arguments, objection: str) -> Tensor:
        log.info("Running the call at its exact size, since %s", objection)
        call = whole | {"order": _order_of(cache)}
        entry = self._entry("whole", Whole, cache)
        entry.most, known = _KEPT_WHOLE_CALLS, list(entry.variants.values())
        if (variant := self._variant(entry, call)) not in known and len(known) == entry.most:
            warn(f"a generator compiles for each new length, since {objection}", RecompileWarning)
        logits: Tensor = self._setup.program.run(variant, (), call)
        cache.advance(cache.extent.after(whole["count"]))
        return logits

    def next_step(self, start: int, count: int) -> Step:
        if self._takes_chunks:
            return next_step(start, count, self.capacity, self.recurs)
        whole = Step(0, count, round_up(count, SHORT_CHUNK), pads_left=True)
        return Step(start, 1, 1) if start else whole

    def call_for(self, cache: CardCache, step: Step, request: Request) -> Arguments:
        """Gives the arguments of a `Decoder` for a step, but for the order of the beams."""
        decoder, (tokens, mask) = self._decoder, (request.tokens, request.mask)
        slots = [cache.slots(group, len(mask), step.stop) for group in self.groups]
        bucket = decoder.bucket_for(step, self.capacity)
        return decoder.arguments(step, bucket, tokens, mask, slots, request.only_last) | {
            "frequencies": request.frequencies,
            "encoded": request.encoded,
            "has_cross": request.encoded and step.start > 0,
        }

    def _needs_for(self, call: Arguments) -> Needs:
        if (key := _size_of(call)) not in self._needs:
            state, scans = self._decoder.needs(**call)
            self._needs[key] = Needs(self.new_cache().shapes_for(state, key[0]), scans)
        return self._needs[key]

    def lend_state(self, cache: CardCache, call: Arguments) -> Needs:
        """Gives a cache its tensors, if it has none."""
        if cache.key not in (None, key := _size_of(call)):
            raise Error("this cache belongs to a batch, or an encoder's output, of another size")
        needs = self._needs_for(call)
        if cache.key is None:
            cache.home = self._home
            cache.borrow(needs.state, key)
        if forms_of(cache.state) != forms_of(needs.state) or cache.home.groups != self.groups:
            raise Error("the model has changed since this cache was made, and no longer fits it")
        return needs

    def caller(self, kind: type[Stateful], cache: CardCache) -> Stateful:
        """Gives the module of this kind whose buffers are the cache's tensors."""
        if (key := (kind, cache.key)) not in self._callers:
            self._callers[key] = kind(self.model, self._paging)
        for (_, size), caller in self._callers.items():
            if size == cache.key:
                caller._buffers.update(cache.state)
        return self._callers[key]

    def _entry(self, name: str, kind: type[Stateful], cache: CardCache) -> Entry:
        """Gives the entry point for a cache. Each size of cache is other state, and has its own."""
        caller, (batch, encoded) = self.caller(kind, cache), cache.key or (1, None)
        name += f"_batch{batch}" * (batch > 1)
        name += f"_over{'x'.join(map(str, encoded))}" if encoded else ""
        if name not in self.entries:
            self.entries[name] = self._setup.new_entry(caller)
        return self.entries[name]

    def _variant(self, entry: Entry, call: Arguments) -> Variant:
        variant = self._setup.program.select(entry, (), call)
        if variant not in self._vetted:
            caller = entry.tracer and entry.tracer.model
            assert isinstance(caller, Stateful)
            require_own_state(variant, caller)
            if isinstance(caller, Decoder):
                recurrent = (name for name in caller._buffers if name.startswith(RECURRENT))
                self._takes_chunks &= all(map(variant.reads, recurrent))
            self._vetted.add(variant)
        return variant

    def _encoded(self, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The encoder's output and its mask."""
        inputs = {name: given.pop(name) for name, x in list(given.items()) if isinstance(x, Tensor)}
        _refuse_others({"labels": inputs.pop("labels", None)})
        states = (given.pop("encoder_outputs", None) or self.encode(inputs))[0]
        return states, inputs.get("attention_mask")

    def _padded(
        self, encoded: tuple[Tensor, Tensor | None] | None
    ) -> tuple[Tensor, Tensor | None] | None:
        """Pads the encoder's output for a text to a bucket."""
        if encoded is None or self.model.main_input_name != "input_ids":
            return encoded
        (states, mask), length = encoded, encoded[0].shape[1]
        missing = max(self.bucket_for(length) - length, 0)
        mask = torch.ones(states.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        return nn.functional.pad(states, (0, 0, 0, missing)), nn.functional.pad(mask, (0, missing))

    def request(
        self,
        tokens: dict[str, Tensor],
        mask: object,
        cache: CardCache,
        only_last: bool = True,
        encoded: tuple[Tensor, Tensor | None] | None = None,
    ) -> Request:
        """Gives a call a row for each sequence, and the positions that the model implies."""
        tokens = dict(tokens)
        main = [tokens[name] for name in _PER_TOKEN[:2] if name in tokens]
        if len(main) != 1 or main[0].ndim < 2 or 0 in main[0].shape:
            raise Error("expected either input_ids or inputs_embeds, as [batch, at least 1 token]")
        (batch, count), before = main[0].shape[:2], cache.get_seq_length()
        self._require_room(before + count)
        mask = torch.ones(batch, before + count) if mask is None else mask
        if not isinstance(mask, Tensor) or mask.shape != (batch, before + count):
            raise Error(f"the attention mask must be a tensor of shape {[batch, before + count]}")
        if cache.key and cache.key[0] != batch:
            raise Error(f"this cache belongs to a batch of {cache.key[0]}, not of {batch}")
        # A model that was not written for a cache of fixed size may count from another number.
        if self.takes_positions and (
            self.recurs or (self.model._can_compile_fullgraph and mask.all())
        ):
            tokens.setdefault("position_ids", torch.arange(before, before + count)[None])
        at = tokens.get("position_ids")
        if at is not None and at.ndim == 3 and (at == at[0]).all():  # one for each axis of an image
            tokens["position_ids"] = at[0]
        if any(x.ndim != 2 for name, x in tokens.items() if name != "inputs_embeds"):
            raise UnsupportedError("ids and positions must have two dims: batch and tokens")
        for name, x in tokens.items():
            if x.shape[0] not in (1, batch) or x.shape[1] not in (1, count):
                raise Error(f"{name} has the shape {list(x.shape)}, for tokens of {[batch, count]}")
        tokens = {name: x.expand(batch, count, *x.shape[2:]) for name, x in tokens.items()}
        frequencies = self._frequencies.up_to(before + count - 1 if at is None else int(at.max()))
        return Request(tokens, mask.bool(), only_last, self._padded(encoded), frequencies)

    def _require_room(self, length: int) -> None:
        if length > self.max_length:
            raise Error(
                f"the sequence has reached {length} tokens, but max_length is {self.max_length}; "
                "give compile_generator a larger one, or use a shorter prompt or fewer new tokens"
            )


def _size_of(call: Arguments) -> tuple[int, torch.Size | None]:
    return len(call["mask"]), call["encoded"] and call["encoded"][0].shape


def _order_of(cache: CardCache) -> Tensor | None:
    """Gives the beams' new order, if some of the state is not paged and so must be moved."""
    return None if all(name.startswith(ROWS) for name in cache.state) else cache.extent.order


def _refuse_others(given: dict[str, object]) -> None:
    for name, value in given.items():
        is_empty = isinstance(value, dict) and all(each is None for each in value.values())
        if value is not None and value is not False and not is_empty:
            raise UnsupportedError(f"a generator gives only logits for tokens, and takes no {name}")


def require_own_state(variant: Variant, decoder: Stateful) -> None:
    written = [a.name for a in variant.arguments if a.kind == "buffer"]
    changed = [effect.name for effect in traced(variant.signature).effects if effect.is_on_model]
    if others := [name for name in written + changed if name not in decoder._buffers]:
        raise UnsupportedError(f"the model keeps state outside its cache, in {others[0]}")
