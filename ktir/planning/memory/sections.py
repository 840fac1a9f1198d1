"""Cutting a program into sections, between which the joint planner keeps nothing in LX.

A cut goes where few bytes are live, such as a transformer's residual stream. The rule looks only
at nearby ops, so repeated layers are cut alike: they are then searched once, and share a bundle.
"""

from itertools import accumulate
from math import prod

from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Origin, Value

LEAST_OPS = 40
"""Shorter sections would lose more to their cuts. Only those that hold a matmul are cut at all."""
WEIGHTS_PER_CUT, NEGLIGIBLE_BYTES, MOST_OPS = 80, 1 << 16, 75
"""A section goes on, up to `MOST_OPS` ops, while a cut would spill more than `NEGLIGIBLE_BYTES` and
more than one part in `WEIGHTS_PER_CUT` of the weights that the section reads."""


def sections(flow: Dataflow) -> list[range]:
    """Returns the positions of the ops in each section."""
    nodes, live = flow.nodes, _live_bytes(flow)
    last = {node.phase: end for end, node in enumerate(nodes, 1)}
    found, start, weights, has_matmul, has_loop = [], 0, 0, False, False
    for end, node in enumerate(nodes, 1):
        has_matmul |= node.compute.opfunc.kind is Kind.CONTRACTION
        has_loop |= node.within is not None
        outside_loops = all(each.within is None for each in nodes[end - 1 : end + 1])
        is_long = (
            has_matmul and outside_loops and min(end - start, last[node.phase] - end) >= LEAST_OPS
        )
        weights += sum(_bytes(v) for v in node.operands if v.origin is Origin.CONSTANT)
        is_cheap = live[end] <= max(weights // WEIGHTS_PER_CUT, NEGLIGIBLE_BYTES)
        ahead = 3 * LEAST_OPS if has_loop else LEAST_OPS  # a tile of attention is that long
        is_long &= is_cheap or end - start >= MOST_OPS
        if (
            end == len(nodes)
            or nodes[end].phase != node.phase
            or (is_long and live[end] <= min(live[end : end + ahead]))
        ):
            found.append(range(start, end))
            start, weights, has_matmul, has_loop = end, 0, False, False
    return found


def _bytes(value: Value) -> int:
    return prod(value.layout.shape) * value.layout.format.bits // 8


def _live_bytes(flow: Dataflow) -> list[int]:
    """Returns, before each op, the bytes that have been computed and are still to be read."""
    readers = flow.readers()
    changes = [0] * (len(flow.nodes) + 1)
    for position, node in enumerate(flow.nodes):
        if uses := readers[node.result]:
            size = _bytes(node.result)
            changes[position + 1] += size
            changes[uses[-1] + 1] -= size
    return list(accumulate(changes))
