"""Spells each constant mask that is a diagonal band in the one way that the lowering knows.

A causal or sliding-window mask, however a model builds it, becomes
`where(ones.tril(high).triu(low), inside, outside)`. Attention loses a mask that hides nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from ktir.frontend.fx_passes.constants import Matrices, Opaque, constant_nodes, last_two, stem_of
from ktir.target import LARGEST_MATRIX

aten = torch.ops.aten

_ATTENTION = "scaled_dot_product_attention"
_READERS = {_ATTENTION, "where", "masked_fill", "add", "__and__", "bitwise_and", "logical_and"}
_READERS |= {"_scaled_dot_product_flash_attention_for_cpu"}


class _Band(NamedTuple):
    """A matrix that is `inside` where `low <= column - row <= high`, and elsewhere `outside`."""

    low: int
    high: int
    inside: float
    outside: float


def simplify_masks(graph: fx.Graph) -> None:
    stems = {node: stem_of(node) for node in graph.nodes}
    if not any("softmax" in stem or _ATTENTION[:-10] in stem for stem in stems.values()):
        return
    constants, bands = constant_nodes(graph), dict[fx.Node, _Band | None]()
    readers = [node for node, stem in stems.items() if stem in _READERS and node not in constants]
    for reader in readers:
        is_attention = stems[reader] == _ATTENTION
        for mask in reader.args[3:4] if is_attention else reader.all_input_nodes:
            if isinstance(mask, fx.Node) and mask in constants and mask not in bands:
                bands[mask] = _band(mask)
            if is_attention and isinstance(mask, fx.Node) and (band := bands.get(mask)):
                _drop_if_implied(reader, mask, band)
    for mask, band in bands.items():
        if band is not None and mask.users and min(last_two(mask)) > 1:
            mask.replace_all_uses_with(_spelled(mask, band))


def _band(mask: fx.Node) -> _Band | None:
    if prod(last_two(mask)) > LARGEST_MATRIX:
        return None  # it will be refused, and reading it takes memory for each row
    matrices = Matrices(*last_two(mask))
    rows, last = matrices.rows, matrices.width - 1
    # The load function will meet any error again, and say where it is.
    with suppress(Opaque, RuntimeError, IndexError, RecursionError):
        cuts = torch.cat([rows * 0, rows * 0 + last, *matrices.cuts(mask)], 1)
        columns = torch.cat([cuts, cuts - 1], 1).clamp(0, last)
        values = matrices.at(mask, columns).expand(columns.shape)
        if len(kinds := torch.unique(values).tolist()) > 2:
            return None
        for inside, outside in (kinds[-1], kinds[0]), (kinds[0], kinds[-1]):
            low, high = map(int, (columns - rows)[values == inside].aminmax())
            both = torch.cat([columns, rows + low, rows + high + 1], 1).clamp(0, last)
            within = (both - rows).clamp(low, high) == both - rows
            if ((matrices.at(mask, both) == inside) == within).all():
                return _Band(low, high, inside, outside)
    return None


def _drop_if_implied(attention: fx.Node, mask: fx.Node, band: _Band) -> None:
    args = (*attention.args, *(None, 0.0, False)[len(attention.args) - 3 :])
    query, key, value, _, dropout, causal = args
    assert isinstance(query, fx.Node) and isinstance(key, fx.Node)
    height, width = last_two(query)[0], last_two(key)[0]
    is_causal = last_two(mask) == (height, width) and (band.low, band.high) == (1 - height, 0)
    if band.inside is True and not causal and (band.outside or is_causal):
        attention.args = (query, key, value, None, dropout, not band.outside)


def _spelled(mask: fx.Node, band: _Band) -> fx.Node:
    like: Tensor = mask.meta["val"]

    def call(
        target: Callable[..., Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        /,
        *args: Argument,
        **kwargs: Argument,
    ) -> fx.Node:
        node = mask.graph.call_function(target, args, kwargs)
        node.meta = mask.meta | {"val": torch.empty(shape, dtype=dtype, device="meta")}
        return node

    with mask.graph.inserting_before(mask):
        size = list(last_two(mask))
        test = call(aten.ones.default, size, torch.bool, size, dtype=torch.bool)
        test = call(aten.tril.default, size, torch.bool, test, band.high)
        test = call(aten.triu.default, size, torch.bool, test, band.low)
        inside, outside = (
            call(aten.scalar_tensor.default, (), like.dtype, number, dtype=like.dtype)
            for number in band[2:]
        )
        matrix = call(aten.where.self, size, like.dtype, test, inside, outside)
        return call(aten.expand.default, like.shape, like.dtype, matrix, list(like.shape))
