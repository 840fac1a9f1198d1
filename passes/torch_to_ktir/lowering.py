"""Walks a function of ATen ops, and sends each to the host or to its rule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, prod

from ktir.dialect.aten import LAYER_CALL, AtenFunction, Call, Slot, leaves, substitute
from ktir.dialect.locations import source_of
from ktir.errors import Error
from ktir.passes.torch_to_ktir.bounds import Bounds
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.digits import Arithmetic
from ktir.passes.torch_to_ktir.dtypes import BOOL, DEVICE_DTYPES, is_integral
from ktir.passes.torch_to_ktir.layers import LayerCalls
from ktir.passes.torch_to_ktir.macs import macs_of
from ktir.passes.torch_to_ktir.narrowing import Narrowing
from ktir.passes.torch_to_ktir.placement import is_host_work, is_random, masks_drawn_ahead
from ktir.passes.torch_to_ktir.table import IDIOMS, Op, op_named
from ktir.passes.torch_to_ktir.tensor import Tensor, full
from ktir.passes.torch_to_ktir.values import Host, NoLowering, Origin, Ready

Results = Sequence[Tensor | None]
"""The results of an op, with None for one that is absent, empty or never read."""


class Lowering:
    """Lowers the ops of one function in order, and holds the `Tensor` for each of its values."""

    def __init__(
        self,
        builder: Builder,
        function: AtenFunction,
        mutated: Mapping[Slot, Slot] = {},
        in_turn: bool = True,
    ) -> None:
        """`mutated` and `in_turn` are as for `LayerCalls`."""
        self.builder = builder
        self.macs = 0
        """The model's multiply-adds that have gone to the device."""
        self.readers = _readers_in(function)
        self._layers = LayerCalls(self, function, mutated, in_turn)
        self._tensors: dict[Slot, Tensor] = {}
        self._masks = masks_drawn_ahead(function)
        self._narrowing = Narrowing(function) if builder.options.fast_math else None
        self._projected = Counter(x.args[0] for x in function.calls if x.name == "aten.linear")
        """How many linear layers read each value. If nothing else does, they can all fold it."""
        self._depth = 0
        """How many bodies of control-flow ops are being lowered. A graph break takes them whole."""
        self._bounds, self._arithmetic = Bounds(builder), Arithmetic()

    def bind(self, slot: Slot, host: Host) -> None:
        empty = 0 in slot.shape
        self._tensors[slot] = self._zeros(slot) if empty else Tensor.of(self.builder, host)

    def define(self, slot: Slot, tensor: Tensor) -> None:
        self._tensors[slot] = tensor

    def tensor(self, slot: Slot) -> Tensor:
        if slot not in self._tensors:
            self.bind(slot, Host(slot.shape, slot.dtype, slot.literal))
        return self._tensors[slot]

    def host(self, tensor: Tensor) -> Host:
        return tensor.host or self.builder.download(tensor.view, tensor.dtype)

    def result(self, tensor: Tensor) -> Host:
        """Returns a result of `main` on the host, copying an argument that will be overwritten."""
        if tensor.host is None or not tensor.host.mutated:
            return self.host(tensor)
        if tensor.on_host:
            return self.builder.aten("clone", (tensor.host, None), tensor.shape, tensor.dtype)
        return self.builder.download(tensor.view, tensor.dtype)

    def lower(self, call: Call) -> None:
        """Lowers one op. If the device cannot run it, it becomes a graph break on the host."""
        self.builder.origin = Origin(call.name, call.location)
        args, macs = substitute(call.args, Slot, self.tensor), self.macs
        try:
            results = self._place(call, args)
        except NoLowering as refusal:
            if self._depth:
                where = source_of(call.location)
                raise NoLowering(f"its body has {call.name} at {where}: {refusal}") from None
            self.macs, results = macs, self._on_host(call, args, str(refusal))
        made = [tensor.view.buffer for tensor in results if tensor and tensor.host is None]
        if made and not call.bodies:
            loops = (*loop.outer, loop) if (loop := made[0].loop) else ()
            self.macs += macs_of(call) * prod(each.trips for each in loops)
        for slot, tensor in zip(call.results, results, strict=True):
            if slot and 0 in slot.shape:
                self._tensors[slot] = self._zeros(slot)
            if slot is None or tensor is None or 0 in slot.shape:
                continue
            if tensor.host is None:
                is_one_use = self.readers[slot] in (1, self._projected[slot])
                producer = (call.name, args) if is_one_use else None
                tensor = replace(tensor, producer=producer)
            self._tensors[slot] = tensor

    def inline(self, function: AtenFunction, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Lowers the body of a control-flow op on these arguments, and returns its results."""
        for slot, tensor in zip(function.arguments, tensors, strict=True):
            if (slot.shape, slot.dtype) != (tensor.shape, tensor.dtype):
                raise ValueError(f"its body is given {tensor.dtype}{list(tensor.shape)}")
            self._tensors[slot] = replace(tensor, producer=None)
        origin, self._depth = self.builder.origin, self._depth + 1
        try:
            for call in function.calls:
                self.lower(call)
        finally:
            self.builder.origin, self._depth = origin, self._depth - 1
        return list(map(self.tensor, function.results))

    def expect_exact(self, tensors: Sequence[Tensor]) -> None:
        self._bounds.catch_up(of_integers=False)
        if not all(x.dtype.kind not in "iu" or self._bounds.is_exact(x) for x in tensors):
            raise NoLowering("it carries integers that float32 might round")

    def _place(self, call: Call, args: tuple[object, ...]) -> Results:
        """Gives an op to the host or to its rule, or raises `NoLowering` to ask for a break."""
        if call.name.startswith(LAYER_CALL):
            results = self._layers.lower(call, list(leaves(args, Tensor)))
            return [replace(x, producer=None) for x in results]
        if all(slot is None or 0 in slot.shape for slot in call.results):
            return [None] * len(call.results)
        if is_random(call) and call not in self._masks:
            advice = " (model.eval() turns dropout off)" if "dropout" in call.name else ""
            raise NoLowering(f"the device has no random numbers{advice}")
        rule, operands = op_named(call.name), list(leaves(args, Tensor))
        hosted = all(tensor.on_host for tensor in operands)
        if rule.lazy and hosted and not any(0 in tensor.shape for tensor in operands):
            return self._apply(rule, call, args)
        if is_random(call) or is_host_work(call, operands):
            return self._on_host(call, args)
        if rule.lower is None:
            raise NoLowering("it has no lowering")
        # Integers and single numbers from the host are converted on upload, so any dtype will do.
        given = [t for t in operands if not (t.on_host and (is_integral(t.dtype) or not t.rank))]
        dtypes = dict.fromkeys(slot.dtype for slot in (*given, *call.results) if slot)
        takes_bytes = rule.narrow or (rule.lazy and len(dtypes) == 1 and bool(given))
        for dtype in dtypes:
            if dtype not in DEVICE_DTYPES and not (takes_bytes and dtype.itemsize == 1):
                raise NoLowering(f"the device has no {dtype}")
        made = self._apply(rule, call, substitute(args, Tensor, _as_data))
        if self._are_exact(operands, made):
            return made
        if call.name == "ktir.all_reduce" and (total := made[0]):
            # The nearest float32 serves a cast. Whatever wants the integers will be refused.
            (host,) = self.builder.call(call._replace(args=substitute(args, Tensor, self.host)))
            return [replace(total, host=host)]
        return self._exactly(call, args)

    def _are_exact(self, operands: list[Tensor], results: Results) -> bool:
        """Returns False if an op on integers gives integers or booleans that may be rounded."""
        given, integers = list(filter(None, results)), [is_integral(x.dtype) for x in operands]
        self._bounds.catch_up(of_integers=all(integers))
        if not any(integers) or not all(is_integral(x.dtype) for x in given):
            return True
        return all(x.host or self._bounds.is_exact(x) for x in given)

    def _exactly(self, call: Call, args: tuple[object, ...]) -> Results:
        """Has the host compute integers that float32 might round.

        The device's form of the op, in bytes, is recorded too. It is built only if a device op
        reads it.
        """
        hosts = self.builder.call(call._replace(args=substitute(args, Tensor, self.host)))
        return [
            self._on_both(call, args, host, n) if host else None for n, host in enumerate(hosts)
        ]

    def _on_both(self, call: Call, args: tuple[object, ...], host: Host, which: int) -> Tensor:
        if host.ready is not Ready.LATE:
            return Tensor.of(self.builder, host)
        try:
            view = self._arithmetic.lower(call.name, args, host, which).view
        except NoLowering:
            copy = Call("aten.clone", (host, None), [host], call.location)
            reason = "the device goes on to use integers that it cannot compute exactly"
            view = Tensor.of(self.builder, self.builder.result_of(copy, reason)).view
        self._bounds.catch_up(of_integers=False)
        self._bounds.known[view.buffer] = 1 if host.dtype == BOOL else inf
        return Tensor(self.builder, host.shape, host.dtype, view, host)

    def _apply(self, rule: Op, call: Call, args: tuple[object, ...]) -> Results:
        """Lowers an op by the first idiom that matches, by narrowing, or else by its rule."""
        extras = {"out": next(slot for slot in call.results if slot), "builder": self.builder}
        args = (*(Body(self, function) for function in call.bodies), *args)
        try:
            shortcuts = (idiom(*args, out=extras["out"]) for idiom in IDIOMS.get(call.name, ()))
            shortcut = next(filter(None, shortcuts), None)
            if not shortcut and self._narrowing:
                shortcut = self._narrowing.lower(call, args)
            given = [shortcut] if shortcut else rule.apply(*args, **extras)
            pairs = list(zip(call.results, given, strict=False))
            if len(pairs) < len(call.results):
                raise ValueError(f"it has {len(pairs)} results")
            for slot, tensor in pairs:
                if not slot or 0 in slot.shape:
                    continue
                if tensor is None and self.readers[slot]:
                    raise NoLowering("the device does not give all of its results")
                if tensor and slot.shape != tensor.shape:
                    raise ValueError(f"its result has shape {list(tensor.shape)}")
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            where = source_of(call.location)
            raise Error(f"{call.name} at {where} does not fit its operands: {error}") from error
        return [tensor.to(slot.dtype) if slot and tensor else None for slot, tensor in pairs]

    def _on_host(self, call: Call, args: tuple[object, ...], reason: str = "") -> Results:
        hosted = call._replace(args=substitute(args, Tensor, self.host))
        hosts = self.builder.call(hosted, reason, is_random(call))
        return [Tensor.of(self.builder, host) if host else None for host in hosts]

    def _zeros(self, slot: Slot) -> Tensor:
        return full(self.builder, slot.shape, 0, slot.dtype)


@dataclass(frozen=True)
class Body:
    """A region of a control-flow op, which its rule takes ahead of the operands, and can call."""

    lowering: Lowering
    function: AtenFunction

    @property
    def results(self) -> list[Slot]:
        return self.function.results

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        results = self.lowering.inline(self.function, tensors)
        self.expect_exact(*results)
        return results

    def expect_exact(self, *tensors: Tensor) -> None:
        """Refuses integers that may be rounded, since the host cannot mend those in a loop."""
        self.lowering.expect_exact(tensors)


def _readers_in(function: AtenFunction) -> Counter[Slot]:
    readers = Counter(leaves([call.args for call in function.calls], Slot))
    readers.update(function.results)
    for body in {id(body): body for call in function.calls for body in call.bodies}.values():
        readers.update(_readers_in(body))
    return readers


def _as_data(tensor: Tensor) -> Tensor:
    """Keeps a device op's rule from handing any of its arithmetic back to the host."""
    if tensor.host is None or tensor.host.ready != Ready.PREP or is_integral(tensor.dtype):
        return tensor
    return replace(tensor, host=None)
