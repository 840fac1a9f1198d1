import logging
import os
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch

import ktir
from ktir.errors import CacheWarning
from ktir.passes.torch_to_ktir import table
from ktir.runtime import cache
from ktir.support.fingerprint import Unknowable, fingerprint

X = torch.linspace(-2, 2, 8 * 64).reshape(8, 64).half()

PASS = """
from dataclasses import dataclass
import ktir
OPFUNC = {opfunc!r}
def chosen():
    return OPFUNC
@dataclass(frozen=True)
class Swap(ktir.Pattern):
    old: str = "exp"
    def rewrite(self, op, rewriter):
        inputs = self.inputs_of(op.result, self.old)
        return bool(inputs) and self.replace(op, rewriter, chosen(), inputs)
"""


def defined(source, name):
    exec(textwrap.dedent(source), scope := {"__name__": __name__})
    return scope[name]


def layer(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU()).half()


def files(folder):
    found = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in found}


@pytest.fixture
def planned(tmp_path, caplog, monkeypatch):
    """Compiles with a cache, and gives the program and whether any pass ran."""
    monkeypatch.setenv("KTIR_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "ktir")

    def compile_(model, *args, **options):
        caplog.clear()
        program = ktir.compile(model, args or (X,), **options)
        program.ir("loops")
        return program, any("Compiling to stage s" in line for line in caplog.messages)

    return compile_


def test_a_warm_compile_plans_nothing_and_exports_the_same_bytes(planned, tmp_path):
    (cold, first), (warm, second) = planned(layer()), planned(layer())
    assert first and not second
    for name, program in (("cold", cold), ("warm", warm)):
        program.save(tmp_path / name / "saved")
        program.export_superdsc(tmp_path / name / "superdsc")
        program.export_ktir(tmp_path / name / "ktir")
    assert files(tmp_path / "cold") == files(tmp_path / "warm")
    assert cold.report().to_dict() == warm.report().to_dict()


def test_other_weights_share_the_plan(planned):
    planned(layer())
    program, ran = planned(model := layer(seed=1))
    assert not ran
    torch.testing.assert_close(program.check(X), model(X), atol=5e-3, rtol=0)


def test_the_key_covers_graph_options_target_and_source(planned, monkeypatch):
    planned(layer())
    assert planned(layer(), X[:4])[1]
    assert planned(layer(), fast_math=True)[1]
    assert planned(layer(), target=ktir.Target(lx_bytes=1 << 16))[1]
    monkeypatch.setattr(cache, "_own_source", lambda: "another release")
    assert planned(layer())[1]


def test_the_key_covers_a_pass_with_its_options_and_helpers(planned):
    def run(opfunc, **options):
        swap = defined(PASS.format(opfunc=opfunc), "Swap")(**options)
        program, ran = planned(torch.exp, passes=[swap])
        return program(X), ran

    for opfunc, options, wanted, is_new in [
        ("tanh", {}, torch.tanh, True),
        ("tanh", {}, torch.tanh, False),
        ("neg", {}, torch.neg, True),
        ("neg", {"old": "log"}, torch.exp, True),
    ]:
        result, ran = run(opfunc, **options)
        assert ran == is_new
        torch.testing.assert_close(result, wanted(X), atol=1e-2, rtol=1e-2)


def test_the_key_covers_registered_rules(planned, monkeypatch):
    def scaled(factor):
        return table.Op(lambda x: x * factor)

    for factor, is_new in ((2, True), (3, True), (2, False)):
        monkeypatch.setitem(table.OPS, "aten.exp", scaled(factor))
        program, ran = planned(torch.exp)
        assert ran == is_new and torch.equal(program(X), X * factor)


@pytest.mark.parametrize(
    "body",
    ["os.environ['MODE']", "open('mode').read()", "time.time()", "LOCK", "np.random.normal()"],
)
def test_code_that_looks_outside_has_no_fingerprint(body):
    header = "import os, time, threading, numpy as np; LOCK = threading.Lock()"
    with pytest.raises(Unknowable):
        fingerprint(defined(f"{header}\ndef f(): return {body}", "f"))


@pytest.mark.parametrize(
    "source",
    [
        "N = {0}\ndef f(): return N",
        "N = {0}\ndef f():\n    class Inner: n = N\n    return Inner.n",
        "f = (lambda n: lambda: n)({0})",
        "def f(*, n={0}): return n",
        "import functools; f = functools.partial(max, {0})",
        "class F: __slots__ = ('n',)\nf = F(); f.n = {0}",
        "class F: n = {0}\nf = F()",
        "f = [{{'n': {{{0}}}}}]; f.append(f)",
        "import numpy; f = numpy.full(2, {0})",
    ],
)
def test_a_fingerprint_follows_each_kind_of_reference(source):
    first, again, other = (fingerprint(defined(source.format(n), "f")) for n in (1, 1, 2))
    assert first == again != other


def test_a_pass_without_a_fingerprint_runs_each_time(planned, tmp_path):
    class Curious(ktir.Pass):
        def run(self, module):
            os.getcwd()

    assert all(planned(torch.exp, passes=[Curious()])[1] for _ in range(2))
    assert not (tmp_path / "cache").exists()


def test_warnings_are_the_same_warm_as_cold(planned):
    class Noisy(ktir.Pass):
        def run(self, module):
            warnings.warn("from a pass", stacklevel=1)

    for _ in range(2):
        with pytest.warns(ktir.HostOpWarning, match="lgamma"):
            planned(torch.lgamma, X)
        with pytest.raises(ktir.UnsupportedError, match="lgamma"):
            planned(torch.lgamma, X, strict=True)
        with pytest.warns(UserWarning, match="from a pass"):
            planned(torch.exp, passes=[Noisy()])


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-9], lambda d: d[:99] + d[:98:-1]])
def test_a_damaged_entry_is_compiled_again(planned, tmp_path, damage):
    planned(layer())
    whole = files(tmp_path / "cache")
    for name, data in whole.items():
        (tmp_path / "cache" / name).write_bytes(damage(data))
    assert planned(layer())[1]
    assert files(tmp_path / "cache") == whole


def test_a_folder_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(CacheWarning, match="cannot write"):
        assert torch.equal(ktir.compile(torch.neg, (X,), cache_dir=tmp_path / "file")(X), -X)
    with pytest.raises(ktir.Error, match="cache_dir must be"):
        ktir.compile(torch.neg, (X,), cache_dir=True)


def test_the_folder_drops_what_was_used_longest_ago(tmp_path):
    folder, (first, second, third) = cache.Folder(tmp_path, 250), (f"{x * 64}.graph" for x in "abc")
    (tmp_path / "notes.graph").write_bytes(bytes(1000))
    for age, name in enumerate([first, second]):
        folder.write(name, bytes(100))
        os.utime(tmp_path / name, (age, age))
    folder.read(first)
    folder.write(third, bytes(100))
    folder.write(second, bytes(251))
    assert {file.name for file in tmp_path.iterdir()} == {first, third, "notes.graph"}


def test_the_limit_comes_from_the_environment(tmp_path, monkeypatch):
    ktir.compile(layer(), (X,), cache_dir=tmp_path / "whole")
    limit = sum(map(len, files(tmp_path / "whole").values())) - 1
    monkeypatch.setenv("KTIR_CACHE_BYTES", str(limit))
    ktir.compile(layer(), (X,), cache_dir=tmp_path / "cut")
    assert 0 < sum(map(len, files(tmp_path / "cut").values())) <= limit
    monkeypatch.setenv("KTIR_CACHE_BYTES", "1 GB")
    with pytest.raises(ktir.Error, match="KTIR_CACHE_BYTES must be a number of bytes"):
        ktir.compile(layer(), (X,), cache_dir=tmp_path)


def test_torch_compile_uses_the_cache(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ktir")
    for is_warm in (False, True):
        torch.compiler.reset()
        caplog.clear()
        with torch.no_grad():
            torch.compile(layer(), backend="ktir", options={"cache_dir": tmp_path})(X)
        assert ("Compiling to stage sticks" not in caplog.messages) == is_warm


@pytest.mark.slow
def test_processes_share_a_folder(tmp_path):
    (tmp_path / "graph.mlir").write_text(ktir.compile(torch.exp, (X,)).ir("graph"))
    script = PASS.format(opfunc="tanh") + (
        "import logging; logging.basicConfig(level='INFO')\n"
        "print(ktir.compile('graph.mlir', passes=[Swap()], cache_dir='cache').ir())"
    )
    pipes = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    racing = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    texts = {process.communicate()[0] for process in racing}
    warm = subprocess.run([sys.executable, "-c", script], check=True, **pipes)
    assert texts == {warm.stdout} and "Compiling" not in warm.stderr
    assert len(list((tmp_path / "cache").iterdir())) == 5
