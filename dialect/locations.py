"""Reading a model's module path and source line back from an MLIR location."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_mlir import ir

from ktir.support.memo import memoized

BACKWARD = "backward"
"""What a module's path ends in for the ops that work out its gradients."""
CHECKPOINT = "ktir.checkpoint"
"""The path of the ops from which a training step works out activations a second time."""


class Source(NamedTuple):
    module: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return f"{place} ({self.module})" if self.module else place


def is_backward(path: str) -> bool:
    return path.rpartition(".")[2] == BACKWARD


@memoized
def source_of(location: ir.Location) -> Source:
    """The module path, and the innermost line that is the model's own rather than PyTorch's."""
    if isinstance(location, ir.NameLoc):  # Equal layers share their lines.
        return Source(location.name_str, *source_of(location.child_loc)[1:])
    own = (each for each in _lines(location) if "/torch/" not in each[0].replace("\\", "/"))
    return Source("", *(next(own, None) or next(_lines(location), ("", 0))))


def join_locations(locations: Sequence[ir.Location]) -> ir.Location:
    """A launch's location, which lists one for each store of its function.

    MLIR drops the equal and unknown parts of a fused location, so each part is numbered.
    """
    parts = [
        ir.Location.fused([ir.Location.name("op", location)], ir.StringAttr.get(str(number)))
        for number, location in enumerate(locations)
    ]
    return ir.Location.fused(parts, ir.StringAttr.get("launch"))


def split_location(location: ir.Location) -> list[ir.Location]:
    """The inverse of `join_locations`. Other locations have no parts."""
    if not isinstance(location, ir.FusedLoc) or location.metadata != ir.StringAttr.get("launch"):
        return []
    named = [part.locations[0] for part in location.locations if isinstance(part, ir.FusedLoc)]
    return [part.child_loc for part in named if isinstance(part, ir.NameLoc)]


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
