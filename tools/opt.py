"""`ktir-opt`: read MLIR, run passes on it and print it, with mlir-opt's flags."""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from torch_mlir import ir

from ktir.dialect import syntax
from ktir.dialect.context import mlir_context
from ktir.dialect.module import STAGES
from ktir.errors import Error
from ktir.passes.framework.pipeline import run_passes, verify_input
from ktir.passes.framework.registry import (
    GROUPS,
    PipelineStep,
    all_passes,
    options_of_pass,
    parse_pipeline,
)
from ktir.passes.pipelines import passes_to
from ktir.support.plugins import import_source
from ktir.tools import shell
from ktir.tools.diagnostics import Diagnostic, collecting, mismatches
from ktir.tools.shell import Status

SPLIT_MARKER = "// -----"

_SWITCHES = {
    "list-passes": "list the Python passes and their options",
    "split-input-file": f"treat each part between '{SPLIT_MARKER}' lines as a file of its own",
    "verify-diagnostics": "check the diagnostics against the 'expected-error' comments",
    "pretty": "print ops in their own syntax, which is the default",
    "print-upstream": "print text that upstream KTIR's tools read",
    "mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "mlir-print-debuginfo": "print locations",
    "mlir-print-op-generic": "print ops in the generic form, in dumps too",
    "mlir-print-local-scope": "print attributes in place, without aliases",
    "mlir-timing": "print the time that each pass took",
}


def build_parser() -> argparse.ArgumentParser:
    parser = shell.Parser(
        prog="ktir-opt",
        description="Read MLIR, run passes on it and print it.",
        epilog="Every other --NAME or --NAME='OPTION=VALUE ...' adds a pass, ktir's or upstream's.",
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="a file, or - for standard input")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="write to a file")
    parser.add_argument(
        "--pass-pipeline", metavar="TEXT", help="for example 'builtin.module(ktir-stickify,cse)'"
    )
    parser.add_argument(
        "--compile-to", choices=STAGES[1:], help="then run the standard pipeline up to this stage"
    )
    parser.add_argument(
        "--load-pass-plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="run a Python file (or import a module) that defines passes",
    )
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status("ktir-opt", partial(_main, sys.argv[1:] if argv is None else argv))


def _main(argv: Sequence[str]) -> int:
    flags, pipeline = _parse_arguments(argv)
    for plugin in flags.load_pass_plugin:
        import_source(plugin)
    if flags.list_passes:
        print("\n".join(_describe_passes()))
        return Status.OK
    steps = parse_pipeline(pipeline)
    filename, text = shell.read_input(flags.input)
    outputs, failed = [], False
    with mlir_context():
        for part in _parts(text) if flags.split_input_file else [text]:
            found: list[Diagnostic] = []
            with collecting(found):
                outputs.append(_process(part, filename, steps, flags))
            lines = part.split("\n")
            for each in mismatches(found, filename, lines) if flags.verify_diagnostics else found:
                print(each.render(filename, lines), file=sys.stderr)
                failed |= each.severity == "error"
    if not failed or flags.output == "-":
        shell.write_output(flags.output, f"\n{SPLIT_MARKER}\n".join(outputs))
    return Status.ERROR if failed else Status.OK


def _parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, str]:
    """Returns the flags, and the pipeline that the remaining options spell."""
    parser = build_parser()
    ours, passes = [], []
    for argument in argv:
        # As in LLVM's tools, one dash is as good as two.
        option = re.fullmatch(r"--?([a-z][\w-]+)(=.*)?", argument, re.S)
        if option is None:
            ours.append(argument)
        elif f"--{option[1]}" in parser._option_string_actions:
            ours.append(f"--{option[1]}{option[2] or ''}")
        else:
            passes.append(f"{option[1]}{{{option[2][1:]}}}" if option[2] else option[1])
    flags = parser.parse_args(ours)
    if passes and flags.pass_pipeline is not None:
        parser.error(f"--pass-pipeline cannot be combined with --{passes[0]}")
    if flags.pretty and (flags.print_upstream or flags.mlir_print_op_generic):
        parser.error("--pretty cannot be combined with --print-upstream or --mlir-print-op-generic")
    return flags, flags.pass_pipeline or ",".join(passes)


def _parts(text: str) -> Iterator[str]:
    """Yields each part, padded with blank lines so that it keeps the file's line numbers."""
    above = 0
    for part in re.split(rf"(?m)^{SPLIT_MARKER}[ \t]*$", text):
        yield "\n" * above + part
        above += part.count("\n")


def _process(text: str, filename: str, steps: list[PipelineStep], flags: argparse.Namespace) -> str:
    module = syntax.read_upstream(text, filename).operation
    run = partial(
        run_passes,
        module,
        verify_each=True,
        print_after_all=flags.mlir_print_ir_after_all,
        debuginfo=flags.mlir_print_debuginfo,
        pretty=not flags.mlir_print_op_generic,
        timing=flags.mlir_timing,
    )
    try:
        verify_input(module)
        if steps:
            run(steps)
        if flags.compile_to:
            for batch in passes_to(module, flags.compile_to):
                run(batch)
        return _print(module, flags).rstrip("\n") + "\n"
    except Error as error:
        shell.show_traceback(error)
        raise


def _print(module: ir.Operation, flags: argparse.Namespace) -> str:
    if flags.print_upstream:
        return syntax.print_upstream(module)
    if not flags.mlir_print_op_generic:
        aliases = not flags.mlir_print_local_scope
        return syntax.print_pretty(module, flags.mlir_print_debuginfo, aliases)
    text: str = module.get_asm(
        enable_debug_info=flags.mlir_print_debuginfo,
        print_generic_op_form=True,
        use_local_scope=flags.mlir_print_local_scope,
        assume_verified=True,
    )
    return syntax.with_df16(text)


def _describe_passes() -> Iterator[str]:
    for kind in all_passes():
        summary = (inspect.getdoc(kind) or "").partition("\n")[0]
        yield f"--{kind.name:<24} {summary}"
        for name, field in options_of_pass(kind).items():
            yield f"    {name}={field.default}"
    for name, members in GROUPS.items():
        yield f"--{name:<24} Run {', '.join(members)}."


if __name__ == "__main__":
    sys.exit(main())
