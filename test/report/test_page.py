"""The page's text is always checked. What it draws is checked where Chromium is installed."""

import json
import re

import pytest
from torch import nn

import ktir
from helpers.browser import Document, drawn, in_browser
from helpers.small_models import mlp, rows

NAMES = ["<script>", "</script><img src=x onerror=alert(1)>", '"$title\\<!--']


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    model, path = nn.Sequential(), tmp_path_factory.mktemp("page") / "report.html"
    for name in NAMES:
        model.add_module(name, mlp()[0])
    program = ktir.compile(model, rows())
    assert ktir.compile(program.ir("graph", locations=True)).report().ops == program.report().ops
    program.report().write_html(path, title="<b>model</b>")
    return path


def test_the_file_stands_alone_and_names_stay_inside_its_json(page):
    document = Document(page.read_text())
    assert document.links == ["data:,"]
    assert document.tags.count("script") == 2 and "img" not in document.tags
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])
    assert {f"{name}.up" for name in NAMES} <= {op["module"] for op in data["ops"]}


@in_browser
def test_chromium_draws_it_with_a_silent_console(page, tmp_path):
    document = Document(drawn(f"{page.as_uri()}#graph", tmp_path))
    assert all(name in document.text for name in [*NAMES, "<b>model</b>"])
    assert document.tags.count("script") == 2 and "img" not in document.tags
    assert {"circle", "polyline", "rect", "table"} <= set(document.tags)
    assert "ktir.compute batchmatmul(" in document.text
