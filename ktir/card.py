"""`ktir.Card`: one card that separate programs share, as the members of an ensemble do."""

import gc
import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from ktir.errors import Error
from ktir.program import Program
from ktir.runtime.footprint import figures_of, memory_of
from ktir.runtime.settings import Settings
from ktir.runtime.variant import Variant
from ktir.sim import device
from ktir.target import Target

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True, repr=False)
class CardReport:
    """What the programs on a card take together. Its times are modelled."""

    memory_bytes: int
    card_bytes: int
    latency_us: float
    """The time for one call of each program, in turn."""
    calls_per_s: float | None
    """How often a second each program can be called, if all are called equally often."""
    programs: list[dict[str, object]]

    def to_dict(self) -> dict[str, object]:
        """Gives every figure, in types that `json` can write."""
        return vars(self) | {"programs": [dict(each) for each in self.programs]}

    def __rich__(self) -> "RenderableType":
        from rich.console import Group

        from ktir.report.table import calls

        totals = (
            f"Together they take {self.memory_bytes:,} of {self.card_bytes:,} bytes. One call of "
            f"each takes {self.latency_us:,.1f} us, modelled, and "
            f"{self.calls_per_s or 0:,.1f} such rounds fit in a second."
        )
        return Group(calls("Program", self.programs), totals)

    def __repr__(self) -> str:
        from ktir.report.table import plain_text

        return plain_text(self.__rich__())


class Card:
    """A card for programs to share. Pass it as `card=` when you compile each of them.

    The programs take turns, and hold a weight that they share once. A program that is dropped
    gives its memory back.
    """

    def __init__(self, target: Target | None = None) -> None:
        self.target = Settings(target).target_for(None)
        self.simulated = device.Card()
        self._names = WeakKeyDictionary[Program, str]()
        self._variants, self._lock = WeakSet[Variant](), threading.RLock()

    def report(self) -> CardReport:
        """Reports the memory of all that is compiled, and each program's latest call."""
        gc.collect()  # a program that was dropped may be part of a cycle
        with self._lock:
            latest = [(name, x.variant) for x, name in self._names.items() if x.is_compiled]
            memory = memory_of(self._variants, apart=True)
        reports = [variant.report().totals() for _, variant in latest]
        period_s = sum(1 / each["calls_per_s"] for each in reports if each["calls_per_s"])
        return CardReport(
            memory_bytes=memory,
            card_bytes=self.target.ddr_bytes,
            latency_us=sum(each["latency_us"] for each in reports),
            calls_per_s=1 / period_s if period_s else None,
            programs=[figures_of(*each) for each in latest],
        )

    def settings_from(self, settings: Settings) -> Settings:
        """Gives a program's settings with this card's target. It may still use fewer cores."""
        if settings.options.get("cards", 1) != 1:
            raise Error("a ktir.Card is one card, so a program on it cannot have cards above 1")
        chosen = settings.target or self.target
        cores = settings.cores or chosen.cores
        if replace(chosen, cores=self.target.cores) != self.target or cores > self.target.cores:
            raise Error("the program's target is not its card's; give the target to ktir.Card")
        return replace(settings, target=chosen)

    def enrol(self, program: Program, name: str) -> None:
        """Lists a program in this card's reports, for as long as the program lives."""
        with self._lock:
            self._names[program] = name

    def admit(self, variant: Variant) -> None:
        """Counts a new plan towards this card's memory, or raises if it does not fit."""
        with self._lock:
            if self._needed_with(variant) > self.target.ddr_bytes:
                gc.collect()
            if (needed := self._needed_with(variant)) > self.target.ddr_bytes:
                raise Error(
                    f"the program does not fit beside the others on its card: together they need "
                    f"{needed:,} bytes of LPDDR5, but the card has {self.target.ddr_bytes:,}"
                )
            self._variants.add(variant)

    def _needed_with(self, variant: Variant) -> int:
        return memory_of([*self._variants, variant], apart=True)
