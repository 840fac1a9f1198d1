"""Collectives between two processes, each with a card."""

import sys

import torch
import torch.distributed as dist

rank, store = int(sys.argv[1]), sys.argv[2]
for n, backend in enumerate([None, "spyreccl", "cpu:gloo,spyre:spyreccl"]):
    dist.init_process_group(backend, f"file://{store}{n}", rank=rank, world_size=2)
    for device in "cpu", "spyre":
        x = torch.full((4,), rank + 1.0).to(device)
        dist.all_gather_single(both := x.new_empty(8), x)
        dist.all_reduce(x)
        assert (x.tolist(), both.tolist()) == ([3] * 4, [1] * 4 + [2] * 4)
        dist.reduce_scatter_single(x, both)
        assert x.tolist() == [2 * rank + 2] * 4
        dist.recv(x, 0) if rank else dist.send(x, 1)
        assert x.tolist() == [2] * 4
    dist.barrier()
    dist.destroy_process_group()
