"""A walk's strides, traffic and ownership, against a visit to every stick of random views."""

import random
from itertools import combinations, product

import numpy as np
import pytest

from ktir.compute import Compute, Subscript, plain_access
from ktir.layout import Layout
from ktir.machine.fold import Fold, digit_values
from ktir.machine.formats import DL16, F32
from ktir.machine.geometry import Geometry
from ktir.opfuncs import IDENTITY
from ktir.target import STICK_BYTES


def random_copy(rng, format, order):
    """A copy from a view of a matrix whose rows take two loops and columns one, with a repeat."""
    inner = rng.choice([1, 2, 4])
    step, offset = rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 0, 1])
    sizes = (8 // inner, inner, rng.choice([1, 2]), 4 * format.lanes - 3)
    view = (
        Subscript(((0, inner * step), (1, step)), offset),
        Subscript(((3, 1),), offset * format.lanes),
    )
    source = Layout.of((8 * step + offset, sizes[3] + offset * format.lanes), format)
    layouts = source.resized({}, order), Layout.of(sizes, format)
    units, cuts = [*sizes[:3], 4], []
    for most in (3, 1):
        loops = [loop for loop in rng.sample(range(4), rng.randint(0, most)) if units[loop] > 1]
        cuts.append(tuple((loop, rng.choice([2, units[loop]])) for loop in loops))
        for loop, factor in cuts[-1]:
            units[loop] //= factor
    return Geometry(Compute(IDENTITY, sizes, (view,), plain_access(range(4))), layouts, Fold(*cuts))


def visits(geometry, core, trip):
    """(slice of each loop, position in the tile, stick read) for each step that a core takes."""
    fold, layout = geometry.fold, geometry.layouts[0]
    on_core, in_time = digit_values(fold.core, core), digit_values(fold.time, trip)
    slices = [on_core.get(n, 0) + in_time.get(n, 0) * fold.split(n) for n in range(4)]
    for position in product(*map(range, (0,) * 4, geometry.tile, geometry.grains)):
        point = np.array(slices) * geometry.tile + position
        row, column = (
            s.offset + sum(step * point[loop] for loop, step in s.terms)
            for s in geometry.compute.inputs[0]
        )
        index = [(row, column // layout.format.lanes)[dim] for dim in layout.order]
        yield slices, position, int(np.ravel_multi_index(index, layout.device_size[:-1]))


def sticks_by_trip_and_core(geometry):
    return [
        [{stick for *_, stick in visits(geometry, core, trip)} for core in range(fold.cores)]
        for fold in [geometry.fold]
        for trip in range(fold.trips)
    ]


@pytest.fixture(params=product([DL16, F32], [(0, 1), (1, 0)]), ids=str)
def geometries(request):
    return [random_copy(random.Random(seed), *request.param) for seed in range(120)]


def test_strides_reach_the_sticks_that_the_subscripts_name(geometries):
    for geometry in geometries:
        walk, fold = geometry.first, geometry.fold
        for core, trip in product(range(fold.cores), range(fold.trips)):
            for slices, position, stick in visits(geometry, core, trip):
                start = sum(slices[n] * stride for n, stride in walk.slice_strides().items())
                inside = sum(walk.count(n, position[n]) * s for n, s in walk.strides().items())
                assert walk.offset + start + inside == stick


def test_traffic_counts_each_stick_once_in_each_trip(geometries):
    for geometry in geometries:
        distinct = sum(len(set().union(*cores)) for cores in sticks_by_trip_and_core(geometry))
        assert geometry.first.traffic == distinct * STICK_BYTES


def test_ownerships_are_equal_just_when_every_core_holds_the_same_sticks(geometries):
    owned = [
        (geometry.first.ownership, sticks_by_trip_and_core(geometry))
        for geometry in geometries
        if geometry.first.ownership
    ]
    assert len(owned) > 20
    for (one, held), (other, also_held) in combinations(owned, 2):
        assert (one == other) == (held == also_held)
    for ownership, held in owned:
        assert ownership.bytes == len(held[0][0]) * STICK_BYTES
