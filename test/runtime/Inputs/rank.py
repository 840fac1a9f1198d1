"""One of the ranks that test_cards.py starts: rank.py FOLDER [dying]."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ktir

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
x, model = torch.load(folder / "case.pt", weights_only=False)
program = ktir.load(folder / f"saved{rank}")
results = {"loaded": program(x)}
if "dying" in sys.argv:
    os._exit(9) if rank else program(x)
results["compiled"] = ktir.compile(model, cards=2, tp_plan={"0": "colwise", "2": "rowwise"})(x)
dist.init_process_group("gloo")
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
with torch.no_grad(), ktir.profile() as profile:
    results["dtensor"] = torch.compile(model, backend="ktir", options={"strict": True})(x) + 0
assert profile.to_dict()["collective_us"] > 0
torch.save(results, folder / f"rank{rank}.pt")
dist.destroy_process_group()
