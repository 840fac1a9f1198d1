"""What each of the `ktir` command's subcommands does."""

import argparse
from math import isfinite
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

import ktir
from ktir.accuracy import Accuracy, deviation
from ktir.dialect.syntax import read_text
from ktir.errors import CheckError, Error
from ktir.machine.formats import Array
from ktir.report import diff as plan_diff
from ktir.report.report import BUSY, FLOAT32_ADVICE
from ktir.report.table import kernel_tables, summary, table
from ktir.support.arrays import read_arrays, suffix_of, write_arrays
from ktir.tools.models import (
    SEQUENCE_LENGTH,
    Model,
    is_hugging_face,
    open_model,
    open_program,
    options_from,
    target_from,
)
from ktir.tools.shell import Status


class Outcome(NamedTuple):
    """One result in two forms: for `--json`, and for a person."""

    fields: dict[str, Any]
    shown: RenderableType
    status: Status = Status.OK


def compile(flags: argparse.Namespace) -> Outcome:
    model = open_model(flags)
    program = model.compile()
    if flags.output:
        program.save(flags.output)
    if flags.superdsc:
        program.export_superdsc(flags.superdsc, flags.schema)
    if flags.ktir:
        program.export_ktir(flags.ktir, intrinsics=flags.intrinsics)
    written = [folder for folder in (flags.output, flags.superdsc, flags.ktir) if folder]
    if flags.print_ir:
        locations, pretty = flags.mlir_print_debuginfo or None, not flags.mlir_print_op_generic
        text = program.ir(flags.print_ir, locations=locations, pretty=pretty)
        return Outcome({"written": written, "ir": text}, text)
    if program.variant.stages.planned != "scratchpad":
        return Outcome({"written": written}, _wrote(written))
    report = program.report().to_dict()
    fields = {name: value for name, value in report.items() if name != "ops"}
    advice = [Text(note) for note in report["notes"] if note == FLOAT32_ADVICE]
    return Outcome(fields | {"written": written}, Group(summary(report), *advice, _wrote(written)))


def run(flags: argparse.Namespace) -> Outcome:
    written = [flags.output] if flags.output and suffix_of(flags.output) else []
    results = open_model(flags).run(flags.check)
    if flags.output:
        write_arrays(flags.output, results)
    fields = {name: {"shape": x.shape, "dtype": str(x.dtype)} for name, x in results.items()}
    rows = [(name, list(x.shape), x.dtype, *_extremes(x)) for name, x in results.items()]
    shown = table(["Result", "Shape", "Dtype", ">Least", ">Greatest"], rows)
    return Outcome({"outputs": fields, "written": written}, Group(shown, _wrote(written)))


def verify(flags: argparse.Namespace) -> Outcome:
    try:
        if flags.text:
            return _perplexity(flags)
        accuracy = _accuracy(open_model(flags), flags)
    except CheckError as fault:
        shown = Text(f"The checker found a fault: {fault}")
        return Outcome({"ok": False, "fault": str(fault)}, shown, Status.WRONG)
    passed = Text("The checker found no fault.")
    if accuracy is None:
        remark = Text("Nothing was compared: that needs a PyTorch model or --expect.")
        return Outcome({"ok": True, "fault": None, "error": None}, Group(passed, remark))
    worst = sorted(accuracy.modules, key=lambda module: -module.error)[:10]
    rows = [(each.module, f"{each.error:.2e}", f"{each.largest:.3g}") for each in worst]
    tables = [table(["Least accurate", ">Error", ">Largest value"], rows)] if rows else []
    return Outcome(
        accuracy.to_dict() | {"fault": None},
        Group(*tables, passed, Text(str(accuracy))),
        Status.OK if accuracy.ok else Status.WRONG,
    )


def report(flags: argparse.Namespace) -> Outcome:
    if (model := open_model(flags)).is_kernel():
        return _kernel_report(model, flags)
    report = model.compile().report()
    page = flags.output or (None if flags.json else "report.html")
    if page:
        report.write_html(page, title=flags.model)
    return Outcome(report.to_dict(), Group(report.__rich__(), _wrote([page] if page else [])))


def diff(flags: argparse.Namespace) -> Outcome:
    programs = (open_program(name) for name in (flags.a, flags.b))
    a, b = ({name: each.entry(name).report() for name in each.entries} for each in programs)
    entries = plan_diff.compare(a, b)
    unmatched = [name for name in a | b if (name in a) != (name in b) and len(a) + len(b) > 2]
    remarks = (Text(f"Only one of them has the entry point {name!r}.") for name in unmatched)
    return Outcome(
        {"entries": entries, "unmatched": unmatched}, Group(plan_diff.tables(entries), *remarks)
    )


def generate(flags: argparse.Namespace) -> Outcome:
    from ktir.integrations.hugging_face.text import Prompted

    name, options = flags.model.removeprefix("hf:"), options_from(flags)
    prompted = Prompted(name, flags.prompt, flags.dtype or "float16", flags.raw)
    length = prompted.length + flags.max_new_tokens
    generator = ktir.compile_generator(prompted.model, length, **options)
    times: list[float] = []
    with ktir.profile() as profile:
        text = prompted.complete(
            generator,
            flags.max_new_tokens,
            on_text=lambda text: flags.json or print(text, end="", file=flags.stdout, flush=True),
            on_token=lambda: times.append(sum(map(profile.to_dict().__getitem__, BUSY)) / 1000),
        )
    rate = (len(times) - 1) * 1000 / (times[-1] - times[0]) if len(times) > 1 else None
    fields = {"text": text, "tokens": len(times), "first_token_ms": times[0], "tokens_per_s": rate}
    then = f", then {rate:,.1f} tokens per second" if rate else ""
    return Outcome(fields, f"\n\nModelled: {times[0]:,.2f} ms to the first token{then}.\n")


def size(flags: argparse.Namespace) -> Outcome:
    names = ("cards", "batch", "context", "quantize", "dtype", "cache_dtype", "tp_plan")
    limits = ("first_token_ms", "next_token_ms")
    load = ("rate", "prompt", "output", "requests", "seed", "trace")
    tuning = ("train", "replicas", "accumulate", "lora_rank", "checkpointing")
    given = {name: getattr(flags, name) for name in (*names, *limits, *load, *tuning)}
    models = [name.removeprefix("hf:") for name in flags.model]
    sizing = ktir.size(models, **given, target=target_from(flags))
    if flags.page:
        sizing.write_html(flags.page, title=" and ".join(flags.model))
    return Outcome(
        sizing.to_dict(), Group(sizing.__rich__(), _wrote([flags.page] * bool(flags.page)))
    )


def _kernel_report(model: Model, flags: argparse.Namespace) -> Outcome:
    if unused := ["-o"] * bool(flags.output) + sorted(model.options.keys() - {"target"}):
        raise Error(f"{model.name} is a lone kernel, so {unused[0]} does not apply")
    kernel, arrays = model.kernel()
    fields = kernel.report(model.options.get("target"), **arrays).to_dict()
    return Outcome(fields, kernel_tables(fields))


def _perplexity(flags: argparse.Namespace) -> Outcome:
    if not is_hugging_face(flags.model):
        raise Error(f"--text needs hf:NAME or a Hugging Face folder, which {flags.model} is not")
    if given := [name for name in ("inputs", "expect", "batch", "meta") if getattr(flags, name)]:
        raise Error(f"--text cannot be combined with --{given[0]}")
    text = read_text(flags.text)
    from ktir.integrations.hugging_face.perplexity import compare_perplexity

    name, dtype = flags.model.removeprefix("hf:"), flags.dtype or "float16"
    ours, theirs, tokens = compare_perplexity(
        name, text, flags.seq or SEQUENCE_LENGTH, dtype, options_from(flags)
    )
    ok = ours / theirs <= 1 + flags.threshold
    figures = {"perplexity": ours, "pytorch_perplexity": theirs, "ratio": ours / theirs}
    fields = {name: x if isfinite(x) else None for name, x in figures.items()}
    shown = (
        f"The checker found no fault.\nThe perplexity on {tokens:,} tokens is {ours:,.2f}, and "
        f"PyTorch's in float32 is {theirs:,.2f}. The ratio is {ours / theirs:.3f}, "
        f"{'within' if ok else 'over'} the limit of {1 + flags.threshold:g}.\n"
    )
    return Outcome(
        {"ok": ok, "fault": None, "threshold": flags.threshold, "tokens": tokens} | fields,
        shown,
        Status.OK if ok else Status.WRONG,
    )


def probe(flags: argparse.Namespace) -> Outcome:
    from ktir.probe import probe

    probed, written = probe(flags.runtime, flags.output, target_from(flags)), flags.output
    rows = [
        (
            each.name,
            "yes" if each.holds else "no",
            "; ".join(filter(None, (each.reading, each.why))),
        )
        for each in probed.readings
    ]
    held = sum(each.holds for each in probed.readings)
    lines = [f"{held} of {len(rows)} readings hold on the runtime {flags.runtime}."]
    lines += [f"Not timed: {why}" for why in probed.untimed]
    lines += [f"Wrote {probed.timed} {probed.times} times to {written}"] if written else []
    fields = probed._asdict() | {"readings": [each._asdict() for each in probed.readings]}
    return Outcome(
        fields | {"ok": held == len(rows), "runtime": flags.runtime},
        Group(table(["Probe", "Holds", "Reading"], rows), *map(Text, lines)),
        Status.OK if held == len(rows) else Status.WRONG,
    )


def _accuracy(model: Model, flags: argparse.Namespace) -> Accuracy | None:
    if model.example is not None and not flags.expect:
        example, options = model.example, model.options | {"modules": flags.modules}
        return ktir.verify(
            example.model, example.args, example.kwargs, threshold=flags.threshold, **options
        )
    expected = read_arrays(flags.expect) if flags.expect else {}
    results = model.run(check=True)
    if unknown := sorted(expected.keys() - results.keys()):
        raise Error(f"{flags.expect} has {unknown[0]}, but the results are {', '.join(results)}")
    found = [deviation(name, results[name], array) for name, array in expected.items()]
    return Accuracy(flags.threshold, max(each.error for each in found), found) if found else None


def _extremes(array: Array) -> tuple[str, str]:
    if not array.size or array.dtype.kind == "c":
        return "", ""
    return f"{float(array.min()):.4g}", f"{float(array.max()):.4g}"


def _wrote(paths: list[str]) -> Group:
    return Group(*(Text(f"Wrote {path}") for path in paths))
