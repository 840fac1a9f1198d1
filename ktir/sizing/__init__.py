"""`ktir.size`: how many cards a model needs, from the plans of the programs that would serve it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import inf
from os import PathLike
from typing import Any

from torch_mlir import ir

from ktir.dialect.context import mlir_context
from ktir.errors import Error, UnsupportedError
from ktir.report import build_report
from ktir.report.card import ResidentKey, resident_buffers
from ktir.report.report import BUSY
from ktir.runtime.compilation import log
from ktir.runtime.planning import plan
from ktir.runtime.settings import settings_for
from ktir.sizing.result import Sizing
from ktir.support.collector import paused_collector
from ktir.target import WATTS, Target

Figures = Counter[Any]
"""Sums by their names, and the bytes of each weight in each layout by a tuple."""
_SUMMED = (*BUSY, "weight_bytes", "state_bytes")
_BOUNDS = ("memory", "compute", "collective_us", "gap_us")
_UNKNOWN = """memory_bytes weight_bytes state_bytes first_token_ms next_token_ms tokens_per_s
sequences_per_s first_token_bound next_token_bound joules_per_token reason"""


def size(
    model: object,
    cards: int | Sequence[int] = (1, 2, 4, 8),
    batch: int | Sequence[int] = 1,
    context: int | Sequence[int] = 2048,
    quantize: str | Sequence[str | None] | None = None,
    *,
    first_token_ms: float | None = None,
    next_token_ms: float | None = None,
    tp_plan: object = None,
    target: Target | None = None,
) -> Sizing:
    """Model each combination of the values given. No weights are loaded.

    Args:
        model: A Hugging Face name, folder, config or model.
        cards: Numbers of cards.
        batch: Numbers of sequences that are served at once.
        context: Their lengths in tokens.
        quantize: Formats as for `ktir.compile`, with `None` or `"none"` for the model's own.
        first_token_ms: A limit on the time to the first token, for choosing the fewest cards.
        next_token_ms: One on the time between tokens.
        tp_plan: As for `ktir.compile`.
        target: As for `ktir.compile`.
    """
    from ktir.integrations.hugging_face.workloads import Workloads

    counts = [_counts(*each) for each in (("cards", cards), ("batch", batch), ("context", context))]
    if not (formats := _listed(["none" if x is None else x for x in _listed(quantize)])):
        raise Error("quantize must list at least one format")
    limits = {"first_token_ms": first_token_ms, "next_token_ms": next_token_ms}
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < inf):
            raise Error(f"{name} must be a number that is not negative, but is {limit!r}")
    if not isinstance(model, str | PathLike) and not hasattr(
        getattr(model, "config", model), "model_type"
    ):
        kind = type(model).__name__
        raise Error(f"model must be a Hugging Face name, folder, config or model, not a {kind}")
    for count, format in product(counts[0], formats):
        settings_for(None, target, cards=count, quantize=None if format == "none" else format)
    workloads = Workloads(model)
    sweep = _Sweep(workloads, max(counts[2]), tp_plan, target or Target())
    choices: list[Any] = list(product(*counts, formats))
    rows = []
    with mlir_context():
        for number, choice in enumerate(choices, start=1):
            log.info(
                "Sizing %d of %d: cards %d, batch %d, context %d, %s", number, len(choices), *choice
            )
            rows.append(sweep.row(*choice))
    return Sizing(rows, limits, tuple(workloads.left_out))


def _listed(values: object) -> list[Any]:
    given = values if isinstance(values, list | tuple | range) else [values]
    return list({repr(each): each for each in given}.values())  # a wrong one may have no hash


def _counts(name: str, values: object) -> list[int]:
    if not (counts := _listed(values)) or not all(type(n) is int and n > 0 for n in counts):
        raise Error(f"{name} must be positive whole numbers, but is {values!r}")
    return counts


class _Sweep:
    """A trace serves every number of cards and every format, and a plan every row that runs it."""

    def __init__(self, workloads: Any, longest: int, tp_plan: object, target: Target) -> None:
        self._workloads, self._longest, self._tp_plan = workloads, longest, tp_plan
        self._target, self._depths = target, workloads.depths()
        self._trace = cache(lambda trace, *args: trace(*args))
        self._whole = cache(self._extrapolated)

    def row(self, cards: int, batch: int, context: int, quantize: str) -> dict[str, Any]:
        given = {"cards": cards, "batch": batch, "context": context, "quantize": quantize}
        formats = dict.fromkeys(
            x for x in (self._workloads.format, quantize) if x not in (None, "none")
        )
        given["format"] = ", the rest in ".join(formats) or "float16"
        row = given | {"fits": False} | dict.fromkeys(_UNKNOWN.split())
        serve = self._decode if self._workloads.decodes else self._encode
        try:
            self._workloads.require_positions(context)
            figures, times = serve(cards, quantize, batch, context)
        except Error as error:
            return row | {"reason": str(error).partition("\n")[0]}
        held = {name: figures[name] for name in ("weight_bytes", "state_bytes")}
        memory = sum(held.values()) + figures["scratch_bytes"]
        row |= held | {"memory_bytes": memory, "fits": memory <= self._target.ddr_bytes}
        joules = WATTS * cards / times["tokens_per_s"]
        return row | (times | {"joules_per_token": joules} if row["fits"] else {"reason": "memory"})

    def _decode(
        self, cards: int, quantize: str, batch: int, context: int
    ) -> tuple[Figures, dict[str, Any]]:
        from ktir.integrations.hugging_face.pages import Step

        trace, prompt = self._workloads.step, Figures()
        last = self._whole(cards, quantize, trace, batch, context, Step(context - 1, 1, 1)).copy()
        for step, count in self._workloads.prompt(context, self._longest).items():
            chunk = self._whole(cards, quantize, trace, 1, self._longest, step)
            prompt.update({name: count * value for name, value in chunk.items()})
            # The card also holds the weights that prefill wants in a layout of its own.
            more = {
                key: x for key, x in chunk.items() if type(key) is ResidentKey and key not in last
            }
            last.update(more, weight_bytes=sum(more.values()))
            last["scratch_bytes"] = max(last["scratch_bytes"], chunk["scratch_bytes"])
        times = _times("first_token", prompt) | _times("next_token", last)
        return last, times | {"tokens_per_s": 1000 * batch / times["next_token_ms"]}

    def _encode(
        self, cards: int, quantize: str, batch: int, context: int
    ) -> tuple[Figures, dict[str, Any]]:
        figures = self._whole(cards, quantize, self._workloads.encoding, batch, context)
        times = _times("first_token", figures)
        rate = 1000 * batch / times["first_token_ms"]
        return figures, times | {"sequences_per_s": rate, "tokens_per_s": rate * context}

    @paused_collector()
    def _extrapolated(
        self, cards: int, quantize: str, trace: Callable[..., ir.Module], *args: object
    ) -> Figures:
        total, scratch = Figures(), 0
        for depth, factor in self._depths.items():
            figures = self._planned(self._trace(trace, depth, *args), cards, quantize)
            scratch = max(scratch, figures.pop("scratch_bytes"))
            total.update({name: factor * value for name, value in figures.items()})
        total["scratch_bytes"] = scratch
        return total

    def _planned(self, traced: ir.Module, cards: int, quantize: str) -> dict[Any, Any]:
        """On a card that is large enough, so that there is a figure for what does not fit."""
        settings = settings_for(
            self._workloads.model,
            replace(self._target, ddr_bytes=1 << 50),
            cards=cards,
            tp_plan=self._tp_plan if cards > 1 else None,
            quantize=None if quantize == "none" else quantize,
            shares_weights=self._workloads.decodes,
        )
        from ktir.frontend.capture.precision import matmul_precision

        module = traced.operation.clone(ip=False).operation
        stages = plan(module, settings.with_precision(matmul_precision()))
        report = build_report(stages["scratchpad"], (), str).to_dict()
        if report["left_out"]:
            raise UnsupportedError(report["left_out"])
        figures = {name: report[name] for name in _SUMMED} | dict.fromkeys(_BOUNDS[:2], 0.0)
        for op in report["ops"]:
            figures[max(_BOUNDS[:2], key=lambda bound: op[f"{bound}_us"])] += op["time_us"]
        held = report["weight_bytes"] + report["state_bytes"]
        scratch = {"scratch_bytes": report["memory_bytes"] - held}
        residents = resident_buffers(stages["scratchpad"], kinds=("weight",))
        weights = {key: size for key, size in residents.items() if key.names}
        return {**figures, **scratch, **weights}


def _times(name: str, figures: Figures) -> dict[str, Any]:
    bound = max(_BOUNDS, key=figures.__getitem__).replace("collective_us", "collectives")
    bound = bound.replace("gap_us", "launch gaps")
    return {f"{name}_ms": sum(figures[each] for each in BUSY) / 1000, f"{name}_bound": bound}
