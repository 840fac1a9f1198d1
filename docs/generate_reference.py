"""Write docs/reference.md from the docstrings and fields of the dialects and passes."""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

from ktir.dialect.ops import Ktir
from ktir.dialect.upstream.ktdp import Ktdp
from ktir.opfuncs import OPFUNCS, Kind
from ktir.passes.framework.patterns import Pattern
from ktir.passes.framework.registry import BUILT_IN, GROUPS, find_pass, options_of_pass
from ktir.passes.pipelines import PIPELINES

HEADING = """# Dialect and pass reference

`python docs/generate_reference.py` writes this page from the source. [stages.md](stages.md) says
what is legal at each stage, and [syntax.md](syntax.md) how it is written. An op refuses an
attribute that is not listed here, unless it has a prefix other than `ktir.`, as in `my.note`."""

ROLES = {"ir.Value": "Operand", "ir.OpResult": "Result", "ir.Region": "Region"}


def reference() -> str:
    parts = [HEADING, *passes(), *dialect(Ktir), *opfuncs(), *dialect(Ktdp)]
    return "\n\n".join(filter(None, parts)) + "\n"


def links(names: Iterable[str]) -> str:
    return ", ".join(f"[`{name}`](#--{name.partition('{')[0]})" for name in names)


def optional_attributes(op: type) -> list[str]:
    """Those that the op's verifier was given, each with its kind."""
    optional = getattr(getattr(op, "verify_region_invariants", None), "optional", {})
    return [
        f"`{name}` ({' or '.join(map(spelled, get_args(kind) or [kind]))})"
        for name, kind in optional.items()
    ]


def spelled(kind: type) -> str:
    name = kind.attr_name.removeprefix("builtin.")
    return f"`#{name}`" if "." in name else name


def passes() -> Iterator[str]:
    yield "## The pipeline"
    yield f"Each planner is a list of passes. {links(['ktir-plan'])} runs before `sticks` is made."
    columns = [[links(names.split(", ")) for names in each.values()] for each in PIPELINES.values()]
    rows = [
        f"| `{stage}` | {a} | {b} |"
        for stage, a, b in zip(PIPELINES["joint"], *columns, strict=True)
    ]
    yield "\n".join([f"| Stage | {' | '.join(PIPELINES)} |", "|---|---|---|", *rows])
    for group, names in GROUPS.items():
        yield f"### `--{group}`\n\nA group, which stands for {links(names)}."
    yield "## Passes\n\nIn the order in which they run. One that the pipeline omits comes last."
    for kind in map(find_pass, BUILT_IN):
        yield f"### `--{kind.name}`"
        yield re.sub(r"(?ms)^Before:.*?(?=\n\n|\Z)", r"```text\n\g<0>\n```", inspect.getdoc(kind))
        accepts = " or ".join(f"`{stage}`" for stage in kind.accepts) or "any stage"
        runs = "A pattern, which runs" if issubclass(kind, Pattern) else "Runs"
        yield f"{runs} on {accepts}" + (
            f", and completes `{kind.produces}`." if kind.produces else "."
        )
        if options := options_of_pass(kind):
            yield "Options: " + ", ".join(f"`{k}={field.default}`" for k, field in options.items())


def dialect(dialect: type) -> Iterator[str]:
    yield f"## The `{dialect.DIALECT_NAMESPACE}` dialect"
    named = [(f"!{each.type_name}", each) for each in dialect.types]
    named += [(f"#{each.attr_name}", each) for each in dialect.attributes]
    named += [(each.OPERATION_NAME, each) for each in dialect.operations]
    for name, definition in named:
        yield f"### `{name}`"
        yield inspect.cleandoc(definition.__doc__)
        fields: dict[str, list[str]] = {}
        for field, annotation in inspect.get_annotations(definition).items():
            text = str(annotation)
            role = next((role for kind, role in ROLES.items() if kind in text), "Attribute")
            is_optional = "Optional" in text or "| None" in text
            count = " (any number)" if "Sequence" in text else " (optional)" * is_optional
            fields.setdefault("Parameter" if name[0] in "!#" else role, []).append(
                f"`{field}`{count}"
            )
        if optional := optional_attributes(definition):
            fields["Optional attribute"] = optional
        yield "\n".join(f"- {role}s: {', '.join(names)}" for role, names in fields.items())


def opfuncs() -> Iterator[str]:
    yield "## OpFuncs\n\nThe values of `opfunc` in `ktir.compute`, by stick rule."
    for kind in Kind:
        yield f"### {kind.name.capitalize()}\n\nStick rule: {kind.value}."
        rows = [
            f"| `{op.name}` | {op.arity} | {'yes' if op.float32 else 'no'} "
            f"| {', '.join(f'`{name}`' for name in op.constants)} |"
            for op in OPFUNCS.values()
            if op.kind is kind
        ]
        yield "\n".join(["| OpFunc | Inputs | float32 | Constants |", "|---|--:|---|---|", *rows])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
