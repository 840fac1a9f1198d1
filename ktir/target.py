"""The machine that a program is planned for."""

import json
import os
from dataclasses import dataclass, field, fields
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ktir.errors import Error

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings", bound="DataclassInstance")

STICK_BYTES = 128
MAX_CORES = 32
MAX_TRIPS = 65535
WATTS = 75
REGION_BYTES = 16 * 2**30
"""LPDDR5 is addressed in regions of this size, and a buffer lies within one."""
TENSOR_BYTES = 6 * REGION_BYTES
"""Six of a card's regions are for tensors."""
LARGEST_MATRIX = 2**42
"""The most elements in a model's last two dims, even if lowering never stores them. These are the
scores of 2**21 tokens, whose 4,096 features in 16 bits would fill a region."""
TORCH_SPYRE_GAP_NS = 366_000
"""Torch-Spyre's contributors published gaps of 161.1 ms in all, over 440 launches."""


def _require_positive(name: str, value: float) -> None:
    if type(value) not in (int, float) or not 0 < value < inf:
        raise Error(f"{name} must be a positive number, but is {value!r}")
    if not 1e-18 <= value <= 1e18:  # beyond these, a modelled time can overflow
        raise Error(f"{name} must be between 1e-18 and 1e18")


@dataclass(frozen=True)
class Calibration:
    """The cost model's parameters. docs/cost-model.md explains the terms and their fit."""

    # LPDDR5, which all the cores share
    ddr_bytes_per_ns: float = 150.0
    turnaround_ns_per_byte: float = 0.00371
    conflict_ns: float = 0.0922  # for each request, for each stream that competes with it
    idle_core_exponent: float = 0.327  # fewer cores keep fewer requests in flight
    # One core's link to LPDDR5
    link_bytes_per_ns: float = 46.8
    request_ns: float = 8.65
    # One core's arithmetic
    pt_macs_per_ns: float = 1003.0
    sfu_bytes_per_ns: float = 21.8
    partial_sum_bytes_per_ns: float = 48.0
    # How a core works through a matrix product
    block_columns: float = 270.0
    block_elements: float = 33100.0
    staging_bytes: float = 50700.0
    # A whole op
    overlap: float = 10.2  # 1 adds compute to memory; the larger, the more one hides the other
    trip_ns: float = 200.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _require_positive(name, value)
        if self.overlap < 1:
            raise Error(f"overlap must be at least 1, but is {self.overlap}")
        if self.idle_core_exponent > 1:
            raise Error(f"idle_core_exponent must be at most 1, but is {self.idle_core_exponent}")


@dataclass(frozen=True)
class Target:
    """One Spyre card. The defaults are the published figures; docs/machine.md has the sources."""

    cores: int = MAX_CORES
    lx_bytes: int = 1_625_344  # what the back end leaves free of each core's 2 MiB
    span_bytes: int = 65535 * 4096  # how far one core may reach into one tensor
    ddr_bytes: int = TENSOR_BYTES
    calibration: Calibration = field(default_factory=Calibration)
    pcie_bytes_per_ns: float = 64  # assumed: the nominal rate of PCIe gen5 x16
    pcie_latency_ns: float = 10_000  # assumed, for each copy
    link_bytes_per_ns: float = 64  # assumed: cards reach each other through PCIe switches
    link_latency_ns: float = 10_000  # assumed, for each collective
    launch_gap_ns: float = 0  # the card waits for each launch; this depends on the runtime

    def __post_init__(self) -> None:
        if not isinstance(self.calibration, Calibration):
            raise Error(f"calibration must be a Calibration, but is {self.calibration!r}")
        for name, value in vars(self).items():
            if name.startswith(("pcie_", "link_")):
                _require_positive(name, value)
            elif name == "launch_gap_ns":
                if type(value) not in (int, float) or not 0 <= value < 2**63:
                    raise Error(f"{name} must be a number that is not negative, but is {value!r}")
            elif name != "calibration" and (type(value) is not int or value < 1):
                raise Error(f"{name} must be a positive integer, but is {value!r}")
            elif name != "calibration" and value >= 2**63:
                raise Error(f"{name} must be less than 2**63, but is {value}")
        if self.cores > MAX_CORES:
            raise Error(f"cores must be between 1 and {MAX_CORES}, but is {self.cores}")

    @staticmethod
    def load(path: str | os.PathLike[str], **defaults: object) -> "Target":
        """Reads a JSON object of these fields, with those of `calibration` in an object inside.

        A field that the file leaves out has its value from `defaults`, or else the usual one.
        """
        try:
            stated = json.loads(Path(path).read_bytes())
            values = defaults | stated if isinstance(stated, dict) else stated
            return from_fields(Target, values, "a target")
        except (OSError, ValueError, RecursionError, Error) as error:
            raise Error(f"cannot read the target {path}: {error}") from None


def from_fields(kind: type[Settings], values: object, name: str) -> Settings:
    """Builds a target, or other settings, from a dictionary that a file holds as `name`."""
    known = [field.name for field in fields(kind)]
    expected = f"{name} must be a dictionary with keys among {', '.join(known)}"
    if not isinstance(values, dict):
        raise Error(expected)
    if unknown := [key for key in values if key not in known]:
        raise Error(f"{expected}, but has {unknown[0]!r}")
    if "calibration" in values:
        calibration = from_fields(Calibration, values["calibration"], "calibration")
        values = values | {"calibration": calibration}
    return kind(**values)
