"""Checkpoints by name or folder. No remote code is run."""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ktir.errors import Error, UnsupportedError
from ktir.frontend.quantised import require_known_method
from ktir.frontend.sources import Example
from ktir.frontend.torch_private import pytree

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NO_WEIGHTS = "add its model.safetensors, or give --meta to plan from the config alone"


class MissingWeightsWarning(UserWarning):
    """A checkpoint has only some of its architecture's weights."""


@contextmanager
def loading(name: str) -> Iterator[ModuleType]:
    """Gives transformers, made quiet, and turns whatever it raises into a `ktir.Error`."""
    try:
        import transformers
    except ImportError:
        raise Error("Hugging Face models need transformers: install ktir's `hf` extra") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Error:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if re.search("no file named|does not appear to have a file named", reason):
            reason = f"it has no weights; {_NO_WEIGHTS}"
        raise Error(f"cannot load {name} with transformers: {reason}") from error


def load_config(name: str, **source: Any) -> "PreTrainedConfig":
    """`source` says where on the hub to look, with `revision` and the like."""
    with loading(name) as transformers:
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=False, **source
        )
    if scheme := getattr(config, "quantization_config", None):
        require_known_method(scheme.get("quant_method"))
    return config


def require_known_class(config: "PreTrainedConfig") -> None:
    """Refuses an architecture that transformers lacks. Its plain model might not even be causal."""
    import transformers

    if unknown := [x for x in (config.architectures or ())[:1] if not hasattr(transformers, x)]:
        raise UnsupportedError(f"transformers has no {unknown[0]}, and no other code is run")


def load_model(
    name: str,
    config: "PreTrainedConfig",
    dtype: torch.dtype,
    meta: bool,
    may_lack: tuple[str, ...] | None = None,
    **source: Any,
) -> Any:
    """Loads a checkpoint as its own architecture.

    On `meta` the model is quantised as its config says, but has no values.

    A missing weight gets a warning. With `may_lack` it is an error, unless its name begins so.
    """
    with loading(name) as transformers:
        architecture = (config.architectures or ["AutoModel"])[0]
        kind = getattr(transformers, architecture, transformers.AutoModel)
        if meta:
            return on_meta(kind, config, dtype)
        model, found = kind.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **source
        )
    if missing := sorted(x for x in found["missing_keys"] if not x.startswith(may_lack or ())):
        message = f"{name} lacks {len(missing)} weights, such as {missing[0]}"
        if may_lack is not None:
            raise Error(message)
        warnings.warn(f"{message}, so they are random", MissingWeightsWarning, stacklevel=2)
    return model.eval()


def on_meta(kind: Any, config: "PreTrainedConfig", dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = (getattr(kind, "from_config", None) or kind._from_config)(config, dtype=dtype)
    if scheme := getattr(config, "quantization_config", None):
        if scheme["quant_method"] != "compressed-tensors":
            raise Error(
                f"a {scheme['quant_method']} checkpoint can be planned only with its weights"
            )
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        apply_quantization_config(
            model, QuantizationConfig.model_validate(scheme), show_progress=False
        )
    return model.eval()


def from_hugging_face(name: str, dtype: torch.dtype, batch: int, seq: int, meta: bool) -> Example:
    """A checkpoint, on seeded random inputs."""
    config = load_config(name)
    config.use_cache = False
    model = load_model(name, config, dtype, meta)
    inputs = random_inputs(model, dtype, batch, seq)
    return Example(model, (), pytree.tree_map(lambda x: x.to(model.device), inputs))


def random_inputs(
    model: "PreTrainedModel", dtype: torch.dtype, batch: int, seq: int
) -> dict[str, torch.Tensor]:
    """Makes seeded inputs for a model, or none if its config does not give their shapes."""
    config, generator = model.config, torch.Generator().manual_seed(0)

    def tokens() -> torch.Tensor:
        if seq > (longest := getattr(config, "max_position_embeddings", None) or seq):
            raise Error(f"--seq is {seq}, but the model has only {longest} positions")
        return torch.randint(config.get_text_config().vocab_size, (batch, seq), generator=generator)

    def features(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=generator).to(dtype)

    def images(config: "PreTrainedConfig") -> torch.Tensor:
        size = getattr(config, "image_size", 224)
        size = size if isinstance(size, tuple | list) else (size, size)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        return features(*frames, getattr(config, "num_channels", 3), *size)

    match model.main_input_name:
        case "input_ids" if all(hasattr(model, f"get_{x}_features") for x in ("text", "image")):
            inputs = {"input_ids": tokens(), "pixel_values": images(config.vision_config)}
        case "input_ids":
            inputs = {"input_ids": tokens()}
        case "pixel_values":
            inputs = {"pixel_values": images(config)}
        case "past_values" if hasattr(config, "num_input_channels"):
            inputs = {"past_values": features(config.context_length, config.num_input_channels)}
        case "input_features" if hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions
            inputs = {"input_features": features(config.num_mel_bins, frames)}
        case _:
            return {}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tokens()
    return inputs
