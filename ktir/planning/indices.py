"""Packing indices 32 to a stick, as Torch-Spyre does, wherever every reader can take them so."""

from ktir.compute import Subscript
from ktir.layout import Layout
from ktir.planning.dataflow import Dataflow, Node, Origin, Value
from ktir.planning.spans import overlong
from ktir.target import Target


def pack_indices(flow: Dataflow, target: Target) -> None:
    """Others stay one to a stick, since a list of 100 could be padded only with further rows."""
    packable: dict[Value, bool] = {}
    for node in flow.nodes:
        for position, value in enumerate(node.reads):
            is_index = node.compute.index is not None and position == len(node.compute.inputs)
            packable[value] = is_index and packable.get(value, True) and _takes_packed(node, target)
    for value, packs in packable.items():
        if packs and value.origin is not Origin.COMPUTED and value not in flow.leaving():
            value.layout = Layout.of(value.layout.shape, value.layout.format)


def _takes_packed(node: Node, target: Target) -> bool:
    """It reads one whole list, in whole sticks or in less than one, and needs no time loop."""
    index, layout = node.compute.index or (), node.operands[-1].layout
    if len(index) != 1 or not index[0].terms or index[0] != Subscript.of(loop := index[0].loops[0]):
        return False
    count, lanes = node.compute.sizes[loop], layout.format.lanes
    return (count < lanes or count % lanes == 0) and not overlong(node.geometry, target)
