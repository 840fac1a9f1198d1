"""The reader takes text as people save it, points at their mistakes, and survives anything."""

import codecs
import random
import re
from pathlib import Path

import pytest
from torch_mlir import ir

import ktir
from helpers.reference import reference_path
from ktir.dialect.bindings import functions
from ktir.dialect.context import mlir_context
from ktir.dialect.syntax import argument_names, limits, print_upstream, read_text, read_upstream

SAMPLES = [
    re.sub(r"(?m)^//.*\n", "", (Path(__file__).parent / name).read_text())
    for name in ("roundtrip.mlir", "drafts.mlir")
]
TOKEN = re.compile(r'"[^"]*"|->|[>=]=|(?:[?\d]+x)+\w+|[%#!@^]?[\w.]+(?:#\d+)?|\S')


def generic(text):
    with mlir_context():
        return str(read_upstream(text))


def error_of(text):
    with pytest.raises(ktir.Error) as raised:
        generic(text)
    return str(raised.value)


def assert_round_trip(text):
    with mlir_context():
        module = read_upstream(text)
        assert str(read_upstream(print_upstream(module.operation))) == str(module)


RESPELLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", " // note\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: "\t".join(TOKEN.findall(text)),
    "one line": lambda text: text.replace("\n", " "),
    "comments": lambda text: ' // "ktdp.load %x { <\n'.join(TOKEN.findall(text)),
    "non-ASCII comments": lambda text: text.replace("\n", " // größe → 行\u2028x\n"),
}


@pytest.mark.parametrize("respelling", RESPELLINGS)
def test_layout_changes_nothing(respelling):
    for sample in SAMPLES:
        assert generic(RESPELLINGS[respelling](sample)) == generic(sample)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_in_unicode_encodings(tmp_path, encoding):
    (path := tmp_path / "k.mlir").write_bytes("// é\r\nmodule {}\r\n".encode(encoding))
    assert read_text(path) == "// é\nmodule {}\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("module {}\n// é".encode("latin-1"), r"k\.mlir:2: error: not valid UTF-8"),
        (codecs.BOM_UTF16_LE + b"m", "not valid UTF-16"),
        ("module {}".encode("utf-16-le"), "zero bytes"),
        (b"ML\xefR\x0d", "bytecode"),
    ],
)
def test_unreadable_files(tmp_path, content, message):
    path = tmp_path / "k.mlir"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ktir.Error, match=message):
        read_text(path)


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("%x = ktdp.load %t : <8xindex> -> tensor<8xf16> %y = arith.negf %gone : f16", "%gone"),
        ('%x = ktdp.load %t {note = "größe"} : <8xindex> -> tensor<8x float>', " float"),
        ("%x = ktdp.load %t : <8xindex> into tensor<8xf16>", "into"),
        ("%x = ktdp.load %t : <8xindex> → tensor<8xf16>", "→"),
        ("\t%x = ktdp.load %t : <8xindex> -> tensor<4xf16>", "ktdp.load"),
    ],
)
def test_errors_give_the_users_line_and_column(line, culprit):
    text = f"// é\nfunc.func @f(%t: !ktdp.access_tile<8xindex>) {{\n{line}\nreturn }}"
    place = re.match(r"<text>:3:(\d+): error: ", error_of(text))
    assert place and int(place[1]) == line.index(culprit) + 1


def test_ops_and_arguments_remember_the_text():
    text = "func.func @f(%rows: index, %arg1: index) {\n"
    text += "  %0 = ktdp.get_compute_tile_id : index\n  return\n}"
    with mlir_context():
        module = read_upstream(text, "k.mlir")
        function = functions(module.operation)["f"]
        assert argument_names(function) == ["rows", "arg1"]
        first = function.regions[0].blocks[0].operations[0]
        assert first.location == ir.Location.file("k.mlir", 2, 8)


def chain(link):
    return "#a0 = 1\n" + "".join(f"#a{n + 1} = {link.format(f'#a{n}')}\n" for n in range(999))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {" * 20_000, "brackets nest more than"),
        ("}" * 20_000 + "module {" * 20_000, "brackets nest more than"),
        ("!t = " + "tuple<" * 20_000, "brackets nest more than"),
        ("#m = affine_map<(d) -> (" + "-" * 20_000 + "d)>", "more than 200 operators"),
        ("#m = affine_map<(d) -> (d" + " floordiv 2" * 20_000 + ")>", "more than 200 operators"),
        (chain("[{0}]"), "aliases nest more than"),
        (chain("[{0}, {0}]"), "which is too many"),
    ],
    ids=["regions", "closers", "types", "negations", "divisions", "alias depth", "alias growth"],
)
def test_limits(text, message):
    assert message in error_of(text)


def test_the_deepest_nesting_is_read_and_printed():
    assert_round_trip("module {" * limits.MAX_NESTING + "}" * limits.MAX_NESTING)


def test_the_deepest_ktdp_regions_are_refused_without_recursing_too_far():
    produce = "%f = ktdp.inter_tile_produce producer_tiles_per_group = #s -> !f {"
    depth = limits.MAX_NESTING
    assert "undefined symbol alias" in error_of(produce * depth + "}" * depth)


def test_size_limit(monkeypatch, tmp_path):
    monkeypatch.setattr("ktir.dialect.syntax.reader.MAX_SIZE", 1 << 20)
    (path := tmp_path / "k.mlir").write_text(text := " " * (2 << 20))
    assert "larger than 1 MiB" in error_of(text)
    with pytest.raises(ktir.Error, match="larger than 1 MiB"):
        read_text(path)


def mutated(tokens, rng):
    tokens = list(tokens)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        at, other = rng.randrange(len(tokens)), rng.randrange(len(tokens))
        run = slice(at, at + rng.choice([1, 1, 2, 8]))
        match rng.choice(["cut", "swap", "repeat", "replace", "truncate"]):
            case "cut":
                tokens[run] = [""]
            case "swap":
                tokens[at], tokens[other] = tokens[other], tokens[at]
            case "repeat":
                tokens[run] *= rng.choice([2, 2, 300])
            case "replace":  # by its own kind, which gets past the parser to the verifiers
                tokens[at] = rng.choice([each for each in tokens if each[:1] == tokens[at][:1]])
            case "truncate":
                del tokens[at + 1 :]
    return " ".join(tokens)


def seeds():
    """Each function of the samples with its aliases, in both syntaxes."""
    for sample in SAMPLES:
        aliases, *bodies = re.split(r"(?m)^(?=func\.func)", sample)
        for text in (aliases + body for body in bodies):
            yield from (TOKEN.findall(text), TOKEN.findall(generic(text)))


@pytest.mark.slow
def test_fuzzed_text_is_read_or_refused_with_a_place():
    rng, samples, accepted = random.Random(0), list(seeds()), 0
    for _ in range(3000):
        text = mutated(rng.choice(samples), rng)
        with mlir_context():
            try:
                module = read_upstream(text)
            except ktir.Error as error:
                assert re.match(r"<text>:1:\d+: error: ", str(error)), text
                continue
            read_upstream(print_upstream(module.operation))
            accepted += 1
    assert 100 < accepted < 1500


def test_reference_kernels_round_trip():
    paths = list(reference_path("ktir", "kernels").glob("*.mlir"))
    assert paths
    for path in paths:
        assert_round_trip(read_text(path))


def test_ktir_cpu_examples_round_trip():
    examples = Path(pytest.importorskip("ktir_cpu").__file__).parents[1] / "examples"
    paths = list(examples.glob("*/*.[mk][lt]ir"))
    if not paths:
        pytest.skip("ktir-cpu is installed without its examples")
    for path in paths:
        assert_round_trip(read_text(path))
