"""Stores programs as a user would, for later versions to open. Run it with a release's Python:

    python - 0.1.0.tar.xz < store.py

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

STAGES = ("torch", "graph", "sticks", "spmd", "scratchpad", "loops")
torch.manual_seed(3)


class Decoder(torch.nn.Module):
    """A gather, a scatter into a cache, and a host function for the positions."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(19, 72).half())
        self.up = torch.nn.Parameter(torch.randn(40, 72).half() / 16)
        self.register_buffer("cache", torch.zeros(16, 40).half())

    def forward(self, ids, start):
        h = F.gelu(F.linear(F.layer_norm(F.embedding(ids, self.table), (72,)), self.up))
        self.cache.index_copy_(0, start + torch.arange(len(ids)), h)
        return (h @ self.cache.T / 8).softmax(-1)


class Convolution(torch.nn.Module):
    """Windows, and a matmul to quantize."""

    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Parameter(torch.randn(8, 3, 3, 3).half() / 4)
        self.head = torch.nn.Parameter(torch.randn(8, 128).half() / 8)

    def forward(self, x):
        h = F.max_pool2d(F.conv2d(x, self.filters, padding=1).relu(), 2)
        return F.linear(h.flatten(1), self.head)


MODELS = {
    "gather": (Decoder(), (torch.randint(19, (5,)), torch.tensor(3)), {"cores": 4}),
    "convolution": (
        Convolution(),
        (torch.randn(2, 3, 8, 8).half(),),
        {"cores": 3, "quantize": "int8"},
    ),
    "ragged_norm": (
        lambda x: F.rms_norm(x, (100,)),
        (torch.randn(7, 100),),
        {"cores": 4, "planner": "baseline", "numerics": "dl16"},
    ),
    "time_loop": (
        lambda x: x.softmax(-1),
        (torch.randint(-2, 3, (4, 200)).half().repeat(64, 1),),
        {"cores": 2, "target": ktir.Target(lx_bytes=16384)},
    ),
}


def store(folder, model, args, options):
    program = ktir.compile(model, args, **options)
    program.save(folder / "saved")
    for schema in ("lean", "classic"):
        program.export_superdsc(folder / schema, schema)
    for stage in STAGES:
        (folder / f"{stage}.mlir").write_text(program.ir(stage))
    arrays = [arg.numpy() for arg in args]
    np.savez(folder / "inputs.npz", *arrays)
    (exported,) = ktir.superdsc.run(folder / "lean", *arrays)
    np.savez(folder / "results.npz", simulated=program(*arrays), exported=exported)


with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "w:xz") as archive:
    for name, job in MODELS.items():
        store(Path(root, name), *job)
        archive.add(Path(root, name), name)
