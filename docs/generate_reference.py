"""Write docs/reference.md from the docstrings and fields of the dialects and passes."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from ktir.dialect.ktdp import Ktdp
from ktir.dialect.ops import Ktir
from ktir.opfuncs import OPFUNCS, Kind
from ktir.passes.registry import BUILT_IN, find_pass, options_of_pass

HEADING = """# Dialect and pass reference

`python docs/generate_reference.py` writes this page from the source. [stages.md](stages.md) says
what is legal at each stage."""


def reference() -> str:
    parts = [HEADING, *passes(), *dialect(Ktir), *opfuncs(), *dialect(Ktdp)]
    return "\n\n".join(filter(None, parts)) + "\n"


def passes() -> Iterator[str]:
    yield "## Passes\n\nIn the order in which they run."
    for kind in map(find_pass, BUILT_IN):
        yield f"### `--{kind.name}`"
        yield re.sub(r"(?ms)^Before:.*?(?=\n\n|\Z)", r"```text\n\g<0>\n```", inspect.getdoc(kind))
        accepts = " or ".join(f"`{stage}`" for stage in kind.accepts) or "any stage"
        yield f"Runs on {accepts}" + (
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
            role = re.search(r"\b(Operand|Result|Region)\b|$", text)[1] or "Attribute"
            count = " (any number)" if "Sequence" in text else " (optional)" * ("Optional" in text)
            fields.setdefault("Parameter" if name[0] in "!#" else role, []).append(
                f"`{field}`{count}"
            )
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
