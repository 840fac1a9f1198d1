"""What goes wrong inside a function, before the launch adds where it was."""

from collections.abc import Iterable
from itertools import groupby

from ktir.errors import CheckError, Error
from ktir.sim.decode import Op
from ktir.sim.memory import Allocation


class Fault(CheckError):
    """Some cores did what the machine does not allow. The interpreter fills in a missing `op`."""

    def __init__(self, message: str, cores: Iterable[int] = (), op: Op | None = None) -> None:
        super().__init__(message)
        self.cores, self.op = sorted({int(core) for core in cores}), op

    def explain(self, launch: Op | None = None) -> CheckError:
        """The error for the user. Layers share functions, so only the launch knows the line."""
        op = self.op or launch
        assert op is not None
        position, name = op.device_op or (0, op.name)
        source = (launch and op.device_op and launch.source_of_part(position)) or op.source
        cores = f" on {describe_cores(self.cores)}" if self.cores else ""
        return CheckError(f"{source}: '{name}'{cores} {self}")


class NeedsDF16(Fault):
    """A view of DF16 onto something else. No dtype means DF16, so a kernel converts and retries."""

    def __init__(self, buffer: Allocation, cores: Iterable[int]) -> None:
        super().__init__(f"views {buffer}, which holds {buffer.element}, as DF16", cores)
        self.buffer = buffer


class Unrunnable(Error):
    """An op that is valid IR, but that the simulator can give no meaning."""

    def __init__(self, message: str, op: Op) -> None:
        super().__init__(f"{op.source}: '{op.name}' op {message}")
        self.op = op


def describe_cores(cores: list[int]) -> str:
    """For example "core 3" or "cores 0-7, 12"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(cores), lambda p: p[1] - p[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"core{'s' * (len(cores) > 1)} {', '.join(spans)}"
