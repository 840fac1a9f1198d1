"""The choices that a user makes for one compilation. They travel as a module attribute."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from ktir.errors import Error
from ktir.machine.formats import FP8, I4, I8

RUNTIMES = ("interpreter", "torch-spyre")
PLANNERS = ("joint", "baseline")
NUMERICS = ("ieee", "dl16")
PRECISIONS = ("highest", "high")
INTRINSICS = ("math", "spyreop")
SCHEMES = {"int8": I8, "fp8": FP8, "int4": I4}
SPLIT_ROLES = ("b", "m", "n", "k")
MAX_CARDS = 8
STYLES = {
    **dict.fromkeys(("colwise", "colwise_gather_output", "packed_colwise"), "colwise"),
    **dict.fromkeys(("rowwise", "rowwise_split_input", "packed_rowwise"), "rowwise"),
    **{f"embedding_{style}": style for style in ("colwise", "rowwise")},
    "replicate": None,
}
"""The styles of a `tp_plan`, as Hugging Face spells them, and how each divides a weight."""


def is_within(path: str, pattern: str) -> bool:
    """Whether a module matches the pattern, or is part of one that does."""
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


@dataclass(frozen=True)
class Options:
    lx_planning: bool = True
    planner: str = "joint"
    numerics: str = "ieee"
    fast_math: bool = False
    float32_matmul_precision: str = "highest"
    """PyTorch's setting when the model was traced. Its "medium" is "high" here, as on a GPU."""
    strict: bool = False
    splits: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """(module path pattern, (b, m, n, k)) for each pinned matmul split. The first match wins."""
    quantize: str | None = None
    quantize_exclude: tuple[str, ...] = ()
    """Patterns for the paths of modules that are not to be quantised."""
    shares_weights: bool = False
    """Whether each matmul keeps its weight in the layout that any other program would give it."""
    cards: int = 1
    tp_plan: tuple[tuple[str, str], ...] = ()
    """(module path pattern, style) for each module that the cards divide. The first match wins."""
    replicas: int = 1
    """Into how many teams the `cards` fall. Each holds the whole model, and a part of the batch."""

    @property
    def rounds_products(self) -> bool:
        """Whether float32 products may use the matrix unit, which rounds them to DL16."""
        return self.fast_math or self.float32_matmul_precision != "highest"

    def __post_init__(self) -> None:
        named = {"planner": PLANNERS, "numerics": NUMERICS, "float32_matmul_precision": PRECISIONS}
        for name, choices in named.items():
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, but is {getattr(self, name)!r}")
        for name in ("lx_planning", "fast_math", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name} must be True or False, but is {getattr(self, name)!r}")
        if self.quantize not in (None, *SCHEMES):
            raise Error(f"quantize must be one of {tuple(SCHEMES)}, but is {self.quantize!r}")
        patterns = self.quantize_exclude
        if not isinstance(patterns, tuple) or not all(isinstance(each, str) for each in patterns):
            raise Error(f"quantize_exclude must be a list of module paths, but is {patterns!r}")
        if type(self.cards) is not int or not 1 <= self.cards <= MAX_CARDS:
            raise Error(f"cards must be a number from 1 to {MAX_CARDS}, but is {self.cards!r}")
        if type(self.replicas) is not int or self.replicas < 1 or self.cards % self.replicas:
            raise Error(f"replicas must divide the {self.cards} cards, but is {self.replicas!r}")
        for entry in self.tp_plan if isinstance(self.tp_plan, tuple) else [self.tp_plan]:
            if not isinstance(entry, tuple) or [*map(type, entry)] != [str, str]:
                raise Error(f"tp_plan needs a pattern and a style in each entry, not {entry!r}")
            if entry[1] not in STYLES:
                raise Error(f"tp_plan has the style {entry[1]!r}; use one of {', '.join(STYLES)}")
        for pin in self.splits if isinstance(self.splits, tuple) else [self.splits]:
            match pin:
                case (str(), (int(), int(), int(), int()) as counts) if min(counts) >= 1:
                    continue
            raise Error(f"a split needs a pattern and positive counts of b, m, n and k, not {pin}")
