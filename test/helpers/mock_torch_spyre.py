"""Stands in for IBM's tools, with the signatures of Torch-Spyre's `_C.pyi` at 9a6b71e4.

It shows that we call them as their sources do, and says nothing of what they would answer.
"""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from ktir.integrations import torch_spyre as adapter
from ktir.superdsc import Device

DBO_OPT = r"""#!/bin/sh
unroll= folder= emits= input=
for word; do
  case $word in
    --enable-loop-unroll=[01]) unroll=${word#*=} ;;
    --export-dir=*) folder=${word#*=} ;;
    --device=?*) ;;
    -kEmitSpyreCode) emits=1 ;;
    -*) echo "unknown flag $word" >&2; exit 1 ;;
    *) input=$word ;;
  esac
done
[ "$unroll" ] && [ "$emits" ] && [ -f "$input" ] || exit 1
mkdir "$folder/spyreCodeDir"
echo "{\"input\": \"$input\", \"unroll\": $unroll}" > "$folder/spyreCodeDir/spyrecode.json"
"""


class SpyreTensor:
    """It keeps one address, and starts with random bytes as a card's memory would."""

    def __init__(self, card, count):
        self.card, self.count, self.address = card, count, card.free
        card.free += 4 * count + 128 * int(card.noise.integers(9))
        self.words()[...] = card.noise.integers(-(2**31), 2**31, count)

    def words(self):
        return self.card.device.hbm.view(self.address, np.dtype(np.int32), [self.count], [4], self)

    def copy_(self, source):
        assert (source.dtype, source.shape) == (torch.int32, (self.count,))
        self.words()[...] = source.numpy()

    def cpu(self):
        return torch.tensor(self.words())


class MockCard:
    def __init__(self):
        self.device, self.noise, self.free = Device(), np.random.default_rng(0), 2**34
        self.prepared, self.is_started = [], False

    def empty(self, count, *, dtype, device):
        assert (dtype, device, count % 32) == (torch.int32, "spyre", 0)
        self.is_started = True
        return SpyreTensor(self, count)

    def prepare_kernel(self, spyrecode_dir, stream=None, profiler_name=None):
        assert type(spyrecode_dir) is str and self.is_started
        assert os.environ["BUNDLE_SYMBOLIC_ARGS"] == "1"
        self.prepared.append(json.loads(Path(spyrecode_dir, "spyrecode.json").read_text()))
        return self.prepared[-1]

    def launch_jobplan(self, job_plan, args, symbolic_args=()):
        assert len({tensor.address for tensor in args}) == len(args)
        self.device.clear_lx()
        self.device.run(job_plan["input"], *(tensor.address for tensor in args))


def install(folder, monkeypatch, script=DBO_OPT):
    """Puts `dbo-opt` in a folder on the path, and gives the card behind `torch_spyre._C`."""
    card, tool = MockCard(), folder / "dbo-opt"
    tool.write_text(script)
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("BUNDLE_SYMBOLIC_ARGS", "1")
    for name in ("torch_spyre", "torch_spyre._C"):
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        monkeypatch.setitem(sys.modules, name, module)
    module.prepare_kernel, module.launch_jobplan = card.prepare_kernel, card.launch_jobplan
    patched = SimpleNamespace(empty=card.empty, int32=torch.int32, from_numpy=torch.from_numpy)
    monkeypatch.setattr(adapter, "torch", patched)
    return card
