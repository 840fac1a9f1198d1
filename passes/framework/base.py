"""What a pass is, and the registry that gives each a name."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch_mlir import ir

from ktir.errors import Error

PASSES: dict[str, type["Pass"]] = {}


class Pass(ABC):
    """A rewrite of a whole module. Defining a subclass with a `name` registers it.

    A pass with options is a frozen dataclass, whose fields are spelled `name{field=value}` in a
    pipeline. It refuses its input by raising `ktir.Error`.
    """

    name: ClassVar[str]
    accepts: ClassVar[tuple[str, ...]] = ()
    """The stages that the pass runs on. If there are none, it runs on any."""
    produces: ClassVar[str | None] = None
    """The stage that the module has reached after the pass, if that is a new one."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            known = PASSES.get(cls.name, cls)
            if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
                raise Error(f"a pass named {cls.name} is already defined in {known.__module__}")
            PASSES[cls.name] = cls

    @abstractmethod
    def run(self, module: ir.Operation) -> None: ...
