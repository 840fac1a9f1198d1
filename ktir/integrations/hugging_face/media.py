"""Images, and whatever else a model takes beside its tokens.

A model's own `get_image_features` is an entry point. It gives one row of features for each
placeholder in the prompt. The host deals those rows out to their tokens, so that a step takes them
as it takes ids, and one program serves any number of images at any places. The proof then checks
that the model would have done no more with them than that.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from ktir.errors import Error, UnsupportedError
from ktir.frontend.torch_private import DisableTorchFunction, disable_current_modes, pytree

FEATURES = "mm_encoder_outputs"
"""The argument in which transformers passes the features of each modality."""
_UNREAD = ("last_hidden_state", "hidden_states", "attentions")
"""The parts of a vision tower's output that no decoder reads."""
_WRITES = re.compile(r"[a-z].*_|__(setitem|iadd|isub|imul|ior|iand)__")


class _Sizes(Tensor):
    """Integers that keep their values while a model is traced, so that it can cut tensors by them.

    So does all that is computed from them alone. To any other op they are constants.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        given = tuple(args), dict(kwargs or {})
        is_known = all(type(x) is cls for x in pytree.tree_leaves(given) if isinstance(x, Tensor))
        with disable_current_modes(), DisableTorchFunction():
            plain, named = pytree.tree_map_only(cls, lambda x: x.as_subclass(Tensor), given)
            if is_known:
                result = func(*plain, **named)
                return pytree.tree_map_only(Tensor, lambda x: x.as_subclass(cls), result)
        name = getattr(func, "__name__", "")
        if args and type(args[0]) is cls and _WRITES.fullmatch(name):
            raise UnsupportedError(f"{name} writes computed values to a tensor of sizes")
        return func(*plain, **named)


class _KeepingSizes(TorchFunctionMode):
    """Makes the integers that a model spells out into `_Sizes`, since it mixes the two."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kinds = {type(x) for x in pytree.tree_leaves(args)}
        if (func is torch.tensor and kinds <= {int}) or (func is torch.arange and _Sizes in kinds):
            return _Sizes.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def is_sizes(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) and x.ndim < 3


class Media(NamedTuple):
    """The arguments of a call that are not for each token, in a form that a program can take."""

    tensors: dict[str, Any]
    sizes: dict[str, Any]
    """Small tensors of integers, such as `image_sizes`, as lists. Programs are made for these."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Media":
        media = cls({}, {})
        for name, x in given.items():
            if name == FEATURES:
                media.tensors[name] = {kind: _read(each) for kind, each in x.items() if each}
            elif is_sizes(x):
                media.sizes[name] = x.tolist()
            else:
                media.tensors[name] = x
        return media

    def arguments(self) -> dict[str, object]:
        """Gives them back as the model takes them."""
        with disable_current_modes(), DisableTorchFunction():
            sizes = {name: torch.tensor(x).as_subclass(_Sizes) for name, x in self.sizes.items()}
        given: dict[str, Any] = self.tensors | sizes
        if FEATURES in given:
            given[FEATURES] = {kind: as_output(each) for kind, each in given[FEATURES].items()}
        return given

    def features(self) -> dict[str, Tensor]:
        """Gives each modality's features as one tensor, whose last dim is that of a token."""
        found = {kind: x.get("pooler_output") for kind, x in self.tensors.get(FEATURES, {}).items()}
        return {
            kind: x if isinstance(x, Tensor) else torch.cat(list(x))
            for kind, x in found.items()
            if x is not None
        }


def _read(output: Mapping[str, object]) -> dict[str, object]:
    return {name: x for name, x in output.items() if name not in _UNREAD}


def as_output(fields: Mapping[str, object]) -> BaseModelOutputWithPooling:
    output = BaseModelOutputWithPooling()
    for name, value in fields.items():
        output[name] = value
    return output


class Tower(nn.Module):
    """The part of a model that gives the features of one modality, with the paths users know."""

    def __init__(self, model: Any, modality: str) -> None:
        super().__init__()
        vars(self).update(_modules=model._modules, _parameters=model._parameters, hf_model=model)
        self.hf_model: Any
        self.method, self.tp_plan = f"get_{modality}_features", getattr(model, "tp_plan", None)

    def forward(self, tensors: dict[str, Any], sizes: dict[str, Any]) -> dict[str, object]:
        encode = getattr(self.hf_model.base_model, self.method)
        given = Media(tensors, sizes).arguments()
        with _KeepingSizes() if sizes else nullcontext():
            return _read(encode(**given, return_dict=True))


def prepare_towers(model: nn.Module, decoder: nn.Module) -> None:
    """Gives the towers the hooks that transformers adds when it first wants their hidden states.

    If they came with the first image, the model would change, and all would be compiled again.
    """
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not any(x is decoder for x in part.modules()):
            maybe_install_capturing_hooks(part)


def dealt_out(model: Any, ids: Tensor, media: Media) -> dict[str, Tensor]:
    """Gives the `features` of each token, whether it `has_features`, and ids with no placeholder.

    It gives nothing if the features are not rows that could stand for tokens.
    """
    found = media.features()
    marks: dict[str, Any] = {
        kind: getattr(model.config, f"{kind}_token_id", None) for kind in found
    }
    if not found or None in marks.values():
        return {}
    table = model.get_input_embeddings().weight
    if any(x.shape[-1] != table.shape[-1] for x in found.values()):
        return {}
    features = torch.zeros(*ids.shape, table.shape[-1], dtype=table.dtype)
    has_features = torch.zeros_like(ids, dtype=torch.bool)
    for kind, rows in found.items():
        is_marked, count = ids == marks[kind], rows.shape[:-1].numel()
        if (places := int(is_marked.sum())) != count:
            raise Error(f"the tokens have {places} {kind} placeholders, for {count} features")
        features = features.masked_scatter(is_marked[..., None], rows.to(table.dtype))
        has_features |= is_marked
    plain = ids.masked_fill(has_features, 0)  # a placeholder may lie outside the vocabulary
    return {"input_ids": plain, "features": features, "has_features": has_features}


def embedded(model: Any, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the tokens of a step as the model takes them, with any features in their places."""
    if "features" not in tokens:
        return tokens
    tokens = dict(tokens)
    words = model.get_input_embeddings()(tokens.pop("input_ids"))
    mixed = torch.where(tokens.pop("has_features")[..., None], tokens.pop("features"), words)
    return tokens | {"inputs_embeds": mixed}
