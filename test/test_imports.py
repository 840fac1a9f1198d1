"""Imports run one way, and only the front end and the integrations know torch."""

import ast
import re
from itertools import product
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

LAYERS = [
    "tools spyre",
    "__init__ accuracy api card integrations probe profiling program sizing training",
    "runtime",
    "frontend report upstream",
    "passes sim superdsc",
    "planning dialect",
]
"""From the top down. At the bottom are `machine`, `support` and the documented values."""

APART = [*product(("sim", "superdsc", "upstream"), ("passes", "planning")), ("dialect", "planning")]
"""The simulator and the emitters read IR and nothing else, and the dialect knows no planner."""

HOOKS = {
    ("superdsc/driver/plan", "frontend"): "an export's host functions need the evaluator",
    ("superdsc/driver/runtime", "integrations"): "a card is reached through torch",
}


def modules():
    for folder in ("ktir", "dialect", "passes", "tools"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield path.relative_to(ROOT).with_suffix("").as_posix().removeprefix("ktir/"), path


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def depth(part):
    return next((n for n, layer in enumerate(LAYERS) if part in layer.split()), len(LAYERS))


@pytest.fixture(scope="module")
def edges():
    return [(name, target) for name, path in modules() for target in imports(path)]


def test_no_import_runs_upwards(edges):
    parts = {name.partition("/")[0] for name, _ in edges}
    wrong = set()
    for name, (package, *rest) in edges:
        if package == "ktir":
            source, target = name.partition("/")[0], rest[0] if rest else "__init__"
            target = target if target in parts or (ROOT / f"ktir/{target}.py").exists() else "api"
            if depth(target) < depth(source) or (source, target) in APART:
                wrong.add((name, target))
    assert wrong <= HOOKS.keys()


def test_only_the_front_end_imports_torch(edges):
    users = {name for name, target in edges if target[0] in ("torch", "transformers")}
    assert users and all(name.startswith(("frontend/", "integrations/")) for name in users), users
    knowing = {name for name, target in edges if target[0] == "transformers"}
    assert all(name.startswith("integrations/hugging_face/") for name in knowing), knowing


def test_only_its_plugin_imports_vllm(edges):
    knowing = {name for name, target in edges if target[0] == "vllm"}
    assert knowing and all(name.startswith("integrations/vllm/") for name in knowing), knowing


def test_the_bottom_layer_knows_no_mlir(edges):
    users = {name.partition("/")[0] for name, target in edges if target[0] == "torch_mlir"}
    assert {part for part in users if depth(part) == len(LAYERS)} == set()


def test_private_torch_names_come_through_one_module(edges):
    is_private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]").search
    importers = {name for name, target in edges if is_private(".".join(target))}
    nodes = (
        (name, node) for name, path in modules() for node in ast.walk(ast.parse(path.read_text()))
    )
    users = {
        n for n, node in nodes if type(node) is ast.Attribute and is_private(ast.unparse(node))
    }
    assert importers | users == {"frontend/torch_private"}
