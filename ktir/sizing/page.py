"""A sizing as one HTML file with no script: a plot of throughput against latency, and the table."""

from collections.abc import Iterator, Sequence
from html import escape
from math import log10
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 880, 440, 72, 48, 24
_COLOURS = ("#0f62fe", "#d02670", "#007d79", "#b28600", "#8a3ffc", "#fa4d56", "#198038", "#6f6f6f")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
svg { width: 100%; max-width: 55rem; font-size: 12px; fill: currentColor }
line { stroke: #8884 }
div { overflow-x: auto }
table { font-size: 13px; border-collapse: collapse;
  font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .55rem; border-bottom: 1px solid #8884; text-align: left }
.number { text-align: right }
"""
_LEGEND = (
    "Each label is batch × context. Hollow points are quantised. Up and to the left is better."  # noqa: RUF001
)


def render_page(
    title: str,
    rows: Sequence[dict[str, Any]],
    columns: Sequence[str],
    cells: Sequence[Sequence[str]],
    notes: Sequence[str],
    warnings: Sequence[str],
) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        kinds = (" class=number" * name.startswith(">") for name in columns)
        pairs = zip(kinds, texts, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(text)}</{tag}>' for kind, text in pairs)}</tr>"

    table = [line("th", [name.lstrip(">") for name in columns]), *(line("td", x) for x in cells)]
    return "\n".join(
        [
            "<!doctype html><html lang=en><meta charset=utf-8><link rel=icon href=data:,>",
            '<meta name=viewport content="width=device-width">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
            *(f"<p><b>{escape(warning)}</b></p>" for warning in warnings),
            *_plot([row for row in rows if row["fits"]]),
            f"<div><table>{''.join(table)}</table></div>",
            *(f"<p>{escape(note)}</p>" for note in notes),
        ]
    )


class _Axis:
    """Logarithmic, with ticks at 1, 2 and 5 times the powers of ten."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low, self._high = log10(min(values) / 1.5), log10(max(values) * 1.5)
        self._start, self._length = start, end - start
        steps = (n * 10.0**power for power in range(-4, 10) for n in (1, 2, 5))
        self.ticks = [step for step in steps if self._low <= log10(step) <= self._high]

    def __call__(self, value: float) -> int:
        share = (log10(value) - self._low) / (self._high - self._low)
        return round(self._start + share * self._length)


def _plot(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    if not rows:
        return
    across, up, labels = (
        ("next_token_ms", "tokens_per_s", ("ms between tokens", "tokens per second"))
        if rows[0]["next_token_ms"]
        else ("first_token_ms", "sequences_per_s", ("ms for a batch", "sequences per second"))
    )
    floor, right = _HEIGHT - _BOTTOM, _WIDTH - _EDGE
    x = _Axis([row[across] for row in rows], _LEFT, right)
    y = _Axis([row[up] for row in rows], floor, _EDGE)
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role=img aria-label="{" and ".join(labels)}">'
    for tick in x.ticks:
        yield f'<line x1={x(tick)} x2={x(tick)} y1={_EDGE} y2="{floor}"/>'
        yield _text(x(tick), floor + 16, f"{tick:,g}", "middle")
    for tick in y.ticks:
        yield f'<line x1={_LEFT} x2={right} y1={y(tick)} y2="{y(tick)}"/>'
        yield _text(_LEFT - 6, y(tick) + 4, f"{tick:,g}", "end")
    yield _text(_WIDTH // 2, _HEIGHT - 8, f"{labels[0]}, modelled", "middle")
    yield _text(0, 12, labels[1], "start")
    colours = dict(zip(sorted({row["cards"] for row in rows}), _COLOURS, strict=False))
    for number, (cards, colour) in enumerate(reversed(colours.items())):
        name = f"● {cards} card{'s' * (cards > 1)}"
        yield f"<g fill={colour}>{_text(right - 80 * number, 12, name, 'end')}</g>"
    taken: list[tuple[int, int]] = []
    for row in rows:
        at, colour = (x(row[across]), y(row[up])), colours[row["cards"]]
        fill = colour if row["format"] == "float16" else "transparent"
        hint = "cards {cards}, batch {batch}, context {context}, {format}".format(**row)
        yield f"<circle cx={at[0]} cy={at[1]} r=5 stroke={colour} stroke-width=2 fill={fill}>"
        yield f"<title>{escape(hint)}</title></circle>"
        if not any(abs(a - at[0]) < 64 and abs(b - at[1]) < 12 for a, b in taken):
            taken.append(at)
            yield _text(at[0] + 8, at[1] - 6, f"{row['batch']}×{row['context']}", "start")  # noqa: RUF001
    yield f"</svg><p>{_LEGEND}</p>"


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f"<text x={x} y={y} text-anchor={anchor}>{escape(text)}</text>"
