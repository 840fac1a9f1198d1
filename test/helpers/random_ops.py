"""Random device ops that obey the device's rules, and what each must give by its definition."""

from dataclasses import replace
from math import prod
from random import Random

import numpy as np

from ktir.compute import Compute, Subscript, loops_of, plain_access
from ktir.errors import Error
from ktir.layout import UNIT, Layout, round_up
from ktir.machine import stick_checks
from ktir.machine.backend_checks import broken_rule
from ktir.machine.fold import Fold
from ktir.machine.formats import BF16, DL16, F16, F32, I4, I8, I32
from ktir.machine.geometry import Geometry
from ktir.opfuncs import OPFUNCS, Kind
from ktir.target import Target

SIZES = (1, 2, 3, 4, 6, 8, 40, 64, 100, 128)
NOT_ALONE = ("shuffle", "fp32toint32", "exx2", "layernormscale", "layernormnorm")
"""These are in test_shuffles.py, test_device_indices.py and test_fused_norm.py."""
DRAWN = [opfunc for opfunc in OPFUNCS.values() if opfunc.name not in NOT_ALONE]


def random_op(opfunc, random: Random, exportable=False) -> Geometry:
    """A legal op with random views, layouts and fold, found by drawing until the rules agree."""
    for _ in range(5000):
        try:
            geometry = _checked(*_draw(opfunc, random))
        except Error:
            continue
        if not exportable or not broken_rule(geometry, (False,) * len(geometry.walks)):
            return geometry
    raise AssertionError(f"drew no legal {opfunc}")


def evaluate(compute: Compute, operands, into):
    """Write the op's result over a copy of `into`, in float64."""
    points = np.indices(compute.sizes)

    def places(access):
        return tuple(
            operands[-1][places(compute.index)]
            if subscript.indirect
            else subscript.offset + sum(step * points[loop] for loop, step in subscript.terms)
            for subscript in access
        )

    opfunc, result = compute.opfunc, into.astype(np.float64)
    inputs = [
        x[places(a)].astype(np.float64) for x, a in zip(operands, compute.inputs, strict=False)
    ]
    terms = np.broadcast_to(opfunc.meaning(np, *inputs, *compute.constants), compute.sizes)
    *targets, terms = np.broadcast_arrays(*places(compute.result), terms)
    flat = np.ravel_multi_index(targets, into.shape) if targets else np.zeros(terms.shape, int)
    if opfunc.monoid is None:
        packing = opfunc.packings and opfunc.packings[-1]
        result.put(flat, packing.format.encode(terms).astype(np.float64) if packing else terms)
        return result
    result[...] = opfunc.monoid.neutral
    getattr(np, opfunc.monoid.combine).at(result.reshape(-1), flat, terms)
    return result * (compute.constants[0] if opfunc.scale else 1)


def storable(values, format):
    """Eighths, as whole numbers if the format holds no others."""
    return np.clip(values * 8, *format.limits) if format in (I8, I4) else values


def _draw(opfunc, random):
    compute, lanes = _draw_loops(opfunc, random)
    if prod(compute.sizes) > 40_000:
        raise Error("too large")
    chance = {Kind.CONVERSION: 1, Kind.RESTICKIFY: 0}.get(opfunc.kind, 0.5)
    staggered = random.random() < chance
    formats = _draw_formats(compute, random)
    layouts = []
    for access, lane, format in zip(compute.accesses, lanes, formats, strict=True):
        writes = len(layouts) == len(lanes) - 1
        spare = 0 if writes or opfunc.kind is Kind.CONTRACTION else random.choice((0, 0, 3))
        shape = [131 if s.indirect else s.last(compute.sizes) + 1 + spare for s in access]
        lone = [dim for dim, s in enumerate(access) if not (s.terms or s.indirect or writes)]
        stick = next((d for d, s in enumerate(access) if lane in s.loops), (*lone, UNIT)[0])
        others = random.sample(range(len(shape)), len(shape))
        order = [*(dim for dim in others if dim != stick), stick]
        layout = Layout.of(shape, format, order, staggered and format is F32 and stick != UNIT)
        if format.is_narrow:
            across = random.choice([dim for dim in others if dim != stick] or [stick])
            parts = opfunc.packings[len(layouts)].over(stick, across)
            layout = Layout.of(shape, format, order, parts=parts)
        if opfunc.kind is Kind.RESTICKIFY and None in lanes and lane is not None:
            layout = layout.with_planes() if random.random() < 0.7 else layout
        padding = ((d, 0.0) for d, s in enumerate(access) if set(s.loops) & set(compute.reduced))
        layout = replace(layout, padding=tuple(padding)) if opfunc.unit == "pt" else layout
        layouts.append(layout.resized({}, random.sample(layout.order, len(layout.order))))
    loops = [*compute.reduced, *random.sample(compute.parallel, len(compute.parallel))]
    core, time = (
        tuple((loop, random.choice((2, 2, 3, 4))) for loop in among if random.random() < chance)
        for among, chance in ((loops, 0.45), (loops[len(compute.reduced) :], 0.15))
    )
    return compute, layouts, Fold(core, time)


def _draw_loops(opfunc, random):
    """An op, and the loop that each operand sticks on."""
    kind, taps = opfunc.kind, random.choice((1, 2)) * opfunc.windowed
    least = {Kind.REDUCTION: 1, Kind.RESTICKIFY: 1, Kind.CONTRACTION: 3, Kind.WINDOW: 2}.get(
        kind, 0
    )
    count = least + taps - 1 if taps else random.choice((least, *range(max(least, 2), 5)))
    sizes = (*random.choices(SIZES, k=count), *random.choices((2, 3), k=taps))
    loops, reduced = list(range(count)), tuple(range(count, count + taps))
    lane = 0 if taps else random.choice([*loops, *loops, None])
    lanes, read = [lane] * (opfunc.arity + 1), [loops] * opfunc.arity
    if kind is Kind.POINTWISE:
        read = [[loop for loop in loops if random.random() < 0.8] for _ in read]
    elif kind is Kind.RESTICKIFY:
        lanes = random.sample([*loops, None], 2)
    elif kind is Kind.REDUCTION:
        reduced = (0,)
    elif kind is Kind.CONTRACTION:
        reduced, lanes = (0, *reduced), [0, 1, 1]
        read = [[0, *loops[2:]], [*reduced, 1, *([] if taps else loops[3:])]]
    elif opfunc.arity == 2:
        read[1] = [0, *reduced]
    viewed = kind not in (Kind.CONTRACTION, Kind.WINDOW)
    inputs = [_draw_view(own, sizes, random) if viewed else plain_access(own) for own in read]
    if taps:
        slide = zip(loops[-taps:], reduced[-taps:], strict=True)
        windows = [Subscript(((at, random.choice((1, 2))), (tap, 1))) for at, tap in slide]
        inputs[0] = (*inputs[0][:-taps], *windows)
    result = plain_access([loop for loop in loops if loop not in reduced])
    constants = ((5.0, 0.5) if opfunc.packings else (0.25, 0.75))[: len(opfunc.constants)]
    mask = opfunc.monoid.neutral if kind is Kind.REDUCTION and lane == 0 else None
    compute = Compute(opfunc, sizes, tuple(inputs), result, reduced, None, constants, mask)
    if opfunc.name != "identity" or not loops:
        return compute, lanes
    picked, index, dense = (Subscript(indirect=True),), plain_access([0]), plain_access(loops[1:])
    along = random.choice((0, None))
    return random.choice(
        [
            (replace(compute, result=_draw_view(loops, sizes, random)), lanes),
            (replace(compute, inputs=(picked + dense,), index=index), [lane, along, lane]),
            (replace(compute, result=picked + dense, index=index), [lane, along, lane]),
        ]
    )


def _draw_view(loops, sizes, random):
    """Permuted, and now and then sliced, strided, split or selected from."""
    access = [
        Subscript(((loop, random.choice((1, 1, 1, 2))),), random.choice((0, 0, 0, 0, 1, 64)))
        for loop in random.sample(loops, len(loops))
    ]
    if len(access) > 1 and random.random() < 0.3:
        inner, outer = loops_of((access.pop(), access.pop()))
        step = round_up(sizes[inner], random.choice((1, 64)))
        access.append(Subscript(tuple(sorted([(inner, 1), (outer, step)]))))
    if random.random() < 0.2:
        access.append(Subscript(offset=random.choice((0, 1, 64))))
    return tuple(access)


def _draw_formats(compute, random):
    name = compute.opfunc.name
    narrow = [*random.choices((F16, F16, BF16, DL16), k=len(compute.inputs)), F16]
    if packings := compute.opfunc.packings:
        narrow[-1] = DL16
        return [p.format if p else own for p, own in zip(packings, narrow, strict=True)]
    if compute.opfunc.kind is Kind.CONVERSION:
        return [narrow[0], F32] if name == "dl16tofp32" else [F32, F16]
    formats = [F32] * len(narrow) if compute.opfunc.float32 and random.random() < 0.4 else narrow
    return [*formats[:-1], *([] if compute.index is None else [I32]), formats[-1]]


def _checked(compute, layouts, fold):
    stick_checks.check_alignment(compute.accesses, tuple(layouts))
    geometry, padded = Geometry(compute, tuple(layouts), fold), []
    stick_checks.check_sticks(geometry)
    for walk in geometry.walks:
        layout, needs = walk.layout, walk.needed_extents().items()
        least = {dim: round_up(max(n, layout.extent(dim)), step) for dim, (n, step) in needs}
        padded.append(layout.resized(least))
    if max(layout.bytes for layout in padded) > 2**21:
        raise Error("too large")
    geometry = Geometry(compute, tuple(padded), fold)
    stick_checks.check_sticks(geometry)  # again: padding can put a dim outside an indexed one
    stick_checks.check_fold(geometry, Target())
    stick_checks.check_extents(geometry)
    return geometry
