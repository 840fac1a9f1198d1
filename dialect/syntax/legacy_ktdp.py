"""Fills in what early drafts of KTIR left unsaid, and public kernels still leave out."""

import re
from collections.abc import Sequence

from ktir.dialect.syntax.pieces import variables_text
from ktir.dialect.upstream.ktdp_verifiers import DYNAMIC

_STATIC_TENSOR = re.compile(r"tensor\s*<\s*((?:\d{1,18}\s*x\s*)*)(\w+)\s*>")


def whole_view(sizes: Sequence[int]) -> str:
    """The set of all of a view's coordinates, with a symbol for each dynamic size."""
    symbols = iter(range(len(sizes)))
    extents = [f"s{next(symbols)}" if size == DYNAMIC else size for size in sizes]
    bounds = [f"d{dim} >= 0, {extent} - d{dim} - 1 >= 0" for dim, extent in enumerate(extents)]
    variables = f"({variables_text(len(sizes))})[{variables_text(sizes.count(DYNAMIC), 's')}]"
    return f"affine_set<{variables} : ({', '.join(bounds)})>"


def unit_dims_dropped(full: str, reduced: str) -> str | None:
    """The reassociation between two tensor types that differ by unit dims alone."""
    source, result = _STATIC_TENSOR.fullmatch(full), _STATIC_TENSOR.fullmatch(reduced)
    if not source or not result or source[2] != result[2]:
        return None
    sizes, kept = ([int(size) for size in re.findall(r"\d+", t[1])] for t in (source, result))
    groups: list[list[int]] = [[] for _ in kept]
    matched = 0
    for dim, size in enumerate(sizes):
        if matched < len(kept) and size == kept[matched]:
            groups[matched].append(dim)
            matched += 1
        elif size != 1:
            return None
        elif groups:
            groups[min(matched, len(kept) - 1)].append(dim)
    return str(groups) if matched == len(kept) < len(sizes) else None
