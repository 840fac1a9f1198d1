"""Reading a model's module path and source line back from an MLIR location."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torch_mlir import ir


class Source(NamedTuple):
    module: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return f"{place} ({self.module})" if self.module else place


@cache
def source_of(location: ir.Location) -> Source:
    """The module path, and the innermost line that is the model's own rather than PyTorch's."""
    module = location.name_str if isinstance(location, ir.NameLoc) else ""
    lines = list(_lines(location))
    own = [(file, line) for file, line in lines if "/torch/" not in file.replace("\\", "/")]
    return Source(module, *(own or lines or [("", 0)])[0])


def _lines(location: ir.Location) -> Iterator[tuple[str, int]]:
    match location:
        case ir.FileLineColLoc():
            yield location.filename, location.start_line
        case ir.NameLoc():
            yield from _lines(location.child_loc)
        case ir.CallSiteLoc():
            yield from _lines(location.callee)
            yield from _lines(location.caller)
        case ir.FusedLoc():
            for part in location.locations:
                yield from _lines(part)
