"""Random numbers for a `DTensor` on the device: each shard has its own, and replicas agree.

PyTorch arranges that by moving a Philox generator's offset. The CPU's generator has none.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ktir.frontend.torch_private import replace_sharded_randomness
from ktir.integrations.device.memory import CPU, NAME


@contextmanager
def _for_shard(start: int, generator: torch.Generator | None) -> Iterator[None]:
    """Every rank draws the same seed, and its generator then goes on as every other's does."""
    source = generator or torch.default_generator
    seed = int(torch.randint(1 << 62, (), generator=source, device=CPU))
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed + start)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def register() -> None:
    replace_sharded_randomness(NAME, _for_shard)
