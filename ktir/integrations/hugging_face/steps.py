"""One step of a model over a paged cache, as a module that can be compiled."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from ktir.errors import UnsupportedError
from ktir.frontend.calling.backward import KeepsStateOnCard
from ktir.frontend.capture.model import without_computing
from ktir.frontend.varying.family import bucket_for
from ktir.integrations.hugging_face.cache import (
    ATTENDS,
    ROWS,
    State,
    Window,
    attention_groups,
    cache_over,
    layer_kinds,
    windows_of,
)
from ktir.integrations.hugging_face.experts import has_experts
from ktir.integrations.hugging_face.media import embedded
from ktir.integrations.hugging_face.pages import (
    EXPERT_CHUNKS,
    LONG_CHUNK,
    SMALLEST_BUCKET,
    Paging,
    Step,
    Tables,
    decode_rows,
    tables_for,
)
from ktir.integrations.hugging_face.rotary import with_frequencies
from ktir.integrations.hugging_face.storage import Storage

Arguments = dict[str, Any]
Keep = int | tuple[int, ...]
"""The tokens that have logits: how many of the last, with 0 for all, or else their positions."""


def kept(logits: Tensor, keep: Keep) -> Tensor:
    return logits[:, -keep:] if isinstance(keep, int) else logits[:, list(keep)]


class Stateful(nn.Module, KeepsStateOnCard):
    """A call of a model, whose buffers are the tensors of the cache that it is working on.

    The model's own modules are its children, so that their paths are those that users know.
    """

    def __init__(self, model: Any, paging: Paging | None = None) -> None:
        super().__init__()
        vars(self).update(_modules=model._modules, _parameters=model._parameters, hf_model=model)
        self.hf_model: Any
        self.kinds = layer_kinds(model.config)
        self.paging = paging or Paging(attention_groups(model.config))
        self.storage = Storage(model, self.paging.cache_dtype)
        self.tp_plan = getattr(model, "tp_plan", None)
        self.takes = set(inspect.signature(model.forward).parameters)
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""

    def forward(self, order: Tensor | None = None, **given: object) -> Tensor:
        """`order` is that of the beams, if it has changed and some of the state is not paged."""
        state: State = dict(self.named_buffers(recurse=False))
        if order is not None:
            for name, tensor in state.items():
                if not name.startswith(ROWS):
                    tensor.copy_(tensor.index_select(0, order))
        return self.run(state | {name: state[x] for name, x in self.paging.shared.items()}, **given)

    run: Callable[..., Tensor]

    def logits(
        self, arguments: dict[str, object], cache: Cache | None, frequencies: Sequence[Tensor]
    ) -> Tensor:
        options = {"use_cache": False} if cache is None else {"cache": cache, "use_cache": True}
        with with_frequencies(self.hf_model, frequencies):
            logits: Tensor = self.hf_model.forward(**arguments, **options).logits
        if cache is not None and len(cache) != len(self.kinds):
            # What it wrote to those would not reach the next step.
            raise UnsupportedError(f"{type(self.hf_model).__name__} adds layers to its cache")
        return logits


class Needs(NamedTuple):
    """What a model keeps for a sequence."""

    state: State
    """The cache's tensors, on the `meta` device and with one slot in each pool."""
    scans: list[str]
    """The paths of the layers whose state is recurrent."""


class Decoder(Stateful):
    """One step of a model, of a fixed size and over a cache of a fixed size."""

    def __init__(self, model: Any, paging: Paging | None = None) -> None:
        super().__init__(model, paging)
        self.recurs = any(states for _, states in self.kinds)
        self.attends = any(kind in ATTENDS for kind, _ in self.kinds)
        self.takes_positions = f"{self.prefix}position_ids" in self.takes
        self.ends_with_step = not self.prefix
        """The decoder of T5 takes a key's row for its position, so it gets the unused rows last."""
        slides = any(windows_of(model.config))
        self.longer = EXPERT_CHUNKS if has_experts(model) and not slides else ()
        """Longer sizes of chunk. A sliding layer's ring of slots has no room for those."""

    def bucket_for(self, step: Step, capacity: int) -> int:
        """Gives how many rows the program for a step covers."""
        rows = step.start + step.size
        most = capacity if rows <= capacity else capacity + LONG_CHUNK  # padding takes no slots
        most = decode_rows(most) if step.size == 1 else most
        return bucket_for(rows, SMALLEST_BUCKET, most) if self.attends else step.size

    def _first_row(self, step: Step, bucket: int) -> int:
        """Gives the row at which attention finds the sequence's first token."""
        return bucket - step.size + step.real.start - step.start if self.ends_with_step else 0

    def by_row(self, step: Step, bucket: int, values: Tensor) -> Tensor:
        """Puts a value for each token of the sequences at that token's row, and zeros elsewhere."""
        first, rows = self._first_row(step, bucket), values.new_zeros(len(values), bucket)
        rows[:, max(first, 0) : first + step.stop] = values[:, max(-first, 0) : step.stop]
        return rows

    def arguments(
        self,
        step: Step,
        bucket: int,
        tokens: dict[str, Tensor],
        mask: Tensor,
        slots: Sequence[Tensor | Tables],
        only_last: bool = True,
    ) -> Arguments:
        """Gives those of `run` for sequences that are all at the same step.

        `tokens` begin with the step's own. `mask` and each group's `slots` begin with the
        sequences' first tokens, but a recurrent group has its tables already.
        """
        first = self._first_row(step, bucket)
        is_real = torch.zeros(step.size, dtype=torch.bool)
        is_real[step.real] = True
        return {
            "tokens": {name: step.padded(x) for name, x in tokens.items()},
            "tables": [
                own if isinstance(own, Tables) else tables_for(group, step, bucket, first, own)
                for group, own in zip(self.paging.groups, slots, strict=True)
            ],
            "start": torch.tensor(step.start),
            "mask": self.by_row(step, bucket, mask.bool()),
            "is_real": is_real,
            "last": torch.tensor([step.real.stop - 1]) if only_last and step.size > 1 else None,
        }

    def needs(self, **given: Any) -> Needs:
        """Finds them from a step that computes nothing."""
        shapes, scans = State(), list[list[nn.Module]]()
        with without_computing(self.hf_model, given) as given:
            self.run(shapes, scans=scans, **given)
        if not shapes:
            kind = type(self.hf_model).__name__
            raise UnsupportedError(f"{kind} keeps nothing in a cache that ktir knows")
        state = {n: torch.empty(x.shape, dtype=x.dtype, device="meta") for n, x in shapes.items()}
        paths = {each: path for path, each in self.hf_model.named_modules()}
        inmost = (next((paths[x] for x in running if x in paths), None) for running in scans)
        return Needs(state, [path for path in dict.fromkeys(inmost) if path])

    def run(
        self,
        state: State,
        *,
        tokens: dict[str, Tensor],
        tables: Sequence[Tables],
        start: Tensor | None,
        mask: Tensor,
        is_real: Tensor,
        last: Tensor | None,
        frequencies: Sequence[Tensor] = (),
        encoded: tuple[Tensor, Tensor | None] | None = None,
        has_cross: bool | None = None,
        scans: list[list[nn.Module]] | None = None,
    ) -> Tensor:
        """Runs the step. Given `scans`, it is a probe, which fills that and `state`."""
        probing, groups, bucket = scans is not None, self.paging.groups, mask.shape[1]
        window = Window(
            state, self.storage, groups, tables, start, bucket, is_real, self.ends_with_step, scans
        )
        arguments: dict[str, Any] = {
            self.prefix + name: x.movedim(-1, 0) if name == "position_ids" and x.ndim == 3 else x
            for name, x in embedded(self.hf_model, tokens).items()
        }
        arguments[f"{self.prefix}attention_mask"] = mask
        if encoded is not None:
            has_cross = has_cross and not probing
            arguments["encoder_outputs"] = BaseModelOutput(encoded[0])
            arguments |= {} if encoded[1] is None else {"attention_mask": encoded[1]}
        if picks := last is not None and "logits_to_keep" in self.takes:
            arguments["logits_to_keep"] = last
        with ExitStack() as hooks:  # A state is written by its layer, so that layers stay alike.
            for scan in map(self.get_submodule, self.paging.scans):
                hooks.enter_context(scan.register_forward_hook(lambda *_: window.finish()))
            logits = self.logits(arguments, cache_over(window, self.kinds, has_cross), frequencies)
        window.finish()
        return logits if picks or last is None else logits.index_select(1, last)
