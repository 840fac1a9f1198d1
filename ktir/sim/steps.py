"""The steps that a tape records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Action = Callable[[], object]


@dataclass(slots=True)
class Aimed:
    """A step that reads or writes through a function's pointers, which each launch aims anew."""

    bind: Callable[[], Action]
    """Gives the step for where the pointers are now. That stays put when they move."""

    def __call__(self) -> None:
        self.bind()()


def bound(steps: Iterable[Action]) -> Iterator[Action]:
    """Gives steps that repeat the present launch. Any but an `Aimed` one keeps to scratch space."""
    return (step.bind() if type(step) is Aimed else step for step in steps)
