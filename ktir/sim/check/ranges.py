"""Finding the values that DL16 is too narrow for, and the ops to blame."""

from dataclasses import dataclass

import numpy as np

from ktir.dialect.locations import Source
from ktir.machine.formats import DL16_MAX, Array
from ktir.opfuncs import OPFUNCS
from ktir.sim.decode import Op

_LEAST = 2.0**-31
_STEP = 2.0**-10
"""DL16's rounding, relative to the value."""
_AS_INFINITE = 2.0**127
_NARROW = {name for name, opfunc in OPFUNCS.items() if not opfunc.float32}
_OF_SQUARES = ("mul", "mean", "exx2")
"""The compiler gives these DL16 in a norm, which scales its row if a flush could show."""

Part = tuple[Op, tuple[int, str] | None]
"""A launch and one of its device ops, or an upload."""


@dataclass(slots=True)
class _Extremes:
    largest: float = 0
    largest_flushed: float = 0

    def complaint(self) -> str | None:
        """A flush matters if it loses more than the rounding of the tensor's largest value."""
        if self.largest > DL16_MAX * (1 + _STEP):
            return f"a value of {self.largest:.3g} saturates at {DL16_MAX:.3g}"
        if self.largest_flushed > self.largest * _STEP:
            return f"values of up to {self.largest_flushed:.3g} flush to zero"
        return None


class Ranges:
    """What one run has rounded to DL16.

    Where the user `chose` that format, its largest value stands for infinity, and for the
    lowest float32 or bfloat16 with which masks are written.
    """

    def __init__(self, chose: bool) -> None:
        self._chose = chose
        self._parts: dict[Part, _Extremes] = {}

    def ran(self, part: Part) -> _Extremes:
        return self._parts.setdefault(part, _Extremes())

    def rounded(self, part: Part, values: Array, real: Array | bool = True) -> None:
        sizes = np.where(real, np.abs(values.astype(np.float32, copy=False)), 0)
        counted = sizes < _AS_INFINITE if self._chose else sizes == sizes
        seen = self.ran(part)
        seen.largest = max(seen.largest, float(sizes.max(initial=0, where=counted)))
        if self._chose or part[1] is None or part[1][1] not in _OF_SQUARES:
            flushed = float(sizes.max(initial=0, where=sizes < _LEAST))
            seen.largest_flushed = max(seen.largest_flushed, flushed)

    def complaints(self) -> list[str]:
        """Gives the first complaint for each line of the model, since the rest follow from it."""
        parts, found = list(self._parts), dict[Source, str]()
        for position, part in enumerate(parts):
            if (complaint := self._parts[part].complaint()) and _source(part) not in found:
                name = _purpose(parts[position:])
                found[_source(part)] = f"'{name}' works in DL16, where {complaint}"
        return [f"{source}: {complaint}" for source, complaint in found.items()]


def _source(part: Part) -> Source:
    op, device_op = part
    return (device_op and op.source_of_part(device_op[0])) or op.source


def _purpose(parts: list[Part]) -> str:
    """The OpFunc for which the first of these rounds: the next on its line to lack float32."""
    line, own = _source(parts[0]), parts[0][1]
    narrow = (p[1][1] for p in parts if p[1] and p[1][1] in _NARROW and _source(p) == line)
    return next(narrow, own[1] if own else "ktir.copy_in")
