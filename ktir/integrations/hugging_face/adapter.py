"""What the front end asks of this integration. It imports nothing of transformers itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from ktir.integrations.hugging_face.experts import static_experts
from ktir.integrations.hugging_face.sharding import own_plan
from ktir.integrations.hugging_face.tracing import eager_attention
from ktir.target import Target

__all__ = ["own_plan", "tracing"]


@contextmanager
def tracing(target: Target | None) -> Iterator[None]:
    with eager_attention(), static_experts(target):
        yield
