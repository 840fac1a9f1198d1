"""Works out, once for each manifest, which of its work need not be repeated at every call."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property

from ktir.machine.formats import Array
from ktir.machine.shards import CARD
from ktir.superdsc.interpreter.fields import Field, read_text
from ktir.superdsc.interpreter.manifest import (
    Call,
    Cast,
    CopyIn,
    CopyOut,
    Exchange,
    Launch,
    Manifest,
    Step,
    WriteBack,
)
from ktir.superdsc.interpreter.transfer import Buffer, Transfer


class Plan:
    """A manifest, with what the driver has worked out about it.

    A *constant* is a stored tensor that no entry point writes, or what a load-time call or a cast
    makes of constants. A *resident* is a buffer that stays on the card between calls.
    """

    def __init__(self, manifest: Manifest, state: Collection[Hashable]) -> None:
        """`state` has the identity of every stored tensor that some entry point writes."""
        self.manifest, stored = manifest, manifest.stored[0]
        self.identities: dict[str, Hashable] = {name: x.identity for name, x in stored.items()}
        self.state = {name for name, identity in self.identities.items() if identity in state}
        self.residents = self._residents()
        """The key of each, which is equal in every plan that can share it."""
        self.makers: dict[str, Call | Cast] = {}
        """The step that makes each constant. It runs only when the value is wanted."""
        self.steps: list[Step] = []
        """All the other steps."""
        constants = {*stored, CARD} - self.state - manifest.written
        for step in manifest.steps:
            if (made := _made_once_by(step)) and constants >= {x.value for x in _reads(step)}:
                assert isinstance(step, Call | Cast)
                self.makers |= dict.fromkeys(made - constants, step)
                constants |= made
            else:
                self.steps.append(step)
        repeated = (step for step in self.steps if not self._fills_resident(step))
        wanted = {x.value for step in repeated for x in _reads(step)}
        wanted |= {x.value for x in manifest.outputs}
        self.kept = constants & wanted
        """The constants that the host needs at every call."""
        self.homes = self._homes(wanted)
        """The resident of each state that is updated in place, and that the host never reads."""
        self.overwritten = {x for x in self.residents if manifest.written & set(x.parameters)}
        self.last_used_by = defaultdict[int, list[Buffer]](list)
        last = {x: n for n, step in enumerate(self.steps) for x in _buffers(step)}
        for buffer, position in last.items():
            self.last_used_by[position].append(buffer)

    @cached_property
    def host(self) -> Callable[[str, Sequence[Array]], Sequence[Array]]:
        # Only an export that has host functions pays for importing MLIR and torch.
        from ktir.dialect.context import mlir_context
        from ktir.dialect.syntax import read_upstream
        from ktir.frontend.evaluator import Evaluator

        path = self.manifest.root["host"].neighbour()
        with mlir_context():
            return Evaluator(read_upstream(read_text(path), str(path)).operation)

    def _residents(self) -> dict[Buffer, Hashable]:
        """A weight that the caller passes may differ at each call, so it makes no resident."""
        keys: dict[Buffer, Hashable] = {}
        seen = Counter[Hashable]()
        for buffer in self.manifest.buffers:
            names = [name for name in buffer.parameters if name != CARD]
            if buffer.recipe and all(name in self.identities for name in names):
                key = buffer.recipe, buffer.size, *map(self.identities.get, buffer.parameters)
                # Equal buffers of one plan stay apart, since one launch may take them both.
                keys[buffer] = key, seen[key]
                seen[key] += 1
        return keys

    def _fills_resident(self, step: Step) -> bool:
        return isinstance(step, CopyIn) and step.transfer.buffer in self.residents

    def _homes(self, wanted: Collection[str]) -> dict[str, Buffer]:
        uses = defaultdict[str, list[CopyIn | WriteBack]](list)
        for step in self.steps:
            if isinstance(step, CopyIn | WriteBack):
                uses[step.value.value].append(step)
        homes = {}
        for name in self.state.intersection(self.manifest.written).difference(wanted):
            first, *rest = uses[name]
            # A fill or a limit is a promise about the buffer, which only a new upload keeps.
            if isinstance(first, CopyIn) and first.fill is None and first.limit is None:
                home = first.transfer.buffer
                if all(isinstance(x, WriteBack) and _buffers(x) == [home] for x in rest):
                    homes[name] = home
        return homes


def _made_once_by(step: Step) -> set[str]:
    """Gives the results of a step that makes the same ones from the same arguments."""
    if isinstance(step, Call) and step.is_load:
        return {name.value for name in step.results}
    return {step.result.value} if isinstance(step, Cast) else set()


def _reads(step: Step) -> list[Field]:
    match step:
        case Call():
            return step.arguments
        case Cast() | CopyIn():
            return [step.value]
        case WriteBack():
            return [x for x in (step.source, step.rows) if isinstance(x, Field)]
    return []


def _buffers(step: Step) -> list[Buffer]:
    match step:
        case Launch():
            return step.buffers
        case CopyIn() | CopyOut():
            return [step.transfer.buffer]
        case WriteBack(source=Transfer() as source):
            return [source.buffer]
        case Exchange():
            return [step.source.buffer, step.result.buffer]
    return []
