"""Exported functions compute what the plan does, here and on ktir-cpu."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ktir
from ktir.dialect.bindings import attribute_of, functions
from ktir.dialect.context import mlir_context
from ktir.machine.options import INTRINSICS
from ktir.sim import Simulator
from ktir.upstream.vectors import UNWRITTEN, contents, without_reuse


def layer():
    """Neither 40 tokens nor 200 features fill their sticks, so matmuls have masks."""
    model = nn.TransformerEncoderLayer(128, 4, 200, batch_first=True, activation="gelu")
    return model, torch.randn(1, 40, 128)


def convnet():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 3, stride=2), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    return model, torch.randn(2, 3, 16, 16)


def wide_lookup():
    """On one core, the weights are more than ktir-cpu can hold at once."""
    return nn.Sequential(nn.Embedding(50, 1024), nn.Linear(1024, 768)), torch.randint(50, (300,))


def long_layer():
    """On one core, the scores alone are more than ktir-cpu can hold. K has a masked tail."""
    return nn.TransformerEncoderLayer(96, 3, 1000, batch_first=True), torch.randn(1, 300, 96)


def large_image():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    return model.append(nn.AdaptiveAvgPool2d(1)), torch.randn(1, 3, 96, 96)


def feed_forward():
    """Cores that share rows of the second matmul get them by a shuffle."""
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
    return model, torch.randn(128, 256)


CASES = {
    "shuffles": (feed_forward, torch.float16, 8),
    "layer": (layer, torch.float16, 32),
    "layer in float32": (layer, torch.float32, 4),
    "convnet": (convnet, torch.float16, 32),
    "convnet in bfloat16": (convnet, torch.bfloat16, 2),
    "long layer": (long_layer, torch.float16, 1),
    "large image": (large_image, torch.float16, 1),
    "wide lookup": (wide_lookup, torch.float16, 1),
    "layer in spyreop": (layer, torch.float16, 2, "spyreop"),
    "fused norms": (layer, torch.float16, 4, "math", True),
    "fused norms in spyreop": (layer, torch.float16, 2, "spyreop", True),
    "shuffles in spyreop": (feed_forward, torch.float16, 8, "spyreop"),
    "convnet in spyreop": (convnet, torch.bfloat16, 2, "spyreop"),
}


class Export:
    def __init__(self, folder, build, dtype, cores, intrinsics="math", fast_math=False):
        torch.manual_seed(0)
        model, x = build()
        self.args = (x.to(dtype) if x.is_floating_point() else x,)
        self.program = ktir.compile(
            model.eval().to(dtype), self.args, cores=cores, fast_math=fast_math
        )
        self.program.export_ktir(folder, self.args, intrinsics=intrinsics)
        self.intrinsics = intrinsics
        self.paths, self.loops = (
            sorted(folder.glob("*.mlir")),
            self.program.ir("loops", pretty=False),
        )

    def vectors(self):
        """(file, inputs, outputs) of each function."""
        assert self.paths
        for path in self.paths:
            arrays = np.load(path.with_suffix(".npz"))
            inputs, outputs = (
                {key.removeprefix(side): arrays[key] for key in arrays if key.startswith(side)}
                for side in ("in_", "out_")
            )
            assert outputs
            yield path, inputs, outputs

    def tolerance(self, name):
        """Two steps of the coarsest format in a function. Float16 stands in for all of them."""
        text = self.loops.partition(f"func.func @{name}(")[2].partition("func.func")[0]
        return 2**-6 if "bf16" in text else 2**-8 if "dl16" in text else 2**-9

    def planned_outputs(self):
        """What each function's first launch leaves behind when the program itself runs."""
        variant, left, running = self.program.variant, {}, []

        def collect(name=None, pointers=()):
            if running and (last := running.pop())[0] not in left:
                left[last[0]] = [contents(pointer, grids[last[0]][0]) for pointer in last[1]]
            running.append((name, pointers))

        with mlir_context():
            module = variant.stages["loops"]
            grids = {name: attribute_of(op, "grid") for name, op in functions(module).items()}
            arguments = variant.bind(variant.signature.flatten(self.args, {}))
            simulator = Simulator(without_reuse(module), variant.host_call)
        simulator.run(arguments, before_launch=collect)
        collect()
        return left


@pytest.fixture(scope="module", params=CASES)
def export(request, tmp_path_factory):
    return Export(tmp_path_factory.mktemp("export"), *CASES[request.param])


def test_vectors_agree_with_the_plan(export):
    planned = export.planned_outputs()
    for path, inputs, outputs in export.vectors():
        tolerance = export.tolerance(path.stem)
        for name, array in outputs.items():
            expected = planned[path.stem][int(re.sub(r"\D", "", name))].astype(np.float64)
            missed = (inputs[name] == UNWRITTEN) & (array == UNWRITTEN)
            assert not expected[missed].any(), f"{path.name} leaves part of {name} unwritten"
            compared = ~missed & np.isfinite(expected)
            distance = np.abs(array[compared] - expected[compared]).max()
            assert distance <= tolerance * np.abs(expected[compared]).max(), (path, name)


def assert_gives(results, inputs, outputs):
    for name, expected in (inputs | outputs).items():
        np.testing.assert_allclose(results[name], expected, rtol=2e-3, atol=1e-5, err_msg=name)


def test_files_give_their_vectors_under_the_checker(export):
    for path, inputs, outputs in export.vectors():
        assert_gives(ktir.load_kernel(path).check(**inputs), inputs, outputs)


def test_ktir_cpu_gives_the_vectors(export):
    peer = pytest.importorskip("ktir_cpu")
    if export.intrinsics == "spyreop":
        pytest.skip("ktir-cpu has no spyreop.exp")
    for path, inputs, outputs in export.vectors():
        interpreter = peer.KTIRInterpreter()
        interpreter.load(path.read_text())
        assert_gives(interpreter.execute_function(path.stem, **inputs), inputs, outputs)


def test_files_hold_only_what_other_tools_read(export):
    for path in export.paths:
        text = path.read_text()
        assert text.count("func.func") == 1
        assert not re.search(r'ktir\.|"ktdp|ct_local|bf16|#map|loc\(|%\d|%\w+[#:]\d', text)


def test_a_sum_split_over_cores_is_exchanged_a_block_at_a_time(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Linear(128, 512, bias=False).half(), torch.randn(256, 128).half()
    ktir.compile(model, (x,), cores=2, splits={"*": {"k": 2}}).export_ktir(tmp_path, (x,))
    (path,) = (path for path in tmp_path.glob("*.mlir") if "inter_tile" in path.read_text())
    assert re.search(r"scf\.for.*inter_tile_reduce", path.read_text(), re.DOTALL)
    arrays = np.load(path.with_suffix(".npz"))
    (result,) = (arrays[key] for key in arrays if key.startswith("out_"))
    expected = (x.float() @ model.weight.float().T).detach()
    np.testing.assert_allclose(np.sort(result), expected.flatten().sort()[0], rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_intrinsics_give_the_vectors_of_math(dtype, tmp_path):
    def model(x, y):
        functional, positive = nn.functional, y.abs() + 1
        return (
            *(x.exp(), positive.sqrt(), positive.rsqrt(), positive.reciprocal(), x / positive),
            *(x.sigmoid(), functional.silu(x), functional.gelu(x, approximate="tanh")),
            *(functional.softplus(x, 2, 3), functional.mish(x), positive.log()),
            *(torch.where(test(x.floor(), y.floor()), x, y) for test in (torch.ge, torch.ne)),
        )

    torch.manual_seed(0)
    args = tuple(torch.randn(2, 3, 64, dtype=dtype) * 3)
    program = ktir.compile(model, args, cores=1)
    for intrinsics in INTRINSICS:
        program.export_ktir(tmp_path / intrinsics, args, intrinsics=intrinsics)
    text = "".join(path.read_text() for path in tmp_path.glob("spyreop/*.mlir"))
    assert "spyreop.sigmoid" in text and not re.search(r"math\.(exp|sqrt)|divf|cmpf", text)
    for path in tmp_path.glob("math/*.npz"):
        plain, respelled = (dict(np.load(tmp_path / n / path.name)) for n in INTRINSICS)
        # The two keep different buffers of LX as values, but write the same to LPDDR5.
        results = [name for name in plain if name.startswith("out_ddr")]
        np.testing.assert_equal(
            *({name: each[name] for name in results} for each in (plain, respelled))
        )


def test_unknown_intrinsics_are_refused(tmp_path):
    program = ktir.compile(torch.exp, (torch.ones(4, 64, dtype=torch.float16),))
    with pytest.raises(ktir.Error, match="must be 'math' or 'spyreop', not 'libm'"):
        program.export_ktir(tmp_path / "out", intrinsics="libm")
    assert not (tmp_path / "out").exists()


def test_a_second_export_replaces_the_first(tmp_path):
    x = torch.ones(4, 64, dtype=torch.float16)
    ktir.compile(torch.exp, (x,)).export_ktir(tmp_path, (x,))
    ktir.compile(torch.neg, (x,)).export_ktir(tmp_path)
    (path,) = tmp_path.glob("[!.]*")
    assert path.suffix == ".mlir" and "arith.negf" in path.read_text()


def test_the_manuals_kernel_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "upstream-ktir.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    Path("square.mlir").write_text(blocks["mlir"])
    exec(blocks["python"], {})


def test_a_case_has_a_shuffle(tmp_path):
    assert any("shuffle" in path.name for path in Export(tmp_path, *CASES["shuffles"]).paths)
