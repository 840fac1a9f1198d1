"""Finding the masks that are diagonal bands, among the constants that the host makes."""

from itertools import zip_longest
from math import inf
from typing import Any, NamedTuple

from ktir.dialect.attention import Band
from ktir.passes.torch_to_ktir.dtypes import BOOL, DType, limits_of
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Host, HostWork, Shape


class Stripe(NamedTuple):
    """A constant that holds one number inside a band, and another outside it."""

    band: Band
    inside: float
    outside: float

    def where(self, value: float, shape: tuple[int, ...]) -> Band | None:
        """Returns the band in which the constant holds `value`, or None if that is no band."""
        (low, high), (height, width) = self.band, shape[-2:]
        if self.inside == value:
            return Band() if self.outside == value else self.band
        if self.outside == value and (low <= 1 - height or high >= width - 1):
            return Band(low=high + 1) if low <= 1 - height else Band(high=low - 1)
        return None


def _made_by(host: Host, broadcasts: bool = False) -> tuple[str, tuple[Any, ...]]:
    """Returns the op behind a host tensor and its arguments, looking through added dims.

    If the arguments must broadcast as the tensor does, only leading dims may have been added. So
    [B, Q, K] cannot stand for [B, 1, Q, K], since its batch would line up with the heads.
    """
    if not isinstance(host.source, HostWork):
        return "", (host,)
    stem, args = host.source.call.name.split(".")[1], host.source.call.args
    keeps = stem in ("expand", "reshape") and args[0].shape[-2:] in (host.shape[-2:], ())
    if keeps and broadcasts and stem == "reshape":
        pairs = zip_longest(args[0].shape[::-1], host.shape[::-1], fillvalue=1)
        keeps = all(before == after for before, after in pairs)
    return _made_by(args[0], broadcasts) if keeps else (stem, args)


def number_in(x: Tensor | Host | float) -> float | None:
    """Returns the one value of a constant such as `ones`, or None if it is not such a constant."""
    if isinstance(x, Tensor):
        return None if x.host is None else number_in(x.host)
    if not isinstance(x, Host):
        return x
    stem, args = _made_by(x)
    if stem not in ("", "to") or args[0].literal is None or args[0].shape:
        return None
    return float(args[0].literal.astype(x.dtype))


def stripe_of(host: Host | None, shape: tuple[int, ...]) -> Stripe | None:
    """Recognises a constant that is a stripe, or returns None.

    The front end spells every such constant as `where(ones.tril(high).triu(low), a, b)`.
    """
    if host is None or host.shape[-2:] != shape[-2:] or _made_by(host)[0] != "where":
        return None
    test, *values = _made_by(host)[1]
    limits: dict[str, int] = {}
    while isinstance(test, Host) and (stem := _made_by(test)[0]) in {"tril", "triu"} - {*limits}:
        test, limits[stem] = _made_by(test)[1]
    inside, outside = map(number_in, values)
    if len(limits) < 2 or test.shape != shape[-2:] or not number_in(test):
        return None
    band = Band(limits["triu"], limits["tril"])
    return None if inside is None or outside is None else Stripe(band, inside, outside)


def band_hidden_by(
    band: Band | None, fill: float | None, shape: Shape, dtype: DType, is_masked: bool
) -> Band | None:
    """Returns the band if scores of `fill` outside it count for nothing in a softmax, else None.

    A dtype's lowest number hides a key as -inf does, unless the query sees no other. That
    may be so of any query, if another mask has been applied already.
    """
    if band is None or fill is None or fill > float(limits_of(dtype).min):
        return None
    return band if fill == -inf or (not is_masked and band.seen(*shape[-2:]).all()) else None


def band_added_by(mask: Tensor, shape: Shape, is_masked: bool = False) -> Band | None:
    """Returns the band in which an additive mask holds zeros, if the mask hides all else."""
    if (stripe := stripe_of(mask.host, shape)) is None:
        return None
    return band_hidden_by(stripe.where(0, shape), min(stripe[1:]), shape, mask.dtype, is_masked)


def split_mask(mask: Tensor, shape: tuple[int, ...]) -> tuple[Band, list[Tensor]]:
    """Splits a boolean mask into a band and other tests that must hold, such as for padding."""
    if mask.host is None:
        return Band(), [mask]
    if (stripe := stripe_of(mask.host, shape)) and (own := stripe.where(1, shape)):
        return own, []
    stem, args = _made_by(mask.host, broadcasts=True)
    if stem == "reshape" and args[0].shape[-2:] == shape[-2:]:  # as in `mask[:, None]`
        band, tests = split_mask(Tensor.of(mask.builder, args[0]), shape)
        if band != Band():
            return band, [x.expand(args[0].shape).reshape(args[1]) for x in tests]
    if stem not in ("__and__", "bitwise_and", "logical_and") or any(
        not isinstance(arg, Host) or arg.dtype != BOOL for arg in args
    ):
        return Band(), [mask]
    (left, these), (right, those) = (split_mask(Tensor.of(mask.builder, x), shape) for x in args)
    return (Band(), [mask]) if left & right == Band() else (left & right, these + those)
