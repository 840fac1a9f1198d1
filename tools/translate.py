"""`ktir-translate`: from planned MLIR to other formats, and verifiers for anyone's files."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from ktir import superdsc
from ktir.dialect.context import mlir_context
from ktir.dialect.syntax import print_pretty, print_upstream, read_upstream
from ktir.errors import Error
from ktir.machine.options import INTRINSICS
from ktir.passes.framework.pipeline import run_passes, verify_input
from ktir.passes.pipelines import passes_to
from ktir.superdsc import emit
from ktir.tools import shell
from ktir.tools.diagnostics import Diagnostic, collecting
from ktir.tools.shell import Status


def build_parser() -> argparse.ArgumentParser:
    parser = shell.Parser(
        prog="ktir-translate",
        description="Translate MLIR, after running whatever remains of the pipeline.",
    )
    parser.add_argument("input", nargs="?", default="-", help="a path, or - for standard input")
    parser.add_argument("-o", dest="output", metavar="FOLDER", help="the folder to write")
    parser.add_argument(
        "--schema", choices=emit.SCHEMAS, default="classic", help="the schema of SuperDSC to write"
    )
    parser.add_argument(
        "--intrinsics",
        choices=INTRINSICS,
        default="math",
        help="upstream KTIR's dialect for exp and such",
    )
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--pretty", action="store_true", help="print as ktir-opt does by default")
    forms.add_argument(
        "--mlir-print-op-generic", action="store_true", help="print ktir ops in the generic form"
    )
    actions = parser.add_mutually_exclusive_group(required=True)
    for name, text in {
        "--to-superdsc": "write a SuperDSC bundle for each kernel, and a manifest",
        "--to-upstream": "write a file for each function, or without -o print the whole module",
        "--verify-superdsc": "check an export, a bundle's folder or one JSON file",
        "--verify-ktir": "check a file, or each in a folder, against the rules of IBM's scheduler",
    }.items():
        actions.add_argument(name, action="store_true", help=text)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    flags = parser.parse_args(argv)
    if flags.to_superdsc and flags.output in (None, "-"):
        parser.error("--to-superdsc needs -o FOLDER")
    if flags.intrinsics != "math" and (not flags.to_upstream or flags.output in (None, "-")):
        parser.error(f"--intrinsics {flags.intrinsics} needs --to-upstream and -o FOLDER")
    prints = flags.to_upstream and flags.output in (None, "-")
    if (flags.pretty or flags.mlir_print_op_generic) and not prints:
        form = "--pretty" if flags.pretty else "--mlir-print-op-generic"
        parser.error(f"{form} needs --to-upstream without -o FOLDER")
    if flags.verify_superdsc and flags.input == "-":
        parser.error("--verify-superdsc needs a path")
    verifier = _verify if flags.verify_superdsc else _verify_ktir
    action = verifier if flags.verify_superdsc or flags.verify_ktir else _translate
    return shell.exit_status(parser.prog, partial(action, flags))


def _verify(flags: argparse.Namespace) -> int:
    count = len(superdsc.verify(flags.input))
    print(f"{flags.input}: no faults in {count} SuperDSC file{'s' * (count != 1)}")
    return Status.OK


def _verify_ktir(flags: argparse.Namespace) -> int:
    from ktir.upstream.legality import obstacles_in

    folder = Path(flags.input)
    files = sorted([*folder.glob("*.mlir"), *folder.glob("*.ktir")]) if folder.is_dir() else []
    if folder.is_dir() and not files:
        raise Error(f"{folder} has no .mlir or .ktir file")
    status = Status.OK
    for path in map(str, files or [flags.input]):
        filename, text = shell.read_input(path)
        found: list[Diagnostic] = []
        with mlir_context(), collecting(found):
            module = read_upstream(text, filename)
            verify_input(module.operation)
            if "ktir.stage" in module.operation.attributes:
                raise Error("this is a stage of a program; export it with --to-upstream first")
            if not (functions := obstacles_in(module.operation)):
                raise Error("there is no function with a body")
            for each in chain.from_iterable(functions.values()):
                message = f"{each.message} [{each.need.value}]"
                found.append(Diagnostic.at(each.op.location, "error", message))
        if _show(found, filename, text) == Status.OK:
            print(f"{filename}: meets the scheduler's rules")
        else:
            status = Status.ERROR
    return status


def _translate(flags: argparse.Namespace) -> int:
    filename, text = shell.read_input(flags.input)
    found: list[Diagnostic] = []
    with mlir_context(), collecting(found):
        module = read_upstream(text, filename).operation
        verify_input(module)
        is_program = "ktir.stage" in module.attributes
        if is_program or flags.to_superdsc:
            last = "scratchpad" if flags.to_superdsc else "loops"
            for batch in passes_to(module, last):
                run_passes(module, batch)
        if flags.to_superdsc:
            emit.write_export(module, flags.output, flags.schema)
        elif flags.output in (None, "-"):
            # A lone kernel has no ktir ops, and stays as upstream's own tools need it.
            custom = flags.pretty or (is_program and not flags.mlir_print_op_generic)
            sys.stdout.write(print_pretty(module) if custom else print_upstream(module))
        else:
            from ktir import upstream

            upstream.write_export(module, flags.output, intrinsics=flags.intrinsics)
    return _show(found, filename, text)


def _show(found: Sequence[Diagnostic], filename: str, text: str) -> int:
    for diagnostic in found:
        print(diagnostic.render(filename, text.split("\n")), file=sys.stderr)
    return Status.ERROR if any(each.severity == "error" for each in found) else Status.OK


if __name__ == "__main__":
    sys.exit(main())
