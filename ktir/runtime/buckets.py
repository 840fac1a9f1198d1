"""Sizes that vary: the templates of a model, and the one that serves each call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from ktir.dialect.context import mlir_context
from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import Call, Spec, by_name
from ktir.frontend.calling.places import Order, dense_steps, order_of
from ktir.frontend.python_state import host_rng
from ktir.frontend.python_state.snapshot import TRACING
from ktir.frontend.varying import stored
from ktir.frontend.varying.disguise import sizes_as_integers
from ktir.frontend.varying.family import Family
from ktir.frontend.varying.ranges import Range, Shapes, ranges_of, require_in_range
from ktir.frontend.varying.template import Sizes, Template, template_of
from ktir.runtime.compilation import log
from ktir.runtime.tracer import State, Tracer
from ktir.runtime.variant import Args, Kwargs, Weights
from ktir.support.collector import paused_collector

Orders = dict[str, Order]
Found = tuple[Family, Sizes]


class Buckets:
    """Templates for one kind of call. A size on which the model branches needs one of its own."""

    def __init__(self, ranges: Sequence[Range], shapes: Shapes) -> None:
        self.ranges, self.families = ranges, list[Family]()
        self.shapes = shapes
        """The shapes of the latest call."""
        self.failure: Error | None = None
        """Why the model could not be traced with sizes that vary."""

    def find(self, shapes: Shapes, orders: Orders | None = None) -> Found | None:
        """With `orders`, only a template that was traced for inputs laid out so will do."""
        for family in self.families:
            if orders is not None and orders != _traced_orders(family.template):
                continue
            names = (each.name for each in family.template.signature.inputs)
            if (sizes := family.template.sizes_for([shapes[name] for name in names])) is not None:
                return family, sizes
        return None

    def choose(self, args: Args, kwargs: Kwargs) -> Found:
        """Finds the template for a call of a loaded program, which can trace no other."""
        parameters = self.families[0].template.signature.parameters
        tensors, tree = trees.flatten(by_name(parameters, args, kwargs))
        names = [path for path, leaf in tree.paths() if leaf.kind == "tensor"]
        specs = list(map(Spec.of, tensors))
        shapes = {name: spec.shape for name, spec in zip(names, specs, strict=True)}
        if shapes.keys() != self.shapes.keys():
            raise Error(f"expected the tensors {', '.join(self.shapes)}, not {', '.join(shapes)}")
        require_in_range(self.ranges, shapes)
        found = self.find(shapes, _orders(names, specs)) or self.require(shapes)
        self.shapes = shapes
        return found

    def require(self, shapes: Shapes) -> Found:
        if (found := self.find(shapes)) is None:
            given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            raise Error(
                f"the saved program has no graph for {given}; if only dims that vary differ, call "
                "the program with such sizes before saving it"
            )
        return found

    def to_json(self, store: Callable[[Weights], Mapping[str, str]]) -> dict[str, object]:
        """`store` takes a template's weights, and gives the key under which it keeps each."""
        templates = [
            stored.to_json(family.template) | {"keys": store(family.weights)}
            for family in self.families
        ]
        return {"ranges": self.ranges, "templates": templates, "shapes": self.shapes}

    @classmethod
    def from_json(cls, described: Any, weights: Weights | None) -> "Buckets":
        try:
            ranges = [Range(*each) for each in described["ranges"]]
            buckets, (first, *others) = (
                cls(ranges, dict(described["shapes"])),
                described["templates"],
            )
            for each in first, *others:
                own = {} if weights is None else {n: weights[k] for n, k in each["keys"].items()}
                buckets.families.append(
                    Family(stored.from_json(each), ranges, own, weights is None)
                )
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise Error(f"the saved graph is malformed: {error!r}") from None
        return buckets


class Varying:
    """Traces a model with the sizes that the user's `dynamic_shapes` leave free."""

    def __init__(self, tracer: Tracer, dynamic_shapes: object, fixed: bool) -> None:
        """With `fixed`, every call must be like the first, but for those sizes."""
        self._tracer, self._spec, self._fixed = tracer, dynamic_shapes, fixed
        self._first: Call | None = None

    def find(self, call: Call, state: State) -> Found | None:
        """Gives None if the model has to be compiled for the exact sizes of this call."""
        buckets, found = self._buckets(call, state), None
        require_in_range(buckets.ranges, _shapes(call))
        if buckets.failure is None or buckets.families:
            undrawn = host_rng.state()
            try:
                found = self._traced(buckets, call, state)
            except Error as error:
                host_rng.restore(undrawn)
                buckets.failure = error
                log.info("Compiling for exact sizes: %s", error)
        return None if found and found[0].template.signature.strides and _has_gaps(call) else found

    def completed(self, call: Call) -> Buckets:
        """Gives templates to save, with the ends of the ranges, where models tend to branch."""
        if self._tracer.planner.passes:
            raise Error("a saved program whose sizes vary compiles later, without passes of yours")
        state, shapes = self._tracer.look(call), _shapes(call)
        buckets, groups = self._buckets(call, state), dict[Hashable, list[Range]]()
        for each in buckets.ranges:
            groups.setdefault(each.name or each, []).append(each)
        for picks in product(*(_corners(group, shapes) for group in groups.values())):
            corner = {name: list(shape) for name, shape in shapes.items()}
            for group, n in zip(groups.values(), picks, strict=True):
                for each in group:
                    corner[each.input][each.dim] = each.step * n + each.offset
            with suppress(Error):  # the model need not take every size in range
                self._traced(buckets, _resized(call, corner), state)
        if not buckets.find(shapes):
            raise Error(f"cannot save a program whose sizes vary: {buckets.failure}")
        for signature in (family.template.signature for family in buckets.families):
            draws = signature.binding and signature.binding.draws
            if draws or any(effect.is_on_model for effect in signature.effects):
                raise Error(
                    "cannot save a program whose sizes vary, if the model changes Python objects"
                )
        buckets.shapes = shapes
        return buckets

    def _buckets(self, call: Call, state: State) -> Buckets:
        ranges = ranges_of(self._spec, self._tracer.model, call, _shapes(call))
        static = {name: list(shape) for name, shape in _shapes(call).items()}
        for each in ranges:
            static[each.input][each.dim] = -1
        kind = call.resized(static)
        if self._fixed:
            self._first = self._first or kind
            _require_alike(self._first, kind)
        buckets = state.buckets.setdefault(kind.key, Buckets(ranges, _shapes(call)))
        buckets.families = [x for x in buckets.families if state.adopts(x.template.signature)]
        return buckets

    def _traced(self, buckets: Buckets, call: Call, state: State) -> Found:
        shapes, orders = _shapes(call), _orders(call.names, call.specs)
        if found := buckets.find(shapes, orders):
            return found
        log.info("Exporting the model")
        # The tracer fixes a size of 0 or 1 anyway, and logs a warning if asked not to.
        free = (each for each in buckets.ranges if shapes[each.input][each.dim] > 1)
        varying = [(call.names.index(each.input), each.dim) for each in free]
        with paused_collector(), mlir_context(), TRACING, sizes_as_integers():
            model = self._tracer.capture(call, state.snapshot, varying)
            names = {node: name for node, (name, _) in model.traced.state.items()}
            graph, written = model.traced.graph, model.traced.written
            template = template_of(graph, names, written, model.signature, [*orders.values()])
        if (sizes := template.sizes_for([*shapes.values()])) is None:
            raise Error("the trace does not hold for the sizes that it was made with")
        buckets.families.append(Family(template, buckets.ranges, model.weights, model.meta))
        return buckets.families[-1], sizes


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
