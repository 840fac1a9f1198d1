"""The choices that a user makes for one compilation. They travel as a module attribute."""

from dataclasses import dataclass

from ktir.errors import Error

PLANNERS = ("joint", "baseline")
NUMERICS = ("ieee", "dl16")
SPLIT_ROLES = ("b", "m", "n", "k")


@dataclass(frozen=True)
class Options:
    lx_planning: bool = True
    planner: str = "joint"
    numerics: str = "ieee"
    strict: bool = False
    splits: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """(module path pattern, (b, m, n, k)) for each pinned matmul split. The first match wins."""

    def __post_init__(self) -> None:
        for name, choices in (("planner", PLANNERS), ("numerics", NUMERICS)):
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, but is {getattr(self, name)!r}")
        for name in ("lx_planning", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name} must be True or False, but is {getattr(self, name)!r}")
        for pin in self.splits if isinstance(self.splits, tuple) else [self.splits]:
            match pin:
                case (str(), (int(), int(), int(), int()) as counts) if min(counts) >= 1:
                    continue
            raise Error(f"a split needs a pattern and positive counts of b, m, n and k, not {pin}")
