"""The back end's rules for gathers and scatters."""

from collections.abc import Iterator

from ktir.machine.backend_rules import Rule
from ktir.superdsc.interpreter.lint.ops import unsplit
from ktir.superdsc.interpreter.operation import Operand, Operation


def check(op: Operation) -> Iterator[str]:
    if not (index := op.index) or not (table := op.table):
        return
    data = [dim for dim in op.work.sizes if table.digits[dim] or dim not in index.varies]
    yield from unsplit(op, data, Rule.TABLE_UNSPLIT)

    order = index.node["layoutDimOrder_"]
    if index.number != 0:
        yield index.label["ldsIdx_"].breach(Rule.INDEX_FORM, f"is {index.number} for the index")
    if order.value[-1] != index.stick:
        yield order.breach(Rule.INDEX_FORM, f"does not end with the stick dim {index.stick}")
    # Torch-Spyre marks a table's page dims only as far out as the index's own rank.
    inner = list(_page_sizes(table).items())[: len(index.scales)]
    unmarked = {dim for dim, size in inner if size == -1}
    for dim in index.scales:
        if dim not in index.varies:
            yield order.breach(Rule.INDEX_FORM, f"gives the index the data dim {dim}")
        elif table.digits[dim] or dim in unmarked:
            yield order.breach(Rule.INDEX_FORM, f"dim {dim} moves both the index and the table")

    if op.work.sizes[index.stick] == 1 and len(index.scales) > 1:  # one index in each stick
        for operand in op.operands:
            if _page_sizes(operand).get(index.stick) != 1:
                limits = operand.node.get("maxDimSizes_")
                yield limits.breach(Rule.INDEX_FORM, f"is not 1 for dim {index.stick}")
            if operand not in (index, table) and operand.scales.get(index.stick) != -1:
                scale = operand.label["scale_"]
                yield scale.breach(Rule.INDEX_FORM, f"is not -1 for dim {index.stick}")


def _page_sizes(operand: Operand) -> dict[str, int]:
    order = operand.node["layoutDimOrder_"].value
    sizes = operand.node.get("maxDimSizes_", [-1] * len(order)).integers(-1, len(order))
    return dict(zip(order, sizes, strict=True))
