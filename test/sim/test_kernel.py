"""`ktir.load_kernel`: its arguments, its errors, and other people's kernels."""

import numpy as np
import pytest

import ktir
from helpers import peer_kernels
from helpers.kernel_text import function, load, store, view
from helpers.reference import reference_path

X, T = np.arange(8, dtype=np.float32), "8xf32"
COPY = function(
    load("%a", "%X", T, "4xf32", at="%n") + store("%a", "%Y", T, "4xf32"),
    T,
    T,
    scalars=", %n: index",
)


def test_arrays_are_copied_and_scalars_may_change(tmp_path):
    (path := tmp_path / "copy.mlir").write_text(COPY)
    kernel, y = ktir.load_kernel(path), np.zeros((2, 4), np.float32)
    results = [kernel.run(x=X[::-1].astype(">f4"), y=y, n=n) for n in (0, np.array(3), np.int32(0))]
    assert [result["y"][0, 0] for result in results] == [7, 4, 7]
    assert results[0].keys() == {"x", "y"}
    assert not y.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n": ...}, "@k takes x, y, n, but n is missing"),
        ({"z": 1}, "but got z"),
        ({"n": 1.5}, "n must be an integer"),
        ({"n": 1 << 70}, "n must be an integer that fits i64"),
        ({"n": X}, "uses a pointer as a number"),
        ({"x": "text"}, "x must be an array or an integer, not str"),
        ({"x": X.astype(np.float16)}, "which holds f16, as f32"),
        ({"x": X[:3]}, r"accesses %x \[0x0, 0x10\), outside its buffer %x \[0x0, 0xc\)"),
    ],
)
def test_wrong_arguments(changes, message):
    kernel, arguments = ktir.load_kernel(COPY), {"x": X, "y": X, "n": 0}
    kernel.run(**arguments)
    with pytest.raises(ktir.Error, match=message):
        kernel.run(**{name: x for name, x in (arguments | changes).items() if x is not ...})


def test_a_runtime_argument_and_a_call():
    body = """%n = ktdp.runtime_arg_extract value from %a : !ktdp.runtime_arg<index> -> index
        %m = func.call @twice(%n) : (index) -> index\n"""
    body += load("%v", "%X", T, "4xf32", at="%m") + store("%v", "%Y", T, "4xf32")
    text = function(body, T, T, scalars=", %a: !ktdp.runtime_arg<index>")
    text += (
        "func.func @twice(%n: index) -> index { %m = arith.addi %n, %n : index return %m : index }"
    )
    assert ktir.load_kernel(text).run(x=X, y=X, a=2)["y"][0] == 4


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "%m = memref.alloc() : memref<4xf32>",
            r"<text>:14: 'memref.alloc' op cannot be simulated",
        ),
        ("%n = arith.divui %c1, %core : index", "divides by zero"),
        ("scf.for %i = %c0 to %c1 step %core {}", "step of 0"),
        (
            "%n = arith.constant 999999999999 : index scf.for %i = %c0 to %n step %c1 {}",
            "more than",
        ),
        ('%no = arith.constant false cf.assert %no, "too long"', "fails: too long"),
        (
            "%e = tensor.empty() : tensor<f32> "
            "%r = scf.forall (%i) in (2) shared_outs(%a = %e) -> tensor<f32> {}",
            "with results",
        ),
        ("func.call @k(%x, %y) : (index, index) -> ()", "nests calls more than"),
        ("%z = arith.muli %x, %c2 : index", "uses a pointer as a number"),
        ("%n = arith.constant 1 : i7", "cannot simulate elements of type i7"),
        (
            view("%far", "%c8", "4000000x4xf32", "memory_space<ct_local>")
            + load("%v", "%far", "4000000x4xf32"),
            "outside its buffer LX",
        ),
    ],
)
def test_kernels_that_cannot_run(body, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.load_kernel(function(body, T, T)).run(x=X, y=X)


def test_checking_finds_a_read_of_fresh_lx():
    body = (
        view("%lx", "%c8", T, "memory_space<ct_local>")
        + load("%a", "%lx", T)
        + store("%a", "%Y", T)
    )
    with pytest.raises(ktir.CheckError, match=r"reads LX \[0x20, 0x40\), which nothing wrote"):
        ktir.load_kernel(function(body, T, T)).check(x=X, y=X)


def test_sample_kernels():
    paths = sorted(reference_path("ktir", "kernels").glob("*.mlir"))
    assert paths
    for path in paths:
        kernel, vectors = ktir.load_kernel(path), np.load(path.with_suffix(".npz"))
        for run in (kernel.run, kernel.check):
            results = run(**{name: vectors[f"in_{name}"] for name in kernel.arguments})
            for key in (key for key in vectors if key.startswith("out_")):
                np.testing.assert_allclose(results[key[4:]], vectors[key], rtol=2e-3, atol=1e-5)


@pytest.fixture
def examples():
    try:
        return peer_kernels.examples_folder()
    except ImportError as error:
        pytest.skip(str(error))


# ktir-cpu needs seconds for each of these, so benchmarks/upstream_kernels.py compares them.
SLOW = ("_fwd", "paged", "rmsnorm")
QUICK = {
    name: x for name, x in peer_kernels.ARGUMENTS.items() if not any(part in name for part in SLOW)
}
SQUARE, INDICES = (64, 64), peer_kernels.Indices((64, 64), 64)
QUICK |= {
    "rfc/indirect-access-copy.mlir": (INDICES, INDICES, SQUARE, SQUARE),
    "rfc/indirect-scatter.mlir": (INDICES, INDICES, SQUARE, SQUARE),
}


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_examples_agree_with_ktir_cpu(examples, name):
    text = peer_kernels.with_addresses_as_arguments((examples / name).read_text())
    kernel = ktir.load_kernel(text)
    arguments = peer_kernels.arguments_for(kernel, QUICK[name])
    expected = peer_kernels.load_peer(text, kernel.name)(**arguments)
    assert peer_kernels.worst_error(kernel.check(**arguments), expected) < 4e-3


def test_examples_with_constant_addresses_run(examples):
    kernels = [ktir.load_kernel(path) for path in examples.glob("*/*.*")]
    results = [kernel.run() for kernel in kernels if not kernel.arguments]
    assert results
    assert not any(results)
