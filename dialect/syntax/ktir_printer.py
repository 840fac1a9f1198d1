"""Printing a module with the `ktir` ops in their own syntax.

MLIR prints the module, with one line for each op, and so names the values and the locations. The
lines of `ktir` ops are then written again from the ops themselves. Whatever would not read back
as it is, such as a fold with an unusual map, stays in the generic form.
"""

import re
from collections import Counter
from collections.abc import Iterator

from torch_mlir import ir

from ktir.dialect.attributes import layout_type, tensor_info
from ktir.dialect.bindings import body, from_attribute, to_attribute
from ktir.dialect.syntax.df16 import with_df16
from ktir.dialect.syntax.forms import CLAUSES, FORMS, REGIONS, Loops, listed, show_sticks
from ktir.dialect.syntax.lexer import STRING, VALUE, Lexer, without_strings
from ktir.dialect.syntax.printer import with_upstream_ops
from ktir.dialect.syntax.wrapping import filled, wrapped
from ktir.errors import Error
from ktir.layout import UNIT
from ktir.support.memo import memoized

LOOP_NAMES = "ijklmnpq"
ATTENTION_LOOP_NAMES = "fgbhijde"
"""An attention takes the last of these: its heads, queries, keys and two widths."""

_OP = re.compile(r'( *)((?:%[^"=]*= )?)"ktir\.\w+"\(([^)]*)\)')
_LAID_OUT = re.compile(rf'{STRING}|(tensor<[\w!.]*, #ktir\.layout<\{{[^{{}}"]*\}}>>)')
_VARIABLE = re.compile(r"\b([ds])(\d+)")
_FORMULA = ("sizes", "maps", "reduced", "constants")


def print_pretty(module: ir.Operation, locations: bool = False, aliases: bool = True) -> str:
    """The text of a valid module, inside `mlir_context()`. `read_upstream` reads it back."""
    text = module.get_asm(
        enable_debug_info=locations, use_local_scope=not aliases, assume_verified=True
    )
    types = _Types(aliases)
    text = "\n".join(_Printer(module, types).lines(iter(text.split("\n"))))
    text = with_df16(with_upstream_ops(text))
    return wrapped("".join(types.definitions) + text.rstrip()) + "\n"


class _Types:
    """Each type that has a layout gets an alias, such as `!f16_64_sparse`."""

    def __init__(self, aliases: bool) -> None:
        self.aliases = aliases
        self.definitions: list[str] = []
        self.spellings: dict[str, str] = {}
        self.namesakes: Counter[str] = Counter()

    def respelled(self, text: str) -> str:
        if "#ktir.layout" not in text:
            return text
        return _LAID_OUT.sub(lambda found: self._spelling(found[1]) if found[1] else found[0], text)

    def _spelling(self, generic: str) -> str:
        if generic not in self.spellings:
            try:
                self.spellings[generic] = self._spell(generic)
            except Error:  # no op has had to accept this layout
                self.spellings[generic] = generic
        return self.spellings[generic]

    def _spell(self, generic: str) -> str:
        shape, format, layout = tensor_info(type := ir.Type.parse(generic))
        if layout is None or layout_type(layout) != type:
            return generic
        text = f"{generic.partition(' ')[0]} #ktir.sticks{show_sticks(layout)}>"
        if not self.aliases:
            return text
        lane = layout.dims[-1]
        traits = {
            "x".join(map(str, shape)) or "scalar": True,
            "sparse": shape and lane == UNIT,
            f"on{lane}": lane not in (UNIT, len(shape) - 1),
            "staggered": layout.staggered,
            "padded": layout.padding,
        }
        name = "_".join([f"!{format.name}", *(trait for trait, holds in traits.items() if holds)])
        self.namesakes[name] += 1
        name += f"_v{self.namesakes[name]}" if self.namesakes[name] > 1 else ""
        self.definitions.append(f"{name} = {text}\n")
        return name


class _Printer:
    def __init__(self, module: ir.Operation, types: _Types) -> None:
        self.types = types
        self.ops: list[ir.Operation] = []
        self.known: set[ir.Value] = set()
        """The values whose types the reader will know."""
        module.walk(self._collect, ir.WalkOrder.PRE_ORDER)

    def _collect(self, op: ir.Operation) -> ir.WalkResult:
        if op.name in FORMS:
            self.ops.append(op)
        elif op.name == "func.func" and op.regions[0].blocks:
            self.known.update(body(op).arguments)
        return ir.WalkResult.ADVANCE

    def lines(self, generic: Iterator[str]) -> Iterator[str]:
        ops = iter(self.ops)
        ends: list[str] = []  # how the last line of each open region starts
        for line in generic:
            if ends and line.startswith(ends[-1]):
                yield ends.pop()[:-1] + _location(line)
                continue
            found = _OP.match(line)
            if not found or not (parts := _parts(op := next(ops), found[3].split(", "))):
                yield self.types.respelled(line)
                continue
            indent, (*parts, dictionary) = found[1], parts
            if op.name in REGIONS:
                if op.operands:
                    arguments = re.findall(VALUE, without_strings(next(generic)))
                    pairs = zip(arguments, found[3].split(", "), strict=True)
                    parts.append(f"carrying({listed(map(' = '.join, pairs))})")
                parts += [self.signature(op), dictionary and f"attributes {dictionary}", "{"]
                ends.append(f"{indent}}})")
                self.known.update(body(op).arguments)
            else:
                parts += [dictionary, self.signature(op), _location(line).lstrip()]
            self.known.update(op.results)
            parts = [self.types.respelled(part) for part in parts if part]
            yield from filled(parts, indent + found[2], indent + "    ")

    def signature(self, op: ir.Operation) -> str:
        sides = [listed(op.results.types)] if FORMS[op.name].result == "?" else []
        sides = [f"({side})" for side in sides] if len(op.results) > 1 else sides
        if not self.known.issuperset(op.operands):
            types = listed(operand.type for operand in op.operands)
            sides.insert(0, f"({types})" if sides and len(op.operands) > 1 else types)
        return f": {' -> '.join(sides)}" if sides else ""


def _location(line: str) -> str:
    """What follows the type of a generic op."""
    if " loc(" not in line:
        return ""
    code = without_strings(line)
    start = code.find(" loc(", code.rfind(") -> "))
    return line[start:] if start > 0 else ""


def _parts(op: ir.Operation, operands: list[str]) -> list[str] | None:
    """An op up to its types, ending with its other attributes. None, if it must stay generic."""
    form, found = FORMS[op.name], op.attributes
    attributes = {name: found[name] for name in found}
    parts, loops = [op.name], ""
    if op.name in ("ktir.compute", "ktir.attention"):
        count, segments = len(found["sizes"]), (len(operands), 0, 0)
        loops = ATTENTION_LOOP_NAMES[-count:]
        if op.name == "ktir.compute":
            loops, segments = LOOP_NAMES[:count], tuple(attributes.pop("operandSegmentSizes"))
            parts.append(attributes.pop("opfunc").value)
        if not (head := _formula(loops, segments, *(attributes.pop(n, None) for n in _FORMULA))):
            return None
        parts[-1] += head[0].format(*operands)
        parts.append(head[1])
    for part in form.head.split():
        if part == "%":
            parts.append(operands.pop(0))
        elif part == "%*":
            parts.append(listed(operands))
        elif part in ("[%]", "(%*)"):
            parts[-1] += f"{part[0]}{listed(operands)}{part[-1]}" if operands else ""
        elif part == "@":
            parts.append(str(attributes.pop("callee")))
        elif part[0] != "$":
            parts.append(part)
        elif text := _clause(part[1:], attributes.pop(part[1:]), loops):
            parts.append(text)
        else:
            return None
    for name in form.optional.split():
        if name in attributes and (text := _clause(name, attributes[name], loops)):
            parts.append(text)
            del attributes[name]
    return [*parts, str(ir.DictAttr.get(attributes)) if attributes else ""]


@memoized
def _clause(name: str, attribute: ir.Attribute, loops: Loops) -> str | None:
    keyword, read, show = CLAUSES[name]
    try:
        text = show(attribute, loops)
        is_exact = to_attribute(read(Lexer(text), tuple(loops))) == attribute
    except Error:
        return None
    return (keyword + text).lstrip() if is_exact else None


@memoized
def _formula(
    names: Loops, segments: tuple[int, ...], *fields: ir.Attribute | None
) -> tuple[str, str] | None:
    """Spells the arguments and the result, with `{0}`, `{1}`... for the operands, and the loops."""
    inputs, indices, into = segments
    sizes, maps, reduced, constants = (f if f is None else from_attribute(f) for f in fields)
    assert sizes is not None and maps is not None
    reduced, constants = sorted(reduced or ()), constants or {}
    written = (sizes, maps, reduced, {name: float(str(value)) for name, value in constants.items()})
    for field, each in zip(fields, written, strict=True):
        if field is not None and (field != to_attribute(each) or not (each or each is sizes)):
            return None
    if any(map.n_symbols and f"s{map.n_symbols - 1}" not in _results(map) for map in maps):
        return None

    def variable(found: re.Match[str]) -> str:
        position = int(found[2])
        if found[1] == "d":
            return names[position]
        return f"t{position - 1}" if position else f"{{{inputs}}}{subscripts(maps[inputs])}"

    def subscripts(map: ir.AffineMap) -> str:
        return f"[{_VARIABLE.sub(variable, _results(map))}]"

    arguments = [f"{{{position}}}{subscripts(maps[position])}" for position in range(inputs)]
    arguments += [f"{name} = {value}" for name, value in constants.items()]
    result = f"into {{{inputs + indices}}}" if into else "-> "
    loops = (f"{'reduce ' * (n in reduced)}{names[n]}: {size}" for n, size in enumerate(sizes))
    return f"({listed(arguments)}) {result}{subscripts(maps[-1])}", f"for ({listed(loops)})"


def _results(map: ir.AffineMap) -> str:
    return listed(map.results)
