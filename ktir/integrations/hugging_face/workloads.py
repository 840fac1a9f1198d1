"""The calls by which a model serves requests, traced from its config alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from math import prod

import torch
from torch import Tensor, nn

from ktir.api import empty_program
from ktir.dialect.attributes import host_info
from ktir.dialect.context import mlir_context
from ktir.dialect.module import main_of
from ktir.dialect.regions import yielded_by
from ktir.errors import Error, UnsupportedError
from ktir.frontend.capture.model import import_model
from ktir.frontend.sources import Example
from ktir.integrations.hugging_face.batching import Launch, Shape
from ktir.integrations.hugging_face.cache import ROWS, layer_of
from ktir.integrations.hugging_face.generation import Setup
from ktir.integrations.hugging_face.lending import Lender
from ktir.integrations.hugging_face.loading import random_inputs
from ktir.integrations.hugging_face.media import Media, Tower
from ktir.integrations.hugging_face.paged_model import PagedModel
from ktir.integrations.hugging_face.pages import LONG_CHUNK, SHORT_CHUNK, Group, Step
from ktir.integrations.hugging_face.rotary import fixed_length
from ktir.integrations.hugging_face.skeleton import Blueprint, Skeleton
from ktir.integrations.hugging_face.stand_in import generator_of
from ktir.integrations.hugging_face.storage import require_cache_dtype
from ktir.integrations.workload import Calls, Traced, Workload
from ktir.layout import round_up
from ktir.program import Program
from ktir.runtime.cards import Cards
from ktir.runtime.entry import Entry
from ktir.runtime.variant import Variant
from ktir.sim.device import Writes
from ktir.support.collector import paused_collector
from ktir.target import Target

_ROOMY = Target(ddr_bytes=1 << 50)
_CAPTION = 16
"""The tokens of the text that a model such as CLIP gets beside each image."""


def workloads_of(source: object, cache_dtype: str | None, dtype: str) -> "Workloads | Calls":
    """Opens a model for sizing. One of images, sound or series gets inputs as its config says."""
    require_cache_dtype(cache_dtype)
    blueprint = Blueprint(source, getattr(torch, dtype))
    if blueprint.is_text:
        return Workloads(Skeleton(blueprint), cache_dtype)
    model = blueprint.build()
    if not (inputs := random_inputs(model, model.dtype, 1, _CAPTION)):
        raise UnsupportedError(
            f"the config does not give the size of {model.main_input_name}; "
            "size (model, args), or FILE.py:FACTORY"
        )
    return Calls(Example(model, (), {name: x.to("meta") for name, x in inputs.items()}))


class Workloads:
    """Traces the programs of a model of text, each of them once."""

    def __init__(self, skeleton: Skeleton, cache_dtype: str | None) -> None:
        self.skeleton, self._cache_dtype = skeleton, cache_dtype
        self._options = {"cache_dtype": cache_dtype, "target": _ROOMY}
        self.model = model = skeleton.model
        self.decodes, text = skeleton.generates, model.config.get_text_config()
        self._positions = getattr(text, "max_position_embeddings", None)
        self._positions = self._positions or getattr(text, "max_target_positions", None)
        tables = (x for x in self.skeleton.core.modules() if isinstance(x, nn.Embedding))
        if self.decodes and all(x is model.get_input_embeddings() for x in tables):
            self._positions = None  # it computes its positions, and so can go past those it knows
        self._encoding, self._decoding = cache(self._encode), cache(self._decode)

    def serving(self, batch: int, context: int) -> Workload:
        self.require_positions(context)
        if (tokens := batch * context) > 2**28:  # masks are real, even while a model is sized
            raise Error(f"the batch and the context make {tokens:,} tokens, which no cache holds")
        if not self.decodes:
            return Workload({self._encoding(batch, context): 1})
        if self.model.config.is_encoder_decoder:
            return self._translating(batch, context)
        steps = self._steps
        batching = replace(steps.paged.batching, max_length=context, max_batch=batch)
        chunks = Counter(steps.of(each.shape) for each in batching.launches([(0, context)]))
        last = steps.of(batching.shape_of([Step(context - 1, 1, 1)] * batch))
        return Workload(chunks, last, self._state(batch, context), self._image)

    def require_positions(self, length: int) -> None:
        if self._positions and length > self._positions:
            raise Error(f"the context is {length}, but the model has {self._positions} positions")

    def left_out(self, sees_images: bool) -> list[str]:
        """Names the parts of the model that are not sized, such as "audio"."""
        config = self.model.config
        if config.is_encoder_decoder or (text := config.get_text_config()) is config:
            return []
        sized = [
            None,
            text,
            *([config.vision_config] if sees_images and self._image is not None else []),
        ]
        parts = (x for x in config.sub_configs if all(getattr(config, x) is not y for y in sized))
        return [name.removesuffix("_config").replace("_", " ") for name in parts]

    def whole_paged(self, max_length: int, max_batch: int) -> PagedModel:
        """Gives the model with all of its layers, from which a server lays its cache out."""
        self.require_positions(max_length)
        return PagedModel(self.skeleton.blueprint.build(), max_length, max_batch, self._options)

    def served(
        self, max_length: int, max_batch: int, groups: Sequence[Group], pages: int, page: int
    ) -> "PagedSteps":
        """Gives the programs of a server that has these pools for the whole model."""
        paged = PagedModel(self.model, max_length, max_batch, self._options)
        kept = {layer for group in paged.groups for layer in group.layers}
        cut = (x._replace(layers=tuple(n for n in x.layers if n in kept)) for x in groups)
        paged.allocate([group for group in cut if group.layers], pages, page)
        return PagedSteps(paged)

    def smallest_step(self) -> tuple[Traced, int]:
        """Gives the program that decodes one short sequence, and the host's bytes for its pools."""
        paged = self._steps.paged
        return self._steps.of(paged.smallest_shape), paged.pool_bytes

    @cached_property
    def _steps(self) -> "PagedSteps":
        """A step takes as long under any rotary frequencies, and over pools of any size."""
        paged = PagedModel(self.model, fixed_length(self.model) or SHORT_CHUNK, 1, self._options)
        paged.make_pools(paged.groups, pages=128)
        return PagedSteps(paged)

    def _state(self, batch: int, context: int) -> dict[str, float]:
        """A sequence has whole pages, and in a sliding layer only a window and a long chunk."""
        decoder, state = self._steps.paged.decoder, dict[str, float]()
        pools, rows = dict(decoder.named_buffers(recurse=False)), round_up(context, SHORT_CHUNK)
        for name in *pools, *decoder.paging.shared:
            layer, pool = layer_of(name), decoder.paging.shared.get(name, name)
            groups = (x for x in decoder.paging.groups if layer in x.layers and not x.recurs)
            slots = next(groups).width(LONG_CHUNK, rows) if name.startswith(ROWS) else 1
            needed = self.skeleton.layers_like(layer) * batch * slots
            state[pool] = state.get(pool, 0) + needed / pools[pool].shape[1]
        return state

    @cached_property
    def _image(self) -> Traced | None:
        """Turns the largest image into features, if the config says what the processor makes."""
        config, model = self.model.config, self.model
        size = getattr(getattr(config, "vision_config", None), "image_size", None)
        if not isinstance(size, int) or not hasattr(model.base_model, "get_image_features"):
            return None
        tiles, sizes = 1, {}
        if grids := getattr(config, "image_grid_pinpoints", None):
            largest = max(grids, key=prod)
            tiles, sizes = 1 + prod(largest) // size**2, {"image_sizes": [largest]}
        shape = tiles, getattr(config.vision_config, "num_channels", 3), size, size
        pixels = torch.empty(shape, dtype=model.dtype, device="meta")
        media = Media({"pixel_values": pixels}, sizes)
        try:
            return _traced(Tower(model, "image"), media._asdict())
        except Error:  # it needs more of its processor's output, and `left_out` says so
            return None

    def _encode(self, batch: int, length: int) -> Traced:
        model, name = self.model, self.model.main_input_name
        if name == "input_ids":
            ids = torch.ones(batch, length, dtype=torch.long, device="meta")
            inputs = {"input_ids": ids, "attention_mask": ids.clone()}
        elif example := random_inputs(model, model.dtype, batch, 1):
            inputs = {name: example[name]}
        else:
            raise UnsupportedError(f"the config does not give the size of {name}")
        if not self.decodes:
            return _traced(model, inputs)
        # A generator lets the length of a text vary, so nothing that follows from it is a constant.
        varies = {1: torch.export.Dim("length", max=round_up(length, SHORT_CHUNK))}
        sizes = dict.fromkeys(inputs, varies) if name == "input_ids" else None
        entry = self._new_entry(_Encoder(model), sizes)
        return entry.select((), dict(inputs)).stages["torch"]

    def _translating(self, batch: int, context: int) -> Workload:
        """Gives an encoder-decoder's programs. No server takes one, so they are its generator's."""
        encoder = self._encoding(1, context)
        first, _, _ = self._decoding(1, context)
        _, last, names = self._decoding(batch, context)
        state = {name: self.skeleton.layers_like(layer_of(name)) for name in names}
        return Workload({encoder: 1, first: 1}, last, state)

    def _decode(self, batch: int, context: int) -> tuple[Traced, Traced, list[str]]:
        """Gives the first step after the encoder, the last one, and the names of their caches."""
        with mlir_context():
            result = yielded_by(main_of(self._encoding(1, context)))[0]
            _, length, width = host_info(result.type).shape
        states = torch.zeros(batch, length, width, dtype=self.model.dtype)
        given = {"encoder_outputs": (states,), "decoder_input_ids": torch.zeros(batch, 1).long()}
        program, lender = _Rehearsal(), Lender(context, _ROOMY.ddr_bytes)
        generator = generator_of(
            self.model, Setup(program, self._new_entry, lender, self._cache_dtype)
        )
        cache = generator(**given, use_cache=True).cache
        if context > 1:
            cache.advance(cache.extent.after(context - 2))
            generator(**given, cache=cache)
        return program.traces[0], program.traces[-1], list(cache.state)

    def _new_entry(self, *args: object) -> Entry:
        return empty_program(self.model, {"target": _ROOMY}, Writes.CARD)[1](*args)


class PagedSteps:
    """Traces the programs of a `PagedModel` that has its pools, each of them once."""

    def __init__(self, paged: PagedModel) -> None:
        self.paged, self.of = paged, cache(self._trace)

    def _trace(self, shape: Shape) -> Traced:
        return _traced(self.paged.decoder, self.paged.arguments(Launch(shape, []), []))


@paused_collector()
def _traced(model: nn.Module, inputs: Mapping[str, object]) -> Traced:
    return import_model(model, (), dict(inputs)).module.operation


class _Rehearsal(Program):
    """Notes the steps that a generator would run, and runs none."""

    def __init__(self) -> None:
        super().__init__({}, Cards())
        self.traces: list[Traced] = []

    def run(self, variant: Variant, *_: object, **__: object) -> Tensor:
        self.traces.append(variant.stages["torch"])
        return torch.zeros(1, 1, 1)


class _Encoder(nn.Module):
    """A model's encoder, whose weights keep the names by which the decoder may share them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update(_modules=model._modules, _parameters=model._parameters, hf_model=model)

    def forward(self, **inputs: Tensor) -> object:
        return vars(self)["hf_model"].get_encoder()(**inputs)
