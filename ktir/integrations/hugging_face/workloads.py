"""The calls by which a model serves requests, traced from its config alone."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch_mlir import ir

from ktir.errors import Error, UnsupportedError
from ktir.frontend.capture.model import import_model
from ktir.integrations.hugging_face.generation import Engine, Request, Setup
from ktir.integrations.hugging_face.lending import Lender
from ktir.integrations.hugging_face.loading import load_config, loading, on_meta
from ktir.integrations.hugging_face.pages import Step
from ktir.integrations.hugging_face.steps import Decoder
from ktir.program import Program
from ktir.runtime.cards import Cards
from ktir.runtime.entry import Entry


def _generating(hf: ModuleType, config: object, classes: list[Any]) -> Any:
    """Gives the auto class that generates with a config, unless the model is known not to."""
    known = [each for each in classes if hasattr(each, "can_generate")]
    if known and not any(each.can_generate() for each in known):
        return None
    if type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return None
    kinds = hf.AutoModelForCausalLM, hf.AutoModelForImageTextToText, hf.AutoModelForSeq2SeqLM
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


class Workloads:
    """A model on `meta`. Each method traces it cut down to its first `depth` layers."""

    def __init__(self, model: Any) -> None:
        config = getattr(model, "config", model)
        config = copy.deepcopy(config) if hasattr(config, "model_type") else load_config(str(model))
        with loading(config.model_type) as hf:
            named = [getattr(hf, name, None) for name in config.architectures or ()]
            kind = _generating(hf, config, [type(model)] if isinstance(model, nn.Module) else named)
            if kind is None:
                config.use_cache = False
            self.model = on_meta(kind or hf.AutoModel, config, torch.float16)
        self._engines: dict[tuple[int, int | None], Engine] = {}
        self.decodes = kind is not None
        text = config.get_text_config()
        parts = {name: getattr(config, name, None) for name in config.sub_configs}
        self.left_out = [
            name.removesuffix("_config").replace("_", " ")
            for name, part in parts.items()
            if text is not config and part is not None and part is not text
        ]
        """The parts of the model that are not sized, such as "vision"."""
        is_text = self.model.main_input_name == "input_ids" and (self.decodes or text is config)
        if config.is_encoder_decoder or not is_text:
            raise UnsupportedError("only a decoder or an encoder of text can be sized")
        self.format = _format_of(self.model)
        self._positions = getattr(text, "max_position_embeddings", None)
        core = self.model.get_decoder() if self.decodes else self.model
        tables = (x for x in core.modules() if isinstance(x, nn.Embedding))
        if self.decodes and all(x is self.model.get_input_embeddings() for x in tables):
            self._positions = None  # it computes its positions, and so can go past those it knows
        count = config.get_text_config().num_hidden_layers
        stacks = [x for x in core.modules() if isinstance(x, nn.ModuleList)]
        self._layers = next((stack for stack in stacks if len(stack) == count), nn.ModuleList())
        self._kinds = getattr(config.get_text_config(), "layer_types", None) or [None] * count

    def depths(self) -> dict[int, int]:
        """The whole model's figures are the sum of those at each depth, times its factor.

        With 40 equal layers, that is f(1) + 39 * (f(2) - f(1)), or {1: -38, 2: 39}.
        """
        factors, first = Counter({1: 1}), dict[Hashable, int]()
        for number, layer in list(enumerate(self._layers))[1:]:
            shapes = [(name, each.shape) for name, each in layer.named_parameters()]
            alike = first.setdefault((self._kinds[number], *shapes), number)
            factors.update({alike + 1: 1, alike: -1})
        return {depth: factor for depth, factor in factors.items() if factor}

    def prompt(self, length: int, max_length: int) -> Counter[Step]:
        """The steps that take in a prompt. One stands for all that run the same program."""
        _require_few(length)
        engine, steps, first = self._engine(max_length), Counter[Step](), dict[Hashable, Step]()
        start = 0
        while length:
            step = engine.next_step(start, length)
            program = step.size, engine.bucket_for(step.start + step.size)
            steps[first.setdefault(program, replace(step, count=step.size, pads_left=False))] += 1
            start, length = step.stop, length - step.count
        return steps

    def step(self, depth: int, batch: int, max_length: int, step: Step) -> ir.Module:
        _require_few(batch * max_length)
        with self._cut_to(depth):
            engine, ids = (
                self._engine(max_length, depth),
                torch.zeros(batch, step.size, dtype=torch.long),
            )
            tokens = {"input_ids": ids} | ({"position_ids": ids} if engine.takes_positions else {})
            mask = torch.ones(batch, step.stop, dtype=torch.bool)
            call = engine.call_for(cache := engine.new_cache(), step, Request(tokens, mask))
            engine.lend_state(cache, call)
            return import_model(engine.caller(Decoder, cache), (), call | {"order": None}).module

    def require_positions(self, length: int) -> None:
        if self._positions and length > self._positions:
            raise Error(f"the context is {length}, but the model has {self._positions} positions")

    def encoding(self, depth: int, batch: int, length: int) -> ir.Module:
        ids = torch.zeros(batch, length, dtype=torch.long, device="meta")
        with self._cut_to(depth):
            return import_model(self.model, (), {"input_ids": ids, "attention_mask": ids}).module

    def _engine(self, max_length: int, depth: int | None = None) -> Engine:
        """An engine remembers the state that the model needs, which depends on the depth."""
        if (key := (max_length, depth)) not in self._engines:
            setup = Setup(Program({}, Cards()), Entry, Lender(max_length, memory_bytes=1 << 50))
            self._engines[key] = Engine(self.model, setup)
        return self._engines[key]

    @contextmanager
    def _cut_to(self, depth: int) -> Iterator[None]:
        layers = list(self._layers)
        del self._layers[depth:]
        try:
            yield
        finally:
            self._layers.extend(layers[depth:])


def _require_few(tokens: int) -> None:
    """Masks are real even while a model is sized. No cards could cache so many tokens."""
    if tokens > 2**28:
        raise Error(f"the batch and the context make {tokens:,} tokens, which no cache can hold")
