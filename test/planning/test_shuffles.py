"""Copies from core to core, from hand-built plans and from the planner, in every executor."""

import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

import ktir
import ktir.superdsc
from helpers.planned import planning
from helpers.reference import reference_path
from helpers.simulated import edited, loops_text, simulate
from helpers.workloads import meta
from ktir.compute import Compute, plain_access
from ktir.cost import op_cost
from ktir.layout import Layout
from ktir.machine.fold import Fold
from ktir.machine.formats import F16, F32
from ktir.machine.geometry import geometry_of
from ktir.machine.ring import is_late_form, shuffle_between
from ktir.opfuncs import IDENTITY, OPFUNCS
from ktir.passes.verifiers.stages import verify_stage
from ktir.superdsc.emit import write_export
from ktir.target import Calibration

MATRIX = Layout.of((64, 256), F16)
ROWS, STICKS = Fold(((0, 4),)), Fold(((1, 4),))


def reader(layout, fold):
    """An op that repeats its input along a last loop, which cores may share too."""
    rank = len(layout.shape)
    repeated = Layout.of((*layout.shape, fold.split(rank)), layout.format, (rank, *range(rank)))
    accesses = plain_access(range(rank)), plain_access(range(rank + 1))
    compute = Compute(IDENTITY, repeated.shape, accesses[:1], accesses[1])
    return geometry_of(compute, (layout, repeated), fold)


def between(layout, old, new):
    return shuffle_between(layout, *(reader(layout, fold).first.ownership for fold in (old, new)))


def shuffled(plan, layout, old, new, *, written=None, address=None):
    """Negate into LX under one fold, shuffle, and copy out under another."""
    shuffle, last = between(layout, old, new), reader(layout, new)
    access = plain_access(range(len(layout.shape)))
    neg = Compute(OPFUNCS["neg"], layout.shape, (access,), access)
    held = plan.compute(neg, [plan.upload(layout)], layout, written or old, lx=0)
    address = shuffle.first.tile_bytes if address is None else address
    moved = plan.compute(shuffle.compute, [held], layout, shuffle.fold, lx=address)
    return plan.finish(plan.compute(last.compute, [moved], last.layouts[1], new))


def draw(random):
    format = random.choice((F16, F32))
    units = [random.choice((2, 4, 6, 8)) for _ in range(random.randint(1, 3))]
    shape = (*units[:-1], units[-1] * format.lanes - random.choice((0, 5)))
    layout = Layout.of(shape, format).resized({}, random.sample(range(len(shape)), len(shape)))

    def fold(counts):
        cuts = [(n, random.choice([k for k in (1, 2, 3, 4) if of % k == 0])) for n, of in counts]
        return Fold(tuple(cut for cut in random.sample(cuts, len(cuts)) if cut[1] > 1))

    return layout, fold(enumerate(units)), fold(enumerate([*units, random.choice((1, 12))]))


@pytest.mark.slow
def test_random_shuffles_move_every_element(tmp_path):
    random, forms = Random(0), []
    while len(forms) < 24:
        layout, old, new = draw(random)
        if old == new or new.cores > 32 or (shuffle := between(layout, old, new)) is None:
            continue
        if forms.count(is_late_form(shuffle)) == 12:
            continue
        forms.append(is_late_form(shuffle))
        x = np.random.default_rng(0).integers(-500, 500, layout.shape).astype(layout.format.storage)
        expected = np.repeat(-x[..., None], new.split(x.ndim), -1)
        with planning() as plan:
            verify_stage(module := shuffled(plan, layout, old, new))
            write_export(module, tmp_path)
            text = loops_text(module)
        ktir.superdsc.verify(tmp_path)
        runs = simulate(text, x), simulate(text, x, check=True), ktir.superdsc.run(tmp_path, x)
        for (result,) in runs:
            np.testing.assert_array_equal(result, expected, f"{layout} {old} {new}")


def test_the_classic_file_is_torch_spyres(tmp_path):
    theirs = json.loads(reference_path("superdsc", "generated", "shuffle.json").read_text())
    with planning() as plan:
        write_export(shuffled(plan, MATRIX, ROWS, STICKS), tmp_path, "classic")
    ours = json.loads((tmp_path / "bundle_0" / "sdsc_1.json").read_text())
    del theirs["0_shuffle"]["debug_handle_"]
    assert ours["1_shuffle"] == theirs["0_shuffle"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (((0, 4),), ((0, 2),)),  # to fewer cores
        (((0, 2),), ((1, 4),)),  # to more cores, each of which would draw on two
        (((0, 4),), ((1, 2), (2, 2))),  # repeated boxes whose split does not divide the source's
    ],
)
def test_the_back_end_has_no_such_shuffle(old, new):
    assert between(MATRIX, Fold(old), Fold(new)) is None


def test_staggered_data_is_not_shuffled():
    layout = Layout.of((64, 256), F32)
    held, wanted = (reader(layout, fold).first.ownership for fold in (ROWS, STICKS))
    assert shuffle_between(layout, held, wanted)
    assert not shuffle_between(replace(layout, staggered=True), held, wanted)


def test_the_time_is_the_published_fit_and_a_trip():
    layout = Layout.of((1024, 1024), F16)
    shuffle = between(layout, Fold(((0, 8),)), Fold(((1, 8),)))
    size, run = 2**18, 128 * 128  # a core's 128 rows of one column of sticks are adjacent
    expected = size / run * (3.92 * 3 - 1.14) + size * 8 / 547 + 200
    cost = op_cost(shuffle, (True, True), Calibration())
    assert (cost.time_us, cost.ddr_bytes) == (pytest.approx(expected / 1000), 0)
    assert not cost.extrapolated


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"written": STICKS}, "its core does not own"), ({"address": 0}, "overlap a live buffer")],
)
def test_the_verifier_refuses(mistake, message):
    with planning() as plan, pytest.raises(Exception, match=message):
        verify_stage(shuffled(plan, MATRIX, ROWS, STICKS, **mistake))


def test_the_checker_follows_a_shuffle_to_the_cores_that_it_reads():
    x = np.ones(MATRIX.shape, np.float16)
    with planning() as plan:
        wrong = loops_text(shuffled(plan, MATRIX, ROWS, STICKS, written=STICKS))
    with pytest.raises(ktir.CheckError, match=r"'shuffle' .* core 1 expects slice 16, but holds"):
        simulate(wrong, x, check=True)
    with planning() as plan:
        sound = loops_text(shuffled(plan, MATRIX, ROWS, STICKS))
    with pytest.raises(ktir.CheckError, match=r"core 5 expects slice .*, but holds none"):
        simulate(edited(sound, "ct_id = 3", "ct_id = 5"), x, check=True)


def feed_forward(x, up, down):
    return (x.exp() @ up).relu() @ down


def test_the_planner_keeps_a_shared_operand_off_lpddr5(tmp_path):
    random = torch.Generator().manual_seed(0)
    shapes = (128, 256), (256, 1024), (1024, 256)
    args = tuple((torch.randn(shape, generator=random) / 16).half() for shape in shapes)
    program = ktir.compile(feed_forward, args, strict=True)
    report = program.report().to_dict()
    assert report["unconfirmed"] == ["shuffle-broadcast"]
    assert report["ddr_bytes"] == report["min_ddr_bytes"]
    expected = feed_forward(*(x.float() for x in args))
    program.export_superdsc(tmp_path / "bundles")
    ktir.superdsc.verify(tmp_path / "bundles")
    for result in program.check(*args), *ktir.superdsc.run(tmp_path / "bundles", *args):
        assert (torch.as_tensor(result) - expected).abs().max() < expected.abs().max() / 200

    (path := tmp_path / "plan.mlir").write_text(program.ir("scratchpad", pretty=True))
    assert " from(" in path.read_text()
    assert ktir.compile(path).report().to_dict()["time_us"] == report["time_us"]


def test_the_baseline_planner_never_shuffles():
    args = meta(128, 256), meta(256, 1024), meta(1024, 256)
    report = ktir.compile(feed_forward, args, planner="baseline").report().to_dict()
    assert all(op["opfunc"] != "shuffle" for op in report["ops"])
