"""The kernels that `ktir probe` times, and the file of their times."""

import csv
from collections.abc import Iterator
from itertools import product

from ktir.probe.bench import REFUSALS, Bench
from ktir.probe.kernels import COLUMNS, LAUNCH_GAP, Row, kernel_of
from ktir.support.files import StrPath, atomic_file

_MATMULS = {
    (1, 512, 4096, 4096): [(1, 4, 8, 1), (1, 32, 1, 1), (1, 1, 32, 1), (1, 4, 4, 2), (1, 2, 2, 1)],
    (1, 512, 4096, 1024): [(1, 4, 8, 1), (1, 8, 4, 1), (1, 2, 2, 8), (1, 16, 2, 1)],
    (1, 64, 4096, 4096): [(1, 1, 32, 1), (1, 4, 8, 1), (1, 1, 8, 4), (1, 1, 1, 32)],
    (1, 2048, 256, 2048): [(1, 4, 8, 1), (1, 8, 4, 1), (1, 32, 1, 1), (1, 1, 1, 1)],
    (1, 32, 2048, 2048): [(1, 1, 32, 1), (1, 1, 1, 32), (1, 1, 2, 1)],
    (32, 128, 64, 128): [(32, 1, 1, 1), (4, 4, 2, 1), (1, 16, 2, 1)],
    (64, 32, 64, 64): [(8, 4, 1, 1), (2, 4, 1, 1), (1, 1, 1, 1)],
    (8, 512, 128, 512): [(8, 4, 1, 1), (1, 4, 8, 1)],
}
"""For each (B, M, K, N), the splits (b, m, n, k). Among them, each term of the cost model leads."""


def _rows() -> Iterator[Row]:
    """The first is one stick's work, which shows what an op and a launch cost at the least."""
    ops = ("neg", "add", "add_row", "sum_last", "transpose")
    sizes = (64, 64, 32), (2048, 1024, 32), (512, 8192, 32), (2048, 1024, 8), (2048, 1024, 1)
    for op, (rows, cols, cores) in [("neg", (1, 64, 1)), *product(ops, sizes)]:
        yield _row(op=op, rows=rows, cols=cols, cores=cores)
    for shape, splits in _MATMULS.items():
        for split in splits:
            named = zip([*"BMKN", *(f"split_{x}" for x in "bmnk")], shape + split, strict=True)
            yield _row(op="bmm" if shape[0] > 1 else "mm", note="forced split", **dict(named))


def _row(**cells: object) -> Row:
    cells = {"tiles": 1, "lx": "off", "kernel_us": 0} | cells
    return {name: str(cells.get(name, "")) for name in COLUMNS}


def time_kernels(bench: Bench) -> Iterator[tuple[Row, str | None]]:
    """Gives a row for the gap between launches and for each kernel, with why it has no time."""
    for position, row in enumerate(_rows()):
        ((geometry, _),) = kernel_of(row).steps
        try:
            if position == 0:
                yield _row(op=LAUNCH_GAP, kernel_us=f"{bench.gap_us(geometry):.6g}"), None
            time_us = bench.time_us(geometry)
        except REFUSALS as error:
            yield row, str(error)
        else:
            fault = None if time_us > 0 else "it is too short for the host's clock"
            yield row | {"kernel_us": f"{time_us:.6g}"}, fault


def write_timings(path: StrPath, rows: list[Row], source: str) -> None:
    """Writes the file that `benchmarks/fit_cost_model.py` reads."""
    with atomic_file(path) as fresh, fresh.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*COLUMNS, "source"])
        writer.writeheader()
        writer.writerows(row | {"source": source} for row in rows)
