"""The workspace never lends a byte twice, and gets every byte back."""

from itertools import pairwise
from random import Random

from ktir.sim.memory import Workspace


def test_leases_are_disjoint_and_their_bytes_return():
    workspace, random, held = Workspace(), Random(0), []
    start = workspace.lease(1).place.address
    for _ in range(2000):
        if held and random.random() < 0.48:
            held.pop(random.randrange(len(held)))
        else:
            size = random.choice([0, 1, 128, 129, 256, 5000, 1 << 20])
            held.append((workspace.lease(size), size))
        spans = sorted((lease.place.address, size) for lease, size in held)
        assert all(a + size <= b for (a, size), (b, _) in pairwise(spans))
    held.clear()
    assert workspace.lease(1 << 26).place.address == start
