"""The manual's examples run, and what it lists is complete.

A page's `python` blocks run in order and share their names; a `py` block is a fragment, and is not
run. A `console` block holds `$` commands, each followed by lines that it prints. A `text` or `mlir`
block straight after a `python` one holds lines that it prints. `...` stands for anything. An
`mlir` block that opens with `// NAME.mlir` is that file. Only ktir's own commands are run.
"""

import argparse
import contextlib
import inspect
import io
import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ktir
from helpers.small_models import mlp
from ktir.dialect.syntax import limits
from ktir.opfuncs import OPFUNCS
from ktir.tools import cli, opt, translate
from ktir.tools.shell import Status

ROOT = Path(__file__).parents[1]
TOOLS = {"ktir": cli, "ktir-opt": opt, "ktir-translate": translate}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```(?:text|mlir)\n(.*?)^```\n)?", re.M | re.S)
COMMAND = re.compile(r"^\$ (?:\.venv/bin/)?(ktir.*)\n((?:[^$].*\n)*)", re.M)


def blocks_of(page):
    found = BLOCK.findall(page.read_text())
    return [block for block in found if block[0] in ("python", "console")]


def runnable(page):
    downloads = any(re.search("from_pretrained|hf:", code) for _, code, _ in blocks_of(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.models] * downloads)


def assert_shows(printed, expected):
    rest = " ".join(printed.split())
    for piece in re.split(r"\.\.\.|\n", expected):
        piece = " ".join(piece.split())
        assert piece in rest, f"the page shows `{piece}`, but the example prints:\n{printed}"
        rest = rest[rest.index(piece) + len(piece) :]


def run_command(line):
    line, _, destination = line.partition(" > ")
    tool, *arguments = shlex.split(line, comments=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert TOOLS[tool].main(arguments) == 0, line
    if destination:
        Path(destination).write_text(printed.getvalue())
    return printed.getvalue()


@pytest.mark.parametrize("page", [runnable(page) for page in PAGES if blocks_of(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for text, name in re.findall(r"(?ms)^```mlir\n(// (\w+\.mlir)\n.*?)^```", page.read_text()):
        Path(name).write_text(text)
    model, (x,) = mlp()
    names = {
        "__name__": "__main__",
        "ktir": ktir,
        "model": model,
        "x": x,
    }  # a page may assume these
    for language, code, expected in blocks_of(page):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, str(page), "exec"), names)
            assert_shows(printed.getvalue(), expected)
        else:
            for command, shown in COMMAND.findall(code):
                assert_shows(run_command(command), shown)


def test_the_opening_examples_are_short():
    program = re.search(r"(?s)// scores.mlir\n.*?```", (ROOT / "docs/tutorial.md").read_text())[0]
    assert program.count("\n") < 20
    _, pattern, _ = blocks_of(ROOT / "docs/writing-a-pass.md")[0]
    assert "ktir.Pattern" in pattern and pattern.count("\n") <= 10


def test_a_pattern_matches_no_view_and_fails_cleanly():
    class Stuck(ktir.Pattern):
        def __init__(self, opfunc):
            self.opfunc = opfunc

        def rewrite(self, op, rewriter):
            x = self.inputs_of(op.result, "exp")
            return x and self.replace(op, rewriter, self.opfunc, x)

    x = torch.ones(8, 8).half()
    for view in lambda x: x[:4], lambda x: x[:, ::2]:
        program = ktir.compile(lambda x, view=view: view(x).exp(), (x,), passes=[Stuck("neg")])
        assert "exp(" in program.ir("graph", pretty=True)
    for opfunc, message in ("exp", "still matches after"), ("sine", "no pointwise OpFunc named"):
        with pytest.raises(ktir.Error, match=message):
            ktir.compile(lambda x: x.exp(), (x,), passes=[Stuck(opfunc)])


def test_a_meaning_that_cannot_be_lowered_names_its_function(monkeypatch):
    monkeypatch.setitem(
        OPFUNCS, "sine", replace(OPFUNCS["exp"], name="sine", meaning=lambda m, x: m.sin(x))
    )
    graph = ktir.compile(lambda x: x.exp(), (torch.ones(8, 8).half(),)).ir("graph", pretty=False)
    with pytest.raises(ktir.Error, match="meaning uses 'sin'"):
        ktir.compile(graph.replace('"exp"', '"sine"')).ir("loops")


def test_the_demo_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["demo.py", str(tmp_path)])
    assert runpy.run_path(ROOT / "examples/demo.py")["main"]() == 0
    assert ktir.superdsc.verify(tmp_path / "superdsc") and (tmp_path / "report.html").exists()


def test_the_ensemble_shares_a_card(capsys):
    runpy.run_path(ROOT / "examples/ensemble.py")["main"]()
    assert re.search(r"Description.*History.*Forest.*rounds fit", capsys.readouterr().out, re.S)


def test_the_reference_is_current():
    expected = runpy.run_path(ROOT / "docs/generate_reference.py")["reference"]()
    found = (ROOT / "docs/reference.md").read_text()
    assert found == expected, "run python docs/generate_reference.py"


def flags_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            yield from (flag for command in action.choices.values() for flag in flags_of(command))


def test_every_flag_status_and_limit_is_documented():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("cli.md", "sizing.md"))
    flags = {flag for tool in TOOLS.values() for flag in flags_of(tool.build_parser())}
    assert flags - set(re.findall(r"`(--?[\w-]+)", text)) == {"-h", "--help", "--version"}
    assert all(f"| {status.value} |" in text for status in Status)
    assert f"{limits.MAX_SIZE >> 20} MiB or nests more than {limits.MAX_NESTING} deep" in text


def test_every_public_name_option_and_figure_is_documented():
    words = set(
        re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs/api.md").read_text())))
    )
    report = ktir.compile(*mlp()).report().to_dict()
    parameters = inspect.signature(ktir.compile).parameters
    assert {*ktir.__all__, *parameters, *report, *report["ops"][0]} <= words
    assert all(getattr(ktir, name) for name in ktir.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
