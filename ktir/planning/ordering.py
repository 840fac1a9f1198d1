"""Ordering ops so that each large tensor is used right after it is made."""

from ktir.planning.dataflow import Dataflow, Node, Value
from ktir.target import Target

Prerequisites = dict[Node, list[Node]]
Stretches = dict[Node, int]


def order_for_locality(flow: Dataflow, target: Target) -> None:
    """Depth first, and then with all that can be done beforehand moved out of the largest chains.

    So attention projects V before it starts on the scores, and one time loop can hold them.
    """
    stretches = {node: n for n, nodes in enumerate(flow.stretches()) for node in nodes}
    prerequisites = _prerequisites(flow, stretches)
    flow.nodes = _depth_first(flow, prerequisites)
    large = target.lx_bytes * target.cores // 4
    sizes = {node.result.layout.bytes for node in flow.nodes}
    for magnitude in sorted({size.bit_length() for size in sizes if size > large}):
        flow.nodes = _uninterrupted(flow, prerequisites, stretches, 1 << (magnitude - 1))


def _prerequisites(flow: Dataflow, stretches: Stretches) -> Prerequisites:
    """The ops of the same stretch that must precede each op, those with small results first."""
    writers: dict[Value, Node] = {}
    readers: dict[Value, list[Node]] = {}
    prerequisites, replaced = {}, flow.replaced()
    for node in flow.nodes:
        made = [writers[value] for value in node.reads if value in writers]
        made.sort(key=lambda writer: writer.result.layout.bytes)
        old = node.into or replaced.get(node.result)
        before = (*(readers.get(old, []) if old else []), *made)
        prerequisites[node] = [n for n in before if stretches[n] == stretches[node]]
        writers[node.result] = node
        for value in node.operands:
            readers.setdefault(value, []).append(node)
    return prerequisites


def _depth_first(flow: Dataflow, prerequisites: Prerequisites) -> list[Node]:
    needed = {node for before in prerequisites.values() for node in before}
    ordered, seen = [], set()
    for root in (node for node in flow.nodes if node not in needed):
        stack = [(root, iter(prerequisites[root]))]
        while stack:
            node, pending = stack[-1]
            if (step := next((n for n in pending if n not in seen), None)) is None:
                ordered.append(node)
                stack.pop()
            else:
                seen.add(step)
                stack.append((step, iter(prerequisites[step])))
    return ordered


def _uninterrupted(
    flow: Dataflow, prerequisites: Prerequisites, stretches: Stretches, least: int
) -> list[Node]:
    """While a tensor of `least` bytes is live, hoist the ops that owe nothing to its chain."""
    readers = flow.readers()
    ordered: list[Node] = []
    chain: dict[Node, None] = {}
    live_until = -1
    for position, node in enumerate(flow.nodes):
        if position > live_until or (chain and stretches[next(iter(chain))] != stretches[node]):
            ordered += chain
            chain.clear()
        is_large = node.result.layout.bytes >= least
        if is_large:
            live_until = max([live_until, *readers[node.result]])
        if is_large or any(before in chain for before in prerequisites[node]):
            chain[node] = None
        else:
            ordered.append(node)
    return [*ordered, *chain]
