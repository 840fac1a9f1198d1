"""The cards as a grid: one axis divides the weights, and the other divides the batch.

Card `t * replicas + r` holds part `t` of the weights, and takes part `r` of the batch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from ktir.dialect.aten import Call, Slot, leaves
from ktir.passes.torch_to_ktir.dtypes import INT64

COLLECTIVES = ("ktir.all_reduce", "ktir.all_gather")


@dataclass(frozen=True, eq=False)
class Axis:
    """A line of `size` cards, whose numbers are `stride` apart."""

    size: int
    stride: int
    number: Slot = field(default_factory=lambda: Slot((1,), INT64))
    """A card's position along it."""


class CallList:
    """ATen ops, in the order in which they are added."""

    def __init__(self, location: ir.Location) -> None:
        self.calls: list[Call] = []
        self._location = location
        self._makers: dict[Slot, Call] = {}

    def _count(self, end: int) -> Slot:
        return self._op("arange", end, None, None, None, None, like=Slot((end,), INT64))

    def _op(self, name: str, *args: object, like: Slot) -> Slot:
        return self._define(Slot(like.shape, like.dtype), name, *args)

    def _define(self, result: Slot, name: str, *args: object) -> Slot:
        name = name if name.startswith("ktir.") else f"aten.{name}"
        self._append(Call(name, args, [result], self._location))
        return result

    def _append(self, call: Call) -> None:
        self.calls.append(call)
        self._makers.update(dict.fromkeys(filter(None, call.results), call))


class Grid(CallList):
    """Turns collectives along an axis into the device's own, which span all the cards."""

    def __init__(self, axes: Sequence[Axis], calls: Iterable[Call], location: ir.Location) -> None:
        super().__init__(location)
        self._cards, self.number = axes[0].size * axes[0].stride, axes[0].number
        if len(axes) > 1:
            self.number = Slot((1,), INT64)
            self._define(axes[0].number, "floor_divide.Scalar", self.number, axes[0].stride)
            self._define(axes[1].number, "remainder.Scalar", self.number, axes[1].size)
        for call in calls:
            self._location = call.location
            if call.name in COLLECTIVES:
                self._collective(call)
            else:
                self._append(call)

    @property
    def uses_number(self) -> bool:
        return any(self.number in leaves(call.args, Slot) for call in self.calls)

    def _collective(self, call: Call) -> None:
        (x, axis), (result,), is_sum = call.args, call.results, call.name == "ktir.all_reduce"
        assert result is not None
        if axis.size == self._cards:
            self._append(call._replace(args=(x,) if is_sum else (x, self._cards)))
            return
        like = Slot((self._cards, *x.shape), x.dtype)
        every = self._op("ktir.all_gather", x, self._cards, like=like)
        first = self._op("sub.Tensor", self.number, axis.number, axis.stride, like=self.number)
        line = self._op("add.Tensor", first, run := self._count(axis.size), axis.stride, like=run)
        own = Slot((axis.size, *x.shape), x.dtype) if is_sum else result
        self._define(own, "index_select", every, 0, line)
        if is_sum:
            self._define(result, "sum.dim_IntList", own, (0,), False, None)
