"""A runtime for the driver on IBM's tools. It has never been run with them, or on a card.

Each call follows Torch-Spyre's sources: `execution/async_compile.py` at 03195f5 for `dbo-opt`, and
for the rest `_C.pyi`, `execution/kernel_runner.py` and `csrc/` at 9a6b71e4.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import torch

from ktir.errors import Error
from ktir.frontend.distributed import Ranks, rank_among
from ktir.machine.formats import Array
from ktir.superdsc.driver.runtime import Connection


class TorchSpyre:
    """An allocation is a flat int32 tensor, whose sticks lie in order and are copied unchanged."""

    poisons = False

    def __init__(self) -> None:
        if "ktir.spyre" in sys.modules:
            raise Error("the runtime torch-spyre needs a process that has not imported ktir.spyre")
        needs = {
            "the package torch_spyre is not installed": find_spec("torch_spyre"),
            "dbo-opt is not on the PATH": shutil.which("dbo-opt"),
        }
        if missing := [fault for fault, found in needs.items() if not found]:
            raise Error(f"the runtime torch-spyre needs IBM's tools, but {' and '.join(missing)}")
        # Under any other value, `prepare_kernel` does not pass the tensors' addresses as arguments.
        if os.environ.setdefault("BUNDLE_SYMBOLIC_ARGS", "1") != "1":
            raise Error("the runtime torch-spyre needs BUNDLE_SYMBOLIC_ARGS to be 1, or unset")
        try:
            self._bindings = import_module("torch_spyre._C")
            self.allocate(128)  # the first tensor starts the runtime, which `prepare_kernel` needs
        except (ImportError, RuntimeError) as error:
            raise Error(f"Torch-Spyre cannot open a card: {error}") from error
        self._workspace = TemporaryDirectory(prefix="ktir-")

    def compile(self, bundle: Path, rolled: bool) -> object:
        # The compiler writes beside its input, so it gets a copy and the export stays as it is.
        folder = mkdtemp(dir=self._workspace.name)
        shutil.copytree(bundle, folder, dirs_exist_ok=True)
        os.chmod(folder, 0o700)
        device = os.environ.get("KTIR_DEVICE_MLIR")
        command = ["dbo-opt", *([f"--device={device}"] if device else [])]
        command += [f"--enable-loop-unroll={int(not rolled)}", f"--export-dir={folder}"]
        command += ["-kEmitSpyreCode", f"{folder}/bundle.mlir"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        code = Path(folder, "spyreCodeDir")
        if done.returncode or not (code / "spyrecode.json").exists():  # it can fail with status 0
            raise Error(f"dbo-opt made no code of {bundle} ({done.returncode}): {done.stderr}")
        return self._bindings.prepare_kernel(str(code))

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size // 4, dtype=torch.int32, device="spyre")

    def upload(self, allocation: torch.Tensor, data: Array) -> None:
        allocation.copy_(torch.from_numpy(data.view(np.int32)))

    def launch(self, kernel: object, allocations: Sequence[torch.Tensor]) -> None:
        self._bindings.launch_jobplan(kernel, list(allocations))

    def download(self, allocation: torch.Tensor) -> Array:
        return allocation.cpu().numpy().view(np.uint8)  # a copy waits for the card's stream


def connect_torch_spyre(cards: int) -> Connection:
    """Torch-Spyre gives a process one card, so several cards are the ranks of a `torchrun`."""
    runtime = TorchSpyre()
    if cards == 1:
        return Connection({0: runtime})
    if (rank := rank_among(cards)) is None:
        raise Error(f"this export is for {cards} cards; use torchrun --nproc-per-node {cards}")
    return Connection({rank: runtime}, Ranks(cards, rank).gather)
