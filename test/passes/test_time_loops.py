"""Time loops that nest and carry values give NumPy's answer in all three executors."""

import random

import numpy as np
import pytest

import ktir
from helpers.traffic import assert_above_floors

NEST = """
!sums = tensor<64xf16>
module attributes {ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[64,1536],f16>, %b: !torch.vtensor<[64],f16>)
      -> !torch.vtensor<[64],f16> {
    %x = ktir.upload %a : tensor<64x1536xf16>
    %start = ktir.upload %b : !sums
    %total = ktir.time_loop 3 carrying(%outer = %start) {
      %row = ktir.time_loop 4 carrying(%so_far = %outer) {
        %s = ktir.compute sum(%x[i, j + 512 * t0 + 128 * t1]) -> [i]
               for (i: 64, reduce j: 100) : !sums
        %n = ktir.compute add(%so_far[i], %s[i]) -> [i] for (i: 64) : !sums
        ktir.yield %n
      }
      ktir.yield %row
    }
    %h = ktir.download %total : !torch.vtensor<[64],f16>
    return %h : !torch.vtensor<[64],f16>
  }
}
"""


def assert_all_three_give(expected, text, inputs, folder, error=0, **options):
    (folder / "program.mlir").write_text(text)
    program = ktir.compile(folder / "program.mlir", **options)
    assert_above_floors(program)
    program.export_superdsc(folder / "export")
    ktir.superdsc.verify(folder / "export")
    runs = program(*inputs), program.check(*inputs), ktir.superdsc.run(folder / "export", *inputs)
    for results in runs:
        results = results if isinstance(results, tuple | list) else [results]
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=error * np.abs(wanted).max())


@pytest.mark.parametrize("planner", ["joint", "baseline"])
def test_a_nest_of_two_loops_carries_a_sum(planner, tmp_path):
    draw = np.random.default_rng(0)
    x, start = (draw.standard_normal(shape).astype("f2") for shape in ((64, 1536), 64))
    total = start + x.reshape(64, 12, 128)[..., :100].sum((1, 2), dtype="f4")
    assert_all_three_give([total], NEST, (x, start), tmp_path, 1e-2, planner=planner)


def test_the_minimum_counts_what_the_trips_read():
    assert ktir.compile(NEST).report().min_ddr_bytes == 2 * (64 * 12 * 100 + 64 + 64)


class RandomNest:
    """Square tensors of one size, through loops that carry them, swap them, slice and stack.

    Each line of IR comes with a function that does the same to a dictionary of arrays.
    """

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.n, self.names, self.lines = draw.choice([8, 64, 100, 192]), 0, []
        n, self.type = self.n, f"tensor<{self.n}x{self.n}xf16>"
        square, cube = f"!torch.vtensor<[{n},{n}],f16>", f"!torch.vtensor<[9,{n},{n}],f16>"
        self.cube = f"tensor<9x{n}x{n}xf16>"
        values = ["%x", "%y"]
        self.steps = [self.loop(values, (), "%rows") for _ in range(draw.randint(1, 2))]
        self.results = [*values[-2:], self.stack]
        hosts = [square, square, cube]
        self.text = "\n".join(
            [
                'module attributes {ktir.stage = "graph"} {',
                f"func.func @main(%a: {square}, %b: {square}, %c: {cube})",
                f"-> ({', '.join(hosts)}) {{",
                f"%x = ktir.upload %a : {self.type}",
                f"%y = ktir.upload %b : {self.type}",
                f"%rows = ktir.upload %c : {self.cube}",
                *self.lines,
                *(f"%h{k} = ktir.download {v} : {hosts[k]}" for k, v in enumerate(self.results)),
                f"return %h0, %h1, %h2 : {', '.join(hosts)} }} }}",
            ]
        )

    def __call__(self, *inputs):
        arrays = dict(zip(("%x", "%y", "%rows"), (x.astype("f4") for x in inputs), strict=True))
        for step in self.steps:
            step(arrays, ())
        return [arrays[name] for name in self.results]

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def row(self, trips):
        """A subscript of the cube that moves forwards or backwards with each loop."""
        signs = [self.draw.choice([1, -1, 0]) for _ in trips]
        start = sum(count - 1 for sign, count in zip(signs, trips, strict=True) if sign < 0)
        text = " + ".join([str(start), *(f"t{k} * {sign}" for k, sign in enumerate(signs))])
        return text, lambda now: start + int(np.dot(signs, now))

    def op(self, values, trips):
        a, b, name = self.draw.choice(values), self.draw.choice(values), self.name()
        subscript, at = self.row(trips)
        row, rows = f"%rows[{subscript}", lambda v, t: v["%rows"][at(t)]
        text, function = self.draw.choice(
            [
                (f"add({a}[i, j], {b}[i, j])", lambda v, t: v[a] + v[b]),
                (f"sub({a}[i, j], {b}[j, i])", lambda v, t: v[a] - v[b].T),
                (f"add({a}[i, j], {b}[0, j])", lambda v, t: v[a] + v[b][0]),
                (f"neg({a}[i, j])", lambda v, t: -v[a]),
                (f"add({a}[i, j], {row}, i, j])", lambda v, t: v[a] + rows(v, t)),
                (f"batchmatmul({a}[i, k], %y[k, j])", lambda v, t: v[a] @ v["%y"]),
                (f"batchmatmul({row}, i, k], {a}[j, k])", lambda v, t: rows(v, t) @ v[a].T),
            ]
        )
        loops = f"i: {self.n}, j: {self.n}" + f", reduce k: {self.n}" * ("k]" in text)
        self.lines.append(f"{name} = ktir.compute {text} -> [i, j] for ({loops}) : {self.type}")
        values.append(name)
        return lambda v, t: v.update({name: function(v, t)})

    def loop(self, outside, trips, stack):
        draw, trips = self.draw, (*trips, self.draw.randint(1, 3))
        given = [*draw.choices(outside, k=draw.randint(1, 2)), stack]
        arguments, results = ([self.name() for _ in given] for _ in range(2))
        pairs = ", ".join(map(" = ".join, zip(arguments, given, strict=True)))
        self.lines.append(f"{', '.join(results)} = ktir.time_loop {trips[-1]} carrying({pairs}) {{")
        values, self.stack, steps = [*outside[-1:], *arguments[:-1]], arguments[-1], []
        for _ in range(draw.randint(1, 4)):
            nests = len(trips) < 3 and draw.random() < 0.25
            steps.append(self.loop(values, trips, self.stack) if nests else self.op(values, trips))
        (row, at), old, new, part = self.row(trips), self.stack, self.name(), draw.choice(values)
        write = f"identity({part}[i, j]) into {old}[{row}, i, j] for (i: {self.n}, j: {self.n})"
        yielded = [*(draw.choice(values[-3:]) for _ in given[:-1]), new]
        self.lines += [f"{new} = ktir.compute {write}", f"ktir.yield {', '.join(yielded)} }}"]
        outside += results[:-1]
        self.stack = results[-1]

        def run(v, outer):
            carried = [v[name] for name in given]
            for now in ((*outer, trip) for trip in range(trips[-1])):
                v.update(zip(arguments, carried, strict=True))
                for step in steps:
                    step(v, now)
                v[new] = v[old].copy()
                v[new][at(now)] = v[part]
                carried = [v[name] for name in yielded]
            v.update(zip(results, carried, strict=True))

        return run


@pytest.mark.parametrize("seed", range(12))
def test_random_nests(seed, tmp_path):
    nest, draw = RandomNest(seed), np.random.default_rng(seed)
    # Small integers and permutation matrices keep every sum exact, in DL16 too.
    shuffles = np.stack([draw.permutation(np.eye(nest.n, dtype="f2")) for _ in range(10)])
    inputs = [draw.integers(-2, 3, shuffles[0].shape).astype("f2"), shuffles[0], shuffles[1:]]
    target = ktir.Target(cores=[32, 3, 1][seed % 3], lx_bytes=[1 << 20, 1 << 14][seed % 2])
    planner = "baseline" if seed % 5 == 4 else "joint"
    options = {"target": target, "planner": planner}
    assert_all_three_give(nest(*inputs), nest.text, inputs, tmp_path, **options)
