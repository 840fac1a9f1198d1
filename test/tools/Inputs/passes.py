"""Passes that exist to exercise the driver."""

from dataclasses import dataclass

from ktir.dialect.bindings import OpError, children, to_attribute
from ktir.passes.framework.base import Pass


@dataclass(frozen=True)
class Mark(Pass):
    """Record the options on the module."""

    name = "test-mark"
    count: int = 1
    label_text: str = "none"
    loud: bool = False

    def run(self, module):
        module.attributes["test.mark"] = to_attribute([self.count, self.label_text, self.loud])


class Refuse(Pass):
    name = "test-refuse"

    def run(self, module):
        raise OpError(children(module)[0], "is not welcome")


class Crash(Pass):
    name = "test-crash"

    def run(self, module):
        raise KeyError("lost")


class Corrupt(Pass):
    name = "test-corrupt"

    def run(self, module):
        children(children(module)[0])[-1].erase()
