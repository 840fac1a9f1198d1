"""Ordering ops so that each large tensor is used right after it is made."""

from collections import Counter

from ktir.planning.dataflow import Dataflow, Node, Value
from ktir.target import Target

Prerequisites = dict[Node, list[Node]]
Stretches = dict[Node, int]


def order_for_locality(flow: Dataflow, target: Target) -> None:
    """Orders ops depth first, and then moves unrelated ops out of the chains of large tensors.

    So attention projects V before it starts on the scores, and one time loop can hold them.
    """
    stretches = {node: n for n, nodes in enumerate(flow.stretches()) for node in nodes}
    prerequisites = _prerequisites(flow, stretches)
    flow.nodes = _depth_first(flow, prerequisites)
    large = target.lx_bytes * target.cores // 4
    # A small part of a large tensor is best written as soon as it is made.
    sizes = {n: n.result.layout.bytes for n in flow.nodes if n.geometry.result.traffic > large}
    for magnitude in sorted({size.bit_length() for size in sizes.values()}):
        heavy = {node for node, size in sizes.items() if size.bit_length() >= magnitude}
        flow.nodes = _uninterrupted(flow, prerequisites, stretches, heavy)


def _prerequisites(flow: Dataflow, stretches: Stretches) -> Prerequisites:
    """Maps each op to those of its stretch that must precede it, the ones with small results first.

    A destination comes before them all, so that the parts of a tensor are written as they are made.
    Weights that are gathered come last, since they are meant to stay in LX.
    """
    writers: dict[Value, Node] = {}
    readers: dict[Value, list[Node]] = {}
    prerequisites, replaced = {}, flow.replaced()
    for node in flow.nodes:
        made = [writers[value] for value in node.reads if value in writers]
        made.sort(
            key=lambda w: (w.result is not node.into, _gathers_table(w), w.result.layout.bytes)
        )
        old = node.into or replaced.get(node.result)
        before = (*(readers.get(old, []) if old else []), *made)
        prerequisites[node] = [n for n in before if stretches[n] == stretches[node]]
        writers[node.result] = node
        for value in node.operands:
            readers.setdefault(value, []).append(node)
    return prerequisites


def _gathers_table(node: Node) -> bool:
    return node.compute.index is not None and node.operands[0].is_table


def _depth_first(flow: Dataflow, prerequisites: Prerequisites) -> list[Node]:
    """Orders the ops so that each comes right after its prerequisites.

    An op that nothing waits for follows the op that it reads at once, while that result is in LX.
    """
    needed = {node for before in prerequisites.values() for node in before}
    roots = [node for node in flow.nodes if node not in needed]
    waited_for = Counter(node for before in prerequisites.values() for node in set(before))
    followers: dict[Node, list[Node]] = {}
    for root in roots:
        if len(before := prerequisites[root]) == 1 and waited_for[before[0]] > 1:
            followers.setdefault(before[0], []).append(root)
    ordered, seen = [], set()
    for root in (root for root in roots if root not in seen):
        seen.add(root)
        stack = [(root, iter(prerequisites[root]))]
        while stack:
            node, pending = stack[-1]
            if (step := next((n for n in pending if n not in seen), None)) is None:
                after = [each for each in followers.get(node, ()) if each not in seen]
                ordered += [node, *after]
                seen.update(after)
                stack.pop()
            else:
                seen.add(step)
                stack.append((step, iter(prerequisites[step])))
    return ordered


def _uninterrupted(
    flow: Dataflow, prerequisites: Prerequisites, stretches: Stretches, heavy: set[Node]
) -> list[Node]:
    """Moves an op that interrupts a chain of `heavy` ops ahead of it, if it is independent."""
    readers = flow.readers()
    ordered: list[Node] = []
    chain: dict[Node, None] = {}
    live_until = -1
    for position, node in enumerate(flow.nodes):
        if position > live_until or (chain and stretches[next(iter(chain))] != stretches[node]):
            ordered += chain
            chain.clear()
        is_large = node in heavy
        if is_large:
            live_until = max([live_until, *readers[node.result]])
        if is_large or any(before in chain for before in prerequisites[node]):
            chain[node] = None
        else:
            ordered.append(node)
    return [*ordered, *chain]
