"""A report's figures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ktir import cost
from ktir.dialect.interface import HostWork
from ktir.machine.options import Options
from ktir.machine.readings import Reading
from ktir.report.page import render_page
from ktir.support.files import StrPath, atomic_file
from ktir.target import Target

if TYPE_CHECKING:
    from rich.console import RenderableType

FLOAT32_ADVICE = (
    "The model is float32, which doubles the size of its activations although its matmuls run in "
    "16 bits. Compile it with dtype=torch.float16 (--dtype float16), or call model.half()."
)


class OpEntry(NamedTuple):
    """One device op. Its times are modelled."""

    opfunc: str
    sizes: tuple[int, ...]
    splits: dict[str, int]
    """Cores along each loop; for a matmul, along b, m, n and k."""
    fold: tuple[tuple[str, int], ...]
    """The same factors as digits of the core's number, fastest first."""
    cores: int
    trips: int
    memory: tuple[str, ...]
    """Where each operand is, and then the result."""
    time_us: float
    compute_us: float
    memory_us: float
    ddr_bytes: int
    macs: int
    bound: str
    why: str
    extrapolated: bool
    """Whether it lies outside the measurements that the cost model was fitted to."""
    speedup: int = 1
    """A narrow matmul's throughput over that of a 16-bit one. It is derived, not published."""
    source: str = ""
    module: str = ""
    kernel: int = 0
    narrowed: bool = False
    """Whether float32 operands were rounded to DL16, since the OpFunc has no float32 form."""
    cause: str | None = None
    """Why a restickify is there."""
    unconfirmed: tuple[str, ...] = ()
    """The readings of the back end that it rests on."""


class LxRange(NamedTuple):
    """A buffer's bytes in each core's LX, from the op that writes it to the last that reads it."""

    address: int
    size: int
    first: int
    last: int


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A plan's modelled cost. It prints as a table."""

    target: Target
    options: Options
    ops: list[OpEntry]
    kernels: int
    min_ddr_bytes: int
    macs: int
    floor_us: float
    host_work: list[HostWork]
    lx: list[LxRange]
    stages: tuple[str, ...]
    ir_of: Callable[[str], str]

    def to_dict(self) -> dict[str, Any]:
        """Every figure, in types that `json` can write."""
        used = {label for op in self.ops for label in op.unconfirmed}
        readings = {reading.label: reading.value for reading in Reading if reading.label in used}
        return {
            "time_us": sum(op.time_us for op in self.ops),
            "floor_us": self.floor_us,
            "ddr_bytes": sum(op.ddr_bytes for op in self.ops),
            "min_ddr_bytes": self.min_ddr_bytes,
            "macs": self.macs,
            "lx_peak_bytes": max((each.address + each.size for each in self.lx), default=0),
            "lx_bytes": self.target.lx_bytes,
            "cores": self.target.cores,
            "planner": self.options.planner,
            "numerics": self.options.numerics,
            "quantize": self.options.quantize,
            "kernels": self.kernels,
            "restickifies": sum(op.cause is not None for op in self.ops),
            "host_ops": [work.op for work in self.host_work if work.kind == "host"],
            "prep_ops": [work.op for work in self.host_work if work.kind == "prep"],
            "host_work": [work._asdict() | {"source": str(work.source)} for work in self.host_work],
            "model_error": dict(cost.MODEL_ERROR),
            "unconfirmed": list(readings),
            "readings": readings,
            "notes": self._notes(),
            "ops": [{name: _plain(x) for name, x in op._asdict().items()} for op in self.ops],
        }

    def write_html(self, path: StrPath, title: str = "ktir report") -> None:
        """Write one self-contained page."""
        texts = {stage: self.ir_of(stage) for stage in self.stages}
        rates = {
            "bytes_per_us": 1 / cost.floor_us(1, 0, self.target),
            "macs_per_us": 1 / cost.floor_us(0, 1, self.target),
        }
        page = render_page(self.to_dict() | rates | {"title": title, "lx": self.lx}, texts)
        with atomic_file(path) as file:
            file.write_text(page, encoding="utf-8")

    def __rich__(self) -> "RenderableType":
        from ktir.report.table import tables

        return tables(self.to_dict())

    def __repr__(self) -> str:
        from ktir.report.table import plain_text

        return plain_text(self.__rich__())

    def _notes(self) -> list[str]:
        notes = ["Times are modelled, not measured on a card, and leave out copies and host work."]
        if errors := [f"{name} {error:.0%}" for name, error in cost.MODEL_ERROR.items()]:
            notes.append(f"The model's error on published measurements: {', '.join(errors)}.")
        if count := sum(op.extrapolated for op in self.ops):
            notes.append(f"~ marks ops unlike any that were measured ({count} of {len(self.ops)}).")
        if count := sum(op.speedup > 1 for op in self.ops):
            notes.append(
                f"The throughput of narrow matmuls ({count}) is derived from their sticks, not "
                "published: twice that of 16 bits for int8 and fp8, and four times for int4."
            )
        if count := sum(op.narrowed for op in self.ops):
            notes.append(f"* marks ops whose float32 operands are rounded to DL16 ({count}).")
        if 2 * sum(op.macs for op in self.ops if op.narrowed) > sum(op.macs for op in self.ops):
            notes.append(FLOAT32_ADVICE)
        return notes


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return dict(value) if isinstance(value, dict) else value
