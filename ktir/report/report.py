"""A report's figures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ktir import cost
from ktir.dialect.interface import HostWork, WeightBytes
from ktir.machine.options import Options
from ktir.machine.readings import Reading
from ktir.report.card import CardUse
from ktir.report.page import render_page
from ktir.report.recomputation import Recomputation
from ktir.report.why import Situation, explain
from ktir.support.files import StrPath, atomic_file
from ktir.target import Target

if TYPE_CHECKING:
    from rich.console import RenderableType

BUSY = ("time_us", "gap_us", "collective_us")
"""The figures that add up to the time for which a call occupies a card."""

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
    situation: Situation
    """What `why` is worked out from."""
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

    @property
    def why(self) -> str:
        """What holds it back, and the next best choice with its cost."""
        return explain(self.situation)

    def to_dict(self) -> dict[str, Any]:
        fields = self._asdict() | {"why": self.why}
        return {name: _plain(x) for name, x in fields.items() if name != "situation"}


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
    card: CardUse
    weights: WeightBytes
    widened_weights: int
    """How many quantised weights the card holds as floats."""
    float32_products_us: float
    """The time of the products that run on the vector unit."""
    recomputation: Recomputation
    host_macs: int
    host_work: list[HostWork]
    lx: list[LxRange]
    stages: tuple[str, ...]
    ir_of: Callable[[str], str]
    entries: tuple[dict[str, object], ...] = ()
    """The main figures of each entry point, if the program has several."""
    program_bytes: int | None = None
    """The LPDDR5 that those entry points take together."""

    def to_dict(self) -> dict[str, Any]:
        """Every figure, in types that `json` can write."""
        return self.totals() | {"ops": [op.to_dict() for op in self.ops]}

    def totals(self) -> dict[str, Any]:
        """Gives `to_dict` without its `ops`, whose explanations take time to work out."""
        used = {label for op in self.ops for label in op.unconfirmed}
        readings = {reading.label: reading.value for reading in Reading if reading.label in used}
        time_us, copy_us = sum(op.time_us for op in self.ops), self.card.copy_us
        host_ops = [work.op for work in self.host_work if work.kind == "host"]
        # A host op stands between one call's kernels, so its copies hide behind none of them.
        gap_us = self.kernels * self.target.launch_gap_ns / 1000
        busy_us = time_us + gap_us + self.card.collective_us
        period_us = busy_us + copy_us if host_ops else max(busy_us, copy_us)
        weight_share = self.weights.in_host_ops / (self.weights.total or 1)
        macs_share = self.host_macs / (self.host_macs + self.macs or 1)
        omission = (
            f"Host ops hold {_percent(weight_share)} of the model's weights and "
            f"{_percent(macs_share)} of its multiply-adds, which the figures below leave out."
        )
        return {
            "left_out": omission if weight_share or macs_share else None,
            "advice": self._advice(time_us),
            "time_us": time_us,
            "gap_us": gap_us,
            "float32_products_us": self.float32_products_us,
            "floor_us": self.floor_us,
            "ddr_bytes": sum(op.ddr_bytes for op in self.ops),
            "min_ddr_bytes": self.min_ddr_bytes,
            "macs": self.macs,
            "wasted_macs": self._wasted_macs(),
            **self.card._asdict(),
            **self.recomputation._asdict(),
            "program_bytes": self.program_bytes or self.card.memory_bytes,
            "entries": [dict(entry) for entry in self.entries],
            "card_bytes": self.target.ddr_bytes,
            "latency_us": busy_us + copy_us,
            "calls_per_s": 1e6 / period_us if period_us else None,
            "launches": self.kernels,
            "host_weight_bytes": self.weights.in_host_ops,
            "host_weight_share": weight_share,
            "host_macs": self.host_macs,
            "host_macs_share": macs_share,
            "lx_peak_bytes": max((each.address + each.size for each in self.lx), default=0),
            "lx_bytes": self.target.lx_bytes,
            "cards": self.options.cards,
            "replicas": self.options.replicas,
            "cores": self.target.cores,
            "planner": self.options.planner,
            "numerics": self.options.numerics,
            "float32_matmul_precision": self.options.float32_matmul_precision,
            "quantize": self.options.quantize,
            "kernels": self.kernels,
            "restickifies": sum(op.cause is not None for op in self.ops),
            "host_ops": host_ops,
            "prep_ops": [work.op for work in self.host_work if work.kind == "prep"],
            "host_work": [work._asdict() | {"source": str(work.source)} for work in self.host_work],
            "model_error": dict(cost.MODEL_ERROR),
            "unconfirmed": list(readings),
            "readings": readings,
            "notes": self._notes(),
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

    def _advice(self, time_us: float) -> str | None:
        if 2 * self.float32_products_us <= time_us or self.options.rounds_products:
            return None
        return (
            f"Exact float32 products take {self.float32_products_us / time_us:.0%} of the time. "
            'To round them, set torch.set_float32_matmul_precision("high") or '
            "dtype=torch.float16 (--dtype float16)."
        )

    def _wasted_macs(self) -> int:
        return max(sum(op.macs for op in self.ops) - self.macs, 0)

    def _notes(self) -> list[str]:
        notes = [
            "Times are modelled, not measured on a card, and leave out host work. The gap before "
            f"each launch is taken to be {self.target.launch_gap_ns / 1000:g} us. "
            f"Copies are assumed to take {self.target.pcie_latency_ns / 1000:g} "
            f"us each, and to cross PCIe at {self.target.pcie_bytes_per_ns:g} GB/s."
        ]
        if self.card.collectives:
            notes.append(
                f"The figures are those of one of {self.options.cards} cards. Its "
                f"{self.card.collectives} collectives take {self.card.collective_us:,.1f} us more, "
                f"assuming {self.target.link_latency_ns / 1000:g} us each and links of "
                f"{self.target.link_bytes_per_ns:g} GB/s. No measurement of either is public."
            )
        if errors := [f"{name} {error:.0%}" for name, error in cost.MODEL_ERROR.items()]:
            notes.append(f"The model's error on published measurements: {', '.join(errors)}.")
        if count := sum(op.extrapolated for op in self.ops):
            notes.append(f"~ marks ops unlike any that were measured ({count} of {len(self.ops)}).")
        if count := sum(op.speedup > 1 for op in self.ops):
            notes.append(
                f"The throughput of narrow matmuls ({count}) is derived from their sticks, not "
                "published: twice that of 16 bits for int8 and fp8, and four times for int4."
            )
        if (wasted := self._wasted_macs()) > self.macs / 10:
            notes.append(
                f"{_percent(wasted / (wasted + self.macs))} of the multiply-adds are wasted: no "
                "result needs them, as with experts that a token did not choose, or masked scores."
            )
        if self.widened_weights:
            notes.append(
                f"The device cannot widen the format of {self.widened_weights} quantised weights, "
                "so they are widened at load time: it saves nothing in memory, traffic or time. "
                'Those of 4 bits stay narrow under quantize="int4".'
            )
        if count := sum(op.narrowed for op in self.ops):
            notes.append(f"* marks ops whose float32 operands are rounded to DL16 ({count}).")
        if 2 * sum(op.macs for op in self.ops if op.narrowed) > sum(op.macs for op in self.ops):
            notes.append(FLOAT32_ADVICE)
        return notes


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _plain(value: object) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return dict(value) if isinstance(value, dict) else value
