"""A process has room for one device, and keeps it, so each script runs in a new one."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

SCRIPTS = Path(__file__).parent / "Inputs"
PROFILED = """
import runpy, sys, torch, ktir, ktir.spyre
torch.manual_seed(0)
with ktir.profile() as profile:
    runpy.run_path(sys.argv[1])
print(sum(program.report().to_dict()["macs"] for program in profile.programs))
"""
TWO_RANKS = (
    "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)
IMPORTED = "import runpy, sys, ktir.spyre; runpy.run_path(sys.argv[1])"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder", "decoder", "training"])
def test_scripts_match_the_cpu(name):
    done = python("-c", PROFILED, SCRIPTS / f"{name}.py")
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 1000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensors", "habits", "repeats"])
def test_scripts_under_the_launcher(name):
    done = python("-m", "ktir.spyre", SCRIPTS / f"{name}.py")
    assert done.returncode == 0, done.stderr
    assert not hasattr(torch, "spyre")


@pytest.mark.slow
def test_the_device_leaves_its_neighbours_alone():
    done = python(SCRIPTS / "neighbours.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_trainer_fine_tunes_as_on_the_cpu():
    script = SCRIPTS / "fine_tuning.py"
    runs = python(script), python("-c", PROFILED, script), python("-c", IMPORTED, script, "--cpu")
    assert not any(done.returncode for done in runs), [done.stderr for done in runs]
    lines = (line for done in runs for line in done.stdout.splitlines() if '"device"' in line)
    plain, ours, kept_off = map(json.loads, lines)
    assert kept_off == plain
    assert (plain["device"], ours["device"]) == ("cpu", "spyre")
    assert plain["first"][-1] < plain["first"][2] - 0.1
    assert ours["first"] == pytest.approx(plain["first"], rel=1e-4)
    assert ours["resumed"] == pytest.approx(plain["first"], rel=1e-4)
    assert int(runs[1].stdout.split()[-1]) > 100_000


@pytest.mark.slow
def test_trainer_on_two_ranks(tmp_path, monkeypatch):
    def logged(*command):
        monkeypatch.setenv("SHARED_FOLDER", str(tmp_path / str(len(command))))
        done = python("-m", "torch.distributed.run", *TWO_RANKS.split(), *command)
        assert done.returncode == 0, done.stderr
        return json.loads(re.findall(r'{"device".*?}', done.stdout)[0])

    script = SCRIPTS / "fine_tuning.py"
    plain, ours = logged(script, "--cpu"), logged("-m", "ktir.spyre", script)
    assert (plain["device"], ours["device"]) == ("cpu", "spyre")
    assert ours["first"] == pytest.approx(plain["first"], rel=1e-4)
    assert ours["resumed"] == pytest.approx(plain["first"], rel=1e-4)


@pytest.mark.slow
def test_collectives_take_device_tensors(tmp_path):
    def rank(n):
        return python("-m", "ktir.spyre", SCRIPTS / "ranks.py", str(n), tmp_path / "store")

    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(rank, range(2)))
    assert not any(done.returncode for done in runs), [done.stderr for done in runs]


@pytest.mark.slow
def test_what_scripts_for_the_card_call(monkeypatch):
    monkeypatch.chdir(SCRIPTS)
    monkeypatch.setenv("LOCAL_RANK", "1")
    done = python("-m", "ktir.spyre", "-m", "for_the_card")
    assert done.returncode == 0, done.stderr
    assert "no module named no.such" in python("-m", "ktir.spyre", "-m", "no.such").stderr


@pytest.mark.slow
def test_a_slot_that_is_taken():
    taking = "import torch; torch.utils.rename_privateuse1_backend('spyre'); import ktir.spyre"
    assert "IBM's torch_spyre has taken it" in python("-c", taking).stderr
