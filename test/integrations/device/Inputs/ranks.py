"""Collectives between two processes, each with a card."""

import sys

import torch
import torch.distributed as dist
from torch.distributed import tensor as sharded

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
        if device == "spyre":
            dist.reduce_scatter_single(x, both, dist.ReduceOp.PREMUL_SUM(0.5))
            assert (x.tolist(), both.tolist()) == ([rank + 1] * 4, [1] * 4 + [2] * 4)
            dist.all_reduce(y := x.clone(), dist.ReduceOp.PREMUL_SUM(3.0))
            assert y.tolist() == [9] * 4
            x *= 2
        dist.recv(x, 0) if rank else dist.send(x, 1)
        assert x.tolist() == [2] * 4
    dist.barrier()
    dist.destroy_process_group()

dist.init_process_group(None, f"file://{store}shards", rank=rank, world_size=2)
mesh = dist.init_device_mesh("spyre", (2,))
torch.manual_seed(0)
first, second = sharded.randn(2, 8, device_mesh=mesh, placements=[sharded.Shard(0)]).full_tensor()
assert not torch.equal(first, second)
replica = sharded.randn(8, device_mesh=mesh, placements=[sharded.Replicate()]).to_local()
dist.all_gather_single(both := replica.new_empty(16), replica)
assert torch.equal(both[:8], both[8:]) and not torch.equal(replica, first)
dist.destroy_process_group()
