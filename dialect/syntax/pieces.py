"""Generic-form text under construction, which remembers where each part came from."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ktir.dialect.syntax.lexer import Span, Token


class NewText(NamedTuple):
    text: str
    blame: int


class Aliased(NamedTuple):
    """An integer set inside a type. MLIR would take the `>` of its `>=` for the type's end."""

    span: Span


Piece = Span | NewText

Text = str | Piece | Aliased | Sequence["Text"] | Callable[[], "Text"]
"""What a rule returns. A span in it is translated in turn, and a function is called in its turn."""


def commas(items: Iterable[Text]) -> Text:
    return [part for item in items for part in (", ", item)][1:]


def segments(*sizes: int) -> dict[str, Text]:
    return {"operandSegmentSizes": dense_array("i32", sizes)}


def dense_array(element: str, numbers: Sequence[int]) -> str:
    return f"array<{element}{': ' * bool(numbers)}{', '.join(map(str, numbers))}>"


def variables_text(count: int, prefix: str = "d") -> str:
    return ", ".join(f"{prefix}{position}" for position in range(count))


def first_uses(expressions: Iterable[Sequence[Token]]) -> dict[str, Token]:
    """The first use of each SSA value."""
    first: dict[str, Token] = {}
    for token in (token for tokens in expressions for token in tokens if token.kind == "value"):
        first.setdefault(token.text, token)
    return first


def map_over(values: Sequence[str], expressions: Iterable[Sequence[Token]]) -> Text:
    """An affine map with a dim for each of the values that the expressions use."""
    dims = {name: f"d{position}" for position, name in enumerate(values)}
    results = [
        [NewText(f"{dims.get(token.text, token.text)} ", token.start) for token in tokens]
        for tokens in expressions
    ]
    return [f"affine_map<({variables_text(len(values))}) -> (", commas(results), ")>"]
