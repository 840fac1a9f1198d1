"""vLLM's own engine and scheduler on a virtual clock, over a worker that has no weights."""

import copy
import gc
import tempfile
from collections.abc import Callable, Sequence
from itertools import count

import torch
from vllm.config import VllmConfig
from vllm.config.model import _resolve_auto_dtype
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ktir.errors import Error
from ktir.integrations.hugging_face.paged_model import Footprint, PagedModel
from ktir.integrations.vllm.install import quiet_level
from ktir.integrations.vllm.platform import KtirPlatform
from ktir.integrations.vllm.sequences import Sequences
from ktir.integrations.vllm.worker import PagedWorker

StepTime = Callable[[Sequence[tuple[int, int]]], float]
"""Gives the seconds of a step, from each sequence's count of earlier tokens and of new ones."""


class ClockWorker(PagedWorker):
    """Where a server's worker would run a step, this one moves the clock on."""

    now: float
    step_time: StepTime
    planned: Footprint

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        """`VirtualServer` sets `paged` and `planned`."""

    def footprint(self) -> Footprint:
        return self.planned

    def initialize_from_config(self, config: KVCacheConfig) -> None:
        self.pages: int = config.num_blocks
        self.paged.make_pools(self.groups, self.pages, self.cache_config.block_size)
        self.sequences = Sequences(self.groups, config.kv_cache_groups)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        work = self.sequences.advance(scheduler_output)
        self.now += self.step_time([(each.start, len(each.tokens)) for each in work.values()])
        drawn = [[0] * self.sequences.wants_token(name) for name in work]
        for name, tokens in zip(work, drawn, strict=True):
            if tokens:
                self.sequences.append(name, *tokens)
        return ModelRunnerOutput([*work], drawn)


class VirtualServer:
    """The engine that `ktir serve` would start for a model on `meta`, with its limits."""

    def __init__(self, paged: PagedModel, footprint: Footprint) -> None:
        if not isinstance(current_platform, KtirPlatform):
            raise Error("vLLM was imported for another platform; set KTIR_VLLM=1 before that")

        def executor(config: VllmConfig) -> UniProcExecutor:
            made = UniProcExecutor(config)
            self.worker: ClockWorker = made.driver_worker.worker
            self.worker.paged, self.worker.planned = paged, footprint
            return made

        try:
            self._core = EngineCore(_config_for(paged), executor, collect_stats=False)
        except ValueError as error:
            text = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)  # pydantic
            reason = text.removeprefix("Value error, ").partition(". ")[0]
            raise Error(f"vLLM refuses it: {reason}") from error
        gc.unfreeze()  # which is all that there would be to undo when it shuts down
        self.page: int = self.worker.cache_config.block_size
        self.pool_bytes = paged.pool_bytes  # The next server of this model will make other pools.
        self._serials = count()

    def serve(
        self, arrivals: Sequence[tuple[float, int, int]], step_time: StepTime
    ) -> list[list[float]]:
        """Gives the time of each token of each answer, in seconds.

        `arrivals` has, in order, each request's time and its tokens of prompt and of output. One
        that arrives during a step is first seen by the scheduler when that step ends.
        """
        worker, scheduler = self.worker, self._core.scheduler
        worker.now, worker.step_time = 0.0, step_time
        stamps: dict[str, list[float]] = {}
        try:
            for time, prompt, output in arrivals:
                self._run_until(time, stamps)
                worker.now = max(worker.now, time)
                scheduler.add_request(request := self._request(prompt, output))
                stamps[request.request_id] = []
            self._run_until(float("inf"), stamps)
        except Error:  # a program was refused, and the next caller must find the server idle
            self._core.abort_requests(list(stamps))
            raise
        return list(stamps.values())

    def _run_until(self, time: float, stamps: dict[str, list[float]]) -> None:
        worker, scheduler = self.worker, self._core.scheduler
        while worker.now < time and scheduler.has_unfinished_requests():
            step = scheduler.schedule()
            for client in scheduler.update_from_output(step, worker.execute_model(step)).values():
                for output in client.outputs:
                    stamps[output.request_id] += [worker.now] * len(output.new_token_ids)

    def _request(self, prompt: int, output: int) -> Request:
        """Each prompt begins with a token of its own, so that no two share a prefix."""
        serial, wanted = next(self._serials), SamplingParams(max_tokens=output, ignore_eos=True)
        tokens, hasher = [serial, *[0] * (prompt - 1)], self._core.request_block_hasher
        return Request(str(serial), tokens, wanted, None, block_hasher=hasher)


def default_dtype(model_type: str) -> str:
    """Names the dtype that `ktir serve` takes for a kind of model, unless it is given one."""
    dtype = _resolve_auto_dtype(model_type, torch.float32, is_pooling_model=False)
    return str(dtype).removeprefix("torch.")


def _config_for(paged: PagedModel) -> VllmConfig:
    """vLLM reads a model's config from a folder only."""
    stated = copy.deepcopy(paged.model.config)
    stated.architectures = [type(paged.model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        stated.save_pretrained(folder)
        return EngineArgs(
            folder,
            dtype=paged.model.dtype,
            skip_tokenizer_init=True,
            language_model_only=True,
            worker_cls=f"{__name__}.{ClockWorker.__name__}",
            max_model_len=paged.batching.max_length,
            max_num_seqs=paged.batching.max_batch,
            log_level=quiet_level(),
        ).create_engine_config()
