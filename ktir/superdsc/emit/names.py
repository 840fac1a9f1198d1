"""SuperDSC's nine dim names, handed out as in real files."""

from collections.abc import Iterable

from ktir.errors import Error
from ktir.machine.geometry import Geometry
from ktir.opfuncs import Kind

_LEADING = ("mb", "x", "y", "i", "j", "ki", "kj")
_MATMUL = ("ki", "kj", "y", "x", "mb", "out", "in")
_WINDOWS = (("i", "ki"), ("j", "kj"))
_EXTRA = ("x", "y", "i", "j", "ki", "kj", "mb", "in", "out")


def name_loops(geometry: Geometry) -> dict[int, str]:
    """A name for each loop, in the order of `N_`."""
    compute = geometry.compute
    if compute.opfunc.kind is Kind.SHUFFLE:  # the loop over copies is no dim
        *outer, last = sorted(geometry.result.moves)
        return dict(zip(outer, _LEADING, strict=False)) | {last: "out"}
    if compute.opfunc.windowed:
        names = _name_windowed(geometry)
    elif compute.opfunc.kind is Kind.CONTRACTION:
        roles = compute.roles()
        loops = (*roles.batch, *roles.m, _lane(geometry), *roles.k)
        names = dict(zip(loops, _MATMUL[-len(loops) :], strict=True))
    else:
        loops = (*compute.parallel, *compute.reduced)
        names = dict(zip(loops, (*_LEADING[: len(loops) - 1], "out"), strict=False))
    for loop in range(len(geometry.sizes)):
        if loop not in names:
            names[loop] = free_name(names.values())
    return names


def free_name(taken: Iterable[str], first: str = "x") -> str:
    """A name for a dim that is no loop of the op."""
    for name in (first, *_EXTRA):
        if name not in set(taken):
            return name
    raise Error(f"needs more than the {len(_EXTRA)} dims that SuperDSC can name")


def _name_windowed(geometry: Geometry) -> dict[int, str]:
    compute = geometry.compute
    fixed = {_lane(geometry): "out"}
    if compute.opfunc.kind is Kind.CONTRACTION:
        fixed[compute.roles().k[0]] = "in"
    for (_, *loops), names in zip(compute.windows(), _WINDOWS, strict=False):
        fixed.update(zip(loops, names, strict=True))
    others = [loop for loop in compute.parallel if loop not in fixed]
    # Under a window of one row, the image's other side is still `j`.
    free = (name for name in ("mb", "j", "x", "y") if name not in fixed.values())
    return dict(zip(others, free, strict=False)) | fixed


def _lane(geometry: Geometry) -> int:
    """The loop along the result's stick. Only a stick reduction has none."""
    assert geometry.result.lane is not None
    return geometry.result.lane
