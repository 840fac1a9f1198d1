"""What each op means, by dialect. Importing a module registers its rules."""

from ktir.sim.ops import arith, exchange, ktdp, linalg, scf, spyreop, tensor

__all__ = ["arith", "exchange", "ktdp", "linalg", "scf", "spyreop", "tensor"]
