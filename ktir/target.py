"""The machine that a program is planned for."""

from dataclasses import dataclass, field
from math import inf

from ktir.errors import Error

STICK_BYTES = 128
MAX_CORES = 32
MAX_TRIPS = 65535


@dataclass(frozen=True)
class Calibration:
    """The cost model's parameters. docs/cost-model.md explains the terms and their fit."""

    ddr_bytes_per_ns: float = 150.0
    turnaround_ns_per_byte: float = 0.0055
    request_ns: float = 4.0
    core_bytes_per_ns: float = 42.0
    core_request_ns: float = 12.0
    pt_macs_per_ns: float = 1140.0
    sfu_bytes_per_ns: float = 21.0
    partial_sum_bytes_per_ns: float = 48.0
    trip_ns: float = 200.0
    overlap: float = 4.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float) or not 0 < value < inf:
                raise Error(f"{name} must be a positive number, but is {value!r}")


@dataclass(frozen=True)
class Target:
    """One Spyre card. The defaults are the published figures; docs/machine.md has the sources."""

    cores: int = MAX_CORES
    lx_bytes: int = 1_625_344  # what the back end leaves free of each core's 2 MiB
    span_bytes: int = 65535 * 4096  # how far one core may reach into one tensor
    ddr_bytes: int = 112 * 2**30
    calibration: Calibration = field(default_factory=Calibration)

    def __post_init__(self) -> None:
        if not isinstance(self.calibration, Calibration):
            raise Error(f"calibration must be a Calibration, but is {self.calibration!r}")
        for name, value in vars(self).items():
            if name != "calibration" and (type(value) is not int or value < 1):
                raise Error(f"{name} must be a positive integer, but is {value!r}")
        if self.cores > MAX_CORES:
            raise Error(f"cores must be between 1 and {MAX_CORES}, but is {self.cores}")
