"""What a module says about itself: its stage, target and options, and its `main` function."""

from dataclasses import asdict
from typing import TypeVar

from torch_mlir import ir

from ktir.dialect.bindings import attribute_of, functions, to_attribute
from ktir.errors import Error
from ktir.machine.options import Options
from ktir.target import Calibration, Target, from_fields

STAGES = ("torch", "graph", "sticks", "spmd", "scratchpad", "loops")

Settings = TypeVar("Settings", Target, Options, Calibration)


def stage_of(module: ir.Operation) -> str:
    stage = attribute_of(module, "ktir.stage", "torch")
    if stage not in STAGES:
        raise Error(f"ktir.stage must be one of {', '.join(STAGES)}, but is {stage}")
    return str(stage)


def set_stage(module: ir.Operation, stage: str) -> None:
    module.attributes["ktir.stage"] = to_attribute(stage)


def model_macs(module: ir.Operation) -> int | None:
    """The multiply-adds of the model that the module was lowered from, if it was."""
    macs = attribute_of(module, "ktir.macs")
    if macs is not None and (type(macs) is not int or macs < 0):
        raise Error(f"ktir.macs must be a count, but is {macs}")
    return macs


def set_model_macs(module: ir.Operation, macs: int) -> None:
    module.attributes["ktir.macs"] = to_attribute(macs)


def target_of(module: ir.Operation) -> Target:
    return _read(module, Target)


def options_of(module: ir.Operation) -> Options:
    return _read(module, Options)


_OPTIONAL = {"fast_math", "float32_matmul_precision", "cards", "tp_plan", "shares_weights"}
_OPTIONAL |= {"pcie_bytes_per_ns", "pcie_latency_ns", "link_bytes_per_ns", "link_latency_ns"}
_OPTIONAL |= {"replicas", "launch_gap_ns"}
"""The optional fields are written only if they differ from their defaults."""


def store_settings(module: ir.Operation, settings: Target | Options) -> None:
    values = asdict(settings)
    if values.get("quantize") is None:
        values = {name: value for name, value in values.items() if not name.startswith("quantize")}
    values = {
        k: v for k, v in values.items() if k not in _OPTIONAL or v != getattr(type(settings), k)
    }
    # The calibration is long, so only its departures from the default are written.
    default = asdict(Calibration())
    if changed := {k: v for k, v in values.pop("calibration", {}).items() if v != default[k]}:
        values["calibration"] = changed
    module.attributes[_name(type(settings))] = to_attribute(values)


def main_of(module: ir.Operation) -> ir.Operation:
    main = functions(module).get("main")
    if main is None or len(main.regions[0].blocks) != 1:
        raise Error("the module needs a function @main with one block")
    return main


def _name(kind: type) -> str:
    return f"ktir.{kind.__name__.lower()}"


def _read(module: ir.Operation, kind: type[Settings]) -> Settings:
    return from_fields(kind, attribute_of(module, _name(kind), {}), _name(kind))
