"""Finding the products that score a model's outputs, which suffer most from 4-bit weights."""

from ktir.dialect.aten import AtenFunction, Slot, leaves
from ktir.passes.torch_to_ktir.dims import Lookup, Product
from ktir.passes.torch_to_ktir.macs import macs_of
from ktir.passes.torch_to_ktir.table import op_named


def heads_of(function: AtenFunction, cards: int) -> set[Slot]:
    """Gives the result of each product that is a head.

    A head is a product on which no other depends, and which gives a score for each row of a table
    that the model looks up, or widens what earlier products have made. So a decoder's `lm_head`
    is one even if it is given embeddings, but the last layer of an MLP or of an encoder is not.
    """
    calls = [(call, {*leaves(call.args, Slot)}, macs_of(call) > 0) for call in function.calls]
    follow_products: set[Slot | None] = set()
    for call, operands, multiplies in calls:
        if multiplies or operands & follow_products:
            follow_products.update(call.results)
    tables = (c.args[0] for c in function.calls if isinstance(op_named(c.name).dims, Lookup))
    vocabularies = {table.shape[0] for table in tables}

    heads, feed_products, gathered = set(), set[Slot](), set[Slot]()
    for call, operands, multiplies in reversed(calls):
        feeds, dims = not feed_products.isdisjoint(call.results), op_named(call.name).dims
        is_gathered = call.name == "ktir.all_gather" or not gathered.isdisjoint(call.results)
        if isinstance(dims, Product) and not feeds and (out := call.results[0]) and out.shape:
            # A card may have only a share of the outputs, and of the inputs. Shares are padded.
            x, own = call.args[dims.left], out.shape[-1]
            width = own * cards if is_gathered else own
            is_scored = any(rows == own or 0 <= width - rows < cards for rows in vocabularies)
            depth = x.shape[-1] * (cards if out in _summed(function) else 1)
            if is_scored or (width > depth and x in follow_products):
                heads.add(out)
        if multiplies or feeds:
            feed_products |= operands
        elif is_gathered:
            gathered |= operands
    return heads


def _summed(function: AtenFunction) -> set[Slot]:
    """Gives the tensors that are one card's term of a sum."""
    return {call.args[0] for call in function.calls if call.name == "ktir.all_reduce"}
