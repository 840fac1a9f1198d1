"""One replica of `ktir serve`, with a virtual clock in place of its cards."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from ktir.errors import UnsupportedError
from ktir.integrations.vllm.install import prepare_vllm_quietly
from ktir.sizing.costs import Cost, Costs, weight_bytes
from ktir.sizing.traffic import Arrival
from ktir.target import Target

if TYPE_CHECKING:
    from ktir.integrations.hugging_face.batching import Shape
    from ktir.integrations.hugging_face.workloads import PagedSteps, Workloads
    from ktir.integrations.vllm.clock import VirtualServer


class Replica:
    """A server on some cards, whose programs are planned as its steps first need them."""

    def __init__(self, server: "VirtualServer", steps: "PagedSteps", costs: Costs) -> None:
        self._server, self._steps, self._costs = server, steps, costs
        self._batching, self._known = steps.paged.batching, dict["Shape", Cost]()
        self._step_time = cache(self._seconds)
        self._busy = 0.0

    def serve(self, arrivals: Sequence[Arrival]) -> tuple[list[list[float]], float]:
        """Gives the time of each token of each answer, and the seconds of all the steps."""
        self._busy = 0.0
        return self._server.serve(arrivals, self._step), self._busy

    def memory(self) -> dict[str, int]:
        """Gives the bytes of one card, for the programs that have been needed so far."""
        programs = self._known.values()
        own, whole = self._steps.paged.pool_bytes, self._server.pool_bytes
        # The cards divide and pad the whole model's pools as they do those of the skeleton.
        state = max(sum(each.state.values()) for each in programs) * whole // own
        held = {"weight_bytes": weight_bytes(programs), "state_bytes": state}
        return held | {"memory_bytes": sum(held.values()) + max(x.scratch_bytes for x in programs)}

    def _step(self, work: Sequence[tuple[int, int]]) -> float:
        seconds = sum(self._step_time(each.shape) for each in self._batching.launches(work))
        self._busy += seconds
        return seconds

    def _seconds(self, shape: "Shape") -> float:
        cost = self._known[shape] = self._costs.of(self._steps.of(shape))
        return cost.ms / 1000


class Servers:
    """Starts the servers of one model."""

    def __init__(self, workloads: "Workloads", target: Target) -> None:
        if not workloads.decodes or workloads.model.config.is_encoder_decoder:
            raise UnsupportedError("only a decoder can be sized under load; leave out the rate")
        if workloads.skeleton.blueprint.adapters:
            raise UnsupportedError("a server takes no adapter, so size its base model under load")
        prepare_vllm_quietly()
        self._workloads, self._target = workloads, target
        self._whole, self._steps = cache(workloads.whole_paged), cache(workloads.served)

    @property
    def default_dtype(self) -> str:
        from ktir.integrations.vllm.clock import default_dtype

        return default_dtype(self._workloads.model.config.model_type)

    def replica(self, cards: int, batch: int, context: int, costs: Costs) -> Replica:
        server = self._start(cards, batch, context, costs)
        pools = tuple(server.worker.groups), server.worker.pages, server.page
        return Replica(server, self._steps(context, batch, *pools), costs)

    def _start(self, cards: int, batch: int, context: int, costs: Costs) -> "VirtualServer":
        from ktir.integrations.hugging_face.paged_model import Footprint
        from ktir.integrations.vllm.clock import VirtualServer

        paged = self._whole(context, batch)
        paged.memory_bytes = cards * self._target.ddr_bytes
        traced, pool_bytes = self._workloads.smallest_step()
        cost = costs.of(traced)
        growth = cards * sum(cost.state.values()) / pool_bytes
        return VirtualServer(paged, Footprint(cards * weight_bytes([cost]), growth))
