"""What `ktir.size` found for a deployment under load."""

from ktir.sizing.page import Plot, Point
from ktir.sizing.result import Limits, Row, Sizing
from ktir.target import WATTS

SYSTEMS = {"IBM Z": 48, "Power": 16}
"""The most cards that one system of each kind holds."""

_NOTE = (
    "All of this is modelled; nothing ran on a card. vLLM's scheduler chose the steps, as for "
    "`ktir serve --max-num-seqs BATCH --max-model-len CONTEXT`. Cards are those of one replica, "
    "and limits are on the 99th percentile. Times include collectives and the target's gaps "
    "between launches, whose costs are assumed, but not copies or host work. Energy is an upper "
    f"bound, at {WATTS} W a card whether it is busy or not."
)
_COLUMNS = {
    ">Rate": "{rate:.4g}",
    ">Cards": "{cards}",
    ">Replicas": "{replicas}",
    ">Batch": "{batch}",
    ">Context": "{context}",
    "Format": "{format}",
    "Fits": "{verdict}",
    "Sustained": "{sustained}",
    ">Most rate": "{max_rate:,.2f}",
    ">First p50 ms": "{first_token_p50_ms:,.1f}",
    ">First p99 ms": "{first_token_p99_ms:,.1f}",
    ">Next p50 ms": "{next_token_p50_ms:,.1f}",
    ">Next p99 ms": "{next_token_p99_ms:,.1f}",
    ">Tokens/s": "{tokens_per_s:,.1f}",
    ">J/token": "{joules_per_token:.3g}",
}
_LEGEND = (
    "A hollow point's rate cannot be sustained. A label gives the replicas, if there are several."
)


def meets(row: Row, limits: Limits) -> bool:
    """An answer of one token has no gaps, and so meets any limit on them."""
    times = ((row.get(name.replace("_ms", "_p99_ms")), limit) for name, limit in limits.items())
    return bool(row["sustained"]) and all(x is None or y is None or x <= y for x, y in times)


class LoadSizing(Sizing):
    """A sizing with a row for each rate of requests, on each kind of replica."""

    _columns, _note, _load = _COLUMNS, _NOTE, ("rate",)

    def _meets(self, row: Row) -> bool:
        return meets(row, self.limits)

    def _fewest(self, meeting: list[Row]) -> Row:
        """Picks the row with the fewest cards. Larger replicas win a tie, as they answer sooner."""
        best = min(meeting, key=lambda x: (x["cards"] * x["replicas"], -x["cards"]), default={})
        total = best["cards"] * best["replicas"] if best else None
        names = "cards", "replicas", "batch", "context", "quantize", "format"
        fits = {name: total <= most for name, most in SYSTEMS.items()} if total else None
        return {name: best.get(name) for name in names} | {"total_cards": total, "systems": fits}

    def _finding(self, best: Row, aim: str) -> str:
        rate = f"At {best['rate']:.4g} requests a second" if best["rate"] else "For this trace"
        aim = "sustain it" if aim == "fit" else aim
        if not (total := best["total_cards"]):
            more = " as one replica; give a limit to find how many it takes"
            return f"{rate}: none of these {aim}{more if aim == 'sustain it' else ''}."
        replicas = f"{best['replicas']} replica{'s' * (best['replicas'] > 1)} of {best['cards']}"
        systems = ", and ".join(
            f"{'fit' if total <= most else 'do not fit'} one {name} system ({most})"
            for name, most in SYSTEMS.items()
        )
        return (
            f"{rate}: the fewest cards that {aim} are {total}, as {replicas}, in {best['format']}. "
            f"They {systems}."
        )

    def _warnings(self) -> list[str]:
        overloaded = (
            "Where a rate cannot be sustained, the queue grows for as long as requests arrive, so "
            "the times to the first token are only those of this run."
        )
        is_overloaded = any(row["fits"] and not row["sustained"] for row in self.rows)
        wide = (
            "In float32, products miss the matrix unit. Give `--dtype bfloat16`, both here and to "
            "`ktir serve`, for the figures of a 16-bit server."
        )
        is_wide = any(row["format"] == "float32" for row in self.rows)
        return super()._warnings() + [overloaded] * is_overloaded + [wide] * is_wide

    def _plots(self, rows: list[Row]) -> list[Plot]:
        hint = "rate {rate:.4g}, {replicas} of {cards} cards, batch {batch}, {format}"
        plots = []
        for name, text in ("first", "ms to the first token"), ("next", "ms between tokens"):
            points = [
                Point(
                    row["rate"],
                    row[f"{name}_token_p99_ms"],
                    row["cards"],
                    label=f"×{row['replicas']}" * (row["replicas"] > 1),  # noqa: RUF001
                    hint=hint.format(**row),
                    is_hollow=not row["sustained"],
                    line=(row["cards"], row["batch"], row["context"], row["quantize"]),
                )
                for row in rows
                if row["rate"] and row[f"{name}_token_p99_ms"]
            ]
            up = f"{text}, 99th percentile, modelled"
            plots.append(Plot("requests a second", up, points, _LEGEND))
        return plots
