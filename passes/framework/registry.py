"""Finding passes by name: ktir's own, a plugin's and upstream MLIR's, in mlir-opt's spelling."""

import dataclasses
import importlib
import re
from collections.abc import Iterator
from typing import Any, get_type_hints

from ktir.errors import Error
from ktir.passes.framework.base import PASSES, Pass

PipelineStep = Pass | str
"""A Python pass, or a piece of pipeline text that MLIR itself understands."""

STICKIFY = (
    "ktir-tile-attention",
    "ktir-tile-reductions",
    "ktir-sort-phases",
    "ktir-isolate-carried",
    "ktir-assign-sticks",
    "ktir-hoist-invariants",
    "ktir-order-dims",
    "ktir-absorb-copies",
    "ktir-protect-destinations",
    "ktir-move-unsplittable-dims-inward",
    "ktir-close-gaps",
    "ktir-pack-indices",
    "ktir-peel-reductions",
)
_JOINTLY = {"ktir-assign-sticks": "{inputs=true}", "ktir-order-dims": "{activations=true}"}
GROUPS = {
    "ktir-stickify": STICKIFY,
    "ktir-stickify-jointly": (*(n + _JOINTLY.get(n, "") for n in STICKIFY), "ktir-order-ops"),
}
"""Names that stand for several passes."""

_FOLDERS = {
    "aten": ("ktir-shard", "ktir-outline"),
    "": ("torch-to-ktir", "ktir-lower-to-loops"),
    "graph": ("ktir-canonicalize", "ktir-plan", *STICKIFY[:4], "ktir-hoist-invariants"),
    "sticks": (*(n for n in STICKIFY[4:] if n != "ktir-hoist-invariants"), "ktir-order-ops"),
    "folds": ("ktir-search-folds", "ktir-tile", "ktir-span-reduction", "ktir-distribute-work"),
    "memory": ("ktir-plan-lx", "ktir-form-kernels", "ktir-hoist-copies", "ktir-allocate"),
}
BUILT_IN = {name: folder for folder, names in _FOLDERS.items() for name in names}
"""The folder of each built-in pass, which is imported on first use so `ktir-opt` starts fast."""

_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


def find_pass(name: str) -> type[Pass] | None:
    if name in BUILT_IN:
        parts = "ktir.passes", BUILT_IN[name], name.removeprefix("ktir-").replace("-", "_")
        importlib.import_module(".".join(filter(None, parts)))
    return PASSES.get(name)


def all_passes() -> list[type[Pass]]:
    """Lists the built-in passes, folder by folder, and then any others."""
    return [found for name in dict.fromkeys([*BUILT_IN, *PASSES]) if (found := find_pass(name))]


def options_of_pass(kind: type[Pass]) -> dict[str, dataclasses.Field[Any]]:
    """Returns a pass's options, by the names that they have in a pipeline."""
    fields: Any = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name.replace("_", "-"): field for field in fields}


def parse_pipeline(text: str) -> list[PipelineStep]:
    """Read `builtin.module(a, b{x=1 y=2}, func.func(cse))`. The outer anchor is optional."""
    text = text.strip()
    elements = [element for element in _split(text, ",") if element]
    steps: list[PipelineStep] = []
    for element in elements:
        if len(elements) == 1 and (
            inner := re.fullmatch(r"builtin\.module\s*\((.*)\)", text, re.S)
        ):
            return parse_pipeline(inner[1])
        if element in GROUPS:
            steps += parse_pipeline(",".join(GROUPS[element]))
            continue
        parts = re.fullmatch(r"([\w.-]+)\s*(?:\{(.*)\})?", element, re.S)
        kind = find_pass(parts[1]) if parts else None
        steps.append(_instantiate(kind, parts[2] or "") if parts and kind else element)
    return steps


def spelling(step: PipelineStep) -> str:
    """Returns the pipeline text that `parse_pipeline` turns back into this step."""
    if isinstance(step, str):
        return step
    values = {key: getattr(step, field.name) for key, field in options_of_pass(type(step)).items()}
    options = " ".join(f"{key}={_spell(value)}" for key, value in values.items())
    return f"{name_of(step)}{{{options}}}" if options else name_of(step)


def name_of(step: Pass) -> str:
    return getattr(step, "name", type(step).__name__)


def _spell(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def _instantiate(kind: type[Pass], text: str) -> Pass:
    known = options_of_pass(kind)
    values = {}
    for option in filter(None, _split(text, " \n\t")):
        key, _, value = option.partition("=")
        if key not in known:
            has = f"its options are {', '.join(known)}" if known else "it has none"
            raise Error(f"{kind.name} has no option '{key}'; {has}")
        convert = get_type_hints(kind)[known[key].name]
        try:
            value = value.strip("\"'")
            values[known[key].name] = _BOOLEANS[value] if convert is bool else convert(value)
        except (KeyError, TypeError, ValueError):
            expected = getattr(convert, "__name__", convert)
            raise Error(f"{kind.name} expects {key} to be {expected}, not '{value}'") from None
    try:
        return kind(**values)
    except TypeError as error:
        raise Error(f"cannot build {kind.name}: {error}") from None


def _split(text: str, separators: str) -> Iterator[str]:
    """Split at the separators that are outside all brackets and quotes."""
    depth = start = 0
    for token in re.finditer(r"\"[^\"]*\"|'[^']*'|.", text, re.S):
        depth += (token[0] in "({") - (token[0] in ")}")
        if not 0 <= depth <= 32:
            break
        if not depth and token[0] in separators:
            yield text[start : token.start()].strip()
            start = token.end()
    if depth:
        raise Error(f"the brackets are unbalanced or nest too deeply in '{text[:80]}'")
    yield text[start:].strip()
