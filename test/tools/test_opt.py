from pathlib import Path

import pytest

from ktir.tools import opt, translate

PLUGIN = f"--load-pass-plugin={Path(__file__).parent / 'Inputs/passes.py'}"
EMPTY = "module {}"
UNDECLARED = "func.func @f() { return %x : i32 }"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "cannot read in.mlir"),
        ("}", [], "in.mlir:1:1: error:"),
        ("module {" * 20_000, [], "nest more than"),
        (EMPTY, ["--no-such-pass"], "cannot add 'no-such-pass'"),
        (EMPTY, ["--canonicalize=bogus=1"], "cannot add 'canonicalize{bogus=1}'"),
        (EMPTY, ["--pass-pipeline=builtin.module(cse"], "unbalanced"),
        (EMPTY, ["--pass-pipeline=" + "a(" * 9999 + ")" * 9999], "nest too deeply"),
        (EMPTY, [PLUGIN, "--test-mark=size=1"], "its options are count, label-text, loud"),
        (EMPTY, [PLUGIN, "--test-mark=count=x"], "expects count to be int, not 'x'"),
        (EMPTY, ["--load-pass-plugin=missing.py"], "cannot read missing.py"),
        (EMPTY, ["--ktir-lower-to-loops"], "runs on stage scratchpad, but the module is at torch"),
        (EMPTY, ["--compile-to=loops"], "needs a function @main"),
        (UNDECLARED, ["--verify-diagnostics"], "unexpected error: use of undeclared"),
        (EMPTY + "// expected-error {{no}}", ["--verify-diagnostics"], '"no" was not produced'),
        (
            f"// expected-error {{{{undeclared}}}}\n{UNDECLARED}",
            ["--verify-diagnostics"],
            "not prod",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_failure_has_status_1_and_keeps_the_output(
    text, flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("out.mlir").write_text("earlier")
    if text is not None:
        Path("in.mlir").write_text(text)
    assert opt.main(["in.mlir", "-o", "out.mlir", *flags]) == 1
    errors = capsys.readouterr().err
    assert message in errors and "Traceback" not in errors
    assert Path("out.mlir").read_text() == "earlier"


def test_passes_are_listed_with_their_options(capsys):
    assert opt.main([PLUGIN, "--list-passes"]) == 0
    listing = capsys.readouterr().out
    assert listing.startswith("--ktir-shard") and "label-text=none" in listing


@pytest.mark.parametrize(
    ("tool", "flags"),
    [
        (opt, ["--cse", "--pass-pipeline=cse"]),
        (translate, ["in.mlir"]),
        (translate, ["in.mlir", "--to-superdsc"]),
        (translate, ["--verify-superdsc"]),
    ],
)
def test_wrong_usage_has_status_2(tool, flags):
    with pytest.raises(SystemExit, match="2"):
        tool.main(flags)
