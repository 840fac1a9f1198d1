"""The figures for a batch of sequences that all have one length."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ktir.sizing.costs import Cost, Costs, weight_bytes
from ktir.sizing.result import Row
from ktir.target import WATTS, Target

if TYPE_CHECKING:
    from ktir.integrations.hugging_face.workloads import Workload

FIGURES = """memory_bytes weight_bytes state_bytes first_token_ms next_token_ms tokens_per_s
sequences_per_s first_token_bound next_token_bound joules_per_token""".split()  # noqa: SIM905


def batch_figures(
    workload: "Workload", costs_on: Callable[[int], Costs], row: Row, target: Target
) -> Row:
    """`row` has the `cards`, the `batch` and the `context`."""
    costs = costs_on(row["cards"])
    first = [(costs.of(program), count) for program, count in workload.first.items()]
    if workload.image is not None:
        first.append((costs_on(1).of(workload.image), 1))
    programs = [cost for cost, _ in first]
    times, state_bytes = _times("first_token", first), 0
    if workload.next is None:
        sequences = 1000 * row["batch"] / times["first_token_ms"]
        times |= {"sequences_per_s": sequences, "tokens_per_s": sequences * row["context"]}
    else:
        programs.append(last := costs.of(workload.next))
        times |= _times("next_token", [(last, 1)]) | {"tokens_per_s": 1000 * row["batch"] / last.ms}
        state_bytes = round(sum(size * workload.state[name] for name, size in last.state.items()))
    held = {"weight_bytes": weight_bytes(programs), "state_bytes": state_bytes}
    memory = sum(held.values()) + max(each.scratch_bytes for each in programs)
    if memory > target.ddr_bytes:
        return held | {"memory_bytes": memory, "reason": "memory"}
    joules = WATTS * row["cards"] / times["tokens_per_s"]
    return held | times | {"memory_bytes": memory, "fits": True, "joules_per_token": joules}


def _times(name: str, runs: list[tuple[Cost, int]]) -> Row:
    total: Mapping[str, float] = sum(
        (Counter({kind: count * x for kind, x in cost.times.items()}) for cost, count in runs),
        Counter(),
    )
    return {
        f"{name}_ms": sum(total.values()) / 1000,
        f"{name}_bound": max(total, key=total.__getitem__),
    }
