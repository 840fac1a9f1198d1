"""`ktir.size`: how many cards a model needs, from the plans of the programs that would serve it."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from math import inf
from os import PathLike
from typing import Any

from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.runtime.compilation import log
from ktir.runtime.settings import settings_for
from ktir.sizing.batches import FIGURES, batch_figures
from ktir.sizing.costs import Costs
from ktir.sizing.result import Row, Sizing
from ktir.support.collector import paused_collector
from ktir.target import Target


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
    with paused_collector():
        workloads = Workloads(model, {})
    target = target or Target()
    costs = cache(lambda n, format: Costs(workloads.skeleton, n, format, tp_plan, target))
    choices: list[Any] = list(product(*counts, formats))
    rows = []
    with mlir_context():
        for number, choice in enumerate(choices, start=1):
            log.info(
                "Sizing %d of %d: cards %d, batch %d, context %d, %s", number, len(choices), *choice
            )
            row: Row = dict(zip(("cards", "batch", "context", "quantize"), choice, strict=True))
            row["format"] = _format_name(workloads.skeleton.format, row["quantize"])
            row |= {"fits": False, "reason": None} | dict.fromkeys(FIGURES)
            try:
                with paused_collector():
                    workload = workloads.serving(row["batch"], row["context"])
                row |= batch_figures(workload, costs(row["cards"], row["quantize"]), row, target)
            except Error as error:
                row["reason"] = str(error).partition("\n")[0]
            rows.append(row)
        return Sizing(rows, limits, tuple(workloads.left_out))


def _format_name(own: str | None, quantize: str) -> str:
    if own and quantize == "int4":  # which keeps a checkpoint's own 4 bits
        own = own.replace("int4 widened to float16", "int4")
    formats = dict.fromkeys(x for x in (own, quantize) if x and x != "none")
    return ", the rest in ".join(formats) or "float16"


def _listed(values: object) -> list[Any]:
    given = values if isinstance(values, list | tuple | range) else [values]
    return list({repr(each): each for each in given}.values())  # a wrong one may have no hash


def _counts(name: str, values: object) -> list[int]:
    if not (counts := _listed(values)) or not all(type(n) is int and n > 0 for n in counts):
        raise Error(f"{name} must be positive whole numbers, but is {values!r}")
    return counts
