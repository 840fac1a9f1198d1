"""What is uploaded when, and what is copied back."""

import gc
import weakref

import numpy as np
import pytest
import torch

import ktir
from helpers.kernel_text import function, load
from helpers.simulated import edited, simulator_of
from ktir.support.host import ArrayTensor

HOST = "!torch.vtensor<[4,64],f16>"
DCI = """dci = [{sizes = [4, 64], host_strides = [64, 1], device_strides = [64, 1],
                 host_offset = 0, device_offset = 0}]"""
BUFFER = """"ktir.buffer"() {space = "ddr", format = "f16", size = 512, address = 0, resident}
              : () -> index"""
BOX = "affine_set<(d0) : (d0 >= 0, 255 - d0 >= 0)>"
DOUBLE = f"""
func.func @double(%p: index) attributes {{grid = [1]}} {{
  %c0 = arith.constant 0 : index
  %m = ktdp.construct_memory_view %p, sizes: [256], strides: [1]
    {{coordinate_set = {BOX}, memory_space = #ktdp.memory_space<global>}} : memref<256xf16>
  %t = ktdp.construct_access_tile %m[%c0]
    {{access_tile_set = {BOX}, access_tile_order = affine_map<(d0) -> (d0)>}}
    : memref<256xf16> -> !ktdp.access_tile<256xindex>
  %x = ktdp.load %t : !ktdp.access_tile<256xindex> -> tensor<256xf16>
  %y = arith.addf %x, %x : tensor<256xf16>
  ktdp.store %y, %t : tensor<256xf16>, !ktdp.access_tile<256xindex>
  return
}}"""
LAUNCH = '"ktir.launch"(%p) {callee = @double, kernel = 0} : (index) -> ()'

WEIGHT = f"""module attributes {{ktir.stage = "loops"}} {{
func.func @main(%w: {HOST}) -> {HOST} {{
  %loaded = func.call @negate(%w) : ({HOST}) -> {HOST}
  %p = {BUFFER}
  "ktir.copy_in"(%loaded, %p) {{{DCI}}} : ({HOST}, index) -> ()
  %out = "ktir.copy_out"(%p) {{{DCI}}} : (index) -> {HOST}
  return %out : {HOST}
}}
func.func private @negate({HOST}) -> {HOST} attributes {{ktir.kind = "load"}}
{DOUBLE}
}}"""

ROWS = "!torch.vtensor<[2],si64>"
STATE = f"""module attributes {{ktir.stage = "loops"}} {{
func.func @main(%state: {HOST}, %rows: {ROWS}) {{
  %p = {BUFFER}
  "ktir.copy_in"(%state, %p) {{{DCI}}} : ({HOST}, index) -> ()
  {LAUNCH}
  "ktir.copy_back"(%p, %state, %rows) {{{DCI}, dim = 0}} : (index, {HOST}, {ROWS}) -> ()
  return
}}
{DOUBLE}
}}"""


def ones(private=True):
    return ArrayTensor(np.ones((4, 64), np.float16), private)


def rows(*numbers):
    return ArrayTensor(np.array(numbers))


class Negate:
    def __init__(self):
        self.results = []

    def __call__(self, name, arrays):
        self.results.append(weakref.ref(result := -arrays[0]))
        return [result]


def test_a_load_runs_again_only_when_its_argument_changes():
    negate, weight = Negate(), ones()
    simulator = simulator_of(WEIGHT, negate)
    for check in (False, True, False):
        assert (simulator.run([weight], check)[0] == -1).all()
    gc.collect()
    assert [result() for result in negate.results] == [None]
    weight.write(..., 3)
    assert (simulator.run([weight])[0] == -3).all()
    assert (simulator.run([ones()])[0] == -1).all()


def test_an_argument_without_a_version_is_always_uploaded():
    simulator, weight = simulator_of(WEIGHT, Negate()), ones(private=False)
    simulator.run([weight])
    weight.values[:] = 3
    assert (simulator.run([weight])[0] == -3).all()


def test_a_resident_buffer_that_a_kernel_spoils_is_uploaded_again():
    simulator, weight = (
        simulator_of(edited(WEIGHT, "%out =", f"{LAUNCH}\n%out ="), Negate()),
        ones(),
    )
    assert [simulator.run([weight])[0][0, 0] for _ in range(2)] == [-2, -2]


def test_copy_back_writes_its_rows_and_causes_no_upload():
    simulator, state = simulator_of(STATE), ones()
    simulator.run([state, rows(3, 1)])
    assert (state.values[:, 0].tolist(), state.writes) == ([1, 2, 1, 2], 1)
    # The kernel doubled every row, and an upload would have undone that for row 0.
    simulator.run([state, rows(0, 1)], check=True)
    assert state.values[:, 63].tolist() == [4, 4, 1, 2]


def test_two_programs_share_a_state():
    first, second, state = simulator_of(STATE), simulator_of(STATE), ones()
    for simulator in (first, second, first):
        simulator.run([state, rows(0, 2)])
    assert state.values[:, 0].tolist() == [8, 1, 8, 1]


def test_copy_back_of_a_range():
    text = edited(STATE, r", %rows\) \{", ") {range = [8, 10], ")
    text = edited(text, r"dim = 0\} : .*", f"dim = 1}} : (index, {HOST}) -> ()")
    state = ones()
    simulator_of(text).run([state, rows(0, 0)])
    assert np.flatnonzero(state.values[2] == 2).tolist() == [8, 9]


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_out_of_range_changes_nothing(row):
    simulator, state = simulator_of(STATE), ones()
    with pytest.raises(ktir.Error, match=f"index {row} is out of range for a dim of size 4"):
        simulator.run([state, rows(0, row)])
    simulator.run([state, rows(0, 1)])
    assert state.values[:, 0].tolist() == [2, 2, 1, 1]


def test_an_upload_of_indices_is_held_to_its_limit():
    table = torch.nn.Embedding(10, 64).half()
    program = ktir.compile(table, (torch.tensor([1, 2]),))
    with pytest.raises(ktir.Error, match="index 4294967297 is out of range for a dim of size 10"):
        program(torch.tensor([1, 2**32 + 1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "takes 1 arguments, but got 0"),
        ([ArrayTensor(np.ones((4, 63), np.float16))], r"must be float16\[4, 64\], but is .*63"),
        ([ArrayTensor(np.ones((4, 64)))], "but is float64"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ktir.Error, match=message):
        simulator_of(WEIGHT, Negate()).run(arguments)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ('"loops"', '"spmd"', "this module is at spmd"),
        ("callee = @double", "callee = @absent", "@absent, which has no body"),
        (r'launch"\(%p\)(.*)\(index\)', r'launch"()\1()', "a pointer into a buffer for each"),
        ("address = 0", f"address = {1 << 60}", "over its capacity"),
        ("size = 512", "size = 384", "'ktir.copy_in' accesses .* outside its buffer"),
        ('"ddr"', '"lx"', "only LPDDR5 can be reached"),
        ("<global>", "<ct_local>", "as ct_local memory"),
        ("memory_view %p", "memory_view %c0", "comes from no pointer"),
    ],
)
def test_broken_programs_are_refused(pattern, replacement, message):
    with pytest.raises(ktir.Error, match=message):
        simulator_of(edited(STATE, pattern, replacement)).run([ones(), rows(0, 1)])


def test_a_pointer_before_its_buffer_is_checked_at_every_access():
    """The first load is inside the buffer, and only the second is not."""
    body = load("%a", "%X", "512xf16", "64xf16", at="128") + load("%b", "%X", "512xf16", "64xf16")
    launch = """%q = affine.apply affine_map<()[p] -> (p - 64)>()[%p]
        "ktir.launch"(%q, %p) {callee = @k, kernel = 0} : (index, index) -> ()"""
    text = STATE.replace(LAUNCH, launch).replace(DOUBLE, function(body, "512xf16", "512xf16"))
    with pytest.raises(ktir.Error, match=r"accesses LPDDR5 \[-0x80, 0x0\), outside its buffer"):
        simulator_of(text).run([ones(), rows(0, 1)])
