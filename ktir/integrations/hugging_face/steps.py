"""The programs of a generator, and how tokens are cut into the steps that they take."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from ktir.errors import UnsupportedError
from ktir.frontend.calling.backward import KeepsStateOnCard
from ktir.frontend.capture.model import without_computing
from ktir.integrations.hugging_face.cache import ROWS, State, Window, cache_over, layer_kinds
from ktir.integrations.hugging_face.rotary import fixed_frequencies

Keep = int | tuple[int, ...]
"""The tokens that have logits: how many of the last, with 0 for all, or else their positions."""

SHORT_CHUNK, LONG_CHUNK = 64, 512
SMALLEST_BUCKET = 128


@dataclass(frozen=True)
class Step:
    """`count` tokens after `start` rows of the cache, with padding that brings them to `size`."""

    start: int
    count: int
    size: int
    pads_left: bool = False

    @property
    def stop(self) -> int:
        """Padding on the right takes no rows, since later tokens overwrite it."""
        return self.start + (self.size if self.pads_left else self.count)

    @property
    def real(self) -> slice:
        first = self.size - self.count if self.pads_left else 0
        return slice(first, first + self.count)

    def padded(self, tokens: Tensor) -> Tensor:
        """Padding repeats the nearest token, which is sure to be a valid one."""
        return tokens[:, (torch.arange(self.size) - self.real.start).clamp(0, self.count - 1)]


def next_step(start: int, count: int, capacity: int, recurs: bool) -> Step:
    """A recurrent state would take in padding, except at the start, while it is still zeros.

    So 70 tokens are 64 and then 6 with 58 of padding, or else 58 of padding with 6 and then 64.
    """
    if not recurs:
        wanted = {LONG_CHUNK: count > 2 * SHORT_CHUNK, SHORT_CHUNK: count > 1 or not start}
        size = next((n for n, wants in wanted.items() if wants and start + n <= capacity), 1)
    elif not start and count % SHORT_CHUNK:
        return Step(0, count % SHORT_CHUNK, SHORT_CHUNK, pads_left=True)
    else:
        size = next(n for n in (LONG_CHUNK, SHORT_CHUNK, 1) if n <= count)
    return Step(start, min(count, size), size)


def kept(logits: Tensor, keep: Keep) -> Tensor:
    return logits[:, -keep:] if isinstance(keep, int) else logits[:, list(keep)]


class Stateful(nn.Module, KeepsStateOnCard):
    """A call of a model, whose buffers are the state of the sequence that it is working on.

    The model's own modules are its children, so that their paths are those that users know.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        vars(self).update(_modules=model._modules, _parameters=model._parameters, hf_model=model)
        self.hf_model: Any
        self.kinds = layer_kinds(model.config)
        self.tp_plan = getattr(model, "tp_plan", None)
        self.takes = set(inspect.signature(model.forward).parameters)
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""

    def forward(self, order: Tensor | None, **given: object) -> Tensor:
        """`order` is that of the beams, if it has changed since the last step."""
        state: State = dict(self.named_buffers(recurse=False))
        if order is not None:
            for name, tensor in state.items():
                used = tensor[:, :, : given.get("bucket")] if name.startswith(ROWS) else tensor
                used.copy_(used.index_select(0, order))
        return self.run(state, **given)

    run: Callable[..., Tensor]

    def logits(self, arguments: dict[str, object], cache: Cache | None) -> Tensor:
        options = {"use_cache": False} if cache is None else {"cache": cache, "use_cache": True}
        with fixed_frequencies(self.hf_model):
            logits: Tensor = self.hf_model.forward(**arguments, **options).logits
        if cache is not None and len(cache) != len(self.kinds):
            # What it wrote to those would not reach the next step.
            raise UnsupportedError(f"{type(self.hf_model).__name__} adds layers to its cache")
        return logits


class Needs(NamedTuple):
    """What a model keeps for a sequence."""

    state: State
    """Its tensors are on the `meta` device."""
    scans: list[str]
    """The paths of the layers whose state is recurrent."""


class Decoder(Stateful):
    """One step of a model, of a fixed size and over a cache of a fixed size."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.recurs = any(states for _, states in self.kinds)
        self.takes_positions = f"{self.prefix}position_ids" in self.takes
        self.ends_with_step = self.takes_positions and not (
            self.recurs or model._can_compile_fullgraph
        )
        """A model not written for a cache of fixed size may take its last keys for the step's."""

    def needs(self, capacity: int, **given: Any) -> Needs:
        """Finds them from a step that computes nothing."""
        shapes, scans = State(), list[list[nn.Module]]()
        with without_computing(self.hf_model, given) as given:
            self.run(shapes, scans=scans, **given)
        if not shapes:
            kind = type(self.hf_model).__name__
            raise UnsupportedError(f"{kind} keeps nothing in a cache that ktir knows")
        state = {
            name: torch.empty(
                (*x.shape[:2], capacity, x.shape[3]) if name.startswith(ROWS) else x.shape,
                dtype=x.dtype,
                device="meta",
            )
            for name, x in shapes.items()
        }
        paths = {each: path for path, each in self.hf_model.named_modules()}
        inmost = (next((paths[x] for x in running if x in paths), None) for running in scans)
        return Needs(state, [path for path in dict.fromkeys(inmost) if path])

    def run(
        self,
        state: State,
        *,
        bucket: int,
        tokens: dict[str, Tensor],
        start: Tensor,
        mask: Tensor,
        is_real: Tensor,
        last: Tensor | None,
        encoded: tuple[Tensor, Tensor | None] | None,
        has_cross: bool | None,
        scans: list[list[nn.Module]] | None = None,
    ) -> Tensor:
        """`mask` covers the bucket, and then the step again if recurrent layers read its end.

        Given `scans`, it is a probe, which fills that and `state`.
        """
        probing = scans is not None
        window = Window(state, start, bucket, is_real, self.ends_with_step, scans)
        arguments: dict[str, Any] = {self.prefix + name: each for name, each in tokens.items()}
        arguments[f"{self.prefix}attention_mask"] = mask
        if encoded is not None:
            has_cross = has_cross and not probing
            arguments["encoder_outputs"] = BaseModelOutput(encoded[0])
            arguments |= {} if encoded[1] is None else {"attention_mask": encoded[1]}
        if picks := last is not None and "logits_to_keep" in self.takes:
            arguments["logits_to_keep"] = last
        logits = self.logits(arguments, cache_over(window, self.kinds, has_cross))
        return logits if picks or last is None else logits.index_select(1, last)
