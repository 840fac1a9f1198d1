"""A section's ops with their tensors numbered, so that equal sections compare equal."""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

from ktir.machine.backend_checks import is_convolution
from ktir.machine.geometry import Geometry
from ktir.opfuncs import Kind
from ktir.planning.dataflow import Dataflow, Node, Origin, Value
from ktir.planning.memory.sections import sections
from ktir.planning.memory.transfers import may_shuffle


class SectionOp(NamedTuple):
    """All that the fold search needs to know about one op. Its tensors are given by number."""

    whole: Geometry
    """The op on one core."""
    pin: tuple[int, ...] | None
    operands: tuple[int, ...]
    into: int | None
    result: int
    next_uses: tuple[int | None, ...]
    """Where in the section each operand, and then the result, is next read."""
    leaves: bool
    """Whether anything outside the section reads the result."""
    uncut: frozenset[int] | None
    """The loops along which the next reduction downstream runs; None if nothing can follow."""
    exact: bool
    """Whether no fold may pad the op, as when it shares a buffer with a convolution."""
    repeats: int
    stands_apart: bool
    """Whether the op cannot share a time loop with the op before. That is so if a repetition starts
    or ends between them, or if one of the two overwrites a carried value."""
    may_shuffle: bool
    replaces: int | None
    """The carried value whose buffer its result takes."""
    releases: tuple[int, ...]
    """The values whose room is free after this op, though a repetition has kept them until now."""


def section_steps(flow: Dataflow) -> list[tuple[list[Node], tuple[SectionOp, ...]]]:
    """Returns each section's nodes, and the same ops as the search sees them."""
    readers, leaving = flow.readers(), flow.leaving()
    buffers, replaced = flow.buffers(), flow.replaced()
    apart = {nodes[0] for nodes in flow.stretches()}
    apart |= {b for a, b in pairwise(flow.nodes) if a.result in replaced or b.result in replaced}
    convolutions = (node for node in flow.nodes if is_convolution(node.geometry))
    gapless = {buffers[value] for node in convolutions for value in (*node.operands, node.result)}
    # A program that padded a weight in groups would hold a copy of its own. The groups give its
    # cores enough to share without that.
    gapless |= {
        buffers[n.operands[1]] for n in flow.nodes if flow.shares_weights and _is_grouped(n)
    }

    kept = _kept_until(flow)
    released: dict[int, list[Value]] = {}
    for value, position in kept.items():
        released.setdefault(position, []).append(value)

    def next_use(value: Value, position: int, section: range) -> int | None:
        uses = readers[value]
        later = bisect_right(uses, position)
        if later < len(uses) and uses[later] in section:
            return uses[later] - section.start
        return kept[value] - section.start if value in kept and later == len(uses) else None

    found = []
    for section in sections(flow):
        nodes = flow.nodes[section.start : section.stop]
        numbers: dict[Value | None, int] = {
            value: n for n, value in enumerate(Dataflow(nodes).values())
        }
        steps = (
            SectionOp(
                node.geometry,
                node.pin,
                tuple(numbers[value] for value in node.operands),
                None if node.into is None else numbers[node.into],
                numbers[node.result],
                tuple(next_use(v, position, section) for v in (*node.operands, node.result)),
                node.result in leaving or any(n not in section for n in readers[node.result][-1:]),
                uncut,
                any(buffers[value] in gapless for value in (*node.operands, node.result)),
                node.repeats,
                node in apart,
                may_shuffle(node),
                numbers.get(replaced.get(node.result)),
                tuple(numbers[value] for value in released.get(position, ()) if value in numbers),
            )
            for position, node, uncut in zip(section, nodes, _uncut(nodes), strict=True)
        )
        found.append((nodes, tuple(steps)))
    return found


def _is_grouped(node: Node) -> bool:
    """Tells whether an op is a batch of matmuls with a narrow weight."""
    if node.compute.opfunc.kind is not Kind.CONTRACTION or not node.compute.roles().batch:
        return False
    return node.operands[1].origin is Origin.CONSTANT and node.operands[1].layout.format.is_narrow


def _kept_until(flow: Dataflow) -> dict[Value, int]:
    """Maps values that a repetition needs on later trips to the op after which their room is free.

    A value that every trip reads is kept until the repetition ends, and a carried value until the
    op that replaces it.
    """
    ends = {each: n for n, node in enumerate(flow.nodes) for each in node.nest}
    varying, replaced, kept = flow.varying(), flow.replaced(), dict[Value, int]()
    for position, node in enumerate(flow.nodes) if ends else ():
        for value in node.operands:
            kept.pop(value, None)
            if lasts := [ends[each] for each in node.nest if each not in varying[value]]:
                kept[value] = lasts[0]
        if node.result in replaced:
            kept[replaced[node.result]] = position
    return kept


def _uncut(nodes: list[Node]) -> list[frozenset[int] | None]:
    """Finds for each op the loops that a later reduction runs along, or None if nothing can follow.

    In `sum(exp(x[i, j]), over j)`, the `exp` gets `{j}`: if it cut `j`, the sum could not read its
    result where it lies. The walk goes backwards, and `dims` has the dims of each value that its
    readers want whole.
    """
    dims: dict[Value, set[int]] = {}
    found: list[frozenset[int] | None] = []
    for node in reversed(nodes):
        compute = node.compute
        uncut = {n for dim in dims.get(node.result, ()) for n in compute.result[dim].loops}
        found.append(frozenset(uncut) if node.result in dims and node.into is None else None)
        uncut = set(compute.reduced) or uncut
        for value, access in zip(node.operands, compute.accesses, strict=False):
            whole = (dim for dim, s in enumerate(access) if s.loops and uncut >= set(s.loops))
            dims.setdefault(value, set()).update(whole)
    return found[::-1]
