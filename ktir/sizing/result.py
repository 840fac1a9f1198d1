"""What `ktir.size` found, as data and as a table."""

from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ktir.report.table import plain_text, table
from ktir.sizing.page import render_page
from ktir.support.files import StrPath, atomic_file
from ktir.target import WATTS

Row = dict[str, Any]
"""Figures by their names, in types that `json` can write."""

NOTE = (
    "All of this is modelled; nothing ran on a card. Memory is one card's. The first token is that "
    "of one prompt as long as the context, and the next is with every sequence at that length. "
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


@dataclass(frozen=True, repr=False)
class Sizing:
    """It prints as a table."""

    rows: list[dict[str, Any]]
    limits: dict[str, float | None]
    left_out: tuple[str, ...] = ()
    """The parts of the model that no figure counts."""

    def to_dict(self) -> dict[str, Any]:
        """`fewest_cards` has, for each batch and context, the least that meet the limits."""
        fewest = {}
        for row in self.rows:
            load = {name: row[name] for name in ("batch", "context")}
            meeting = [x for x in self.rows if load.items() <= x.items() and self._meets(x)]
            best = min(meeting, key=lambda x: x["cards"], default={})
            fewest[*load.values()] = load | {
                name: best.get(name) for name in ("cards", "quantize", "format")
            }
        found = {"rows": self.rows, "fewest_cards": [*fewest.values()], **self.limits}
        return found | {"left_out": list(self.left_out), "note": NOTE}

    def write_html(self, path: StrPath, title: str = "ktir size") -> None:
        """Write one self-contained page, which plots throughput against latency."""
        columns, cells = self._cells()
        page = render_page(
            title, self.rows, columns, cells, [*self._findings(), NOTE], self._warnings()
        )
        with atomic_file(path) as file:
            file.write_text(page, encoding="utf-8")

    def __rich__(self) -> RenderableType:
        top, findings = map(Text, self._warnings()), map(Text, self._findings())
        return Group(*top, table(*self._cells()), *findings, Text(NOTE, style="dim"))

    def __repr__(self) -> str:
        return plain_text(self.__rich__())

    def _meets(self, row: dict[str, Any]) -> bool:
        limits = ((row[name], limit) for name, limit in self.limits.items() if limit is not None)
        return row["fits"] and all(time is not None and time <= limit for time, limit in limits)

    def _warnings(self) -> list[str]:
        lines = []
        if self.left_out:
            parts = " and ".join(self.left_out)
            lines.append(f"Only the decoder is sized: no time or memory is counted for {parts}.")
        if self.limits.get("next_token_ms") is not None and any(
            row["sequences_per_s"] for row in self.rows
        ):
            lines.append("This model is an encoder, which has no next token to meet a limit with.")
        return lines

    def _findings(self) -> list[str]:
        aim = "meet the limits" if any(x is not None for x in self.limits.values()) else "fit"
        lines = [
            f"Batch {each['batch']}, context {each['context']}: "
            + (
                f"the fewest cards that {aim} are {each['cards']}, in {each['format']}."
                if each["cards"]
                else f"none of these {aim}."
            )
            for each in self.to_dict()["fewest_cards"]
        ]
        reasons = (row["reason"] for row in self.rows if row["reason"] not in (None, "memory"))
        return [*lines, *(f"Refused: {reason}" for reason in dict.fromkeys(reasons))]

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        """Without the columns that no row fills."""
        rows = [{name: _cell(form, row) for name, form in _COLUMNS.items()} for row in self.rows]
        columns = [name for name in _COLUMNS if any(row[name] for row in rows)]
        return columns, [[row[name] for name in columns] for row in rows]


def _cell(form: str, row: dict[str, Any]) -> str:
    known = {name: value for name, value in row.items() if value is not None}
    known |= {name.replace("bytes", "gb"): x / 1e9 for name, x in known.items() if "bytes" in name}
    verdict = {None: "yes", "memory": "no"}.get(row["reason"], "refused")
    try:
        return form.format(**known, verdict=verdict)
    except KeyError:
        return ""
