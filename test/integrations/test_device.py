"""A process has room for one device, and keeps it, so each script runs in a new one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPTS = Path(__file__).parent / "Inputs/device"
PROFILED = """
import runpy, sys, torch, ktir, ktir.spyre
torch.manual_seed(0)
with ktir.profile() as profile:
    runpy.run_path(sys.argv[1])
print(sum(program.report().to_dict()["macs"] for program in profile.programs))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("name", ["encoder", "decoder", "training"])
def test_scripts_match_the_cpu(name):
    done = python("-c", PROFILED, SCRIPTS / f"{name}.py")
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 1000


@pytest.mark.parametrize("name", ["tensors", "habits"])
def test_scripts_under_the_launcher(name):
    done = python("-m", "ktir.spyre", SCRIPTS / f"{name}.py")
    assert done.returncode == 0, done.stderr
    assert not hasattr(torch, "spyre")


def test_a_slot_that_is_taken():
    taking = "import torch; torch.utils.rename_privateuse1_backend('spyre'); import ktir.spyre"
    assert "IBM's torch_spyre has taken it" in python("-c", taking).stderr
