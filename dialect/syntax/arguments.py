"""The names of functions' arguments, which MLIR's parser drops and kernels are called by."""

import re
from functools import partial

from torch_mlir import ir

from ktir.dialect.syntax.lexer import Lexer, Span

SIGNATURE = re.compile(r'func\.func\s++(?:\w++\s*+)?@([\w$.]++|" *+")\s*+(?=\(\s*+%)')


def argument_names(function: ir.Operation) -> list[str]:
    """What the text called each argument of a function with a body, or else `arg0`, `arg1`..."""
    places = [argument.location for argument in function.regions[0].blocks[0].arguments]
    names = [place.name_str if isinstance(place, ir.NameLoc) else "" for place in places]
    return [
        name if name and names.count(name) == 1 else f"arg{position}"
        for position, name in enumerate(names)
    ]


def written_arguments(code: str, offset: int) -> list[Span]:
    lexer = Lexer(code, offset)
    return lexer.enclosed("(", partial(lexer.until, ",", ")"))


def written_names(text: str, code: str) -> dict[str, list[str]]:
    """The argument names of each function in a text that MLIR has accepted."""
    names = {}
    for signature in SIGNATURE.finditer(code):
        arguments = written_arguments(code, signature.end())
        symbol = text[slice(*signature.span(1))].strip('"')
        names[symbol] = [Lexer(code, start).peek().text[1:] for start, _ in arguments]
    return names


def name_arguments(function: ir.Operation, names: list[str]) -> None:
    """Record names as locations, which no pass and no comparison of modules looks at."""
    if not function.regions[0].blocks:
        return
    arguments = function.regions[0].blocks[0].arguments
    for position, (argument, name) in enumerate(zip(arguments, names, strict=False)):
        if name != f"arg{position}":
            argument.set_location(ir.Location.name(name, argument.location))
