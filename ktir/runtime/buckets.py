"""The executables of a program with `dynamic_shapes`: one for each bucket of sizes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call, Spec, by_name
from ktir.frontend.calling.places import Order, dense_steps, order_of
from ktir.frontend.calling.signature import Signature
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.snapshot import TRACING, Snapshot
from ktir.frontend.varying import stored
from ktir.frontend.varying.bucket import Bucket, Padded
from ktir.frontend.varying.disguise import sizes_as_integers
from ktir.frontend.varying.family import Family
from ktir.frontend.varying.ranges import Range, Shapes, ranges_of, require_in_range
from ktir.frontend.varying.template import Template, template_of
from ktir.runtime.compilation import Stages, log
from ktir.runtime.executable import Executable, Portable, Weights
from ktir.runtime.specialise import Specialiser
from ktir.support.collector import paused_collector
from ktir.support.host import HostTensor

Plan = Callable[..., Stages]
Orders = dict[str, Order]


class Buckets:
    """Templates for one kind of call. A size on which the model branches needs one of its own."""

    def __init__(self, ranges: Sequence[Range], plan: Plan) -> None:
        self.ranges, self._plan = ranges, plan
        self.families: dict[Family, Weights] = {}
        self.failure: Error | None = None
        """Why the model could not be traced with sizes that vary."""

    def add(self, template: Template, weights: Weights) -> None:
        self.families[Family(template, self.ranges)] = weights

    def find(self, shapes: Shapes, orders: Orders | None = None) -> tuple[Family, Any] | None:
        """With `orders`, only a template that was traced for inputs laid out so will do."""
        for family in self.families:
            if orders is not None and orders != _traced_orders(family.template):
                continue
            names = (each.name for each in family.template.signature.inputs)
            if (sizes := family.template.sizes_for([shapes[name] for name in names])) is not None:
                return family, sizes
        return None

    def executable(self, family: Family, sizes: Any) -> Executable:
        def compile(bucket: Bucket) -> Executable:
            stages = self._plan(bucket.module().operation)
            return Executable(stages, Padded(bucket), self.families[family])

        with paused_collector(), mlir_context():
            executable: Executable = family.program_for(sizes, compile)
        assert isinstance(executable.signature, Padded)
        executable.signature.sizes = sizes
        return executable

    def to_json(self, shapes: Shapes) -> Portable:
        """Also each weight once. Templates may give one name to different constants."""
        weights: dict[str, HostTensor] = {}
        templates = []
        for number, (family, own) in enumerate(self.families.items()):
            keys = {}
            for name, tensor in (own or {}).items():
                is_same = weights.setdefault(name, tensor).source() is tensor.source()
                keys[name] = name if is_same else f"{name}@{number}"
                weights[keys[name]] = tensor
            templates.append(stored.to_json(family.template) | {"keys": keys})
        described = {"ranges": self.ranges, "templates": templates, "shapes": shapes}
        return described, None if None in self.families.values() else weights


class Bucketed(Specialiser):
    """Where the model cannot be traced with sizes that vary, it is compiled for exact ones."""

    def __init__(self, dynamic_shapes: Any, has_passes: bool, *args: Any, fixed: bool) -> None:
        super().__init__(*args, fixed=fixed)  # type: ignore[misc]
        self._has_passes, self._keeps_shapes = has_passes, False
        self._spec, self._first = dynamic_shapes, list[Call]() if fixed else None
        self._call: Call | None = None

    def again(self) -> Executable | None:
        return self._select(self._call) if self._call else None

    def portable(self) -> Portable:
        """Traces what is missing at the ends of the ranges, where models tend to branch."""
        call = self._call
        assert call is not None
        if self._has_passes:
            raise Error("a saved program whose sizes vary compiles later, without passes of yours")
        snapshot = self._look(call)
        buckets, shapes = self._buckets(call, snapshot), _shapes(call)
        groups: dict[Any, list[Range]] = {}
        for each in buckets.ranges:
            groups.setdefault(each.name or each, []).append(each)
        for picks in product(*(_corners(group, shapes) for group in groups.values())):
            corner = {name: list(shape) for name, shape in shapes.items()}
            for group, n in zip(groups.values(), picks, strict=True):
                for each in group:
                    corner[each.input][each.dim] = each.step * n + each.offset
            with suppress(Error):  # the model need not take every size in range
                self._traced(buckets, _resized(call, corner), snapshot)
        signatures = [family.template.signature for family in buckets.families]
        if not buckets.find(shapes):
            raise Error(f"cannot save a program whose sizes vary: {buckets.failure}")
        if any(
            s.binding and (s.binding.draws or any(e.is_on_model for e in s.effects))
            for s in signatures
        ):
            raise Error(
                "cannot save a program whose sizes vary, if the model changes Python objects"
            )
        return buckets.to_json(shapes)

    def _select(self, call: Call) -> Executable:
        snapshot = self._look(call)
        buckets = self._buckets(call, snapshot)
        require_in_range(buckets.ranges, _shapes(call))
        found = None
        if buckets.failure is None or buckets.families:
            undrawn = host_rng.state()
            try:
                found = self._traced(buckets, call, snapshot)
            except Error as error:
                host_rng.restore(undrawn)
                buckets.failure = error
                log.info("Compiling for exact sizes: %s", error)
        if found and found[0].template.signature.strides and _has_gaps(call):
            found = None
        executable = buckets.executable(*found) if found else super()._select(call)
        self._call = call
        return executable

    def _buckets(self, call: Call, snapshot: Snapshot) -> Buckets:
        ranges = ranges_of(self._spec, self._model, call, _shapes(call))
        static = {name: list(shape) for name, shape in _shapes(call).items()}
        for each in ranges:
            static[each.input][each.dim] = -1
        if self._first is not None:
            self._first[:] = self._first or [call.resized(static)]
            _require_alike(self._first[0], call.resized(static))
        key = call.resized(static).key, Buckets
        plan = partial(self._plan, precision=call.precision)
        buckets: Buckets = self._executables.setdefault(key, Buckets(ranges, plan))
        for family in list(buckets.families):
            if (binding := family.template.signature.binding) and binding.fits(snapshot):
                binding.snapshot = snapshot
            else:
                del buckets.families[family]
        return buckets

    def _traced(self, buckets: Buckets, call: Call, snapshot: Snapshot) -> tuple[Family, Any]:
        shapes, orders = _shapes(call), _orders(call.names, call.specs)
        if not buckets.find(shapes, orders):
            log.info("Exporting the model")
            # The tracer fixes a size of 0 or 1 anyway, and logs a warning if asked not to.
            free = (each for each in buckets.ranges if shapes[each.input][each.dim] > 1)
            varying = [(call.names.index(each.input), each.dim) for each in free]
            with paused_collector(), mlir_context(), TRACING, sizes_as_integers():
                model = self._capture(call, snapshot, varying)
                names = {node: name for node, (name, _) in model.traced.state.items()}
                graph, written = model.traced.graph, model.traced.written
                template = template_of(graph, names, written, model.signature, [*orders.values()])
            if template.sizes_for([*shapes.values()]) is None:
                raise Error("the trace does not hold for the sizes that it was made with")
            buckets.add(template, None if model.meta else model.weights)
        found = buckets.find(shapes, orders)
        assert found is not None
        return found


class LoadedBuckets:
    """Stands for the `Bucketed` of a program that was saved."""

    fixed = True

    def __init__(self, described: Any, weights: Weights, plan: Plan) -> None:
        try:
            self._buckets = Buckets([Range(*each) for each in described["ranges"]], plan)
            for each in described["templates"]:
                own = None if weights is None else {n: weights[k] for n, k in each["keys"].items()}
                self._buckets.add(stored.from_json(each), own)
            self._shapes: Shapes = dict(described["shapes"])
            self._signature: Signature = next(iter(self._buckets.families)).template.signature
        except (TypeError, ValueError, LookupError, AttributeError, StopIteration) as error:
            raise Error(f"the saved graph is malformed: {error!r}") from None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Executable:
        tensors, tree = trees.flatten(by_name(self._signature.parameters, args, kwargs))
        names = [path for path, leaf in tree.paths() if leaf.kind == "tensor"]
        specs = list(map(Spec.of, tensors))
        shapes = {name: spec.shape for name, spec in zip(names, specs, strict=True)}
        if shapes.keys() != self._shapes.keys():
            raise Error(f"expected the tensors {', '.join(self._shapes)}, not {', '.join(shapes)}")
        require_in_range(self._buckets.ranges, shapes)
        executable = self._for(shapes, _orders(names, specs))
        self._shapes = shapes
        return executable

    def again(self) -> Executable:
        return self._for(self._shapes)

    def portable(self) -> Portable:
        return self._buckets.to_json(self._shapes)

    def _for(self, shapes: Shapes, orders: Orders | None = None) -> Executable:
        if (found := self._buckets.find(shapes, orders) or self._buckets.find(shapes)) is None:
            given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            raise Error(
                f"the saved program has no graph for {given}; if only dims that vary differ, call "
                "the program with such sizes before saving it"
            )
        return self._buckets.executable(*found)


def _shapes(call: Call) -> Shapes:
    return {name: spec.shape for name, spec in zip(call.names, call.specs, strict=True)}


def _orders(names: Sequence[str], specs: Sequence[Spec]) -> Orders:
    return dict(zip(names, map(order_of, specs), strict=True))


def _traced_orders(template: Template) -> Orders:
    """A template of an old release has none."""
    return dict(zip((x.name for x in template.signature.inputs), template.orders, strict=False))


def _has_gaps(call: Call) -> bool:
    return any(spec.strides != dense_steps(spec.shape, order_of(spec)) for spec in call.specs)


def _resized(call: Call, shapes: Shapes) -> Call:
    """A call of other sizes, whose tensors have their dims in the same order."""
    resized = call.resized(shapes)
    resized.specs = [
        new._replace(strides=dense_steps(new.shape, order_of(old)))
        for old, new in zip(call.specs, resized.specs, strict=True)
    ]
    return resized


def _corners(tied: Sequence[Range], shapes: Shapes) -> list[int]:
    """Values of the `n` that tied ranges share: the present one, and those at either end."""
    first = tied[0]
    now, least, most = (
        (size - first.offset) // first.step
        for size in (shapes[first.input][first.dim], max(first.least, 1), first.most)
    )
    wanted = dict.fromkeys([now, least, least + 1, least + 2, *[most] * first.is_bounded])
    return [n for n in wanted if all(each.holds(each.step * n + each.offset) for each in tied)]


def _require_alike(first: Call, call: Call) -> None:
    was, now = (
        ", ".join(f"{n} {s.dtype}{list(s.shape)}" for n, s in zip(c.names, c.specs, strict=True))
        for c in (first, call)
    )
    if (was, first.constants) != (now, call.constants):
        raise Error(
            f"the program was compiled for {was}, where -1 varies, but got {now} or other "
            "constants; compile again, or compile without arguments to accept any"
        )
