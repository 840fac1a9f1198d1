"""How the cards of one model reach each other."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ktir.errors import Error
from ktir.machine.formats import Array

Steps = Generator[Array, Sequence[Array], list[Array]]
"""One card's run. It yields what it sends, is given what every card sent, and returns results."""


class SharedError(Error):
    """Every process meets this one, so none need tell the others."""


class Link(Protocol):
    @property
    def cards(self) -> int: ...

    @property
    def own(self) -> Sequence[int]:
        """The cards that this process runs."""

    def gather(self, sent: Sequence[Array]) -> Sequence[Array]:
        """An array from every card, given one from each of this process's."""

    def abandon(self, error: BaseException) -> None:
        """Have the other processes fail at their next `gather`, unless they know already."""


class LockStep(NamedTuple):
    """Every card is in this process."""

    cards: int

    @property
    def own(self) -> range:
        return range(self.cards)

    def gather(self, sent: Sequence[Array]) -> Sequence[Array]:
        return sent

    def abandon(self, error: BaseException) -> None:
        pass


def run_together(runs: Sequence[Steps], link: Link) -> list[Array]:
    """Take each card from one collective to the next in turn. Gives the first one's results."""
    try:
        with np.errstate(all="ignore"):
            sent = [next(run) for run in runs]
            results: list[list[Array]] = []
            while not results:
                received, sent = link.gather(sent), []
                for run in runs:
                    try:
                        sent.append(run.send(received))
                    except StopIteration as end:
                        results.append(end.value)
            return list(results[0])
    finally:
        for run in reversed(runs):
            run.close()
