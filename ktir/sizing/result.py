"""What `ktir.size` found, as data and as a table."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rich.console import Group, RenderableType
from rich.text import Text

from ktir.report.table import plain_text, table
from ktir.sizing.page import Plot, Point, render_page
from ktir.support.files import StrPath, atomic_file
from ktir.target import WATTS

Row = dict[str, Any]
"""Figures by their names, in types that `json` can write."""
Limits = dict[str, float | None]
DTYPES = "float16", "bfloat16", "float32"
"""The formats that are not quantised."""

NOTE = (
    "All of this is modelled; nothing ran on a card. Memory is one card's. The first token is that "
    "of one prompt as long as the context, and the next is with every sequence at that length. "
    "For a model that does not generate, the first time is that of one call. "
    "Times include collectives and the target's gaps between launches, whose costs are assumed, "
    "but not copies or host work. "
    f"Energy is an upper bound, at {WATTS} W a card."
)
_COLUMNS = {
    ">Cards": "{cards}",
    ">Batch": "{batch}",
    ">Context": "{context}",
    "Format": "{format}",
    "Fits": "{verdict}",
    ">Weights GB": "{weight_gb:.1f}",
    ">Cache GB": "{state_gb:.1f}",
    ">First ms": "{first_token_ms:,.1f}",
    ">Next ms": "{next_token_ms:,.1f}",
    ">Tokens/s": "{tokens_per_s:,.1f}",
    ">Sequences/s": "{sequences_per_s:,.1f}",
    ">J/token": "{joules_per_token:.3g}",
    "First bound by": "{first_token_bound}",
    "Next bound by": "{next_token_bound}",
}

_LEGEND = (
    "Each label is batch × context. Hollow points are quantised. Up and to the left is better."  # noqa: RUF001
)


@dataclass(frozen=True, repr=False)
class Sizing:
    """The result of `ktir.size`: a row for each combination. It prints as a table."""

    rows: list[Row]
    limits: Limits
    left_out: tuple[str, ...] = ()
    """The parts of the model that no figure counts."""

    _columns: ClassVar[dict[str, str]] = _COLUMNS
    _note: ClassVar[str] = NOTE
    _load: ClassVar[tuple[str, ...]] = "batch", "context"
    """The keys of a row that say what is asked of the cards."""

    def to_dict(self) -> dict[str, Any]:
        """`fewest_cards` has, for each load, the least that meet the limits."""
        fewest = {}
        for row in self.rows:
            load = {name: row[name] for name in self._load}
            meeting = [x for x in self.rows if load.items() <= x.items() and self._meets(x)]
            fewest[*load.values()] = load | self._fewest(meeting)
        found = {"rows": self.rows, "fewest_cards": [*fewest.values()], **self.limits}
        return found | {"left_out": list(self.left_out), "note": self._note}

    def write_html(self, path: StrPath, title: str = "ktir size") -> None:
        """Write one self-contained page, with plots and the table."""
        plots = self._plots([row for row in self.rows if row["fits"]])
        notes = [*self._findings(), self._note]
        page = render_page(title, plots, *self._cells(), notes, self._warnings())
        with atomic_file(path) as file:
            file.write_text(page, encoding="utf-8")

    def __rich__(self) -> RenderableType:
        top, findings = map(Text, self._warnings()), map(Text, self._findings())
        return Group(*top, table(*self._cells()), *findings, Text(self._note, style="dim"))

    def __repr__(self) -> str:
        return plain_text(self.__rich__())

    def _meets(self, row: Row) -> bool:
        limits = ((row[name], limit) for name, limit in self.limits.items() if limit is not None)
        return row["fits"] and all(time is not None and time <= limit for time, limit in limits)

    def _fewest(self, meeting: list[Row]) -> Row:
        best = min(meeting, key=lambda x: x["cards"], default={})
        return {name: best.get(name) for name in ("cards", "quantize", "format")}

    def _plots(self, rows: list[Row]) -> list[Plot]:
        across, up, *labels = (
            ("first_token_ms", "sequences_per_s", "ms for a batch", "sequences per second")
            if any(row["sequences_per_s"] for row in rows)
            else ("next_token_ms", "tokens_per_s", "ms between tokens", "tokens per second")
        )
        context = "context {context}, " if any(row["context"] for row in rows) else ""
        hint = "cards {cards}, batch {batch}, " + context + "{format}"
        points = [
            Point(
                row[across],
                row[up],
                row["cards"],
                label="×".join(str(row[x]) for x in ("batch", "context") if row[x]),  # noqa: RUF001
                hint=hint.format(**row),
                is_hollow=row["format"] not in DTYPES,
            )
            for row in rows
        ]
        return [Plot(f"{labels[0]}, modelled", labels[1], points, _LEGEND)]

    def _warnings(self) -> list[str]:
        lines = []
        if self.left_out:
            parts = " and ".join(self.left_out)
            lines.append(f"Only the decoder is sized: no time or memory is counted for {parts}.")
        if self.limits.get("next_token_ms") is not None and any(
            row.get("sequences_per_s") for row in self.rows
        ):
            lines.append("This model is an encoder, which has no next token to meet a limit with.")
        return lines

    def _findings(self) -> list[str]:
        aim = "meet the limits" if any(x is not None for x in self.limits.values()) else "fit"
        lines = [self._finding(each, aim) for each in self.to_dict()["fewest_cards"]]
        reasons = (row["reason"] for row in self.rows if row["reason"] not in (None, "memory"))
        return [*lines, *(f"Refused: {reason}" for reason in dict.fromkeys(reasons))]

    def _finding(self, best: Row, aim: str) -> str:
        found = f"the fewest cards that {aim} are {best['cards']}, in {best['format']}"
        found = found if best["cards"] else f"none of these {aim}"
        context = f", context {best['context']}" if best["context"] else ""
        return f"Batch {best['batch']}{context}: {found}."

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        """Gives the table's headings and cells, without the columns that no row fills."""
        rows = [
            {name: _cell(form, row) for name, form in self._columns.items()} for row in self.rows
        ]
        columns = [name for name in self._columns if any(row[name] for row in rows)]
        return columns, [[row[name] for name in columns] for row in rows]


def _cell(form: str, row: Row) -> str:
    known = {name: value for name, value in row.items() if value is not None}
    known |= {name.replace("bytes", "gb"): x / 1e9 for name, x in known.items() if "bytes" in name}
    verdict = {None: "yes", "memory": "no"}.get(row["reason"], "refused")
    known |= {name: "yes" if x else "no" for name, x in known.items() if isinstance(x, bool)}
    try:
        return form.format(**known, verdict=verdict)
    except KeyError:
        return ""
