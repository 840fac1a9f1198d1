"""Comparing the plans of two programs, module by module."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ktir.errors import Error
from ktir.report.report import OpEntry, Report
from ktir.report.table import ROWS, printable, table
from ktir.report.units import size_text, split_text

_TOTALS = {
    "time_us": "Modelled us",
    "latency_us": "With copies, us",
    "ddr_bytes": "LPDDR5 traffic",
    "memory_bytes": "LPDDR5 used",
    "launches": "Launches",
    "restickifies": "Restickifies",
}
_NO_PATHS = (
    "A plan has no module paths, so its ops are compared as a whole. Write IR with "
    "--mlir-print-debuginfo, or with program.ir(stage, locations=True), to keep them."
)


def compare(a: Mapping[str, Report], b: Mapping[str, Report]) -> list[dict[str, Any]]:
    """Compares the entry points that two programs have in common, or their only ones."""
    if len(a) == len(b) == 1:
        return [{"name": next(iter(b))} | _compared(*a.values(), *b.values())]
    if not (names := [name for name in a if name in b]):
        raise Error(f"no entry point is in both programs: {', '.join(a)} against {', '.join(b)}")
    return [{"name": name} | _compared(a[name], b[name]) for name in names]


def _compared(a: Report, b: Report) -> dict[str, Any]:
    has_paths = [any(op.module for op in each.ops) for each in (a, b)]
    sides = [defaultdict[str, list[OpEntry]](list) for _ in (a, b)]
    for side, report in zip(sides, (a, b), strict=True):
        for op in report.ops:
            side[op.module if all(has_paths) else ""].append(op)
    modules = [_module(name, sides[0][name], sides[1][name]) for name in {**sides[0], **sides[1]}]
    totals = {"a": a.totals(), "b": b.totals()}
    notes = [f"{side.upper()}: {x['left_out']}" for side, x in totals.items() if x["left_out"]]
    return {
        **{side: {name: each[name] for name in _TOTALS} for side, each in totals.items()},
        "modules": sorted(modules, key=lambda module: -abs(module["delta_us"])),
        "notes": notes + [_NO_PATHS] * (not all(has_paths)),
    }


def _module(name: str, a: Sequence[OpEntry], b: Sequence[OpEntry]) -> dict[str, Any]:
    first, second = (
        {
            "time_us": sum(op.time_us for op in ops),
            "ddr_bytes": sum(op.ddr_bytes for op in ops),
            "ops": len(ops),
        }
        for ops in (a, b)
    )
    return {
        "module": name,
        "a": first,
        "b": second,
        "delta_us": second["time_us"] - first["time_us"],
        "removed": _lacking(a, b),
        "added": _lacking(b, a),
    }


def _lacking(ops: Sequence[OpEntry], others: Sequence[OpEntry]) -> list[str]:
    """Describes the ops that have no equal among the others, the costliest first."""
    own = Counter(_described(op) for op in sorted(ops, key=lambda op: -op.time_us))
    return list((own - Counter(map(_described, others))).elements())


def _described(op: OpEntry) -> str:
    parts = [op.opfunc, "x".join(map(str, op.sizes)), split_text(op.splits)]
    parts += [f"{op.trips} trips" * (op.trips > 1), f"({','.join(op.memory)})"]
    return " ".join(filter(None, parts))


def tables(entries: Iterable[dict[str, Any]]) -> RenderableType:
    """Shows what `compare` gives. Layers that have changed alike share a row."""
    parts: list[RenderableType] = []
    for entry in entries:
        rows = (_total(name, entry["a"][name], entry["b"][name]) for name in _TOTALS)
        parts.append(table([f"Entry point {printable(entry['name'])}", ">A", ">B", ">B / A"], rows))
        alike = defaultdict[tuple[str, ...], list[dict[str, Any]]](list)
        for module in entry["modules"]:
            if module["removed"] or module["added"] or module["a"] != module["b"]:
                pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", module["module"])
                alike[pattern, *module["removed"][:1], *module["added"][:1]].append(module)
        names = sorted(alike, key=lambda name: -abs(sum(x["delta_us"] for x in alike[name])))
        changed = [_row(name[0], alike[name]) for name in names[:ROWS]]
        if rest := [module for name in names[ROWS:] for module in alike[name]]:
            changed.append((*_row("others", rest)[:-1], ""))
        columns = ["Module", ">Count", ">A us", ">B us", ">Change", ">A LPDDR5", ">B LPDDR5", "Ops"]
        parts.append(table(columns, changed) if changed else Text("No module's ops differ."))
        parts += (Text(note, style="dim") for note in entry["notes"])
    return Group(*parts)


def _total(name: str, a: float, b: float) -> tuple[str, ...]:
    def text(figure: float) -> str:
        if name.endswith("_bytes"):
            return size_text(int(figure))
        return f"{figure:,.1f}" if name.endswith("_us") else str(figure)

    return _TOTALS[name], text(a), text(b), f"{b / a:.3f}" if a else ""


def _row(name: str, group: Sequence[dict[str, Any]]) -> tuple[object, ...]:
    """Gives a row for modules, with the costliest op that the first has lost and has gained."""
    first = group[0]
    times, sizes = (
        [sum(x[s][key] for x in group) for s in "ab"] for key in ("time_us", "ddr_bytes")
    )
    changes = [
        f"{sign} {ops[0]}" + f" and {len(ops) - 1} more" * (len(ops) > 1)
        for sign, ops in (("-", first["removed"]), ("+", first["added"]))
        if ops
    ]
    return (
        (name if len(group) > 1 else first["module"]) or "(top level)",
        len(group),
        *(f"{time:,.1f}" for time in times),
        f"{times[1] - times[0]:+,.1f}",
        *map(size_text, sizes),
        "; ".join(changes),
    )
