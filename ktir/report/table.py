"""A report as text."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ktir.report.units import size_text, split_text
from ktir.sim.faults import describe_cores

ROWS = 20


def tables(report: dict[str, Any]) -> RenderableType:
    parts: list[RenderableType] = [summary(report)]
    if report["entries"]:
        parts.append(calls("Entry point", report["entries"]))
    if report["ops"]:
        parts.append(_ops(report))
    if host := [work for work in report["host_work"] if work["kind"] == "host"]:
        rows = ((work["op"], _short(work["source"]), work["reason"]) for work in host)
        parts.append(table(["Host op", "Source", "Cause"], rows))
    if report["unconfirmed"]:
        parts.append(_unconfirmed(report))
    return Group(*parts, *(Text(note, style="dim") for note in report["notes"]))


def kernel_tables(report: dict[str, Any]) -> RenderableType:
    """Shows a lone kernel's totals, its costliest ops, and the cores that have equal shares."""
    fits = "" if report["lx_peak_bytes"] <= report["lx_bytes"] else ", which does not fit"
    peak, capacity = (size_text(report[name]) for name in ("lx_peak_bytes", "lx_bytes"))
    lines = {
        "Modelled time": f"{report['time_us']:,.1f} us",
        "LPDDR5 traffic": size_text(report["ddr_bytes"]),
        "LX peak": f"{peak} of {capacity} per core{fits}",
    }
    if other := report["spilled"]:
        lines["With its LX in LPDDR5"] = (
            f"{other['time_us']:,.1f} us, {size_text(other['ddr_bytes'])}"
        )
    ops = (
        (
            op["op"] + "~" * op["extrapolated"],
            *(op["runs"], op["cores"], size_text(op["ddr_bytes"]), f"{op['time_us']:,.1f}"),
            *(op["bound"], _short(op["source"])),
        )
        for op in sorted(report["ops"], key=lambda op: -op["time_us"])[:ROWS]
    )
    alike: dict[tuple[str, str], list[int]] = {}
    for core, share in enumerate(report["cores"]):
        alike.setdefault((f"{share['time_us']:,.1f}", size_text(share["ddr_bytes"])), []).append(
            core
        )
    shares = ((describe_cores(cores), *share) for share, cores in alike.items())
    return Group(
        _grid(lines),
        table(["Op", ">Runs", ">Cores", ">LPDDR5", ">us", "Bound by", "Source"], ops),
        table(["Share of", ">Busy us", ">LPDDR5"], shares),
        Text("An op marked ~ is unlike those that the cost model was fitted to.", style="dim"),
    )


def _grid(lines: dict[str, str]) -> Table:
    grid = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for name, text in lines.items():
        grid.add_row(name, text)
    return grid


def calls(title: str, listed: Iterable[dict[str, Any]]) -> Table:
    """Lists entry points or programs, each with the modelled figures of one call."""
    rows = (
        (x["name"], f"{x['time_us']:,.1f}", f"{x['latency_us']:,.1f}", size_text(x["memory_bytes"]))
        for x in listed
    )
    return table([title, ">Modelled us", ">Latency us", ">LPDDR5"], rows)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name starts with `>` is aligned right. Cells are never read as markup."""
    headers = [
        Column(name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold")
        for name in columns
    ]
    result = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def printable(text: str) -> str:
    """Escapes the control characters in a text, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def plain_text(renderable: RenderableType) -> str:
    file = io.StringIO()
    Console(file=file, width=160, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def summary(report: dict[str, Any]) -> RenderableType:
    """Shows a report's totals, which stand above its ops."""

    def against(actual: str, least: str) -> str:
        known = report[actual] and report[least]
        return f", {report[actual] / report[least]:.2f} times" if known else ", against"

    lines = {
        "Modelled time": f"{report['time_us']:,.1f} us{against('time_us', 'floor_us')} "
        f"the floor of {report['floor_us']:,.1f} us",
        "Launch gaps": f"{report['gap_us']:,.1f} us more (assumed)",
        "LPDDR5 traffic": f"{size_text(report['ddr_bytes'])}"
        f"{against('ddr_bytes', 'min_ddr_bytes')} "
        f"the minimum of {size_text(report['min_ddr_bytes'])}",
        "LX peak": f"{size_text(report['lx_peak_bytes'])} of "
        f"{size_text(report['lx_bytes'])} per core",
        "With copies": f"{report['latency_us']:,.1f} us a call, of which {report['copies']} copies "
        f"take {report['copy_us']:,.1f} us (assumed); "
        f"{report['calls_per_s'] or 0:,.1f} calls a second",
        "LPDDR5 used": "{} of {}: weights {}, state {}".format(
            *(size_text(report[f"{name}_bytes"]) for name in ("memory", "card", "weight", "state"))
        ),
        "Device": "ops {}, restickifies {restickifies}, launches {launches}, cores {cores}".format(
            len(report["ops"]), **report
        ),
        "Host": f"ops {len(report['host_ops'])}, preparation ops {len(report['prep_ops'])}",
    }
    if report["collectives"]:
        lines["Collectives"] = (
            "{collectives} among {cards} cards, {collective_us:,.1f} us (assumed)".format(**report)
        )
    if report["recomputed_us"]:
        saved, time_us = size_text(report["recomputation_saves_bytes"]), report["recomputed_us"]
        lines["Checkpoints"] = f"save about {saved} of LPDDR5, and take {time_us:,.1f} us again"
    grid = _grid(lines)
    heading = " ".join(filter(None, (report["left_out"], report["advice"])))
    return Group(Text(heading, style="bold"), grid) if heading else grid


def _ops(report: dict[str, Any]) -> Table:
    """Lists the ops in order or, if there are too many, the costliest, with equal ones on a row."""
    groups = [[op] for op in report["ops"]]
    if len(groups) > ROWS:
        alike: dict[object, list[dict[str, Any]]] = {}
        for op in report["ops"]:
            key = (
                op["opfunc"],
                str([op["sizes"], op["fold"]]),
                op["time_us"],
                op["source"].partition(" (")[0],
            )
            alike.setdefault(key, []).append(op)
        groups = sorted(alike.values(), key=lambda ops: -ops[0]["time_us"] * len(ops))
    rows = [
        (
            op["opfunc"] + "~" * op["extrapolated"] + "*" * op["narrowed"],
            1 + len(repeats),
            "x".join(map(str, op["sizes"])),
            split_text(op["splits"]) or "-",
            size_text(op["ddr_bytes"] * (1 + len(repeats))),
            f"{op['time_us'] * (1 + len(repeats)):,.1f}",
            _short(op["source"]) + ", ..." * any(x["source"] != op["source"] for x in repeats),
        )
        for op, *repeats in groups[:ROWS]
    ]
    if rest := [op for ops in groups[ROWS:] for op in ops]:
        traffic, time = (sum(op[name] for op in rest) for name in ("ddr_bytes", "time_us"))
        rows.append(("others", len(rest), "", "", size_text(traffic), f"{time:,.1f}", ""))
    return table(["Op", ">Count", "Sizes", "Split", ">LPDDR5", ">us", "Source"], rows)


def _unconfirmed(report: dict[str, Any]) -> Table:
    rows = []
    for label, reading in report["readings"].items():
        ops = [op for op in report["ops"] if label in op["unconfirmed"]]
        opfuncs = ", ".join(dict.fromkeys(op["opfunc"] for op in ops))
        rows.append((label, reading, len(ops), opfuncs, _short(ops[0]["source"])))
    return table(["Unconfirmed", "Reading", ">Ops", "OpFuncs", "First at"], rows)


def _short(source: str) -> str:
    place, bracket, module = source.partition(" (")
    return os.path.basename(place) + bracket + module
