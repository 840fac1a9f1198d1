"""PyTorch's setting for the precision of float32 products, which a program follows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from ktir.errors import UnsupportedError
from ktir.frontend.internals import after_setting_precision


def matmul_precision() -> str:
    """The precision that a GPU would use now: "highest", or "high" if it may round.

    `torch.get_float32_matmul_precision` raises once a newer `fp32_precision` switch is set. The
    switch for CUDA's matmuls follows every way of setting it, old or new.
    """
    return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


@contextmanager
def one_precision() -> Iterator[None]:
    """Refuse a traced model that changes the precision in a way that its program could not follow.

    A program has one precision throughout, and sets none. A model may ask for less for a while,
    since exact products serve it too.
    """
    before, seen = matmul_precision(), set[str]()
    watch = after_setting_precision(lambda: seen.add(matmul_precision()))
    with _restored_if_changed(), watch if before == "high" else nullcontext():
        yield
        after = matmul_precision()
    if after != before or "highest" in seen:
        wanted = "high" if before == "highest" else "highest"
        raise UnsupportedError(
            "the model changes the precision of float32 matmuls while it runs; call "
            f"torch.set_float32_matmul_precision({wanted!r}) before calling it"
        )


@contextmanager
def _restored_if_changed() -> Iterator[None]:
    switches = torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    values, before, named = [each.fp32_precision for each in switches], matmul_precision(), None
    with suppress(RuntimeError):
        named = torch.get_float32_matmul_precision()
    try:
        yield
    finally:
        if matmul_precision() != before:
            torch.set_float32_matmul_precision(named or before)
            for switch, value in zip(switches, values, strict=True):
                switch.fp32_precision = value
