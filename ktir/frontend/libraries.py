"""How the front end gets the help of an integration, with a library that a model is made of.

Integrations lie above the front end, so it knows each only by name, as a plugin.
"""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol, cast

from torch import nn

from ktir.target import Target

_ADAPTERS = ("ktir.integrations.hugging_face.adapter",)


class Adapter(Protocol):
    """A module that knows one library."""

    def tracing(self, target: Target | None) -> AbstractContextManager[None]:
        """Has the library's layers run in a form that a trace can follow.

        With no target, that form has only ops that autograd can follow.
        """

    def own_plan(self, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
        """Gives the `tp_plan` that a model comes with."""


def adapters() -> list[Adapter]:
    return [cast(Adapter, importlib.import_module(name)) for name in _ADAPTERS]


@contextmanager
def traceable_libraries(target: Target | None) -> Iterator[None]:
    with ExitStack() as stack:
        for adapter in adapters():
            stack.enter_context(adapter.tracing(target))
        yield
