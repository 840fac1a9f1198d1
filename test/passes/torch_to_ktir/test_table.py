"""The table of rules names real operators, and the manual lists it."""

import runpy
from operator import attrgetter
from pathlib import Path

import torch

from ktir.frontend.evaluator import operator_named
from ktir.passes.torch_to_ktir.table import OPS

DOCS = Path(__file__).parents[3] / "docs"


def test_every_rule_is_for_an_operator_that_exists():
    for name in (name for name in OPS if "*" not in name):
        if name.startswith("higher_order."):
            assert attrgetter(name)(torch.ops).name() == name.partition(".")[2]
        else:
            assert str(operator_named(name)).removesuffix(".default") == name


def test_the_page_of_ops_is_current():
    expected = runpy.run_path(DOCS / "generate_ops.py")["page"]()
    assert (DOCS / "ops.md").read_text() == expected, "run python docs/generate_ops.py"
