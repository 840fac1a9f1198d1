"""The driver that runs passes on MLIR's pass manager."""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from ktir.dialect.module import set_stage, stage_of
from ktir.dialect.syntax import print_pretty
from ktir.errors import Error
from ktir.passes.framework.base import Pass
from ktir.passes.framework.registry import BUILT_IN, PipelineStep, name_of
from ktir.passes.verifiers.stages import verify_stage


class PassCrash(Error):
    """A pass raised something other than a `ktir.Error`, which is a bug in that pass."""


def verify_input(module: ir.Operation) -> None:
    """Check what a module's stage promises. One that states no stage promises nothing."""
    if "ktir.stage" in module.attributes:
        verify_stage(module)


def run_passes(
    module: ir.Operation,
    steps: Sequence[PipelineStep],
    *,
    verify_each: bool = False,
    print_after_all: bool = False,
    debuginfo: bool = False,
    pretty: bool = False,
    timing: bool = False,
) -> None:
    """Run the steps in order, inside `mlir_context()`. The first failure is raised.

    Each completed stage is verified. Verifying every op is slow, so without `verify_each` it
    follows only the passes that are not built in.
    """
    manager = PassManager("builtin.module")
    manager.enable_verifier(verify_each)
    if print_after_all and not pretty:
        manager.enable_ir_printing(enable_debug_info=debuginfo)
    if timing:
        manager.enable_timing()
    failures: list[BaseException] = []
    for step in steps:
        if isinstance(step, str):
            _add_upstream(manager, step)
        else:
            name = name_of(step)
            manager.add(_guarded(partial(_apply, step), name, failures), name=name, argument=name)
        if print_after_all and pretty:
            dump = partial(_dump, step if isinstance(step, str) else name_of(step), debuginfo)
            manager.add(_guarded(dump, "print-ir", failures), name="print-ir", argument="print-ir")
    context = module.context
    emitting, context.emit_error_diagnostics = context.emit_error_diagnostics, False
    try:
        manager.run(module)
    except ir.MLIRError:
        if not failures:
            raise
    finally:
        context.emit_error_diagnostics = emitting
    if failures:
        raise failures.pop()


def _dump(name: str, debuginfo: bool, module: ir.Operation) -> None:
    text = print_pretty(module, debuginfo)
    print(f"// -----// IR Dump After {name} //----- //\n{text}", file=sys.stderr)


def _add_upstream(manager: PassManager, text: str) -> None:
    try:
        manager.add(text)
    except ValueError as error:
        lines = [line.partition("error: ")[2] for line in str(error).splitlines()]
        reason = next(filter(None, lines), "its options are wrong")
        raise Error(f"cannot add '{text}' to the pipeline: {reason}") from None


def _apply(step: Pass, module: ir.Operation) -> None:
    name, stage = name_of(step), stage_of(module)
    if step.accepts and stage not in step.accepts:
        raise Error(
            f"{name} runs on stage {' or '.join(step.accepts)}, but the module is at {stage}"
        )
    with module.location:
        step.run(module)
    if step.produces:
        set_stage(module, step.produces)
    if name not in BUILT_IN:
        module.verify()
    if step.produces or name not in BUILT_IN:
        verify_input(module)


def _guarded(
    run: Callable[[ir.Operation], None], name: str, failures: list[BaseException]
) -> Callable[[ir.Operation, Any], None]:
    """Hold an exception back until MLIR has returned: its C++ frames do not unwind cleanly."""

    def callback(module: ir.Operation, handle: Any) -> None:
        try:
            try:
                run(module.operation)
            except (Error, ir.MLIRError):
                raise
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                cause = f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
                raise PassCrash(f"the pass {name} crashed with {cause}") from error
        except BaseException as failure:
            failures.append(failure)
            handle.signal_pass_failure()

    return callback
