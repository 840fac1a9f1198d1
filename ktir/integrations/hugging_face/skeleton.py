"""A model without its weights and without most of its layers, from its config alone."""

import copy
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from itertools import product
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ktir.errors import Error
from ktir.integrations.hugging_face.cache import RECURRENT, ROWS
from ktir.integrations.hugging_face.loading import load_config, loading, on_meta

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedConfig


class Adapter(NamedTuple):
    config: "PeftConfig"
    dtype: torch.dtype = torch.float32
    """The type of the adapter's weights. PEFT widens them as it loads them, unless told not to."""


class Blueprint:
    """All that is needed to build a model on `meta`: its config, its class and its adapters."""

    def __init__(self, source: object, dtype: torch.dtype) -> None:
        """`source` is a name, a folder, a config or a model. It may be a PEFT adapter."""
        self.config, self.adapters = _configs_of(source)
        self.dtype, config, own = dtype, self.config, _class_of(source)
        with loading(config.model_type) as hf:
            classes = [own] if own else [getattr(hf, x, None) for x in config.architectures or ()]
            named = next(iter(classes), None) or hf.AutoModel
            headless = hf.AutoModel if type(config) in hf.MODEL_MAPPING else named
            generating = _generating(hf, config, classes)
            self.generates = generating is not None
            self.is_text = _is_text(config, generating or headless, self.generates)
        # An encoder of text is sized without its head, and a model of images or sound with it.
        self._kind = (generating or headless) if self.is_text else named
        if self.is_text and not self.generates:
            config.use_cache = False

    def build(self, adapters: Mapping[str, Adapter] | None = None) -> Any:
        """Builds the model with all of its layers, and with its own adapters or else these."""
        adapters = self.adapters if adapters is None else adapters
        with loading(self.config.model_type):
            model = on_meta(self._kind, self.config, self.dtype)
            for name, adapter in adapters.items():
                _add_adapter(model, name, adapter, list(adapters))
        return model


class Skeleton:
    """A model on `meta`, which ends as soon as it has two layers of each kind.

    Two equal layers are compiled as one function, just as forty are. So the second stands for all
    the later ones: of 40 equal layers, the first counts once and the second 39 times.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.generates = blueprint, blueprint.generates
        self.model = blueprint.build()
        self.format = _format_of(self.model)
        self.core = self._core_of(self.model)
        """The part that has the layers."""
        text = copy.deepcopy(blueprint.config).get_text_config(decoder=self.generates or None)
        count = getattr(text, "num_decoder_layers", None) or getattr(text, "num_hidden_layers", 0)
        self._depth, types = count, getattr(text, "layer_types", None)
        self.kinds: list[Hashable] = [
            (types[n] if types else None, *((k, x.shape) for k, x in layer.named_parameters()))
            for n, layer in enumerate(self._layers_of(self.model))
        ]
        """For each layer of the whole model, what equal layers have in common."""
        self._counts = Counter(_stand_ins(self.kinds))
        paths = self._shorten(self.model, max(self._counts, default=0) + 1)
        self._numbers = {f"{path}.": number for number, path in enumerate(paths)}

    def cut(self, depth: int, adapters: Mapping[str, Adapter]) -> tuple[Any, list[str]]:
        """Builds the model with only its first layers, and gives their paths too."""
        return (model := self.blueprint.build(adapters)), self._shorten(model, depth)

    def _core_of(self, model: Any) -> Any:
        return model.get_decoder() if self.generates else model

    def _layers_of(self, model: nn.Module) -> nn.ModuleList:
        stacks = (x for x in self._core_of(model).modules() if isinstance(x, nn.ModuleList))
        return next((stack for stack in stacks if len(stack) == self._depth), nn.ModuleList())

    def _shorten(self, model: nn.Module, depth: int) -> list[str]:
        del (layers := self._layers_of(model))[depth:]
        paths = {module: path for path, module in model.named_modules()}
        return [paths[layer] for layer in layers]

    def is_cache(self, name: str) -> bool:
        """Tells whether an argument of a program is a part of the cache."""
        return "." not in name and name.removeprefix("cross_").startswith((*ROWS, *RECURRENT))

    def layers_like(self, number: int) -> int:
        """Gives how many of the whole model's layers this one stands for."""
        return self._counts[number] if self._counts else 1

    def repeats(self, path: str) -> int:
        """Gives how many of the whole model's modules or weights the one at a path stands for."""
        return next(
            (self._counts[n] for x, n in self._numbers.items() if f"{path}.".startswith(x)), 1
        )


def _class_of(source: object) -> type | None:
    """Gives the class of a model, or of an adapter's base model. A name or a config has none."""
    if not isinstance(source, nn.Module):
        return None
    return type(getattr(source, "get_base_model", lambda: source)())


def _is_text(config: "PreTrainedConfig", kind: Any, generates: bool) -> bool:
    """Tells whether a model of this class or auto class generates text, or encodes only text."""
    if config.is_encoder_decoder:
        return generates
    if (mapping := getattr(kind, "_model_mapping", None)) is not None:
        found = mapping.get(type(config), None)
        kind = found[0] if isinstance(found, tuple) else found
    takes_tokens = getattr(kind, "main_input_name", None) == "input_ids"
    return takes_tokens and (generates or config.get_text_config() is config)


def _stand_ins(kinds: list[Hashable]) -> list[int]:
    """Gives, for each layer, the number of the one that stands for it."""
    alike, numbers = dict[Hashable, list[int]](), []
    for number, kind in enumerate(kinds):
        earlier = alike.setdefault(kind, [])
        earlier.append(number)
        numbers.append(earlier[:2][-1])
    return numbers


def _configs_of(source: Any) -> tuple["PreTrainedConfig", dict[str, Adapter]]:
    """Gives a copy of the base model's config, and those of the adapters that add work to it."""
    config = getattr(source, "config", source)
    if not hasattr(config, "model_type"):
        if (adapter := _adapter_in(str(source))) is None:
            return load_config(str(source)), {}
        return load_config(str(adapter.base_model_name_or_path)), {"default": Adapter(adapter)}
    adapters = {}
    for layer in source.modules() if hasattr(source, "peft_config") else ():
        if hasattr(layer, "base_layer") and not (layer.merged or layer.disable_adapters):
            for name, (path, weight) in product(layer.active_adapters, layer.named_parameters()):
                if f".{name}." in f"{path}.":
                    adapters[name] = Adapter(source.peft_config[name], weight.dtype)
    return copy.deepcopy(config), adapters


def _adapter_in(name: str) -> "PeftConfig | None":
    with loading(name) as hf:
        found = None
        with suppress(OSError, ValueError):  # `load_config` will say what is wrong with the name
            found = hf.utils.find_adapter_config_file(name)
        if found is None:
            return None
        if not hf.utils.is_peft_available():
            raise Error(f"{name} is a PEFT adapter, so it needs peft: pip install peft")
        from peft import PeftConfig

        adapter: PeftConfig = PeftConfig.from_pretrained(name)
    if not adapter.base_model_name_or_path:
        raise Error(f"the adapter {name} does not name its base model")
    return adapter


def _add_adapter(model: nn.Module, name: str, given: Adapter, active: list[str]) -> None:
    """An adapter that learns a prompt adds tokens to the context, and nothing to the model."""
    from peft import inject_adapter_in_model
    from peft.functional import set_adapter

    adapter, dtype = copy.deepcopy(given)
    if not adapter.is_prompt_learning:
        if hasattr(adapter, "init_lora_weights"):
            adapter.init_lora_weights = True  # other ways need the values of the weights
        with torch.device("meta"):
            inject_adapter_in_model(adapter, model, name)
        for path, weight in model.named_parameters():
            if f".{name}." in f"{path}.":
                weight.data = weight.data.to(dtype)
        set_adapter(model.eval(), active[: active.index(name) + 1])


def _generating(hf: ModuleType, config: "PreTrainedConfig", classes: list[Any]) -> Any:
    """Gives the auto class that generates with a config, unless the model is known not to."""
    known = [each for each in classes if hasattr(each, "can_generate")]
    if known and not any(each.can_generate() for each in known):
        return None
    kinds = [hf.AutoModelForImageTextToText, hf.AutoModelForSeq2SeqLM]
    if config.is_encoder_decoder:
        kinds.append(hf.AutoModelForSpeechSeq2Seq)
    elif type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0):
        return None
    else:
        kinds.insert(0, hf.AutoModelForCausalLM)
    kind = next((each for each in kinds if type(config) in each._model_mapping), None)
    return kind or next(iter(known), None)


def _format_of(model: nn.Module) -> str | None:
    """Names the formats of the layers that a checkpoint has quantised, as the card holds them."""
    formats = set()
    for layer in model.modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) and (weights := scheme.weights):
            name = f"{'fp' if weights.type == 'float' else 'int'}{weights.num_bits}"
            is_widened = weights.type == "int" and scheme.input_activations is None
            formats.add(f"{name} widened to float16" if is_widened else name)
    return " and ".join(sorted(formats)) or None
