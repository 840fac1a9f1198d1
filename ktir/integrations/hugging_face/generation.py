"""The entry points of a generator's program, and which of them each call runs."""

import logging
import os
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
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
from ktir.integrations.hugging_face.cache import ATTENDS, RECURRENT, State, sliding_windows
from ktir.integrations.hugging_face.proof import Arguments, Prover
from ktir.integrations.hugging_face.rotary import require_fixed_frequencies
from ktir.integrations.hugging_face.sequence import CardCache, Extent
from ktir.integrations.hugging_face.steps import (
    SHORT_CHUNK,
    SMALLEST_BUCKET,
    Decoder,
    Needs,
    Stateful,
    Step,
    kept,
    next_step,
)
from ktir.integrations.hugging_face.whole import Whole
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

    max_length: int
    program: Program
    new_entry: Callable[..., Entry]
    """Makes an entry point for a module, with the user's options."""
    memory_bytes: int
    """That of all its cards together."""
    spare: dict[Hashable, list[State]] = field(default_factory=dict)
    """The tensors of caches that were dropped, by their forms."""


@dataclass(frozen=True)
class Request:
    """The tokens of one call, in the form that steps take them."""

    tokens: dict[str, Tensor]
    mask: Tensor
    """It covers the earlier tokens too."""
    only_last: bool = True
    encoded: tuple[Tensor, Tensor | None] | None = None


class Engine:
    """Runs a model while it stays in one state, and lends state to its sequences.

    A call runs as padded steps, whose variants serve any length, if those are proven to do what
    the call would. Otherwise it runs whole, by a variant for its exact size.
    """

    def __init__(self, model: Any, setup: Setup) -> None:
        if type(max_length := setup.max_length) is not int or max_length < 1:
            raise Error(f"max_length must be a positive whole number, but is {max_length!r}")
        if max_length > setup.memory_bytes:
            raise Error(f"no cache for a max_length of {max_length:,} could fit on the card")
        if not model._supports_default_dynamic_cache():
            raise UnsupportedError(f"{type(model).__name__} has a cache of a kind of its own")
        require_fixed_frequencies(model, max_length)
        self.model, self.max_length, self._setup = model, max_length, setup
        self._decoder, self._read_back = Decoder(model), setup.program.cards.read_back
        self.recurs, self.takes_positions = self._decoder.recurs, self._decoder.takes_positions
        self._attends = any(kind in ATTENDS for kind, _ in self._decoder.kinds)
        self.capacity = (-(-max_length // SHORT_CHUNK) + self.recurs) * SHORT_CHUNK
        self._windows = sliding_windows(model.config)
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
        self.snapshot, self._prover = snapshot, Prover(self.model, snapshot)

    def bucket_for(self, rows: int) -> int:
        return bucket_for(rows, SMALLEST_BUCKET, self.capacity)

    def new_cache(self) -> CardCache:
        return CardCache(self._read_back, self.recurs, len(self._decoder.kinds))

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
        if not isinstance(cache, CardCache) or cache.read_back != self._read_back:
            kind = type(cache).__name__
            raise UnsupportedError(f"pass no cache, or one that this generator gave, not a {kind}")
        keep = keep if isinstance(keep, int) else tuple(torch.as_tensor(keep).view(-1).tolist())
        request = Request(*self._checked(tokens, mask, cache), keep == 1, self._padded(encoded))
        whole = {"tokens": tokens, "mask": mask, "encoded": encoded, "rows": cache.extent[:2]}
        whole |= {"count": request.mask.shape[1] - cache.get_seq_length()}
        logits = self._run(cache, request, whole | {"keep": keep, "keeps_cache": is_kept})
        if logits.requires_grad:
            cache.has_gradient = True
        elif cache.has_gradient:  # in PyTorch, one would reach what the earlier tokens came from
            source = {0: torch.empty(0, requires_grad=True)}
            logits = cast(Tensor, refusing_backward([logits], source, (), None)[0])
        output: Any = Seq2SeqLMOutput if prefix else CausalLMOutputWithPast
        return output(logits=logits, cache=cache if is_kept else None)

    def _run(self, cache: CardCache, request: Request, whole: Arguments) -> Tensor:
        cache.settle()
        steps, extent = [], cache.extent
        while (done := extent.rows - extent.padding - cache.get_seq_length()) < whole["count"]:
            step = self.next_step(extent.rows, whole["count"] - done)
            rest = replace(request, tokens={n: x[:, done:] for n, x in request.tokens.items()})
            steps.append((step, self.call_for(extent, step, rest)))
            extent = extent.after(step)
        needs = self.lend_state(cache, steps[0][1])
        objection = self._objection(needs, whole, steps)
        if objection and whole["count"] == 1 < steps[0][0].size:
            # One token needs no padding, but that takes a program which no other prompt could use.
            step = Step(cache.extent.rows, 1, 1)
            steps = [(step, self.call_for(cache.extent, step, request))]
            objection = self._objection(needs, whole, steps)
        if objection:
            return self._run_whole(cache, whole, objection)
        pieces, took_chunks = list[Tensor](), self._takes_chunks
        for step, call in steps:
            call = call | {"order": cache.extent.order}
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
            cache.advance(cache.extent.after(step))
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
        if step.size == whole["count"] == 1 and not self._prover.has_own_code:
            forms = (
                Call(self._decoder, (), call).key,
                *whole["tokens"],
                whole["keeps_cache"],
                whole["keep"],
            )
            slides = (step.start - whole["rows"][0] >= window for window in self._windows)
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
        call, (padding, rows, _) = whole | {"order": cache.extent.order}, cache.extent
        entry = self._entry("whole", Whole, cache)
        entry.most, known = _KEPT_WHOLE_CALLS, list(entry.variants.values())
        if (variant := self._variant(entry, call)) not in known and len(known) == entry.most:
            warn(f"a generator compiles for each new length, since {objection}", RecompileWarning)
        logits: Tensor = self._setup.program.run(variant, (), call)
        cache.advance(Extent(padding, rows + whole["count"]))
        return logits

    def next_step(self, start: int, count: int) -> Step:
        if self._takes_chunks:
            return next_step(start, count, self.capacity, self.recurs)
        whole = Step(0, count, -(-count // SHORT_CHUNK) * SHORT_CHUNK, pads_left=True)
        return Step(start, 1, 1) if start else whole

    def call_for(self, extent: Extent, step: Step, request: Request) -> Arguments:
        """Gives the arguments of a `Decoder` for a step, but for the order of the beams."""
        mask = request.mask
        bucket = self.bucket_for(step.start + step.size)
        if self.recurs and bucket >= self.capacity - SHORT_CHUNK:
            bucket = self.capacity
        first, before = step.start + step.real.start, extent.rows - extent.padding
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
        picks = request.only_last and step.size > 1
        return {
            "tokens": {name: step.padded(x) for name, x in request.tokens.items()},
            "start": torch.tensor(step.start),
            "mask": torch.cat([visible[:, :bucket], own], 1) if self.recurs else visible,
            "is_real": is_real,
            "last": torch.tensor([step.real.stop - 1]) if picks else None,
            "encoded": request.encoded,
            "has_cross": request.encoded and step.start > 0,
            "bucket": bucket,
        }

    def lend_state(self, cache: CardCache, call: Arguments) -> Needs:
        """Gives a cache its tensors, if it has none. They serve another once it is dropped."""
        key = len(call["mask"]), call["encoded"] and call["encoded"][0].shape
        if cache.key not in (None, key):
            raise Error("this cache belongs to a batch, or an encoder's output, of another size")
        if key not in self._needs:
            self._needs[key] = self._decoder.needs(self.capacity, **call)
        needs = self._needs[key]
        if cache.key is None:
            spare = self._setup.spare.setdefault(_forms(needs.state), [])
            state = spare.pop() if spare else self._allocate(needs.state)
            for tensor in state.values():
                tensor.zero_()
            weakref.finalize(cache, spare.append, state)
            cache.state, cache.key = state, key
        if _forms(cache.state) != _forms(needs.state):
            raise Error("the model has changed since this cache was made, and no longer fits it")
        return needs

    def caller(self, kind: type[Stateful], cache: CardCache) -> Stateful:
        """Gives the module of this kind whose buffers are the cache's tensors."""
        if (key := (kind, cache.key)) not in self._callers:
            self._callers[key] = kind(self.model)
        for (_, size), caller in self._callers.items():
            if size == cache.key:
                caller._buffers.update(cache.state)
        return self._callers[key]

    def _allocate(self, shapes: State) -> State:
        size = sum(each.nbytes for each in shapes.values())
        # The simulator holds the cache twice: once for the host, and once for the card.
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        limits = {"the card has": self._setup.memory_bytes, "this machine can simulate": host}
        for name, limit in limits.items():
            if size > limit and self.model.device.type != "meta":
                raise Error(
                    f"with a max_length of {self.max_length:,}, the cache for this batch takes "
                    f"{size:,} bytes, but {name} {limit:,}"
                )
        try:
            with torch.inference_mode(False):
                return {n: torch.empty_like(x, device=self.model.device) for n, x in shapes.items()}
        except RuntimeError:
            raise Error(
                f"this machine has too little memory for a cache of {size:,} bytes"
            ) from None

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
            _require_own_state(variant, caller)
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

    def _checked(
        self, tokens: dict[str, Tensor], mask: object, cache: CardCache
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The same with a row for each sequence, and with the positions that the model implies."""
        tokens = dict(tokens)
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
        for name, x in tokens.items():
            if x.shape[0] not in (1, batch) or x.shape[1] not in (1, count):
                raise Error(f"{name} has the shape {list(x.shape)}, for tokens of {[batch, count]}")
        return {n: x.expand(batch, count, *x.shape[2:]) for n, x in tokens.items()}, mask.bool()

    def _require_room(self, length: int) -> None:
        if length > self.max_length:
            raise Error(
                f"the sequence has reached {length} tokens, but max_length is {self.max_length}; "
                "give compile_generator a larger one, or use a shorter prompt or fewer new tokens"
            )


def _forms(state: State) -> Hashable:
    return tuple((name, each.shape, each.dtype) for name, each in state.items())


def _refuse_others(given: dict[str, object]) -> None:
    for name, value in given.items():
        is_empty = isinstance(value, dict) and all(each is None for each in value.values())
        if value is not None and value is not False and not is_empty:
            raise UnsupportedError(f"a generator gives only logits for tokens, and takes no {name}")


def _require_own_state(variant: Variant, decoder: Stateful) -> None:
    written = [a.name for a in variant.arguments if a.kind == "buffer"]
    changed = [effect.name for effect in traced(variant.signature).effects if effect.is_on_model]
    if others := [name for name in written + changed if name not in decoder._buffers]:
        raise UnsupportedError(f"the model keeps state outside its cache, in {others[0]}")
