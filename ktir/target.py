"""The machine that a program is planned for."""

from dataclasses import dataclass

from ktir.errors import Error

STICK_BYTES = 128
MAX_CORES = 32
MAX_TRIPS = 65535


@dataclass(frozen=True)
class Target:
    """One Spyre card. The defaults are the published figures; docs/machine.md has the sources."""

    cores: int = MAX_CORES
    lx_bytes: int = 1_625_344  # what the back end leaves free of each core's 2 MiB
    span_bytes: int = 65535 * 4096  # how far one core may reach into one tensor
    ddr_bytes: int = 112 * 2**30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise Error(f"{name} must be a positive integer, but is {value!r}")
        if self.cores > MAX_CORES:
            raise Error(f"cores must be between 1 and {MAX_CORES}, but is {self.cores}")
