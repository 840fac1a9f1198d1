"""The page's text is always checked. What it draws is checked where Chromium is installed."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from torch import nn

import ktir
from support.small_models import mlp, rows

NAMES = ["<script>", "</script><img src=x onerror=alert(1)>", '"$title\\<!--']
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
in_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text, self.inside = [], [], "", None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.inside = tag

    def handle_data(self, data):
        self.text += "" if self.inside in ("script", "style") else data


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
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}", "--virtual-time-budget=5000", "--dump-dom"]
    command = [CHROMIUM, *flags, f"{page.as_uri()}#graph"]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    # The page's policy forbids every request, so an attempt would show on the console too.
    assert "CONSOLE" not in browser.stderr
    document = Document(browser.stdout)
    assert all(name in document.text for name in [*NAMES, "<b>model</b>"])
    assert document.tags.count("script") == 2 and "img" not in document.tags
    assert {"circle", "polyline", "rect", "table"} <= set(document.tags)
    assert "ktir.compute batchmatmul(" in document.text
