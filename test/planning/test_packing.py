from itertools import combinations
from random import Random

import pytest

from ktir.planning.memory.packing import Lease, pack, pool


def random_leases(seed):
    random = Random(seed)
    starts = [random.randrange(60) for _ in range(40)]
    return [Lease(start, start + random.randrange(12), random.randint(1, 30)) for start in starts]


def collide(a, b):
    together = a.start <= b.end and b.start <= a.end
    return together and a.address < b.address + b.size and b.address < a.address + a.size


@pytest.mark.parametrize("seed", range(10))
def test_packed_leases_fit_and_never_collide(seed):
    leases = random_leases(seed)
    pack(leases, capacity=70)
    placed = [lease for lease in leases if lease.address is not None]
    assert 20 < len(placed) < len(leases)
    assert all(lease.address + lease.size <= 70 for lease in placed)
    assert not any(collide(*pair) for pair in combinations(placed, 2))


@pytest.mark.parametrize("seed", range(10))
def test_a_pool_reuses_memory_without_collisions(seed):
    leases = random_leases(seed)
    top = pool(leases, base=1000)
    assert top == max(lease.address + lease.size for lease in leases)
    assert min(lease.address for lease in leases) == 1000
    assert top - 1000 < sum(lease.size for lease in leases) / 2
    assert not any(collide(*pair) for pair in combinations(leases, 2))


def test_only_partners_share_the_step_where_they_meet():
    first, partner, stranger = Lease(0, 1, 8), Lease(1, 2, 8), Lease(2, 3, 8)
    first.partners, partner.partners = [partner], [first]
    pack([first, partner, stranger], capacity=8)
    assert (first.address, partner.address, stranger.address) == (0, 0, None)
