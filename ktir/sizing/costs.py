"""What a whole model's programs cost, worked out from the plans of its skeleton."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from torch_mlir import ir

from ktir.dialect.locations import source_of
from ktir.dialect.schedule import Exchange, LayerCall, read_schedule
from ktir.errors import UnsupportedError
from ktir.report import Report, build_report
from ktir.report.card import ResidentKey, collective_us, resident_buffers
from ktir.runtime.planning import plan
from ktir.runtime.settings import settings_for
from ktir.support.collector import paused_collector
from ktir.target import Target

if TYPE_CHECKING:
    from ktir.integrations.workload import Outline


class Cost(NamedTuple):
    """The figures of one program, on one of its cards."""

    times: Mapping[str, float]
    """Microseconds, by what they are spent on."""
    weights: Mapping[ResidentKey, int]
    state: Mapping[str, int]
    """The bytes of each cache, as the skeleton has it."""
    scratch_bytes: int

    @property
    def ms(self) -> float:
        return sum(self.times.values()) / 1000


def weight_bytes(costs: Iterable[Cost]) -> int:
    """Programs share a weight, unless they want it in different layouts."""
    return sum({key: size for each in costs for key, size in each.weights.items()}.values())


def unlimited(target: Target) -> Target:
    """Gives the same card with room for any plan, so that what does not fit has figures too."""
    return replace(target, ddr_bytes=1 << 50)


def complete_report(module: ir.Operation) -> Report:
    """Gives a plan's report, or raises if it leaves out work that runs on the host."""
    report = build_report(module, (), str)
    if left_out := report.totals()["left_out"]:
        raise UnsupportedError(left_out)
    return report


def device_times(report: Report, repeats: Callable[[str], int] = lambda _: 1) -> dict[str, float]:
    """Gives the microseconds of the ops that memory bounds, of the other ops, and of the gaps.

    `repeats` says how many times the ops of the module at a path count.
    """
    times = {"memory": 0.0, "compute": 0.0}
    launches: dict[int, int] = {}
    for op in report.ops:
        count = repeats(op.module)
        launches[op.kernel] = min(launches.get(op.kernel, count), count)
        times["memory" if op.memory_us >= op.compute_us else "compute"] += count * op.time_us
    return times | {"launch gaps": sum(launches.values()) * report.target.launch_gap_ns / 1000}


class Costs:
    """Plans each program once, for one number of cards and one format."""

    def __init__(
        self, skeleton: "Outline", cards: int, quantize: str, tp_plan: object, target: Target
    ) -> None:
        from ktir.frontend.capture.precision import matmul_precision

        self._repeats: Callable[[str], int] = cache(skeleton.repeats)
        self._is_cache = skeleton.is_cache
        self._cards, self._target, self._known = cards, target, dict[ir.Operation, Cost]()
        self._settings = settings_for(
            skeleton.model,
            unlimited(target),
            cards=cards,
            tp_plan=tp_plan if cards > 1 else None,
            quantize=None if quantize == "none" else quantize,
            shares_weights=skeleton.generates,
        ).with_precision(matmul_precision())

    def of(self, traced: ir.Operation) -> Cost:
        if traced not in self._known:
            with paused_collector():
                stages = plan(traced.clone(ip=False).operation, self._settings)
                self._known[traced] = self._cost_of(stages["scratchpad"])
        return self._known[traced]

    def _cost_of(self, module: ir.Operation) -> Cost:
        report = complete_report(module)
        times = device_times(report, self._repeats)
        times["collectives"] = sum(self._collectives(module))
        weights, state = {}, Counter[str]()
        for key, size in resident_buffers(module, kinds=("weight", "buffer")).items():
            # A cache that a step only reads, such as an encoder's output, has the kind "weight".
            if caches := list(filter(self._is_cache, key.names)):
                state[caches[0]] += size
            else:
                weights[key] = size * min(map(self._repeats, key.names), default=1)
        card = report.card
        return Cost(times, weights, state, card.memory_bytes - card.weight_bytes - card.state_bytes)

    def _collectives(self, module: ir.Operation) -> Iterator[float]:
        for step in read_schedule(module).steps if self._cards > 1 else ():
            if isinstance(step, Exchange | LayerCall):
                repeats = self._repeats(source_of(step.op.location).module)
                for each in step.layer.steps if isinstance(step, LayerCall) else [step]:
                    if isinstance(each, Exchange):
                        yield repeats * collective_us(each, self._cards, self._target)
