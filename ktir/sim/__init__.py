"""The simulator of the `loops` stage and of upstream kernels. docs/simulator.md explains it."""

from ktir.sim.simulator import Simulator

__all__ = ["Simulator"]
