"""Evaluating bundle.mlir."""

import re

import numpy as np
import pytest

import ktir
from helpers.superdsc import Tensor, describe, dsc_of, save
from ktir.superdsc import Device, verify
from ktir.superdsc.interpreter.bundle import read_bundle

LOOP = """
#row = affine_map<(d0)[s0] -> (s0 + 128 * d0)>
module {
  func.func @sdsc_bundle(%x_arg: !sdscbundle.input_arg<index>, %y: index,
                         %n_arg: !sdscbundle.input_arg<index, granularity=1, max_value=4>) {
    %x = sdscbundle.input_arg_extract value from %x_arg : !sdscbundle.input_arg<index> -> index
    %n = sdscbundle.input_arg_extract value from %n_arg
        : !sdscbundle.input_arg<index, granularity=1, max_value=4> -> index
    %one = sdscbundle.input_arg_extract granularity from %n_arg
        : !sdscbundle.input_arg<index, granularity=1, max_value=4> -> index
    %scratch = sdscbundle.device_mem_allocate 128 bytes : index
    %zero = arith.constant 0 : index
    scf.for %i = %zero to %n step %one {  // reverses the rows
      %from = affine.apply #row(%i)[%x]
      %offset = affine.apply affine_map<(i) -> ((-i + 3) * 128)>(%i)
      %to = arith.addi %y, %offset : index
      sdscbundle.sdsc_execute (%from, %scratch) {sdsc_filename="neg.json", symbol_ids=[-1, -2]}
      sdscbundle.sdsc_execute (%scratch, %to) {sdsc_filename="abs.json", "symbol_ids"=[-2, -3]}
    }
    return
  }
}
"""


@pytest.fixture
def bundle(tmp_path):
    folder = tmp_path / "bundle"
    folder.mkdir()
    for name, first in (("neg", -1), ("abs", -2)):
        row = Tensor("out", "out", node={"isStartAddrSymbolic_": 1})
        document = describe(name, {"out": 64}, row, row)
        for n, node in enumerate(dsc_of(document)["scheduleTree_"]):
            node["startAddressCoreCorelet_"]["data_"] = {"[0, 0, 0]": str(first - n)}
        save(document, folder / f"{name}.json")
    (folder / "bundle.mlir").write_text(LOOP)
    return folder


def test_a_loop_moves_symbolic_addresses(bundle):
    x = np.arange(256).reshape(4, 64) - 100
    device = Device()
    device.write(1024, x)
    device.run(bundle, 1024, 4096, 3)
    y = device.read(4096, (4, 64))
    assert np.array_equal(y[:0:-1], abs(x[:3]))
    assert np.isnan(y[0]).all()
    assert [file.name for file in verify(bundle)] == ["neg.json", "abs.json"]


@pytest.mark.parametrize(
    ("expression", "value"),
    [("d0 floordiv 4", -2), ("d0 ceildiv 4", -1), ("d0 mod 4", 1), ("1 - d0 * 2 mod 4 * 3", -5)],
)
def test_affine_expressions(expression, value, tmp_path):
    (path := tmp_path / "bundle.mlir").write_text(
        f"""func.func @f(%a: index) {{
          %b = affine.apply affine_map<(d0) -> ({expression})>(%a)
          sdscbundle.sdsc_execute (%b) {{sdsc_filename="f.json", symbol_ids=[-1]}}
          func.return
        }}"""
    )
    assert [call.symbols for call in read_bundle(path).calls([-7])] == [{-1: value}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("neg.json", "gone.json", "line 17: sdsc_filename: 'gone.json' does not exist"),
        ("neg.json", "../neg.json", "line 17: sdsc_filename: '../neg.json' leaves its folder"),
        ("neg.json", "\0", "line 17: sdsc_filename: must be a file name"),
        ('sdsc_filename="neg.json", ', "", ":17: sdsc_filename: is missing"),
        ("[-1, -2]", "[-1]", ":17: symbol_ids: must be 2 distinct negative ids"),
        ("[-1, -2]", "[-2, -1]", ":18: symbol_ids: -2 already has another value"),
        ("[-1, -2]", "[-4, -2]", "neg.json: scheduleTree_[0].startAddressCoreCorelet_: symbol -1"),
        ("arith.addi", "arith.xori", ":16: expected an op that may compute an address here"),
        ("scf.for", "scf.if", ":13: expected an op that a bundle may hold"),
        ("%y, %offset", "%z, %offset", ":16: %z is not defined"),
        ("%zero =", "%x =", ":12: %x is defined twice"),
        ("step %one", "step %zero", ":13: scf.for needs a positive step"),
        ("max_value=4>)", "max_value=4000000000>)", ":13: scf.for runs more than"),
        ("128 * d0", "128 * d1", ":2: '(s0 + 128 * d1)' is not one affine expression"),
        ("128 * d0", "d0 mod 0", ":14: cannot compute %from"),
        ("128 * d0", "100 * d0", "core 0 starts at 100, which is not a multiple of 128"),
        ("128 * d0", f"{2**70} * d0", ":14: %from is too large"),
        ("128 * d0", "(" * 500 + "d0" + ")" * 500, "is not one affine expression"),
        ("(%i)[%x]", "(%i)", ":14: the map takes 2 operands"),
        ("128 bytes", f"{2**35} bytes", ":11: allocates more than"),
        ("granularity from", "size from", "%n_arg is not a parameter that has a size"),
        ("  }\n}", "  }", "expected the end of the module"),
    ],
    ids=lambda text: text[:24].replace("\0", "nul"),
)
def test_a_fault_is_named_with_its_line(old, new, message, bundle):
    (bundle / "bundle.mlir").write_text(LOOP.replace(old, new))
    with pytest.raises(ktir.Error, match=re.escape(message)):
        verify(bundle)


def test_a_link_may_not_leave_the_folder(bundle):
    (bundle / "neg.json").symlink_to((bundle / "neg.json").rename(bundle.parent / "neg.json"))
    with pytest.raises(ktir.Error, match="leaves its folder"):
        verify(bundle)


def test_arguments_are_counted(bundle):
    with pytest.raises(ktir.Error, match="takes 3 arguments, but got 1"):
        Device().run(bundle, 0)


def test_every_truncation_is_refused(bundle):
    for length in range(0, len(LOOP) - 1, 3):
        (bundle / "bundle.mlir").write_text(LOOP[:length])
        with pytest.raises(ktir.Error, match=r"bundle\.mlir:\d+: "):
            verify(bundle)
