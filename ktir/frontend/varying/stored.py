"""A template as JSON. Reading it runs no code, and takes only operators that compute tensors."""

import operator
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from ktir.errors import Error
from ktir.frontend.calling.places import Place
from ktir.frontend.calling.signature import Signature
from ktir.frontend.evaluator import operator_named
from ktir.frontend.torch_private import size_functions
from ktir.frontend.varying.template import Form, Formula, Template

_SYMPY = """Add Mul Pow And Or Not Equality Unequality LessThan GreaterThan StrictLessThan
StrictGreaterThan"""
_OWN = """FloorDiv CleanDiv CeilDiv Mod PythonMod Max Min PowByNatural FloatPow FloatTrueDiv
IntTrueDiv ToFloat TruncToInt FloorToInt CeilToInt RoundToInt"""
_FUNCTIONS = {name: getattr(sympy, name) for name in _SYMPY.split()}
_FUNCTIONS |= {name: getattr(size_functions, name) for name in _OWN.split()}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)

Written: TypeAlias = str | float | list["Written"]
"""A formula in JSON: a symbol's name, a constant, or a function's name and its operands."""


def to_json(template: Template) -> dict[str, object]:
    numbers = {node: n for n, node in enumerate(template.graph.nodes)}

    def plain(value: object) -> object:
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return {"float": repr(value)}
            case list() | tuple():
                return [plain(each) for each in value]
            case fx.Node():
                return {"node": numbers[value]}
            case Formula():
                return {"formula": write_formula(value.value)}
            case Form():
                return {"shape": list(map(write_formula, value.shape)), "dtype": plain(value.dtype)}
            case torch.device():
                return {"device": "cpu"}
            case _ if isinstance(value, _NAMED):
                return {"torch": str(value).removeprefix("torch.")}
        raise Error(f"a saved program cannot hold the constant {value!r}")

    def described(node: fx.Node) -> dict[str, object]:
        stack = node.meta["nn_module_stack"]
        target = "getitem" if node.target is operator.getitem else str(node.target)
        return {
            "op": target if node.op == "call_function" else node.op,
            "args": plain(node.args),
            "kwargs": {name: plain(each) for name, each in node.kwargs.items()},
            "form": plain(node.meta["form"]),
            "lines": node.meta["stack_trace"],
            "module": next(reversed(stack.values()))[0] if stack else "",
        }

    return {
        "nodes": list(map(described, template.graph.nodes)),
        "weights": template.weights,
        "written": template.written,
        "conditions": list(map(write_formula, template.conditions)),
        "limits": {str(symbol): most for symbol, most in template.limits.items()},
        "signature": template.signature.to_json(),
        "places": [each.with_sizes(write_formula) for each in template.places],
        "orders": template.orders,
    }


def from_json(described: Any) -> Template:
    graph, nodes = fx.Graph(), list[fx.Node]()

    def value(plain: object) -> Any:
        match plain:
            case list():
                return [value(each) for each in plain]
            case {"float": text}:
                return float(text)
            case {"node": number}:
                return nodes[number]
            case {"formula": formula}:
                return Formula(read_formula(formula))
            case {"shape": shape, "dtype": dtype}:
                return Form(tuple(map(read_formula, shape)), value(dtype))
            case {"device": _}:
                return torch.device("cpu")
            case {"torch": name} if isinstance(found := vars(torch).get(name), _NAMED):
                return found
        return plain

    for number, each in enumerate(described["nodes"]):
        args, kwargs = tuple(value(each["args"])), {k: value(x) for k, x in each["kwargs"].items()}
        if each["op"] in ("placeholder", "output"):
            node = graph.create_node(each["op"], f"value{number}", args)
        else:
            op = operator.getitem if each["op"] == "getitem" else operator_named(each["op"])
            node = graph.call_function(op, args, kwargs)
        stack = {"": (str(each["module"]), "")}
        node.meta = {
            "form": value(each["form"]),
            "stack_trace": each["lines"],
            "nn_module_stack": stack,
        }
        nodes.append(node)
    return Template(
        graph,
        tuple(map(str, described["weights"])),
        tuple(map(int, described["written"])),
        tuple(map(read_formula, described["conditions"])),
        {read_formula(name): int(most) for name, most in described["limits"].items()},
        Signature.from_json(described["signature"]),
        tuple(Place.from_json(each, read_formula) for each in described.get("places", ())),
        tuple(tuple(map(int, order)) for order in described.get("orders", ())),
    )


def write_formula(formula: sympy.Basic) -> Written:
    if formula.is_Symbol:
        return str(formula)
    if formula in (sympy.true, sympy.false):
        return bool(formula)
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    if (name := type(formula).__name__) not in _FUNCTIONS:
        raise Error(f"a saved program cannot hold the size {formula}")
    return [name, *map(write_formula, formula.args)]


def read_formula(plain: object) -> sympy.Basic:
    if isinstance(plain, str):
        return sympy.Symbol(plain, integer=True, positive=True)
    if isinstance(plain, list):
        return _FUNCTIONS[plain[0]](*map(read_formula, plain[1:]))
    return sympy.sympify(plain, strict=True)
