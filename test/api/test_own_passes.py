import shlex
import tempfile
from pathlib import Path

import pytest
import torch

import ktir
from helpers.small_models import rows
from ktir.support.plugins import import_source
from ktir.tools import opt

ROOT = Path(__file__).parents[2]
example = import_source(str(ROOT / "examples/fuse_silu.py"))
faulty = import_source(str(ROOT / "test/tools/Inputs/passes.py"))


def swish(x):
    return x * x.sigmoid()


def opfuncs(program):
    return [op.opfunc for op in program.report().ops]


def test_the_example_fuses_and_keeps_the_answer():
    program = ktir.compile(swish, rows(), passes=[example.FuseSilu()])
    assert opfuncs(program) == ["silu"]
    torch.testing.assert_close(program.check(rows()), swish(rows().float()).half())


def test_the_example_leaves_other_products_alone():
    transposed = ktir.compile(lambda x: x.T * x.sigmoid(), rows(64), passes=[example.FuseSilu()])
    small = ktir.compile(swish, rows(), passes=[example.FuseSilu(min_rank=3)])
    assert "silu" not in opfuncs(transposed) + opfuncs(small)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (faulty.Refuse(), "is not welcome"),
        (faulty.Crash(), "test-crash crashed with KeyError"),
        (faulty.Corrupt(), "terminator"),
    ],
)
def test_a_failure_comes_with_a_command_that_reproduces_it(
    step, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ktir.Error, match=message) as failure:
        ktir.compile(swish, rows(), passes=[faulty.Mark(label_text="a, b"), step])
    command, *arguments = shlex.split(str(failure.value).rpartition("To reproduce: ")[2])
    assert (command, opt.main(arguments)) == ("ktir-opt", 1)
    assert message in capsys.readouterr().err


def test_a_pass_for_an_earlier_stage_is_refused():
    with pytest.raises(ktir.Error, match="must accept one of spmd"):
        ktir.compile(ktir.compile(swish, rows()).ir("spmd"), passes=[example.FuseSilu()])
