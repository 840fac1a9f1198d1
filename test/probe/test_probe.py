"""Each probe passes on the interpreter, and fails alone when its reading is flipped there."""

import csv
import json
import math
import re
import runpy
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import ktir
from helpers import mock_torch_spyre
from ktir import cost
from ktir.machine.formats import DL16, DL16_MAX
from ktir.machine.readings import Reading
from ktir.probe import bench, probe, timings
from ktir.probe.kernels import kernel_of
from ktir.probe.readings import PROBES
from ktir.superdsc.interpreter import execute, formats, opfuncs, runtime, tiles
from ktir.superdsc.interpreter.formats import FP16, FP32
from ktir.superdsc.interpreter.opfuncs import OPFUNCS, Kind
from ktir.tools import cli


def around_each_op(wrapper):
    def flip(patch):
        patch.setattr(runtime, "execute", lambda *args, strict: wrapper(*args, strict))

    return flip


def refusing(is_refused):
    """Gives a back end that does not take some form."""

    def run(op, *rest):
        if is_refused(op):
            raise ktir.Error("unsupported")
        execute.execute(op, *rest)

    return around_each_op(run)


def changing(names, change):
    """Gives a device on which `change(meaning, space, *operands)` is what these OpFuncs compute."""

    def flip(patch):
        for name in names.split():
            old = OPFUNCS[name]
            new = replace(old, meaning=lambda *args, old=old: change(old.meaning, *args))
            patch.setitem(OPFUNCS, name, new)

    return flip


def after(names, change):
    return changing(names, lambda meaning, *args: change(meaning(*args)))


def only_unrolled(patch):
    def compile(self, bundle, rolled):
        if rolled:
            raise RuntimeError("loops must be unrolled")
        return bundle

    patch.setattr(runtime.Interpreter, "compile", compile)


def high_nibble_first(patch):
    def swapped(packed):
        return packed >> 4 & 15 | packed << 4

    patch.setattr(execute, "split_bytes", lambda x, axis: formats.split_bytes(swapped(x), axis))
    patch.setattr(execute, "join_bytes", lambda x, axis: swapped(formats.join_bytes(x, axis)))


def one_rate(patch):
    slots = cost.matrix_slots
    patch.setattr(cost, "matrix_slots", lambda macs, rows, _, sums: slots(macs, rows, 16, sums))
    patch.setattr(cost, "_work", cost._work.__wrapped__)


def every_lane_read(op, symbols, hbm, lx, strict):
    """A sparse input of `add` counts as the sum of its first two lanes."""
    for operand in op.inputs:
        if op.name == "add" and operand.stick not in operand.varies:
            start = symbols[operand.starts.item()]
            lanes = hbm.view(start, FP16.storage, [operand.footprint // 128 + 1, 2], [128, 2], op)
            lanes[:, 0] = FP16.encode(FP16.decode(lanes).sum(1))
    execute.execute(op, symbols, hbm, lx, strict)


def accumulating(op, symbols, hbm, lx, strict):
    if op.name == "sum":
        old = tiles.Tiles(op.output, hbm, execute.bind(op, op.output, symbols, strict), None).load()
        add = lambda *args: OPFUNCS["sum"].meaning(*args) + FP16.decode(old)[..., :1]  # noqa: E731
        op = replace(op, opfunc=replace(op.opfunc, meaning=add))
    execute.execute(op, symbols, hbm, lx, strict)


def with_subnormals(x):
    return np.where(np.abs(x) < 2**-30, 2 * x - np.sign(x) * 2**-30, x)


def ties_to_even(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 1024) / 1024, exponent)


def overflow_is_nan(x):
    return np.where(np.abs(x) > DL16_MAX, np.nan, x)


def summed_in_dl16(meaning, space, x):
    total = np.zeros_like(x[..., :1])
    for lane in range(x.shape[-1]):
        total = DL16.decode(DL16.encode(total + x[..., lane : lane + 1]))
    return total


def last_among_equals(meaning, space, x):
    return x.shape[space.reduced[1]] - 1 - meaning(space, np.flip(x, space.reduced))


def is_float32_broadcast(op):
    first = op.inputs[0]
    return first.format is FP32 and len(op.inputs) > 1 and first.stick not in first.varies


def is_scatter(op):
    return op.table is op.output


FLIPS = {
    "restickify-32-bit": refusing(
        lambda op: op.opfunc.kind is Kind.RESTICKIFY and op.output.format is FP32
    ),
    "restickify-from-lx": refusing(
        lambda op: op.opfunc.kind is Kind.RESTICKIFY and op.inputs[0].in_lx
    ),
    "long-bundle": only_unrolled,
    "split-gather": refusing(lambda op: op.index and op.work.cores.size > 1),
    "fp8-gather": refusing(lambda op: op.index and op.output.format is formats.FP8),
    "shuffle-broadcast": around_each_op(
        lambda op, *rest: execute.execute(replace(op, copies=()), *rest)
    ),
    "device-indices": lambda patch: patch.delitem(OPFUNCS, "fp32toint32"),
    "float32-broadcast": refusing(is_float32_broadcast),
    "gelu-form": changing(
        "gelufwd", lambda _, space, x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
    ),
    "unused-opfunc": lambda patch: patch.delitem(OPFUNCS, "maxpoolfwd"),
    "integer-formats": changing("csqint8ch", lambda _, space, x, *constants: x),
    "nibble-order": high_nibble_first,
    "narrow-batch": refusing(lambda op: op.name == "batchmatmulfp8" and len(op.work.sizes) > 3),
    "narrow-rate": one_rate,
    "sparse-lanes": around_each_op(every_lane_read),
    "accumulator-unread": around_each_op(accumulating),
    "mean-factor": changing("mean", lambda _, space, x, factor: opfuncs._sum(space, x, 1 / 64)),
    "comparison-values": after("equal notequal greaterthan lesserthan", np.negative),
    "exx2-lanes": after("exx2", lambda moments: moments[..., ::-1]),
    "topk-order": changing("topkindex", last_among_equals),
    "dl16-subnormals": changing(
        "add mul", lambda meaning, space, *xs: meaning(space, *map(with_subnormals, xs))
    ),
    "dl16-ties": after("add mul sum mean batchmatmul exp gelufwd", ties_to_even),
    "dl16-saturation": after("add mul", overflow_is_nan),
    "exp-saturation": after("exp", overflow_is_nan),
    "float32-sums": changing("sum", summed_in_dl16),
    "function-accuracy": after("exp tanh", lambda x: x * 1.01),
}


def quantising(change):
    return after("csqint8ch csqint4", change)


PARTS = {
    "a scatter of fp8": (
        "fp8-gather",
        refusing(lambda op: op.output.format is formats.FP8 and is_scatter(op)),
    ),
    "a gather that widens": (
        "fp8-gather",
        refusing(lambda op: op.index and op.name == "fp8todl16"),
    ),
    "a split scatter": (
        "split-gather",
        refusing(lambda op: is_scatter(op) and op.work.cores.size > 1),
    ),
    "integer ties": ("integer-formats", quantising(lambda x: np.floor(x + 0.5))),
    "integer overflow": ("integer-formats", quantising(lambda x: (x + 128) % 256 - 128)),
    "a fast form": ("function-accuracy", after("fastexp", lambda x: x * 1.01)),
    "two bits": ("function-accuracy", after("log", lambda x: x * (1 + 2**-9 * 1.4))),
}
"""A reading that claims several things fails if any one of them is false."""


def failures(runtime="interpreter"):
    return {each.name: each.why for each in probe(runtime).readings if not each.holds}


def test_every_reading_has_a_probe_a_flip_and_a_line_in_the_manual():
    assert {each.label for each in Reading} <= PROBES.keys() == FLIPS.keys()
    manual = (Path(__file__).parents[2] / "docs/superdsc.md").read_text()
    assert all(f"`{name}`" in manual for name in PROBES)


def test_every_probe_passes_and_every_bundle_keeps_the_rules(tmp_path, monkeypatch):
    def verifying(self, bundle, rolled):
        assert ktir.superdsc.verify(bundle)
        return bundle

    monkeypatch.setattr(runtime.Interpreter, "compile", verifying)
    probed = probe("interpreter", tmp_path / "timings.csv")
    assert [each for each in probed.readings if not each.holds] == probed.untimed == []


@pytest.mark.parametrize("name", FLIPS)
def test_a_flipped_reading_fails_its_own_probe_alone(name, monkeypatch):
    FLIPS[name](monkeypatch)
    assert list(failures()) == [name]


@pytest.mark.parametrize("part", PARTS)
def test_each_part_of_a_reading_is_probed(part, monkeypatch):
    name, flip = PARTS[part]
    flip(monkeypatch)
    assert list(failures()) == [name]


def test_the_probes_run_on_a_mock_of_ibms_tools(tmp_path, monkeypatch):
    mock_torch_spyre.install(tmp_path, monkeypatch)
    monkeypatch.delitem(PROBES, "narrow-rate")  # the mock's times mean nothing
    assert failures("torch-spyre") == {}


def test_the_command_says_which_reading_fails(tmp_path, monkeypatch, capsys):
    FLIPS["gelu-form"](monkeypatch)
    assert cli.main(["probe"]) == 3
    assert re.search(r"gelu-form +no .* values differ", capsys.readouterr().out)


def test_the_clock_tells_an_ops_time_from_the_gap_and_the_wait(tmp_path, monkeypatch):
    class Clocked(runtime.Interpreter):
        """An op takes 30 us, the gap before a launch 400, and a download 1,000."""

        now = 0

        def launch(self, kernel, allocations):
            trips = re.search(r"to %c(\d+)", (kernel / "bundle.mlir").read_text())
            self.now += 400 + 30 * int(trips[1] if trips else 1)

        def download(self, allocation):
            self.now += 1000

    card = Clocked(runtime.Library())
    monkeypatch.setattr(bench, "perf_counter", lambda: card.now / 1e6)
    ((geometry, _),) = kernel_of(next(timings._rows())).steps
    clock = bench.Bench(card, tmp_path, model=None)
    assert (clock.time_us(geometry), clock.gap_us(geometry)) == pytest.approx((30, 400))


def test_a_timed_kernel_repeats_on_the_same_buffers(tmp_path):
    card = runtime.Interpreter(runtime.Library())
    clock = bench.Bench(card, tmp_path, model=ktir.Target())
    for row in timings._rows():
        clock.time_us(kernel_of(row).steps[0][0])
    texts = [file.read_text() for file in tmp_path.rglob("bundle.mlir")]
    assert len(texts) == 2 * 54 and all("scf.for" in x and "affine" not in x for x in texts)


def test_fitting_recovers_another_calibration(tmp_path, capsys):
    draw, usual = np.random.default_rng(0), asdict(ktir.Calibration())
    other = {name: value * draw.uniform(0.6, 1.5) for name, value in usual.items()}
    given, times, fitted = (tmp_path / x for x in ("given.json", "times.csv", "fitted.json"))
    given.write_text(json.dumps({"calibration": other, "launch_gap_ns": 123_000}))
    assert cli.main(["probe", "--target", str(given), "-o", str(times), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["times"] == "modelled"
    with times.open() as file:
        assert {row["source"] for row in csv.DictReader(file)} == {"modelled, interpreter"}
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks/fit_cost_model.py")
    assert script["main"]([str(times), "-o", str(fitted), "--no-validation"]) == 0
    target = ktir.Target.load(fitted)
    assert asdict(target.calibration) == pytest.approx(other, rel=0.01)
    assert target.launch_gap_ns == 123_000
