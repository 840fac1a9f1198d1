"""What `ktir.size` found for fine-tuning."""

from ktir.sizing.page import Plot, Point
from ktir.sizing.result import Row, Sizing
from ktir.target import WATTS

METHODS = {"full": "Full fine-tuning", "lora": "LoRA"}

_NOTE = (
    "All of this is modelled; nothing ran on a card. The optimiser is AdamW. Cards are those of "
    "one replica, the replicas divide the batch, and memory is one card's. Times include "
    "collectives and the target's gaps between launches, whose costs are assumed, but not copies "
    f"or host work. Energy is an upper bound, at {WATTS} W a card."
)
_COLUMNS = {
    "Train": "{train}",
    ">Cards": "{cards}",
    ">Replicas": "{replicas}",
    ">Batch": "{batch}",
    ">Context": "{context}",
    "Format": "{format}",
    "Fits": "{verdict}",
    ">Frozen GB": "{weight_gb:.1f}",
    ">Trained GB": "{state_gb:.1f}",
    ">Activations GB": "{activation_gb:.1f}",
    ">Step ms": "{step_ms:,.1f}",
    ">Tokens/s": "{tokens_per_s:,.1f}",
    ">J/token": "{joules_per_token:.3g}",
    "Bound by": "{step_bound}",
}
_LEGEND = "Each label is batch × context. Hollow points are LoRA. Up and to the left is better."  # noqa: RUF001


class TrainingSizing(Sizing):
    """A sizing with a row for each method of fine-tuning, on each grid of cards."""

    _columns, _note, _load = _COLUMNS, _NOTE, ("train", "batch", "context")

    def _fewest(self, meeting: list[Row]) -> Row:
        best = min(meeting, key=lambda x: (_total(x), -x["tokens_per_s"]), default={})
        found = {name: best.get(name) for name in ("cards", "replicas", "format", "tokens_per_s")}
        return found | {"total_cards": _total(best) if best else None}

    def _finding(self, best: Row, aim: str) -> str:
        found = f"none of these {aim}"
        if total := best["total_cards"]:
            rate = f"{best['tokens_per_s']:,.1f} tokens a second"
            found = f"the fewest cards that {aim} are {total}, at {rate}"
        load = f"batch {best['batch']}, context {best['context']}"
        return f"{METHODS[best['train']]}, {load}: {found}."

    def _plots(self, rows: list[Row]) -> list[Plot]:
        hint = "{train}, cards {cards}, replicas {replicas}, batch {batch}, context {context}"
        points = [
            Point(
                row["memory_bytes"] / 1e9,
                row["tokens_per_s"],
                _total(row),
                label=f"{row['batch']}×{row['context']}",  # noqa: RUF001
                hint=hint.format(**row),
                is_hollow=row["train"] == "lora",
            )
            for row in rows
        ]
        return [Plot("GB on each card", "tokens per second, modelled", points, _LEGEND)]


def _total(row: Row) -> int:
    return int(row["cards"] * row["replicas"])
