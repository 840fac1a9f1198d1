"""Casts under the option `dtype`, which must copy just where they do in the model's own dtypes.

In a float32 model, `x.half()` is a copy and `x.float()` is `x` itself. Traced in float16, it is
the other way round. Where a write could tell, the model is traced in its own dtypes too, and each
such cast is made to do as it does there.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ktir.frontend.capture.overflow_branches import calling_frame
from ktir.frontend.capture.recording import Watcher, as_traced, traced_nodes
from ktir.frontend.fx_passes.functional import storages, written_by

_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "as_tensor", "asarray"}

Site = Hashable
"""An instruction of the model's code, and how often it has run before."""


class Cast(NamedTuple):
    """A cast between floats. Holding its tensors keeps their storages' identities apart."""

    site: Site
    source: list[torch.Tensor]
    """The operand and the tracer's tensor for it, which differ if it is closed over."""
    result: torch.Tensor
    time: int
    """The length of the graph just after it."""

    @property
    def copies(self) -> bool:
        return storages(self.source).isdisjoint(storages(self.result))


class Casts(Watcher):
    """Notes the casts of one trace, and has those in `forced` copy, or else not copy."""

    def __init__(self, forced: Mapping[Site, bool]) -> None:
        self.made: list[Cast] = []
        self._forced, self._visits = forced, Counter[Hashable]()
        self._reads: dict[int, int] = {}
        self._writes: list[tuple[int, set[int]]] = []
        self._lasting = Counter[int]()

    def watches(self, func: object) -> bool:
        return getattr(func, "__name__", "").partition(".")[0] in _CASTS

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if not self.watches(func) or not args or not _is_float(source := args[0]):
            return func(*args, **(kwargs or {}))
        frame = calling_frame()
        self._visits[line := (frame.f_code, frame.f_lasti)] += 1
        copies = self._forced.get(site := (line, self._visits[line]))
        result = source if copies is False else func(*args, **(kwargs or {}))
        if _is_float(result):
            result = result.clone() if copies else result
            self.made.append(Cast(site, [source, as_traced(source)], result, len(traced_nodes())))
        return result

    def forget(self) -> "Casts":
        """Readies the mode for another trace."""
        self.made, self._reads, self._writes = [], {}, []
        self._visits.clear()
        return self

    def finish(self, lasting: Counter[int], written: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Note what the trace reads and writes.

        `lasting` counts the tensors in each storage that can be reached after the call. `written`
        has the writes to closed-over tensors, each with its time.
        """
        self._lasting = lasting
        for time, node in enumerate(traced_nodes() if self.made else ()):
            self._reads |= dict.fromkeys(storages(node.all_input_nodes), time)
            if targets := written_by(node):
                self._writes.append((time, storages([node, *targets])))
        # The graph knows a closed-over tensor by other storages, so it is taken to be read always.
        real = [cast.source[0] for cast in self.made if cast.source[0] is not cast.source[1]]
        self._reads |= dict.fromkeys(storages(real), len(traced_nodes()))
        self._writes += [(time, storages(tensor)) for time, tensor in written]

    def doubts(self) -> bool:
        """Whether any cast could be told from one that did the opposite."""
        return bool(self.corrections({cast.site: not cast.copies for cast in self.made}))

    def corrections(self, copies: Mapping[Site, bool]) -> dict[Site, bool]:
        """The casts to force, given which ones copy in PyTorch. One that it never makes does not.

        A widening that nothing can tell from an idle cast stays, since the model needs its range.
        """
        wrong = [cast for cast in self.made if cast.copies != copies.get(cast.site, False)]
        joining = [cast for cast in wrong if cast.copies]
        return {cast.site: not cast.copies for cast in wrong if self._shows(cast, joining)}

    def _shows(self, cast: Cast, joining: Collection[Cast]) -> bool:
        """`joining` are the copies whose two sides are one tensor in PyTorch."""
        others = [each for each in joining if each is not cast]
        sides = [_joined(storages(x), others) for x in (cast.source, cast.result)]
        lasting = [sum(self._lasting[storage] for storage in side) for side in sides]
        writes = [(time, targets) for time, targets in self._writes if time >= cast.time]
        if not cast.copies:
            return lasting[0] > 1 or any(targets & sides[0] for _, targets in writes)
        read = [max(self._reads.get(storage, -1) for storage in side) for side in sides]
        return all(lasting) or any(
            targets & sides[n] and (lasting[1 - n] or read[1 - n] > time)
            for time, targets in writes
            for n in (0, 1)
        )


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and bool(storages(value))


def _joined(side: set[int], casts: Collection[Cast]) -> set[int]:
    """Gives the storages in `side`, and all that casts link to them in either direction."""
    links = [storages([cast.source, cast.result]) for cast in casts]
    while more := {storage for link in links if link & side for storage in link} - side:
        side = side | more
    return side
