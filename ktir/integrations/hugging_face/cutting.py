"""Cuts a request into padded steps, and asks the proof whether they may stand for it."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ktir.frontend.calling.calls import Call
from ktir.frontend.python_state.snapshot import Snapshot
from ktir.frontend.tensors import to_numpy
from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.cache import windows_of
from ktir.integrations.hugging_face.media import Media
from ktir.integrations.hugging_face.pages import LONG_CHUNK, SHORT_CHUNK, Step, next_step
from ktir.integrations.hugging_face.proof import Prover, unknown_names
from ktir.integrations.hugging_face.request import TYPES, Request
from ktir.integrations.hugging_face.sequence import CardCache
from ktir.integrations.hugging_face.steps import Arguments, Decoder, Needs
from ktir.layout import round_up
from ktir.support.host import digest_of

Steps = list[tuple[Step, Arguments]]
_KEPT_VERDICTS = 1024


class Cutter:
    """Chooses the steps for the calls of a model that stays in one state."""

    def __init__(self, decoder: Decoder, capacity: int) -> None:
        self._decoder, self._capacity = decoder, capacity
        self._windows = sorted(filter(None, set(windows_of(decoder.hf_model.config))))
        self.takes_chunks = True
        """Some models begin anew, whatever their state, if they are given several tokens."""
        self.tells_start = True
        """Whether the model is told how many tokens came before a step."""
        self._objections: dict[Hashable, str | None] = {}

    def follow(self, snapshot: Snapshot) -> None:
        self.prover = Prover(self._decoder.hf_model, snapshot, self._decoder.paging)

    def next_step(self, start: int, count: int) -> Step:
        if self.takes_chunks:
            return next_step(
                start, count, self._capacity, self._decoder.recurs, self._decoder.longer
            )
        whole = Step(0, count, round_up(count, SHORT_CHUNK), pads_left=True)
        return Step(start, 1, 1) if start else whole

    def call_for(self, cache: CardCache, step: Step, request: Request) -> Arguments:
        """Gives the arguments of a `Decoder` for a step, but for the order of the beams."""
        decoder, (tokens, mask) = self._decoder, (request.tokens, request.mask)
        slots = [cache.slots(group, len(mask), step.stop) for group in decoder.paging.groups]
        bucket = decoder.bucket_for(step, self._capacity)
        call = decoder.arguments(step, bucket, tokens, mask, slots, request.only_last)
        call["tokens"] |= {n: decoder.by_row(step, bucket, x) for n, x in request.by_row.items()}
        return call | {
            "start": call["start"] if self.tells_start else None,
            "frequencies": request.frequencies,
            "encoded": request.encoded,
            "has_cross": request.encoded and step.start > 0,
        }

    def ways(self, cache: CardCache, request: Request) -> Iterator[Steps]:
        """Gives the ways to cut a request, with the likeliest first."""
        readings = [request]
        if any(x.any() for name, x in request.own["tokens"].items() if name in TYPES):
            place = 0 if "features" in request.tokens else 1
            readings.insert(place, request.with_types_by_row())
        for reading in readings:
            yield (steps := self._steps(cache, reading))
        first, last, rows = steps[0][0], steps[-1][0], request.mask.shape[1]
        others = []
        if (
            not first.start
            and self._decoder.ends_with_step
            and last != Step(0, rows, last.size, True)
        ):
            # In one step that is padded on the left, the call ends where the user's does.
            size = bucket_for(rows, SHORT_CHUNK, self._capacity)
            if size <= LONG_CHUNK or not self._windows:
                others.append(Step(0, rows, size, pads_left=True))
        if rows - first.start == 1 < first.size:
            # One token needs no padding, but that takes a program which no other prompt could use.
            others.append(Step(first.start, 1, 1))
        for step in others:
            yield [(step, self.call_for(cache, step, readings[0]))]

    def _steps(self, cache: CardCache, request: Request) -> Steps:
        steps, first, stop = [], cache.get_seq_length(), request.mask.shape[1]
        start = first
        while start < stop:
            step = self.next_step(start, stop - start)
            if request.by_row and not self._decoder.recurs:
                step = _around_blocks(step, request, self._capacity)
            tokens = {name: x[:, start - first :] for name, x in request.tokens.items()}
            steps.append((step, self.call_for(cache, step, replace(request, tokens=tokens))))
            start = step.stop
        return steps

    def whole(self, cache: CardCache, request: Request) -> Arguments:
        """Gives the arguments of a `Whole`, but for the order of the beams."""
        (batch, stop), rows = request.mask.shape, cache.get_seq_length()
        tables = [cache.tables(group, batch, stop - rows) for group in self._decoder.paging.groups]
        sizes = {"rows": rows, "count": stop - rows}
        return {**sizes, "tables": tables, "frequencies": request.frequencies, **request.own}

    def objection(self, needs: Needs, whole: Arguments, steps: Steps) -> str | None:
        """Gives the proof's verdict. One for a step of one token serves its program's later ones.

        Such a step has the user's own size and no padding. It is judged anew when a sliding
        layer of the model's own cache begins to drop rows, and at every position if the model
        runs code of the user's.
        """
        (step, call), mask, media = steps[0], whole["mask"], Media(**whole["media"])
        form = Call(self._decoder, (), call).key
        types = [x for name, x in whole["tokens"].items() if name in TYPES]
        is_plain = not (self.prover.has_own_code or any(media) or any(x.any() for x in types))
        if step.size == whole["count"] == 1 and is_plain:
            forms = form, *whole["tokens"], whole["keeps_cache"], whole["keep"]
            slides = (step.start >= window for window in self._windows)
            key: Hashable = *forms, *slides, mask is None or bool(mask.all()), mask is None
        else:
            known = [x for name, x in whole["tokens"].items() if name not in unknown_names(whole)]
            known += [mask, whole["encoded"] and whole["encoded"][1]]
            values = (None if x is None else digest_of(to_numpy(x.contiguous())) for x in known)
            key = Call(self._decoder, (), whole).key, *values, form, *(each for each, _ in steps)
        if (key := (key, self.prover.premises())) not in self._objections:
            self._objections[key] = self.prover.objection(*needs, whole, steps)
            if len(self._objections) > _KEPT_VERDICTS:
                del self._objections[next(iter(self._objections))]
        return self._objections[key]


def _around_blocks(step: Step, request: Request, capacity: int) -> Step:
    """Moves the end of a step so that it cuts no run of marked tokens, which may see each other.

    If an image has the tokens 40 to 295, a step of 64 from 0 stops at 40, and the next is of 512.
    """
    is_marked = torch.stack([*request.by_row.values()]).bool().any(0)
    is_inside: Tensor = (is_marked[:, :-1] & is_marked[:, 1:]).any(0)
    stops = [n + 1 for n, inside in enumerate([*is_inside.tolist(), False]) if not inside]
    for size in step.size, SHORT_CHUNK, min(LONG_CHUNK, capacity):
        if fitting := [stop for stop in stops if step.start < stop <= step.start + size]:
            return Step(step.start, fitting[-1] - step.start, size)
    return step
