"""Ordering ops so that each large tensor is used right after it is made."""

from ktir.planning.dataflow import Dataflow, Node, Value


def order_for_locality(flow: Dataflow) -> None:
    """Depth first from each phase's results, leaving an op's largest operand until last.

    So attention prepares V before it starts on the scores, and nothing interrupts their chain.
    """
    readers = flow.readers()
    writers: dict[Value, int] = {node.result: n for n, node in enumerate(flow.nodes)}
    ordered: list[Node] = []
    seen: set[int] = set()

    def prerequisites(position: int) -> list[int]:
        node = flow.nodes[position]
        # What is overwritten in place must have been read first.
        earlier = [n for n in readers[node.into] if n < position] if node.into else []
        made = sorted((v.layout.bytes, writers[v]) for v in node.reads if v in writers)
        return [*earlier, *(writer for _, writer in made)]

    for root, node in enumerate(flow.nodes):
        if any(flow.nodes[reader].phase == node.phase for reader in readers[node.result]):
            continue
        stack = [(root, iter(prerequisites(root)))] if root not in seen else []
        seen.add(root)
        while stack:
            position, pending = stack[-1]
            if (step := next((n for n in pending if n not in seen), None)) is None:
                ordered.append(flow.nodes[position])
                stack.pop()
            else:
                seen.add(step)
                stack.append((step, iter(prerequisites(step))))
    flow.nodes = ordered
