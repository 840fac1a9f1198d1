"""Tensors that must lie alike in memory, because one is passed to or from a layer as the other.

In `h = layer(layer(x))`, the layer's argument is tied to `x`, and to the first call's result. That
is tied to what the layer returns, and so is `h`. All five have one layout.
"""

from collections.abc import Callable

from ktir.planning.dataflow import Dataflow, Node, Origin, Value, copy_of


def tied(flow: Dataflow, stands_for: Callable[[Value], Value | None]) -> dict[Value, Value]:
    """Maps each tied value to the one that represents its group.

    `stands_for` gives the value that is tied on an exit's behalf, if any is.
    """
    groups: dict[Value, list[Value]] = {}
    for exit in (exit for exit in flow.exits if exit.targets):
        members = filter(None, [stands_for(exit.value), *exit.targets])
        first, *others = {id(g := groups.setdefault(x, [x])): g for x in members}.values()
        for other in others:
            first += other
            groups.update(dict.fromkeys(other, first))
    return {value: group[0] for value, group in groups.items()}


def tied_before_sticks(flow: Dataflow) -> dict[Value, Value]:
    """Returns the ties among the arguments of layers and the results of calls.

    Until sticks are chosen, a tensor that an op makes may have any stick, and so is not tied.
    """
    return tied(flow, lambda value: value if value.origin is Origin.PASSED else None)


def add_handovers(flow: Dataflow) -> None:
    """Adds a copy in front of each tensor that ops make and that a call or a return passes on.

    The search gives all the copies into one group the same stick. A copy that would then change
    nothing is never built.
    """
    ties = tied_before_sticks(flow)
    for exit in flow.exits:
        if exit.targets and exit.value.origin is not Origin.PASSED:
            result = Value(exit.value.layout, joins=ties[exit.targets[0]])
            copy = Node(copy_of(result.layout), [exit.value], result, None, exit.phase)
            copy.source, copy.is_helper, copy.function = exit.handle, True, exit.function
            flow.nodes.append(copy)
            exit.value = result
    flow.nodes.sort(key=lambda node: node.phase)
