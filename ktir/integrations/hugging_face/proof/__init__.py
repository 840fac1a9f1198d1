"""The proof that a call may be cut into padded steps.

The model runs twice on tensors that have labels in place of values: once as the user called it,
and once as the steps would. They agree if each logit that is returned, and each row that is kept,
has the same label both times. Nothing is assumed about causality, masks, positions or hooks: any
of them that tells the two apart changes a label.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import FunctionType

import torch
from torch import Tensor, nn

from ktir.frontend.python_state.mutable_slots import is_library
from ktir.frontend.python_state.snapshot import TRACING, Snapshot
from ktir.frontend.quantised import quantised_layers
from ktir.frontend.tensors import source_of
from ktir.frontend.torch_private import as_if_exporting, pytree
from ktir.integrations.hugging_face.cache import ROWS, State, layer_of, tables_by_layer
from ktir.integrations.hugging_face.experts import static_experts
from ktir.integrations.hugging_face.media import Media, dealt_out
from ktir.integrations.hugging_face.pages import WASTE, Paging, Step
from ktir.integrations.hugging_face.proof.labels import HIDDEN, Term, Unproven, aligned
from ktir.integrations.hugging_face.proof.scans import Scans
from ktir.integrations.hugging_face.proof.shadows import Labelling, Shadow, shadow_of, term_of
from ktir.integrations.hugging_face.steps import Arguments, Decoder, Stateful, kept
from ktir.integrations.hugging_face.tracing import eager_attention
from ktir.integrations.hugging_face.whole import Whole


def unknown_names(whole: Arguments) -> tuple[str, ...]:
    """Names the tokens' tensors for whose every value a proof holds. Ids say where images go."""
    return ("inputs_embeds",) if whole["media"]["tensors"] else ("input_ids", "inputs_embeds")


def _is_known(tensor: Tensor) -> bool:
    """Whether a tensor of the model's takes part with its values, as a buffer for a mask does."""
    is_weight = isinstance(tensor, nn.Parameter) or tensor.is_floating_point()
    return not is_weight and not tensor.is_complex() and not tensor.is_meta


class Prover:
    """Judges the calls of a model, in the state that a snapshot has of it."""

    def __init__(self, model: nn.Module, snapshot: Snapshot, paging: Paging) -> None:
        self._model, self._snapshot, self._labelling = model, snapshot, Labelling()
        self._paging = paging
        self._tensors = [each for each in snapshot.objects if isinstance(each, Tensor)]
        self._read = [
            x for x in self._tensors if _is_known(x) or (x.numel() == 1 and not x.is_meta)
        ]
        functions = (x for x in snapshot.objects if isinstance(x, FunctionType))
        self.has_own_code = not all(is_library(each.__module__) for each in functions)
        """Whether the model runs code of the user's, such as a hook or a subclass's method."""

    def premises(self) -> Hashable:
        """Gives what stands for the values in the model on which a verdict may rest."""
        return tuple(source_of(each).version() for each in self._read)

    def objection(
        self,
        state: State,
        scans: Sequence[str],
        whole: Arguments,
        steps: Sequence[tuple[Step, Arguments]],
    ) -> str | None:
        """Says why the steps may not do what the whole call does, or gives None if they do."""
        try:
            with TRACING, torch.inference_mode():
                own, ours = (
                    self._whole(state, scans, whole),
                    self._steps(state, scans, whole, steps),
                )
                for name in own if whole["keeps_cache"] else ["the logits"]:
                    first, second = aligned([own[name], ours[name]])
                    if not torch.equal(first, second) or (first == HIDDEN).any():
                        return f"padding or chunks may change {name}"
        except Exception as error:  # if the fault is the model's, tracing the whole call reports it
            return str(error) if isinstance(error, Unproven) else repr(error)
        return None

    def _whole(self, state: State, paths: Sequence[str], call: Arguments) -> dict[str, Term]:
        state, scans = _shadows(state), Scans(self._model, paths)
        decoder = Whole(self._model, self._paging)
        given: Arguments = call | {
            "tokens": call["tokens"] | _unknown(call),
            "media": _media(call)._asdict(),
            "encoded": _encoded(call["encoded"]),
            "frequencies": _frequencies(call["frequencies"]),
        }
        with self._running(scans):
            logits = decoder.run(state, **given)
        return _outcome(decoder, logits, state, scans, call)

    def _steps(
        self,
        state: State,
        paths: Sequence[str],
        whole: Arguments,
        steps: Sequence[tuple[Step, Arguments]],
    ) -> dict[str, Term]:
        state, scans = _shadows(state), Scans(self._model, paths)
        decoder = Decoder(self._model, self._paging)
        unknown, media = _unknown(whole), _media(whole)
        pieces, done, encoded = [], 0, _encoded(steps[0][1]["encoded"])
        frequencies = _frequencies(whole["frequencies"])
        with self._running(scans):
            if "features" in steps[0][1]["tokens"]:
                unknown = dealt_out(self._model, whole["tokens"]["input_ids"], media)
            for step, call in steps:
                tokens = {name: step.padded(x[:, done:]) for name, x in unknown.items()}
                scans.is_real, done = call["is_real"], done + step.count
                given: Arguments = call | {"tokens": call["tokens"] | tokens, "encoded": encoded}
                given["frequencies"] = frequencies
                logits = decoder.run(state, **given)
                pieces.append(logits if whole["keep"] == 1 else logits[:, step.real])
            logits = pieces[-1] if whole["keep"] == 1 else kept(torch.cat(pieces, 1), whole["keep"])
        return _outcome(decoder, logits, state, scans, whole)

    @contextmanager
    def _running(self, scans: Scans) -> Iterator[None]:
        """The model takes the paths that it takes when traced, and is then left as it was."""
        twins: dict[int, Tensor] = {}
        for number, tensor in enumerate(self._tensors):
            if _is_known(tensor):
                twins[id(tensor)] = tensor.clone()
            else:
                twins[id(tensor)] = twin = shadow_of(tensor, number)
                twin.original = tensor
        with (
            as_if_exporting(),
            eager_attention(),
            static_experts(None),
            quantised_layers(self._model),
            self._snapshot.restoring(twins),
            scans.in_place(),
            self._labelling,
        ):
            yield


def _shadows(state: State) -> State:
    def spelled(name: str) -> list[int]:
        return [1] if name.startswith(ROWS) else [0, 2] if name.startswith("cross_") else [0]

    return {name: shadow_of(x, name, spelled(name)) for name, x in state.items()}


def _frequencies(frequencies: Sequence[Tensor]) -> list[Shadow]:
    return [shadow_of(x, ("frequencies", n)) for n, x in enumerate(frequencies)]


def _unknown(whole: Arguments) -> dict[str, Tensor]:
    names = unknown_names(whole)
    return {
        name: shadow_of(x, name, [0, 1]) for name, x in whole["tokens"].items() if name in names
    }


def _media(whole: Arguments) -> Media:
    numbers = count()

    def shadow(x: Tensor) -> Shadow:
        # Features have a label for each row. Pixels never reach a step, so one label will do.
        return shadow_of(x, ("media", next(numbers)), range(x.ndim - 1) if x.ndim < 4 else ())

    return Media(**pytree.tree_map_only(Tensor, shadow, whole["media"]))


def _encoded(encoded: tuple[Tensor, Tensor | None] | None) -> tuple[Shadow, Tensor | None] | None:
    return encoded and (shadow_of(encoded[0], "encoded", [0, 1]), encoded[1])


def _outcome(
    decoder: Stateful, logits: Tensor, state: State, scans: Scans, call: Arguments
) -> dict[str, Term]:
    """Gives all that the caller or a later call can see. The rows of a masked token are not."""
    found = {"the logits": term_of(logits)}
    tables = tables_by_layer(decoder.paging.groups, call["tables"])
    for name, tensor in state.items():
        term = term_of(tensor)
        if name.startswith(ROWS):
            is_kept = (slots := tables[layer_of(name)].writes) != WASTE
            if call["mask"] is not None:
                is_kept &= call["mask"].bool()[:, call["rows"] :]
            labels = term.spelled([1]).labels[:, slots.flatten()] * is_kept.view(-1, 1)
        elif name.startswith("cross_"):
            labels = term.spelled([2]).labels[:, :, : call["encoded"][0].shape[1]]
        else:
            continue
        found[name] = Term((*term.shape[:-2], labels.shape[-2], term.shape[-1]), term.dtype, labels)
    for path, labels in scans.states.items():
        found[f"the state of {path}"] = Term(tuple(labels.shape), labels.dtype, labels)
    return found
