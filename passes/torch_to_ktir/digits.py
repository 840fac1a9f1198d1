"""Exact arithmetic on large integers, for a device that has only floats.

An integer is its eight bytes in two's complement, lowest first, each in a float32 tensor:

    -2 is (254, 255, 255, 255, 255, 255, 255, 255)

This is slow, and runs only where the device goes on to use such an integer.
"""

from collections.abc import Callable, Sequence
from functools import reduce as fold
from math import prod
from typing import Any

from ktir.dialect.aten import Slot, leaves, substitute
from ktir.passes.torch_to_ktir.dtypes import BOOL, FLOAT32, INT64, DType
from ktir.passes.torch_to_ktir.primitives import reduce
from ktir.passes.torch_to_ktir.table import OPS
from ktir.passes.torch_to_ktir.tensor import Operand, Tensor, pointwise, where
from ktir.passes.torch_to_ktir.values import Host, NoLowering

Digits = list[Tensor]

_COUNT = 8
_MOST_TERMS = 2**15
"""A sum may have this many terms, so that a column and its carry stay exact."""
_MOVING = ("views", "indexing", "rearrangements")
"""The families whose ops move the elements of their first argument, unless they name others."""
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")
_EXTREMES = ("max", "min", "amax", "amin", "argmax", "argmin")
_CHOICES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("max", "maximum", "clamp_min"), (1,)),
    **dict.fromkeys(("min", "minimum", "clamp_max"), (-1,)),
    **dict.fromkeys(("clamp", "clip"), (1, -1)),
}
"""For each further argument, whether the op keeps the larger or the smaller."""


class Arithmetic:
    """Lowers integer ops byte by byte, and remembers the bytes of each result for later ops."""

    def __init__(self) -> None:
        self._known: dict[Host, Digits] = {}

    def lower(self, name: str, args: tuple[Any, ...], out: Host, which: int) -> Tensor:
        """Computes an op's result number `which` exactly, and returns it rounded to float32."""
        like, stem = next(leaves(args, Tensor)), name.split(".")[1]

        def digits(x: Operand) -> Digits:
            return self._split(x if isinstance(x, Tensor) else like.full((), x, INT64))

        if stem in _TESTS:
            return OPS[name].result(_order(*map(digits, args)), 0)
        if stem in ("mul", "square"):
            columns = _product(digits(args[0]), digits(args[-1]))
        elif name == "aten.pow.Tensor_Scalar" and 0 < args[1] < 64:
            columns = fold(lambda a, b: _carried(_product(a, b), INT64), [digits(like)] * args[1])
        elif stem == "abs":
            negative = digits(args[0])[-1] >= 128
            columns = [where(negative, -digit, digit) for digit in digits(args[0])]
        elif stem in _EXTREMES and not name.endswith("other"):
            dims = args[1] if args[1:] else None
            along = [dims] if isinstance(dims, int) else dims or range(like.rank)
            best, tied = _extreme(stem[-3:], digits(like), along)
            if which or stem.startswith("arg"):
                first = OPS["aten.argmax"].result(tied, dims, None, out=out)
                best = self._split(first)
            columns = [x.reshape(out.shape) for x in best]
        elif signs := _CHOICES.get(stem):
            columns = digits(args[0])
            for sign, bound in zip(signs, args[1:], strict=True):
                columns = columns if bound is None else _chosen(columns, digits(bound), sign)
        else:
            columns = [x for each in _byte_by_byte(name, args, out, digits) if (x := each[which])]
        self._known[out] = _carried([x.expand(out.shape) for x in columns], out.dtype)
        return fold(lambda high, low: high * 256 + low, _signed(self._known[out])[::-1])

    def _split(self, x: Tensor) -> Digits:
        """Returns the bytes of a tensor, which an earlier op, the device or the host makes."""
        if x.host in self._known:
            return self._known[x.host]
        if x.host and not x.on_host and x.dtype != BOOL:
            raise NoLowering("the device does not have all of its operand's bytes")
        if not x.on_host:  # and so it is exact in float32
            return _carried([x.to(FLOAT32), *[x.full((), 0, FLOAT32)] * (_COUNT - 1)], INT64)
        shape, x = x.shape, x.compact().to(INT64)
        shifted = (x.aten("floor_divide.Scalar", 256**n, shape=x.shape) for n in range(_COUNT))
        parts = (each.aten("remainder.Scalar", 256, shape=x.shape).to(FLOAT32) for each in shifted)
        return [part.with_view(part.view).expand(shape) for part in parts]


def _byte_by_byte(
    name: str, args: tuple[Any, ...], out: Host, digits: Callable[[Operand], Digits]
) -> list[Sequence[Tensor | None]]:
    """Applies a linear op's own rule to each byte in turn. The results still need their carries."""
    rule, stem = OPS[name], name.split(".")[1]
    data = rule.linear or ((0,) if rule.family in _MOVING else ())
    if not data or _terms(stem, args, out) > _MOST_TERMS:
        raise NoLowering("it cannot work byte by byte")

    def byte(arg: object, n: int) -> object:
        if isinstance(arg, int | float):
            return (int(arg) >> 8 * n) % 256
        return substitute((arg,), Tensor, lambda x: digits(x)[n])[0]

    like = Slot(out.shape, FLOAT32)
    return [
        rule.apply(*(byte(x, n) if at in data else x for at, x in enumerate(args)), out=like)
        for n in range(_COUNT)
    ]


def _terms(stem: str, args: tuple[Any, ...], out: Host) -> int:
    """Bounds the number of bytes that a linear op adds up for one element."""
    if stem == "sum":
        return int(prod(args[0].shape) // prod(out.shape))
    if stem in ("index_add", "scatter_add"):
        return 1 + int(prod(args[2].shape) * abs(args[4] if args[4:] else 1))
    if stem == "put" and args[3]:
        return 1 + int(prod(args[1].shape))
    if stem.endswith("index_put") and args[3]:
        return 1 + int(prod(prod(index.shape) for index in args[1] if index))
    if stem == "cumsum":
        return int((out.shape or (1,))[args[1]])
    return 1 + int(abs(args[2])) if stem in ("add", "sub", "rsub") and args[2:] else 1


def _carried(columns: Sequence[Tensor], dtype: DType) -> Digits:
    """Turns columns of any size into bytes by carrying. The number wraps as the dtype does."""
    digits, carry = list[Tensor](), None
    for column in columns[: dtype.itemsize]:
        column = column.to(FLOAT32) if carry is None else column + carry
        carry = pointwise("floor", column / 256)
        digits.append(column - carry * 256)
    extension = (digits[-1] >= 128).to(FLOAT32) * 255
    return digits + [extension] * (_COUNT - len(digits))


def _signed(digits: Digits) -> Digits:
    return [*digits[:-1], where(digits[-1] >= 128, digits[-1] - 256, digits[-1])]


def _order(a: Digits, b: Digits) -> Tensor:
    """Returns a number with the sign of a - b, from the highest byte in which they differ."""
    differences = (x - y for x, y in zip(_signed(a), _signed(b), strict=True))
    return fold(lambda low, high: where(pointwise("equal", high, 0), low, high), differences)


def _chosen(a: Digits, b: Digits, sign: int) -> Digits:
    first = _order(a, b) * sign > 0
    return [where(first, x, y) for x, y in zip(a, b, strict=True)]


def _product(a: Digits, b: Digits) -> Digits:
    return [fold(Tensor.__add__, (a[n] * b[k - n] for n in range(k + 1))) for k in range(_COUNT)]


def _extreme(name: str, digits: Digits, dims: Sequence[int]) -> tuple[Digits, Tensor | None]:
    """Finds the best value byte by byte from the highest, and a mask of the elements with it."""
    best, tied = list[Tensor](), None
    for digit in reversed(_signed(digits)):
        digit = digit if tied is None else where(tied, digit, -1 if name == "max" else 256)
        best.append(reduce(name, digit, dims))
        tied = pointwise("equal", digit, best[-1])
    return best[::-1], tied
