"""A float32 `ktir.all_reduce`, which stored IR may hold, as an all-gather and a sum on the card.

Every card's tensor arrives in the result's own layout, one after another. The sum then goes stick
by stick, whatever that layout is.
"""

from math import prod

from ktir.compute import Compute, plain_access
from ktir.layout import Layout
from ktir.machine.backend_checks import BrokenRule
from ktir.machine.backend_rules import Rule
from ktir.machine.fold import Fold
from ktir.machine.formats import F32
from ktir.machine.geometry import geometry_of
from ktir.opfuncs import OPFUNCS
from ktir.superdsc.emit.bundle import Bundle, Call
from ktir.superdsc.emit.describe import describe
from ktir.superdsc.emit.model import Json
from ktir.target import STICK_BYTES, Target


def sum_bundle(result: Layout, cards: int, target: Target) -> tuple[Bundle, Layout]:
    """A bundle that adds up the terms in its first argument, and the layout of those."""
    shape = (cards, result.bytes // STICK_BYTES, F32.lanes)
    terms, total = (Layout.of(s, F32).resized({}, range(len(s))) for s in (shape, shape[1:]))
    if terms.bytes > target.span_bytes:
        raise BrokenRule(f"a float32 sum of {result.bytes:,} bytes breaks {Rule.ALL_REDUCE_FORMAT}")
    maps = (plain_access((0, 1, 2)),), plain_access((1, 2))
    cores = max(n for n in range(1, target.cores + 1) if shape[1] % n == 0)
    fold = Fold(core=((1, cores),)) if cores > 1 else Fold()
    geometry = geometry_of(
        Compute(OPFUNCS["sum"], shape, *maps, reduced=(0,)), (terms, total), fold
    )
    return Bundle(2, (Call(describe(geometry, (False, False)), (0, 1)),)), terms


def stacked(dci: Json, layout: Layout, cards: int) -> Json:
    """The DCI that writes a tensor for each card, given the one that writes a single tensor."""
    outermost = {
        "size_": cards,
        "stride_src_": prod(layout.shape),
        "stride_dst_": prod(layout.device_size),
    }
    nests = [nest | {k: (*nest[k], n) for k, n in outermost.items()} for nest in dci["dcsi_"]]
    return dci | {"dcsi_": nests} | {k: (*dci[k], cards) for k in ("input_shape_", "output_shape_")}
