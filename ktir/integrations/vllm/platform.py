"""The simulated card as a platform of vLLM's, with the defaults that suit it."""

import functools
from typing import TYPE_CHECKING

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from ktir.integrations.hugging_face.pages import LONG_CHUNK
from ktir.integrations.vllm import MAX_SEQUENCES
from ktir.integrations.vllm.install import require_vllm

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams

MAX_LENGTH, STEP_TOKENS = 2048, LONG_CHUNK
"""The defaults. Each doubling of the length adds programs to compile at start-up."""

_HERE = "ktir.integrations.vllm"


class KtirPlatform(Platform):
    """vLLM imports this before its own configuration, so methods import what they need of that."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"  # where vLLM's own tensors are
    simple_compile_backend = "eager"  # or the sampler's helpers would need a C++ compiler

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """Gives the dtypes that vLLM may choose by itself. A user may still ask for bfloat16."""
        return [torch.float16, torch.float32]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "simulated Spyre"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are for CUDA, and none is used."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return f"{_HERE}.cache.GroupsAsGiven"

    @classmethod
    def check_max_model_len(cls, max_model_len: int) -> int:
        """Gives the length to serve when the user has named none."""
        return min(max_model_len, MAX_LENGTH)

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        require_vllm()
        _patch_vllm()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        from ktir.integrations.vllm.support import require_supported_engine

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.cache_config.enable_extensible_kv_cache = False
        if vllm_config.model_config is None:  # vLLM makes such configs for their defaults
            return
        require_supported_engine(vllm_config)
        model, limits = vllm_config.model_config, vllm_config.scheduler_config
        if model.multimodal_config:
            model.multimodal_config.language_model_only = True
        if pools := model.runner_type == "pooling":  # which takes each prompt whole, with no cache
            limits.enable_chunked_prefill = vllm_config.cache_config.enable_prefix_caching = False
            limits.max_num_batched_tokens = max(limits.max_num_batched_tokens, model.max_model_len)
        if vllm_config.parallel_config.worker_cls == "auto":
            name = "pooling.PoolingWorker" if pools else "generating.GeneratingWorker"
            vllm_config.parallel_config.worker_cls = f"{_HERE}.{name}"

    @classmethod
    def validate_request(
        cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams"
    ) -> None:
        from ktir.integrations.vllm.support import require_supported_request

        require_supported_request(processed_inputs, params)


@functools.cache
def _patch_vllm() -> None:
    """Makes the three changes for which vLLM has no hook."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext

    # By the time that a platform sees these two, it cannot tell a default from a user's choice.
    uses = None, *UsageContext
    defaults = dict.fromkeys(uses, STEP_TOKENS), dict.fromkeys(uses, MAX_SEQUENCES)
    EngineArgs.get_batch_defaults = staticmethod(lambda world_size: defaults)

    # To keep CUDA from starting, vLLM looks at a model's class in a new process, which is slow.
    registry._run_in_subprocess = lambda look: look()

    # Its classes for vision-language models import torchvision. Only their text is served here, so
    # vLLM is shown a plain decoder instead. None of its classes is ever run.
    known = registry.ModelRegistry.models
    for name in [*registry._MULTIMODAL_MODELS]:
        if name.endswith("ForConditionalGeneration"):
            known[name] = known["LlamaForCausalLM"]
