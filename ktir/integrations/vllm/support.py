"""What the plugin refuses: features of the engine at start-up, and those of a request as it comes.

A worker cannot fail one request without stopping the engine, so all that it would trip over or
ignore is refused here.
"""

from collections.abc import Mapping

from vllm import envs
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from ktir.errors import Error, UnsupportedError

_FP8 = "fp8", "fp8_e4m3"


def options_of(config: VllmConfig) -> dict[str, object]:
    """Gives ktir's options: those under "ktir" in `additional_config`, and the cache's type."""
    given = config.additional_config.get("ktir", {})
    if not isinstance(given, Mapping):
        raise Error(f'"ktir" in additional_config must hold options by name, but is {given!r}')
    is_fp8 = config.cache_config.cache_dtype in _FP8
    return ({"cache_dtype": "fp8"} if is_fp8 else {}) | dict(given)


def require_supported_engine(config: VllmConfig) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    own_dtype = str(model.dtype).removeprefix("torch.")
    options_of(config)
    lacking = {
        "vLLM's own parallelism (to divide a model, give `ktir serve` --cards, or set "
        'additional_config={"ktir": {"cards": 2}})': parallel.world_size > 1,
        "--data-parallel-size (start a server for each replica)": parallel.data_parallel_size > 1,
        "--quantization of a checkpoint that is not quantised (use ktir's `quantize`)": (
            model.quantization and not model.model_arch_config.quantization_config
        ),
        f"--kv-cache-dtype {cache.cache_dtype} (use auto or fp8)": (
            cache.cache_dtype not in ("auto", own_dtype, *_FP8)
        ),
        f"--load-format {config.load_config.load_format}": (
            config.load_config.load_format not in ("auto", "hf", "safetensors")
        ),
        "LoRA adapters (merge one into the checkpoint)": config.lora_config,
        "encoder-decoders": model.is_encoder_decoder,
        "speculative decoding": config.speculative_config,
        "diffusion models": config.diffusion_config,
        "watermarks": config.watermark_config,
        "moving the cache elsewhere": config.kv_transfer_config or cache.kv_offloading_size,
        "moving an encoder's cache elsewhere": config.ec_transfer_config,
        "replacing weights": config.weight_transfer_config,
        "--enable-return-routed-experts": config.aux_output_config.enabled,
        "vLLM's Rust front end": envs.VLLM_USE_RUST_FRONTEND,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "--profiler-config (use ktir.profile)": config.profiler_config.profiler,
        "--logits-processors": model.logits_processors,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--return-sampling-mask": model.return_sampling_mask,
        "--masked-token-ids": model.masked_token_ids,
        "--disable-sliding-window": model.disable_sliding_window and model.get_sliding_window(),
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "--prefix-match-unit": cache.prefix_match_unit not in (None, cache.block_size),
        "--mamba-block-size": (
            cache.mamba_block_size not in (None, cache.block_size, model.max_model_len)
        ),
        "a type of its own for recurrent states": (
            {cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype} - {"auto", "float32"}
        ),
    }
    if asked := [name for name, is_asked in lacking.items() if is_asked]:
        raise UnsupportedError(f"ktir does not support {'; nor '.join(asked)}")


def require_supported_request(prompt: EngineInput, params: SamplingParams | PoolingParams) -> None:
    """Raises vLLM's own kind of error, which its server turns into a status of 400."""
    lacking = {"images, audio or embeddings in a prompt": prompt["type"] != "token"}
    if isinstance(params, SamplingParams):
        lacking |= {
            "prompt_logprobs, nor echo with logprobs": params.prompt_logprobs is not None,
            "prompt_logprob_token_ids": params.prompt_logprob_token_ids is not None,
            "a seed of more than 64 bits": not -(2**63) <= (params.seed or 0) < 2**63,
            "a repetition_penalty beyond float32": not 1e-30 < params.repetition_penalty < 1e30,
        }
    else:
        lacking["late interaction"] = params.late_interaction_params is not None
    if asked := [name for name, is_asked in lacking.items() if is_asked]:
        raise VLLMValidationError(f"ktir does not support {'; nor '.join(asked)}")
