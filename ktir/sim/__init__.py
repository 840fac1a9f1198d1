"""The simulator, which runs the `loops` stage and upstream kernels. docs/simulator.md explains it."""

from ktir.sim.simulator import Simulator

__all__ = ["Simulator"]
