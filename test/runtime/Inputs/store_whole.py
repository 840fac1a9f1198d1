"""Stores shards, traces and optimiser state for later versions to open. Use a release's Python:

python - 3a6ed2a.tar.xz < store_whole.py

Read from standard input, and with no `forward` from torch.nn, it leaves no path in the locations.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ktir


class Linear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = Linear(16, 128), Linear(128, 8)

    def forward(self, input):
        return self.down(self.up(input).relu())


torch.manual_seed(3)
mlp = Mlp().half()
x = torch.randn(5, 16).half()
OPTIONS = {
    "shards": {"cards": 2, "tp_plan": {"up": "colwise", "down": "rowwise"}},
    "traces": {"dynamic_shapes": {"input": {0: torch.export.Dim("rows", max=64)}}},
}

with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "w:xz") as archive:
    for name, options in OPTIONS.items():
        ktir.compile(mlp, x, **options).save(Path(root, name))
    np.savez(Path(root, "call.npz"), x=x.numpy(), y=mlp(x).detach().numpy())
    model = nn.Linear(16, 8).half()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    step = ktir.compile_training(model, optimizer, lambda y: y.float().square().mean())
    step(x)
    torch.save([model.state_dict(), optimizer.state_dict()], Path(root, "checkpoint.pt"))
    step(x)
    torch.save(optimizer.state_dict(), Path(root, "next.pt"))
    for path in sorted(Path(root).iterdir()):
        archive.add(path, path.name)
