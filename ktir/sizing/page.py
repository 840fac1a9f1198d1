"""A sizing as one HTML file with no script: its plots, and its table."""

from collections.abc import Hashable, Iterator, Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 880, 440, 72, 48, 24
_COLOURS = ("#0f62fe", "#d02670", "#007d79", "#b28600", "#8a3ffc", "#fa4d56", "#198038", "#6f6f6f")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 84rem; margin: 2rem auto; padding: 0 1rem }
svg { width: 100%; max-width: 55rem; font-size: 12px; fill: currentColor }
line { stroke: #8884 }
div { overflow-x: auto }
table { font-size: 13px; border-collapse: collapse;
  font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .55rem; border-bottom: 1px solid #8884; text-align: left }
.number { text-align: right }
"""


class Point(NamedTuple):
    x: float
    y: float
    cards: int
    """The number of cards, which decides the point's colour."""
    label: str
    hint: str
    is_hollow: bool
    line: Hashable = None
    """Points that have the same one are joined."""


class Plot(NamedTuple):
    across: str
    up: str
    points: Sequence[Point]
    legend: str


def render_page(
    title: str,
    plots: Sequence[Plot],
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
            *(part for plot in plots if plot.points for part in _plot(plot)),
            f"<div><table>{''.join(table)}</table></div>",
            *(f"<p>{escape(note)}</p>" for note in notes),
        ]
    )


class _Axis:
    """Logarithmic, with ticks at 1, 2 and 5 times the powers of ten."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low, self._high = log10(min(values) / 1.5), log10(max(values) * 1.5)
        self._start, self._length = start, end - start
        powers = range(floor(self._low), ceil(self._high))
        steps = (n * 10.0**power for power in powers for n in (1, 2, 5))
        self.ticks = [step for step in steps if self._low <= log10(step) <= self._high]

    def __call__(self, value: float) -> int:
        share = (log10(value) - self._low) / (self._high - self._low)
        return round(self._start + share * self._length)


def _plot(plot: Plot) -> Iterator[str]:
    """Draws one plot as SVG."""
    bottom, right, points = _HEIGHT - _BOTTOM, _WIDTH - _EDGE, plot.points
    x = _Axis([point.x for point in points], _LEFT, right)
    y = _Axis([point.y for point in points], bottom, _EDGE)
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role=img aria-label="{plot.up} by {plot.across}">'
    for tick in x.ticks:
        yield f'<line x1={x(tick)} x2={x(tick)} y1={_EDGE} y2="{bottom}"/>'
        yield _text(x(tick), bottom + 16, f"{tick:,g}", "middle")
    for tick in y.ticks:
        yield f'<line x1={_LEFT} x2={right} y1={y(tick)} y2="{y(tick)}"/>'
        yield _text(_LEFT - 6, y(tick) + 4, f"{tick:,g}", "end")
    yield _text(_WIDTH // 2, _HEIGHT - 8, plot.across, "middle")
    yield _text(0, 12, plot.up, "start")
    colours = dict(zip(sorted({point.cards for point in points}), _COLOURS, strict=False))
    for number, (cards, colour) in enumerate(reversed(colours.items())):
        name = f"● {cards} card{'s' * (cards > 1)}"
        yield f"<g fill={colour}>{_text(right - 70 * number, 12, name, 'end')}</g>"
    for line, cards in {point.line: point.cards for point in points if point.line}.items():
        path = " ".join(f"{x(p.x)},{y(p.y)}" for p in sorted(p for p in points if p.line == line))
        yield f'<polyline fill=none stroke={colours[cards]} points="{path}"/>'
    taken: list[tuple[int, int]] = []
    for point in points:
        at, colour = (x(point.x), y(point.y)), colours[point.cards]
        fill = "Canvas" if point.is_hollow else colour
        yield f"<circle cx={at[0]} cy={at[1]} r=5 stroke={colour} stroke-width=2 fill={fill}>"
        yield f"<title>{escape(point.hint)}</title></circle>"
        is_crowded = any(
            abs(a - at[0]) < 8 * len(point.label) and abs(b - at[1]) < 12 for a, b in taken
        )
        if point.label and not is_crowded:
            taken.append(at)
            yield _text(at[0] + 8, at[1] - 6, point.label, "start")
    yield f"</svg><p>{plot.legend}</p>"


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f"<text x={x} y={y} text-anchor={anchor}>{escape(text)}</text>"
