"""`ktir`: compile, run, verify and report on a model. This file is its flags and its output."""

import argparse
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib.metadata import version
from math import inf
from typing import Any

from rich.console import Console
from rich.text import Text

from ktir.machine.options import INTRINSICS, NUMERICS, PLANNERS, RUNTIMES, SCHEMES
from ktir.tools import shell

_COMMANDS = {
    "compile": "compile a model, and save or export it",
    "run": "run a model in the simulator",
    "verify": "run a model under the checker, and compare it with PyTorch",
    "report": "print a model's modelled cost, and write it as a page",
}
_TARGET_HELP = "a JSON file of ktir.Target's fields, or torch-spyre for its gaps between launches"
_TP_PLAN_HELP = 'how the cards divide the layers, as in \'{"*.up_proj": "colwise"}\''


def build_parser() -> argparse.ArgumentParser:
    parser = shell.Parser(prog="ktir", description="Compile PyTorch models for IBM's Spyre.")
    parser.add_argument("--version", action="version", version=f"ktir {version('ktir')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    compile, run, verify, report = (
        commands.add_parser(name, help=text, description=text, parents=[_shared_flags()])
        for name, text in _COMMANDS.items()
    )
    add = compile.add_argument
    add("-o", "--output", metavar="FOLDER", help="save the program")
    add("--superdsc", metavar="FOLDER", help="export SuperDSC bundles")
    add("--schema", choices=("classic", "lean"), default="classic", help="the SuperDSC schema")
    add("--ktir", metavar="FOLDER", help="export upstream KTIR")
    add("--intrinsics", choices=INTRINSICS, default="math", help="KTIR's dialect for exp and such")
    add("--print-ir", metavar="STAGE", help="print a stage's MLIR in place of the summary")
    add("--pretty", action="store_true", help="print it in the custom syntax, as is the default")
    add("--mlir-print-op-generic", action="store_true", help="print it in the generic form")
    add("--mlir-print-debuginfo", action="store_true", help="print each op's module and line too")
    add = run.add_argument
    add("-o", "--output", metavar="FILE", help="write the results as .npz or .safetensors")
    add("--check", action="store_true", help="run under the checker")
    add = verify.add_argument
    add("--threshold", type=_threshold, default=1e-2, help="the largest error to pass (0.01)")
    add("--expect", metavar="FILE", help="compare with these results, not with PyTorch")
    add("--text", metavar="FILE", help="compare a language model's perplexity on this text")
    add("--no-modules", dest="modules", action="store_false", help="skip the per-module errors")
    add = report.add_argument
    add("-o", "--output", metavar="FILE", help="the page (report.html, or none with --json)")
    text = "compare the plans of two programs, module by module"
    add = commands.add_parser("diff", help=text, description=text).add_argument
    for name in "a", "b":
        add(name, metavar=name.upper(), help="a saved program, or FILE.mlir at any stage")
    add("--json", action="store_true", help="print one JSON object")
    text = "generate text in the simulator, and give the modelled times"
    generate = commands.add_parser("generate", help=text, description=text)
    add = generate.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder")
    add("prompt", metavar="PROMPT")
    add("--max-new-tokens", type=_count, default=32, metavar="N", help="the most to generate (32)")
    add("--raw", action="store_true", help="do not wrap the prompt in the model's chat template")
    _add_options(generate)
    text = "serve a model on the simulated card, with vLLM's OpenAI API"
    serve = commands.add_parser(
        "serve",
        help=text,
        description=text,
        usage="ktir serve MODEL [flags]",
        epilog="All other flags are vLLM's, which `vllm serve --help` lists. MODEL is a Hugging "
        "Face name or folder. It listens on 127.0.0.1:8000 unless --host or --port is given.",
        allow_abbrev=False,
    )
    serve.set_defaults(load_pass_plugin=[], passes=None)
    _add_plain_options(serve.add_argument_group("compiling"))
    text = "model a deployment from its config: cards, memory, latency and throughput"
    _add_sizing(commands.add_parser("size", help=text, description=text))
    text = "find which unconfirmed readings of the back end hold on a card, and time kernels on it"
    add = commands.add_parser("probe", help=text, description=text).add_argument
    add("--runtime", choices=RUNTIMES, default=RUNTIMES[0], help=f"where to run ({RUNTIMES[0]})")
    add("-o", "--output", metavar="FILE", help="time kernels too, and write their times as CSV")
    add("--target", metavar="FILE", help="the card whose times the interpreter models")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _add_sizing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "a Hugging Face name, folder, config.json or PEFT adapter, FILE.py:FACTORY or FILE.pt2"
    add("model", nargs="+", metavar="MODEL", help=f"{kinds}; several share the cards")
    counts: dict[str, Any] = {"type": _counts, "metavar": "N,..."}
    count: dict[str, Any] = {"type": _count, "metavar": "N"}
    add("--cards", **counts, default="1,2,4,8", help="cards that divide the model (1,2,4,8)")
    add("--batch", **counts, help="sequences served at once (1; under load, up to 8)")
    add("--context", **counts, help="tokens in a sequence (2048; under load, the longest request)")
    add("--quantize", type=_words, default="none", metavar="NAME,...", help="none, int8, fp8, int4")
    add("--dtype", metavar="NAME", help="the model's type (float16; under load, as `serve` has it)")
    add("--cache-dtype", choices=("fp8",), help="keep keys and values in 8 bits")
    add("--first-token-ms", type=_threshold, metavar="MS", help="the longest wait for a reply")
    add("--next-token-ms", type=_threshold, metavar="MS", help="the longest gap between tokens")
    add("--tp-plan", type=_json, metavar="JSON", help=_TP_PLAN_HELP)
    add("--target", metavar="FILE", help=_TARGET_HELP)
    add("-o", dest="page", metavar="FILE", help="write a page with plots")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("under load, which needs vLLM").add_argument
    add("--rate", type=_rates, metavar="R,...", help="requests a second")
    add("--prompt", **count, help="the tokens in each request (1024)")
    add("--output", **count, help="the tokens in each answer (64)")
    add("--requests", **count, help="how many requests each replica gets (200)")
    add("--seed", type=int, metavar="N", help="the seed for the times of the requests (0)")
    add("--trace", metavar="FILE", help="requests in CSV, with the columns time, prompt and output")
    add = parser.add_argument_group("fine-tuning").add_argument
    text = "size fine-tuning of all weights (full) or of adapters (lora); alone, it sizes both"
    add("--train", type=_words, nargs="?", const=True, metavar="HOW,...", help=text)
    add("--replicas", **counts, help="copies of the model that divide the batch (1)")
    add("--accumulate", **count, help="the steps in one update (1)")
    add("--lora-rank", **count, help="the rank of the adapter on each linear layer (16)")
    text = "work out each layer's activations again in the backward pass"
    add("--checkpointing", action="store_true", default=None, help=text)


def _shared_flags() -> shell.Parser:
    parser = shell.Parser(add_help=False)
    add = parser.add_argument_group("the model").add_argument
    add(
        "model",
        metavar="MODEL",
        help="hf:NAME, a Hugging Face folder, FILE.py:FACTORY, FILE.pt2, FILE.mlir or a saved "
        "program; .py and .pt2 files run code",
    )
    add("-i", "--inputs", metavar="FILE", help="arguments by name, as .npz or .safetensors")
    add("--batch", type=_count, metavar="N", help="a Hugging Face model's batch size (1)")
    add("--seq", type=_count, metavar="N", help="a Hugging Face model's sequence length (128)")
    add("--meta", action="store_true", help="plan a Hugging Face model from its config alone")
    _add_options(parser)
    return parser


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    group = parser.add_argument_group("compiling")
    _add_plain_options(group)
    add = group.add_argument
    text = "compile in this type (the model's own, or float16 for a Hugging Face model)"
    add("--dtype", choices=("float16", "bfloat16", "float32"), help=text)
    add("--load-pass-plugin", action="append", default=[], metavar="FILE", help="a file of passes")
    add("--passes", metavar="TEXT", help="a plugin's passes to add, as in 'a,b{x=1}'")


def _add_plain_options(group: argparse._ArgumentGroup) -> None:
    """Adds the options that are plain values, which a server can send to its engine's process."""
    add = group.add_argument
    add("--target", metavar="FILE", help=_TARGET_HELP)
    add("--cache-dir", metavar="FOLDER", help="keep plans for later runs ($KTIR_CACHE_DIR)")
    add("--cores", type=_count, metavar="N", help="cores to use, up to 32 ($SENCORES, or 32)")
    add("--cards", type=_count, metavar="N", help="cards that divide the model, up to 8 (1)")
    add("--tp-plan", type=_json, metavar="JSON", help=_TP_PLAN_HELP)
    text = "keep intermediate results in the cores' scratchpads ($LX_PLANNING, or on)"
    add("--lx-planning", action=argparse.BooleanOptionalAction, help=text)
    add("--planner", choices=PLANNERS, help="search for a plan, or use Torch-Spyre's rules (joint)")
    text = 'how the cores share a matmul, as in \'{"*.q_proj": {"m": 4, "n": 8}}\''
    add("--splits", type=_json, metavar="JSON", help=text)
    add("--numerics", choices=NUMERICS, help="dl16 stores 16-bit floats as the card does (ieee)")
    add("--fast-math", action="store_true", default=None, help="allow cheaper, less exact forms")
    add("--quantize", choices=SCHEMES, help="compute linear layers in a narrow format")
    add(
        "--quantize-exclude",
        action="append",
        metavar="PATH",
        help="a module that is not to be quantised",
    )
    add("--strict", action="store_true", default=None, help="refuse ops that would run on the host")


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    flags, others = parser.parse_known_args(argv)
    if flags.command == "serve":
        return shell.exit_status("ktir", partial(_serve, flags, others))
    return shell.exit_status("ktir", partial(_main, parser.parse_args(argv)))


def _serve(flags: argparse.Namespace, others: Sequence[str]) -> int:
    from ktir.integrations.vllm.serve import serve
    from ktir.tools.models import options_from

    serve(others, options_from(flags))
    return shell.Status.OK


def _main(flags: argparse.Namespace) -> int:
    flags.stdout = sys.stdout
    try:
        # A model's own prints must not end up in the JSON or the IR.
        with redirect_stdout(sys.stderr), _progress(), _brief_warnings():
            from ktir.tools import commands

            fields, shown, status = getattr(commands, flags.command)(flags)
    except Exception as error:
        if flags.json:
            print(json.dumps({"ok": False, "message": shell.describe(error)}))
        raise
    if flags.json:
        print(json.dumps({"ok": True} | fields))
    elif isinstance(shown, str):
        sys.stdout.write(shown)
    elif sys.stdout.isatty():
        Console().print(shown)
    else:
        from ktir.report.table import plain_text

        print(plain_text(shown))
    return int(status)


@contextmanager
def _progress() -> Iterator[None]:
    """On a terminal, show the latest message of ktir's log beside a spinner."""
    if not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status("Starting") as spinner:

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                spinner.update(Text(record.getMessage()))

        log, handler = logging.getLogger("ktir"), Handler()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


@contextmanager
def _brief_warnings() -> Iterator[None]:
    """Show ktir's warnings as one line each. Those of libraries are not the user's to act on."""

    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category.__module__.startswith("ktir."):
            print(f"ktir: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings(action="default"):
        warnings.showwarning = show
        yield


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not '{text}'")
    return int(text)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _counts(text: str) -> list[int]:
    return list(map(_count, _words(text)))


def _rates(text: str) -> list[float]:
    return list(map(_threshold, _words(text)))


def _threshold(text: str) -> float:
    try:
        if 0 <= float(text) < inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number that is not negative, not '{text}'")


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected JSON: {error}") from None


if __name__ == "__main__":
    sys.exit(main())
