"""The cost model: its laws on random ops, each term on an op that shows it, and its fit."""

import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from helpers.reference import reference_path
from ktir.compute import Compute, Subscript, plain_access
from ktir.cost import MODEL_ERROR, floor_us, op_cost
from ktir.errors import Error
from ktir.layout import UNIT, Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import DL16, F32, I32, Format
from ktir.machine.geometry import Geometry
from ktir.opfuncs import OPFUNCS
from ktir.probe.kernels import read_timings
from ktir.target import Calibration, Target

DEFAULT = Calibration()


def op(name, spec, sizes, split=None, tiles=None, format=DL16, result_format=None, orders=None):
    """An op in einsum notation. `orders` gives an operand, by number, another `dim_order`."""
    operands = spec.replace("->", ",").split(",")
    loop = {letter: n for n, letter in enumerate(sizes)}
    *inputs, result = (plain_access([loop[letter] for letter in own]) for own in operands)
    reduced = tuple(n for letter, n in loop.items() if letter not in operands[-1])
    compute = Compute(OPFUNCS[name], tuple(sizes.values()), tuple(inputs), result, reduced)
    formats = [format] * len(inputs) + [result_format or format]
    layouts = tuple(
        Layout.of([sizes[letter] for letter in own], formats[n], (orders or {}).get(n))
        for n, own in enumerate(operands)
    )
    digits = (tuple((loop[x], n) for x, n in (cut or {}).items()) for cut in (split, tiles))
    return Geometry(compute, layouts, Fold(*digits))


def matmul(m, k, n, split, **options):
    return op("batchmatmul", "mk,kn->mn", {"m": m, "k": k, "n": n}, split, **options)


def cost(geometry, in_lx=False, calibration=DEFAULT):
    places = (in_lx,) * len(geometry.walks) if isinstance(in_lx, bool) else in_lx
    return op_cost(geometry, places, calibration)


def time(geometry, in_lx=False):
    return cost(geometry, in_lx).time_us


def random_op(seed, grow=None):
    """The same op for the same seed, with one loop longer if `grow` names it."""
    rng = random.Random(seed)
    name, spec, orders = rng.choice(
        [
            ("batchmatmul", "bmk,bkn->bmn", None),
            ("batchmatmul", "bmk,kn->bmn", None),
            ("add", "bmkn,kn->bmkn", None),
            ("sum", "bmkn->bmn", None),
            ("max", "bmkn->bmk", {1: (0, 1, 2, UNIT)}),
            ("ReStickifyOpHBM", "bmkn->bmnk", None),
        ]
    )
    sizes = {letter: int(2 ** rng.uniform(0, 12)) for letter in "bmkn"}
    split = dict.fromkeys("bmkn", 1)
    for letter in rng.choices("bmkn", k=rng.randint(0, 5)):
        split[letter] *= 2
    tiles = {"m": rng.choice([1, 1, 3, 8])}
    if grow:
        sizes[grow] += rng.randint(1, 2 * sizes[grow])
    return op(name, spec, sizes, split, tiles, orders=orders)


def placements(geometry):
    return product((False, True), repeat=len(geometry.walks))


def test_no_op_beats_the_floor():
    for geometry in map(random_op, range(300)):
        for in_lx in placements(geometry):
            c = cost(geometry, in_lx)
            assert c.time_us > floor_us(c.ddr_bytes, c.macs, Target(cores=geometry.fold.cores))
            assert c.time_us > max(c.compute_us, c.memory_us)


def test_moving_an_operand_to_lx_never_costs_time():
    for geometry in map(random_op, range(300)):
        for in_lx in placements(geometry):
            for n in range(len(in_lx)):
                assert time(geometry, (*in_lx[:n], True, *in_lx[n + 1 :])) <= time(geometry, in_lx)


def test_more_work_never_takes_less_time():
    for seed, letter in product(range(300), "bmkn"):
        assert time(random_op(seed, grow=letter)) >= time(random_op(seed)), (seed, letter)


def test_the_floor_is_the_longer_of_traffic_and_arithmetic():
    assert floor_us(300_000, 1140 * 32_000, Target()) == 2
    assert floor_us(300_000, 1140 * 32_000, Target(cores=8)) == 4


def test_lx_traffic_is_free():
    c = cost(op("exp", "rc->rc", {"r": 512, "c": 512}, {"r": 32}), in_lx=True)
    assert (c.memory_us, c.ddr_bytes, c.bound) == (0, 0, "vector unit")


def test_each_trip_costs_a_little():
    once, often = (op("exp", "rc->rc", {"r": 512, "c": 512}, tiles={"r": n}) for n in (1, 16))
    assert time(often, True) - time(once, True) == pytest.approx(15 * DEFAULT.trip_ns / 1000)


def test_an_operand_that_does_not_move_is_read_on_every_trip():
    tiled = matmul(512, 1024, 1024, {"m": 4, "n": 8}, tiles={"m": 4})
    assert cost(tiled, (True, False, True)).ddr_bytes == 4 * 1024 * 1024 * 2


def test_mixing_reads_and_writes_is_slower_than_either():
    copy = op("identity", "rc->rc", {"r": 2048, "c": 4096}, {"r": 32})
    assert time(copy) > 1.15 * (time(copy, (True, False)) + time(copy, (False, True)))


def test_short_runs_are_slow():
    rows, columns = (op("neg", "rc->rc", {"r": 32, "c": 65536}, {x: 32}) for x in "rc")
    assert cost(rows).ddr_bytes == cost(columns).ddr_bytes
    assert time(rows) > 2 * time(columns)


def test_one_core_cannot_fill_the_bus():
    c = cost(matmul(8, 4096, 4096, {"m": 1}))
    assert c.ddr_bytes / c.time_us / 1000 < 50


def test_cores_that_all_read_the_weights_wait_for_their_own_links():
    assert cost(matmul(64, 4096, 4096, {"m": 32})).bound == "core bandwidth"


def test_a_balanced_split_wins():
    splits = ({"m": 4, "n": 8}, {"m": 32}, {"n": 32}, {"k": 32}, {"k": 2, "m": 4, "n": 4})
    balanced, *others = (time(matmul(512, 4096, 4096, split)) for split in splits)
    assert min(others) > 1.4 * balanced


def test_one_row_is_bound_by_its_weights_and_says_that_it_extrapolates():
    c = cost(matmul(1, 4096, 4096, {"n": 32}))
    assert 130 < 2 * 4096 * 4096 / c.time_us / 1000 < 150
    assert (c.bound, c.extrapolated) == ("LPDDR5 bandwidth", True)
    assert not cost(matmul(64, 4096, 4096, {"m": 4, "n": 8})).extrapolated


def test_padding_takes_time_but_adds_no_macs():
    ragged, whole = (cost(matmul(*sizes, {}), True) for sizes in ((3, 10, 65), (8, 64, 128)))
    assert (ragged.time_us, ragged.macs) == (whole.time_us, 3 * 10 * 65)


def test_a_batch_is_faster_outermost():
    sizes, spec = {"b": 32, "m": 512, "k": 512, "n": 128}, "bmk,bkn->bmn"
    inner = op("batchmatmul", spec, sizes, {"b": 32})
    outer = op("batchmatmul", spec, sizes, {"b": 32}, orders=dict.fromkeys(range(3), (1, 0, 2)))
    assert time(inner) > 2 * time(outer)


@pytest.mark.parametrize("bits", [8, 4])
def test_narrow_matmuls_run_faster_in_proportion(bits):
    narrow = Format("narrow", bits, "", np.dtype(np.int8))
    wide, thin = (
        cost(matmul(512, 4096, 8192, {"m": 4, "n": 8}, format=format, result_format=DL16))
        for format in (DL16, narrow)
    )
    assert thin.compute_us == pytest.approx(wide.compute_us * bits / 16)
    assert thin.memory_us < wide.memory_us and thin.extrapolated


def test_restickifying_float32_costs_double_for_each_byte():
    half, single = (
        cost(op("ReStickifyOpHBM", "rc->cr", {"r": 2048, "c": 2048}, {"r": 32}, format=format))
        for format in (DL16, F32)
    )
    assert single.ddr_bytes == 2 * half.ddr_bytes
    assert single.memory_us == pytest.approx(4 * half.memory_us)


def test_a_sparse_element_costs_a_whole_stick():
    sparse = op("exp", "r->r", {"r": 4096}, {"r": 32}, orders=dict.fromkeys((0, 1), (0, UNIT)))
    dense = op("exp", "rc->rc", {"r": 4096, "c": 64}, {"r": 32})
    assert cost(sparse)[:4] == cost(dense)[:4]


def test_a_gather_pays_for_the_rows_that_it_picks():
    def gather(rows):
        table = (Subscript(indirect=True), Subscript.of(1))
        result, index = plain_access((0, 1)), plain_access((0,))
        compute = Compute(OPFUNCS["identity"], (64, 1024), (table,), result, index=index)
        layouts = (
            Layout.of((rows, 1024), DL16).resized({}, order=(0, 1)),
            Layout.of((64,), I32, (0, UNIT)),
            Layout.of((64, 1024), DL16),
        )
        return cost(Geometry(compute, layouts, Fold(core=((0, 32),))))

    assert gather(50_000) == gather(100)
    assert gather(100).ddr_bytes == 2 * 64 * 1024 * 2 + 64 * 128


def test_windows_compute_every_tap_but_read_their_overlap_once():
    def pool(taps):
        window = (Subscript(((0, 1), (2, 1))), Subscript.of(1))
        compute = Compute(
            OPFUNCS["maxpoolfwd"], (1024, 64, taps), (window,), plain_access((0, 1)), (2,)
        )
        layouts = Layout.of((1023 + taps, 64), DL16), Layout.of((1024, 64), DL16)
        return cost(Geometry(compute, layouts, Fold(core=((0, 32),))))

    assert pool(9).compute_us == pytest.approx(3 * pool(3).compute_us)
    assert pool(9).ddr_bytes == (1032 + 1024) * 128


@pytest.mark.parametrize(
    "name, value",
    [("request_ns", 0), ("trip_ns", "1"), ("overlap", 0.5), ("idle_core_exponent", 1000)],
)
def test_a_senseless_calibration_is_refused(name, value):
    with pytest.raises(Error, match=f"{name} must be"):
        replace(DEFAULT, **{name: value})


def test_an_extreme_overlap_does_not_overflow():
    c = cost(matmul(512, 4096, 4096, {"m": 4, "n": 8}), calibration=replace(DEFAULT, overlap=1e6))
    assert c.time_us == pytest.approx(c.memory_us + DEFAULT.trip_ns / 1000)


def test_the_defaults_match_published_times_as_well_as_the_report_says():
    path = reference_path("spyre", "measurements.csv")
    kernels, _ = read_timings(path)
    for group, stated in MODEL_ERROR.items():
        errors = [k.modelled_us(DEFAULT) / k.measured_us - 1 for k in kernels if k.group == group]
        assert np.sqrt(np.mean(np.square(errors))) <= stated, group
