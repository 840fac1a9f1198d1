"""What the three kinds of sizing share: the values to combine, and a row for each combination."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any

from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.runtime.compilation import log
from ktir.runtime.settings import settings_for
from ktir.sizing.members import Member, member_of
from ktir.sizing.result import DTYPES, Limits, Row
from ktir.target import Target

CONTEXT = 2048
"""The length of a sequence, if none is given."""


@dataclass(frozen=True)
class Sweep:
    """The arguments of `ktir.size` that every kind of sizing takes. `None` is for the default."""

    models: Sequence[object]
    cards: list[int]
    batch: list[int] | None
    context: list[int] | None
    quantize: list[str]
    limits: Limits
    dtype: str | None
    cache_dtype: str | None
    tp_plan: object
    target: Target

    def __post_init__(self) -> None:
        if not self.models:
            raise Error("the list of models is empty")
        if not self.quantize:
            raise Error("quantize must list at least one format")
        if self.dtype not in (None, *DTYPES):
            raise Error(f"dtype must be one of {', '.join(DTYPES)}, but is {self.dtype!r}")
        for name, limit in self.limits.items():
            if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < inf):
                raise Error(f"{name} must be a number that is not negative, but is {limit!r}")
        for count, format in product(self.cards, self.quantize):  # the compiler checks these
            quantize = None if format == "none" else format
            settings_for(None, self.target, cards=count, quantize=quantize)

    def members(self) -> list[Member]:
        """Opens the models, which for Hugging Face's means building them without weights."""
        return [member_of(each, self.cache_dtype, self.dtype) for each in self.models]

    def axes(self, batch: int, context: int | None) -> dict[str, list[Any]]:
        """Gives the values to combine, with these defaults for the batch and the context."""
        return {
            "cards": self.cards,
            "batch": self.batch or [batch],
            "context": self.context or [context],
            "quantize": self.quantize,
        }


def rows_for(
    axes: Mapping[str, list[Any]],
    members: Sequence[Member],
    blank: Row,
    figures: Callable[[Row], Row],
) -> list[Row]:
    """Gives a row for each combination. One that is refused has `blank` in place of its figures."""
    rows: list[Row] = [dict(zip(axes, x, strict=True)) for x in product(*axes.values())]
    with mlir_context():
        for number, row in enumerate(rows, start=1):
            choice = ", ".join(f"{name} {value}" for name, value in row.items())
            log.info("Sizing %d of %d: %s", number, len(rows), choice)
            formats = dict.fromkeys(each.format(row["quantize"]) for each in members)
            row |= {"format": " and ".join(formats), "fits": False, "reason": None} | blank
            try:
                row |= figures(row)
            except Error as error:
                row["reason"] = str(error).partition("\n")[0]
    return rows


def listed(values: object) -> list[Any]:
    """Turns one value or several into a list without repeats."""
    given = values if isinstance(values, list | tuple | range) else [values]
    return list({repr(each): each for each in given}.values())  # a wrong one may have no hash


def counts(name: str, values: object) -> list[int]:
    """Lists the values of the argument `name`, which must all be positive whole numbers."""
    if not (found := listed(values)) or not all(type(n) is int and n > 0 for n in found):
        raise Error(f"{name} must be positive whole numbers, but is {values!r}")
    return found
