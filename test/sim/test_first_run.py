"""What a first run does ahead of time: tracing, compiling in batches, and committing memory."""

import mmap
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import ktir
from helpers.kernel_text import function, load, store
from helpers.simulated import simulate
from ktir.sim.memory import zeroed
from ktir.sim.native import jit, pages

pytestmark = pytest.mark.skipif(not jit.is_on(), reason="needs compiled code")

ANSWER = """llvm.func internal @kernel(%out: !llvm.ptr) {{
  %number = arith.constant {} : i64
  llvm.store %number, %out : i64, !llvm.ptr
  llvm.return
}}"""


@pytest.fixture
def batches(monkeypatch):
    """The number of kernels in each batch that is compiled."""
    sizes, compile = [], jit._compile
    monkeypatch.setattr(jit, "_waiting", [])
    monkeypatch.setattr(jit, "_compile", lambda texts: sizes.append(len(texts)) or compile(texts))
    return sizes


def answer(kernel):
    out = np.zeros(1, np.int64)
    kernel.routine(out.ctypes.data, None)
    return out[0]


def test_waiting_kernels_are_compiled_together_and_keep_their_own_code(batches):
    kernels = [jit.Kernel(ANSWER.format(n), pointers=1) for n in range(12)]
    assert [answer(kernel) for kernel in reversed(kernels)] == [*reversed(range(12))]
    assert batches == [12]


def test_a_kernel_outlives_an_interrupted_batch(monkeypatch):
    def interrupt(texts):
        raise KeyboardInterrupt

    kernels = [jit.Kernel(ANSWER.format(n), pointers=1) for n in (1, 2)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jit, "_compile", interrupt)
        kernels[0].compile()
    assert [answer(kernel) for kernel in kernels] == [1, 2]


def test_a_function_that_branches_on_data_waits_for_its_upload():
    host = "!torch.vtensor<[32],si32>"
    dci = """dci = [{sizes = [32], host_strides = [1], device_strides = [1],
                     host_offset = 0, device_offset = 0}]"""
    body = f"""{load("%in", "%X", "32xi32")}
        %first = tensor.extract %in[%c0] : tensor<32xi32>
        %zero = arith.constant 0 : i32
        %is_zero = arith.cmpi eq, %first, %zero : i32
        %twice = arith.addi %in, %in : tensor<32xi32>
        {store("%twice", "%Y", "32xi32")}
        scf.if %is_zero {{ {store("%in", "%Y", "32xi32")} }}"""
    text = f"""module attributes {{ktir.stage = "loops"}} {{
      func.func @main(%x: {host}) -> {host} {{
        %p = "ktir.buffer"() {{space = "ddr", format = "i32", size = 128, address = 0}}
          : () -> index
        %q = "ktir.buffer"() {{space = "ddr", format = "i32", size = 128, address = 128}}
          : () -> index
        "ktir.copy_in"(%x, %p) {{{dci}}} : ({host}, index) -> ()
        "ktir.launch"(%p, %q) {{callee = @k, kernel = 0}} : (index, index) -> ()
        %out = "ktir.copy_out"(%q) {{{dci}}} : (index) -> {host}
        return %out : {host}
      }}
      {function(body, "32xi32", "32xi32")}
    }}"""
    x = np.arange(32, dtype=np.int32)
    np.testing.assert_array_equal(simulate(text, x), [x])
    np.testing.assert_array_equal(simulate(text, x + 1), [2 * x + 2])


@pytest.fixture
def spare_thread(monkeypatch):
    if pages.THREADS == 1:
        pytest.skip("needs a second core")
    monkeypatch.setattr(pages, "WORTH_A_THREAD", 1)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_pages_are_committed_while_the_block_runs(spare_thread):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    arrays = [zeroed(1 << 25).bytes for _ in range(2)]
    goal, deadline = resident() + (3 << 24), time.monotonic() + 30
    with pages.committing(arrays):
        while resident() < goal:
            assert time.monotonic() < deadline
            time.sleep(0.001)


def test_committing_changes_no_byte_that_is_written_meanwhile(spare_thread):
    array = zeroed(1 << 22).bytes
    with pages.committing([array] * 2000):
        for _ in range(200):
            array[:: mmap.PAGESIZE] += 1
    rows = array.reshape(-1, mmap.PAGESIZE)
    assert (rows[:, 0] == 200).all() and not rows[:, 1:].any()


def test_only_the_first_run_commits_the_weights(spare_thread, monkeypatch):
    committed = []

    def committing(arrays):
        committed.append(sum(map(len, arrays)))
        return pages.committing(arrays)

    monkeypatch.setattr("ktir.sim.simulator.committing", committing)
    model, x = torch.nn.Linear(128, 64, bias=False).half(), torch.randn(4, 128).half()
    program = ktir.compile(model, (x,))
    for _ in range(2):
        torch.testing.assert_close(program(x), model(x), atol=2e-2, rtol=2e-2)
    assert committed == [model.weight.nbytes, 0]
