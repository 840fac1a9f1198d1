"""Exporting a planned module as SuperDSC bundles, with a manifest that says how to run them."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import body, functions
from ktir.dialect.layers import device_functions
from ktir.dialect.module import stage_of
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.shards import CARD
from ktir.superdsc.emit.document import SCHEMAS
from ktir.superdsc.emit.manifest import Manifest
from ktir.support.arrays import write_arrays
from ktir.support.collector import paused_collector
from ktir.support.files import StrPath, atomic_folder
from ktir.support.host import HostTensor

__all__ = ["SCHEMAS", "write_export"]

VERSION = 4


@paused_collector()
def write_export(
    module: ir.Operation,
    folder: StrPath,
    schema: str = "lean",
    weights: Mapping[str, HostTensor] | None = None,
) -> None:
    """Write a verified `scratchpad` module to a folder. Call it inside `mlir_context()`.

    Without `weights`, whoever runs the export passes them after the inputs.
    """
    if schema not in SCHEMAS:
        raise Error(f"schema must be one of {SCHEMAS}, but is {schema!r}")
    if (stage := stage_of(module)) != "scratchpad":
        raise Error(f"SuperDSC is written from the scratchpad stage, but the module is at {stage}")
    program = Manifest(module)
    own = [name for name in program.parameters if name != CARD]
    divided = [name for name in own if name in program.shards]
    whole = [name for name in own if name not in program.shards]
    parameters = {} if weights is None else _parameters(program, weights, whole)
    with atomic_folder(folder, "SuperDSC bundles") as fresh:
        for bundle, name in program.bundles.items():
            bundle.write(fresh / name, schema)
        files: dict[str, object] = {
            "weights": _write_tensors(fresh / "weights.safetensors", parameters),
            "literals": _write_tensors(fresh / "literals.safetensors", program.literals),
            "host": _write_host_functions(fresh / "host.mlir", module),
        }
        if weights is not None and divided:
            files["card_weights"] = [
                _write_tensors(
                    fresh / f"shards-{card}.safetensors",
                    _parameters(program, weights, divided, card),
                )
                for card in range(program.cards)
            ]
        manifest = {"format": "ktir-superdsc", "version": VERSION, "schema": schema, **files}
        (fresh / "manifest.json").write_text(_format_manifest(manifest | program.fields()))


def _parameters(
    program: Manifest, weights: Mapping[str, HostTensor], names: list[str], card: int = 0
) -> dict[str, Array]:
    arrays = {}
    for name in names:
        if name not in weights:
            raise Error(f"there is no value for the weight {name}")
        array, (shape, dtype) = weights[name].array(), program.values[name]
        if (shard := program.shards.get(name)) and array.shape == shard.whole(shape):
            array = shard.take(array, card, program.cards)
        if (array.shape, array.dtype) != (shape, dtype):
            found = f"{array.dtype}{list(array.shape)}"
            raise Error(f"the weight {name} must be {dtype}{list(shape)}, but is {found}")
        arrays[name] = array
    return arrays


def _write_tensors(path: Path, arrays: Mapping[str, Array]) -> str | None:
    if not arrays:
        return None
    write_arrays(path, {name: _storable(array) for name, array in arrays.items()})
    return path.name


def _storable(array: Array) -> Array:
    """Row-major, and as flat bytes unless both NumPy and safetensors know the dtype."""
    array = np.asarray(array, order="C")
    known = array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf"
    return array if known else array.reshape(-1).view(np.uint8)


def _write_host_functions(path: Path, module: ir.Operation) -> str | None:
    host = ir.Module.create()
    device = device_functions(module)
    others = [function for function in functions(module).values() if function not in device]
    if not others:
        return None
    for function in others:
        function.clone(ip=ir.InsertionPoint(body(host.operation)))
    path.write_text(host.operation.get_asm(), encoding="utf-8")
    return path.name


def _format_manifest(manifest: dict[str, object]) -> str:
    """JSON with a line for each value, launch and step."""

    def field(value: object) -> str:
        if isinstance(value, dict) and value:
            lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            return "{\n    " + ",\n    ".join(lines) + "\n  }"
        if isinstance(value, list) and value:
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    fields = (f'  "{name}": {field(value)}' for name, value in manifest.items())
    return "{\n" + ",\n".join(fields) + "\n}\n"
