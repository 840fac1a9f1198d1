"""Stores exports that break the runtime's rules. Run it with the Python of commit 3a6ed2a:

    python - 3a6ed2a.tar.xz < store.py

Read from standard input, and with no layer from torch.nn, it leaves no path in the locations.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import ktir

torch.manual_seed(3)


class Linear(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(-1, 2, (outputs, inputs)) / 8)
        self.bias = torch.nn.Parameter(torch.randint(-1, 2, (outputs,)) / 8)

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Divided(torch.nn.Module):
    """Its sum is ragged, and feeds a product that needs zeros in the padding."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = Linear(32, 192), Linear(192, 40), Linear(40, 8)

    def forward(self, x):
        y = self.down(self.up(x).relu())
        return self.head(y) + y.sum(-1, keepdim=True)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


PLAN = {"up": "colwise", "down": "rowwise"}
MODELS = {
    "fp8": (Linear(128, 128).half(), torch.randn(2, 128).half(), {"quantize": "fp8"}),
    "causal": (attention, torch.randn(1, 1, 4, 64).half(), {}),
    "sum": (Divided(), torch.randn(3, 32), {"cards": 3, "tp_plan": PLAN}),
}

with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "w:xz") as archive:
    for name, (model, x, options) in MODELS.items():
        program, folder = ktir.compile(model, (x,), cores=2, **options), Path(root, name)
        program.save(folder / "saved")
        program.export_superdsc(folder / "export")
        (y,) = ktir.superdsc.run(folder / "export", x)
        np.savez(folder / "results.npz", x=x.numpy(), y=y)
        archive.add(folder, name)
