"""An MLIR compiler and simulator for IBM's Spyre accelerator."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# Lets an installed wheel supply ktir.dialect and its siblings inside a checkout.
__path__ = pkgutil.extend_path(__path__, __name__)

from ktir.errors import CheckError, Error, HostOpWarning, RangeWarning, UnsupportedError

if TYPE_CHECKING:
    from ktir import superdsc
    from ktir.accuracy import verify
    from ktir.api import compile, compile_generator, load
    from ktir.card import Card
    from ktir.passes.framework.base import Pass
    from ktir.passes.framework.patterns import Pattern
    from ktir.profiling import profile
    from ktir.program import Program
    from ktir.report import Report
    from ktir.sim.kernel import load_kernel
    from ktir.sizing import size
    from ktir.target import Calibration, Target
    from ktir.training import compile_training

__all__ = [
    "Calibration",
    "Card",
    "CheckError",
    "Error",
    "HostOpWarning",
    "Pass",
    "Pattern",
    "Program",
    "RangeWarning",
    "Report",
    "Target",
    "UnsupportedError",
    "compile",
    "compile_generator",
    "compile_training",
    "load",
    "load_kernel",
    "profile",
    "size",
    "superdsc",
    "verify",
]

# Imported on first use, so that a tool pays only for what it needs.
_HOMES = {
    "Calibration": "ktir.target",
    "Card": "ktir.card",
    "Pass": "ktir.passes.framework.base",
    "Pattern": "ktir.passes.framework.patterns",
    "Program": "ktir.program",
    "Report": "ktir.report",
    "Target": "ktir.target",
    "compile": "ktir.api",
    "compile_generator": "ktir.api",
    "compile_training": "ktir.training",
    "load": "ktir.api",
    "load_kernel": "ktir.sim.kernel",
    "profile": "ktir.profiling",
    "size": "ktir.sizing",
    "verify": "ktir.accuracy",
}


def __getattr__(name: str) -> object:
    if name == "superdsc":
        return importlib.import_module("ktir.superdsc")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'ktir' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
