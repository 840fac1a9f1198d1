"""What vLLM asks of any worker, and of one with a paged cache, apart from weights and steps."""

import time
from collections.abc import Callable, Mapping

import torch
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ktir.integrations.hugging_face.paged_model import Footprint, PagedModel
from ktir.integrations.vllm.cache import describe, even_groups, pool_bytes
from ktir.integrations.vllm.sequences import Sequences

_log = init_logger("vllm.ktir")  # vLLM shows only what is logged under its own name


class Worker(WorkerBase):
    """One worker drives all of a model's cards."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        # vLLM calls these as it shuts down, and they raise where there is no accelerator.
        if not torch.accelerator.is_available():
            torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM must be told of one, though it never sees the cache."""
        return ["LBNHC"]

    def reset_encoder_cache(self) -> None:
        """No request has images, so nothing is kept of any."""

    def buckets(self) -> Mapping[str, Callable[[], object]]:
        """Describes each program that a step may need, and gives a function that compiles it."""
        return {}

    def compile_or_warm_up_model(self) -> CompilationTimes:
        began = time.monotonic()
        buckets = {} if self.model_config.enforce_eager else self.buckets()
        for number, (description, compile) in enumerate(buckets.items(), start=1):
            _log.info("Compiling program %d of %d: %s", number, len(buckets), description)
            compile()
        return CompilationTimes(time.monotonic() - began, 0.0)


class PagedWorker(Worker):
    """A subclass's `load_model` sets `paged`, and its `execute_model` follows `sequences`."""

    paged: PagedModel
    sequences: Sequences

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        page = self.cache_config.block_size
        self.groups = even_groups(self.paged, page)
        size = self.paged.page_bytes(self.groups, page)
        return {
            f"group.{n}": describe(x, size, self.vllm_config) for n, x in enumerate(self.groups)
        }

    def determine_available_memory(self) -> int:
        described = [*self.get_kv_cache_layer_configs().values()]
        return pool_bytes(self.paged, described, self.vllm_config, self.footprint)

    def footprint(self) -> Footprint:
        return self.paged.footprint(self.groups, self.cache_config.block_size)

    def update_max_model_len(self, max_model_len: int) -> None:
        """vLLM has shortened it to fit the pool, and the programs take shorter sequences too."""
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, config: KVCacheConfig) -> None:
        self.paged.allocate(self.groups, config.num_blocks, self.cache_config.block_size)
        self.sequences = Sequences(self.groups, config.kv_cache_groups)
