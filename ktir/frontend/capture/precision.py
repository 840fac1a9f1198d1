"""PyTorch's setting for the precision of float32 products, which a program follows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import product

import torch
from torch import fx

from ktir.errors import UnsupportedError
from ktir.frontend.python_state.snapshot import TRACING
from ktir.frontend.torch_private import (
    PRECISION_SETTERS,
    after_setting_precision,
    precision_switch,
    set_precision_switch,
)

_SWITCHES = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "matmul"))]
"""PyTorch's `fp32_precision` switches. One that is "none" inherits from an earlier one."""


def matmul_precision() -> str:
    """The precision that a GPU would use now: "highest", or "high" if it may round.

    `torch.get_float32_matmul_precision` raises once a newer `fp32_precision` switch is set. The
    switch for CUDA's matmuls follows every way of setting it, old or new.
    """
    return "high" if precision_switch("cuda", "matmul") == "tf32" else "highest"


@contextmanager
def one_precision() -> Iterator[None]:
    """Refuse a traced model that changes the precision in a way that its program could not follow.

    A program has one precision throughout, and sets none. A model may ask for less for a while,
    since exact products serve it too.
    """
    seen = set[str]()

    def notice(*setting: object) -> None:
        if setting[:2] not in (("cuda", "all"), ("mkldnn", "all")):  # export itself clears those
            seen.add(matmul_precision())

    with TRACING, _switches_kept():
        before = matmul_precision()
        with after_setting_precision(notice) if before == "high" else nullcontext():
            yield
        after = matmul_precision()
    if after != before or "highest" in seen:
        raise _refusal("high" if before == "highest" else "highest")


def require_one_precision(graph: fx.Graph) -> None:
    """Refuses a graph of Dynamo's that changes the precision, since AOTAutograd would drop that."""
    setters = torch.set_float32_matmul_precision, *PRECISION_SETTERS
    if matmul_precision() == "high" and any(x.target in setters for x in graph.nodes):
        raise _refusal("highest")


def _refusal(wanted: str) -> UnsupportedError:
    return UnsupportedError(
        "the model changes the precision of float32 matmuls while it runs; call "
        f"torch.set_float32_matmul_precision({wanted!r}) before calling it"
    )


@contextmanager
def _switches_kept() -> Iterator[None]:
    """Export gives some switches the value that they had inherited, after which they would no
    longer follow the user's. So each one's own value is read, with those above it cleared."""
    named, own = None, dict[tuple[str, str], str]()
    with suppress(RuntimeError):
        named = torch.get_float32_matmul_precision()

    def restore() -> None:
        if named:
            torch.set_float32_matmul_precision(named)
        for switch, value in own.items():
            set_precision_switch(*switch, value)

    try:
        for switch in _SWITCHES:
            own[switch] = precision_switch(*switch)
            set_precision_switch(*switch, "none")
        restore()
        yield
    finally:
        restore()
