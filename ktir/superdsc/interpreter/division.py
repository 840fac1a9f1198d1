"""Reads how an op's iteration space, or a shuffled tensor, is divided among the cores."""

from collections import defaultdict
from collections.abc import Collection
from math import prod

import numpy as np

from ktir.machine.backend_rules import Rule
from ktir.machine.formats import Array
from ktir.superdsc.interpreter.fields import LARGEST, Field
from ktir.superdsc.interpreter.memory import CORES
from ktir.superdsc.interpreter.operation import Window, Work

DIMS = ("mb", "x", "x1", "y", "i", "j", "ij", "ki", "kj", "kij", "in", "out")


def sizes_of(dims: Field) -> dict[str, int]:
    """The sizes in `N_`, `ss_` or `el_`, where -1 means that a dim is unused."""
    given = {dim: dims.get(f"{dim}_", -1) for dim in DIMS}
    return {dim: size.integer(1) for dim, size in given.items() if size.value != -1}


def by_dim(table: Field, dims: Collection[str]) -> dict[str, Field]:
    members = table.members()
    for dim, member in members.items():
        if dim not in dims:
            member.fail("is not a dim of N_")
    return members


def read_work(root: Field, dsc: Field, innermost: list[str], repeats: bool) -> list[Work]:
    """Reads the op's division, or one for each copy if it `repeats` its slices on several cores.

    The stick dims are ordered last, which makes loads and stores contiguous.
    """
    sizes = sizes_of(dsc["N_"])
    if not sizes or prod(sizes.values()) > LARGEST * 2**10:
        dsc["N_"].reject("an iteration space that the device could hold")
    rank = {dim: n for n, dim in enumerate(innermost, 1)}
    sizes = {dim: sizes[dim] for dim in sorted(sizes, key=lambda dim: rank.get(dim, 0))}

    counts = root.get("numWkSlicesPerDim_", {})
    slices = dict.fromkeys(sizes, 1)
    for dim, count in by_dim(counts, sizes).items():
        slices[dim] = count.integer(1, CORES)
        if sizes[dim] % slices[dim]:
            count.reject(f"a divisor of the dim's size {sizes[dim]}")
    used = [core.integer(0, CORES - 1) for core in dsc["coreIdsUsed_"].elements()]
    if len(set(used)) != len(used):
        dsc["coreIdsUsed_"].reject("distinct cores")
    if prod(slices.values()) > len(used) or (prod(slices.values()) < len(used) and not repeats):
        counts.fail(f"makes {prod(slices.values())} slices for {len(used)} cores")

    table = root.get("coreIdToWkSlice_", {})
    owners = {c: table[str(c)] if len(used) > 1 else table.get(str(c), {}) for c in used}
    holders = _holders(owners, slices)
    if not repeats:
        for first, *others in holders.values():
            if others:
                owners[others[0]].fail(f"is also the slice of core {first}")
    windows = _windows(dsc, sizes, slices)
    return [Work(sizes, slices, cores, windows) for cores in _copies(table, holders, slices)]


def read_spread(node: Field, work: Work) -> list[Work] | None:
    """The division that an operand states for itself, one for each copy, if it states one."""
    table = node.get("coordinates_", {}).get("coreIdToWkSlice_")
    if not table.value:
        return None
    owners = {
        Field(core, own.file, own.path).integer(0, CORES - 1): own
        for core, own in table.members().items()
    }
    slices = {
        dim: 1 + max(own.get(dim, 0).integer(0, CORES - 1) for own in owners.values())
        for dim in work.sizes
    }
    for dim, count in slices.items():
        if work.sizes[dim] % count:
            table.fail(f"makes {count} slices of dim {dim}, whose size is {work.sizes[dim]}")
    copies = _copies(table, _holders(owners, slices), slices)
    return [Work(work.sizes, slices, cores, work.windows) for cores in copies]


def _holders(owners: dict[int, Field], slices: dict[str, int]) -> dict[tuple[int, ...], list[int]]:
    """The cores that hold each combination of slices."""
    holders = defaultdict(list)
    for core, own in sorted(owners.items()):
        position = tuple(own.get(dim, 0).integer(0, count - 1) for dim, count in slices.items())
        holders[position].append(core)
    return holders


def _copies(
    table: Field, holders: dict[tuple[int, ...], list[int]], slices: dict[str, int]
) -> list[Array]:
    if len(holders) < prod(slices.values()) or len({*map(len, holders.values())}) > 1:
        table.refuse(Rule.SHUFFLE_BALANCE, "its slices are not all held by equally many cores")
    cores = np.array([holders[position] for position in sorted(holders)])
    return [copy.reshape(tuple(slices.values())) for copy in cores.T]


def _windows(dsc: Field, sizes: dict[str, int], slices: dict[str, int]) -> dict[str, Window]:
    windows = {}
    for dim, entry in by_dim(dsc["N_"].get("paddingSizes_", {}), sizes).items():
        for pad in ("padFront_", "padBack_"):
            entry.get(pad, 0).expect(0, "implicit borders are not supported")
        tap = entry["windowDim_"]
        taps = tap.lookup({other: size for other, size in sizes.items() if other != dim}, "dim")
        stride, dilation = (entry.get(key, 1).integer(1) for key in ("stride_", "dilation_"))
        tile_entry = dsc["dataStageParam_"]["0"]["ss_"]["paddingSizes_"][dim]
        span, tile_span = (
            stride * (positions - 1) + dilation * (taps - 1) + 1
            for positions in (sizes[dim], sizes[dim] // slices[dim])
        )
        total = entry["totalSize_"].integer(span)
        tile_total = tile_entry["totalSize_"].integer(tile_span)
        if slices[dim] > 1 and tile_total == total:  # Torch-Spyre repeats N_'s entry in the tile
            tile_total = tile_span
        windows[dim] = Window(tap.text(), stride, dilation, span, total, tile_total)
    return windows
