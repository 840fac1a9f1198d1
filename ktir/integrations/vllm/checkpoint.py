"""The checkpoint that vLLM's flags name, loaded as transformers' own model."""

from typing import Any

from vllm.config import VllmConfig

from ktir.integrations.hugging_face.loading import load_config, load_model, require_known_class


def load_checkpoint(config: VllmConfig, unused: tuple[str, ...] = ()) -> Any:
    """Refuses one that lacks a weight, unless its name begins with one of `unused`.

    The config is read afresh, since vLLM rewrites its copy for its own implementations.
    """
    model = config.model_config
    source = {"revision": model.revision, "token": model.hf_token}
    source["cache_dir"] = config.load_config.download_dir
    stated = load_config(model.hf_config_path or model.model, **source)
    if callable(model.hf_overrides):
        stated = model.hf_overrides(stated)
    else:
        model._apply_dict_overrides(stated, model.hf_overrides)
    require_known_class(stated)
    return load_model(model.model, stated, model.dtype, meta=False, may_lack=unused, **source)
