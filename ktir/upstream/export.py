"""A file for each function that a program launches."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import OpError, attribute_of, body, functions
from ktir.dialect.layers import calls_of
from ktir.dialect.module import stage_of
from ktir.dialect.ops import BufferOp, LaunchOp
from ktir.dialect.syntax import print_upstream, read_upstream
from ktir.errors import Error
from ktir.machine.formats import FORMATS
from ktir.machine.options import INTRINSICS
from ktir.support.files import StrPath, atomic_folder
from ktir.support.host import HostTensor
from ktir.upstream.builders import ops_named, producer, users
from ktir.upstream.function import Parameter, exported, standalone
from ktir.upstream.legality import Obstacle, obstacles_in
from ktir.upstream.vectors import SimulatorOf, snapshots, vectors


def export_functions(module: ir.Operation, intrinsics: str = "math") -> dict[str, str]:
    """The text of each function that a module at the `loops` stage launches, by name.

    A module that has no stage is upstream KTIR already, and its functions are only printed.
    """
    if intrinsics not in INTRINSICS:
        raise Error(f"intrinsics must be {' or '.join(map(repr, INTRINSICS))}, not {intrinsics!r}")
    known = functions(module)
    if "ktir.stage" not in module.attributes:
        if intrinsics != "math":
            raise Error("spyreop is written from the loops stage, but this module has no stage")
        copies = {name: standalone(op) for name, op in known.items() if op.regions[0].blocks}
        return {name: print_upstream(copy.operation) for name, (copy, _) in copies.items()}
    launched = _launched(module)
    return {name: exported(known[name], each, intrinsics) for name, each in launched.items()}


def write_export(
    module: ir.Operation,
    folder: StrPath,
    arguments: Sequence[HostTensor] | None = None,
    simulator_of: SimulatorOf | None = None,
    intrinsics: str = "math",
) -> None:
    """Write `NAME.mlir` for each function and, given all of `main`'s arguments, `NAME.npz`."""
    texts = export_functions(module, intrinsics)
    if odd := [name for name in texts if not re.fullmatch(r"\w[\w$.-]*", name)]:
        raise Error(f"cannot name a file after the function @{odd[0]}")
    with atomic_folder(folder, "KTIR kernels") as fresh:
        for name, text in texts.items():
            (fresh / f"{name}.mlir").write_text(text, encoding="utf-8", newline="\n")
        if intrinsics == "spyreop":
            (fresh / "scheduler.json").write_text(_verdicts(texts), encoding="utf-8", newline="\n")
        if arguments is None:
            return
        for name, buffers in snapshots(module, _launched(module), arguments, simulator_of).items():
            arrays: dict[str, Any] = vectors(texts[name], buffers)
            np.savez_compressed(fresh / f"{name}.npz", **arrays)


def _verdicts(texts: Mapping[str, str]) -> str:
    """The list of the kernels that meet the scheduler's rules, and of what each other one needs."""
    found: dict[str, list[Obstacle]] = {}
    for name, text in texts.items():
        module = read_upstream(text, name)
        found |= obstacles_in(module.operation)
    refused = {
        name: {
            "needs": sorted({obstacle.need.value for obstacle in obstacles}),
            "reasons": list(dict.fromkeys(obstacle.message for obstacle in obstacles)),
        }
        for name, obstacles in found.items()
        if obstacles
    }
    accepted = [name for name in texts if name not in refused]
    return json.dumps({"version": 1, "accepted": accepted, "refused": refused}, indent=2) + "\n"


def _launched(module: ir.Operation) -> dict[str, list[Parameter]]:
    """The parameters of each launched function. Launches share it, so all of them have a say."""
    if (stage := stage_of(module)) != "loops":
        raise Error(f"upstream KTIR is written from the loops stage, but this module is at {stage}")
    known = functions(module)
    launched: dict[str, list[Parameter]] = {}
    for launch in ops_named(module, LaunchOp.OPERATION_NAME):
        name = attribute_of(launch, "callee")
        own = [_parameter(module, launch, position) for position in range(len(launch.operands))]
        callee = known.get(name)
        if not callee or not callee.regions[0].blocks or len(body(callee).arguments) != len(own):
            raise OpError(launch, f"needs a function @{name} with {len(own)} arguments")
        launched[name] = [
            first._replace(outlives=first.outlives or this.outlives)
            for first, this in zip(launched.get(name, own), own, strict=True)
        ]
    return launched


def _parameter(module: ir.Operation, launch: ir.Operation, position: int) -> Parameter:
    pointer = launch.operands[position]
    while (advance := producer(pointer, "affine.apply")) and advance.operands:
        pointer = advance.operands[-1]
    if is_passed := isinstance(pointer, ir.BlockArgument):  # any call says what it points to
        calls = calls_of(module).items()
        given = (c.operands[pointer.arg_number] for c, f in calls if body(f) == pointer.owner)
        pointer = next(given, pointer)
    if (buffer := producer(pointer, BufferOp.OPERATION_NAME)) is None:
        raise OpError(launch, f"needs a pointer into a ktir.buffer for argument {position}")
    space, format = attribute_of(buffer, "space"), FORMATS[attribute_of(buffer, "format")].carrier
    elements = attribute_of(buffer, "size") * 8 // format.bits
    outlives = is_passed or len(users(pointer)) > 1
    return Parameter(f"{space}{position}", format, elements, space == "lx", outlives)
