"""The calls by which a model serves requests, traced from its config alone."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch_mlir import ir

from ktir.errors import Error, UnsupportedError
from ktir.frontend.export import import_model
from ktir.frontend.hugging_face.generation import Engine
from ktir.frontend.hugging_face.loading import load_config, loading, on_meta
from ktir.frontend.hugging_face.sequence import CardCache
from ktir.frontend.hugging_face.steps import Step, bucket_for


class Workloads:
    """A model on `meta`. Each method traces it cut down to its first `depth` layers."""

    def __init__(self, model: Any) -> None:
        config = getattr(model, "config", model)
        config = copy.deepcopy(config) if hasattr(config, "model_type") else load_config(str(model))
        with loading(config.model_type) as hf:
            decodes = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
            decodes &= type(config) not in hf.MODEL_FOR_MASKED_LM_MAPPING or getattr(
                config, "is_decoder", False
            )
            kind = hf.AutoModelForCausalLM if decodes else hf.AutoModel
            self.model = on_meta(kind, config, torch.float16)
        if config.is_encoder_decoder or self.model.main_input_name != "input_ids":
            raise UnsupportedError("only a decoder or an encoder of text can be sized")
        self.decodes: bool = decodes
        self._positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        count = config.get_text_config().num_hidden_layers
        stacks = [x for x in self.model.modules() if isinstance(x, nn.ModuleList)]
        self._layers = next((stack for stack in stacks if len(stack) == count), nn.ModuleList())
        self._kinds = getattr(config.get_text_config(), "layer_types", None) or [None] * count

    def depths(self) -> dict[int, int]:
        """The whole model's figures are the sum of those at each depth, times its factor.

        With 40 equal layers, that is f(1) + 39 * (f(2) - f(1)), or {1: -38, 2: 39}.
        """
        factors, first = Counter({1: 1}), dict[Any, int]()
        for number, layer in list(enumerate(self._layers))[1:]:
            shapes = [(name, each.shape) for name, each in layer.named_parameters()]
            alike = first.setdefault((self._kinds[number], *shapes), number)
            factors.update({alike + 1: 1, alike: -1})
        return {depth: factor for depth, factor in factors.items() if factor}

    def prompt(self, length: int, max_length: int) -> Counter[Step]:
        """The steps that take in a prompt. One stands for all that run the same program."""
        engine, steps, first = self._engine(max_length), Counter[Step](), dict[Any, Step]()
        start = 0
        while length:
            step = engine.next_step(start, length)
            program = step.size, bucket_for(step.start + step.size, engine.capacity)
            steps[first.setdefault(program, replace(step, count=step.size, pads_left=False))] += 1
            start, length = step.stop, length - step.count
        return steps

    def step(self, depth: int, batch: int, max_length: int, step: Step) -> ir.Module:
        with self._cut_to(depth):
            engine, cache = self._engine(max_length), CardCache(lambda: None, False)
            cache.rows, ids = step.start, torch.zeros(batch, step.size, dtype=torch.long)
            tokens = {"input_ids": ids} | ({"position_ids": ids} if engine.takes_positions else {})
            mask = torch.ones(batch, step.stop, dtype=torch.bool)
            decoder, call = engine.call_for(cache, step, tokens, mask)
            return import_model(decoder, (), call).module

    def encoding(self, depth: int, batch: int, length: int) -> ir.Module:
        if self._positions and length > self._positions:
            raise Error(f"the context is {length}, but the model has {self._positions} positions")
        ids = torch.zeros(batch, length, dtype=torch.long, device="meta")
        with self._cut_to(depth):
            return import_model(self.model, (), {"input_ids": ids, "attention_mask": ids}).module

    def _engine(self, max_length: int) -> Engine:
        return Engine(self.model, max_length, lambda: None, lambda: None)

    @contextmanager
    def _cut_to(self, depth: int) -> Iterator[None]:
        layers = list(self._layers)
        del self._layers[depth:]
        try:
            yield
        finally:
            self._layers.extend(layers[depth:])
