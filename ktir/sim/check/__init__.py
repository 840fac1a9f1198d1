"""The checked run: the same steps as a plain one, with observers between them."""

from ktir.sim.check.observer import Observer
from ktir.sim.check.program import ProgramObserver
from ktir.sim.check.tape import CheckedTape

__all__ = ["CheckedTape", "Observer", "ProgramObserver"]
