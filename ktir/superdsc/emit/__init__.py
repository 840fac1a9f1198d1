"""Exporting a planned module as SuperDSC bundles, with a manifest that says how to run them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch_mlir import ir

from ktir.dialect.bindings import body, functions
from ktir.dialect.layers import device_functions
from ktir.dialect.module import stage_of
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.shards import CARD
from ktir.superdsc.emit.bundle import Bundle
from ktir.superdsc.emit.document import SCHEMAS
from ktir.superdsc.emit.manifest import Manifest
from ktir.support.arrays import write_arrays
from ktir.support.collector import paused_collector
from ktir.support.files import StrPath, atomic_folder
from ktir.support.host import HostTensor
from ktir.support.pool import Pool

__all__ = ["SCHEMAS", "Plan", "write_export", "write_plans"]

VERSION = 5


class Plan(NamedTuple):
    """One variant of an entry point."""

    entry: str
    module: ir.Operation
    weights: Mapping[str, HostTensor] | None


def write_export(
    module: ir.Operation,
    folder: StrPath,
    schema: str = "classic",
    weights: Mapping[str, HostTensor] | None = None,
) -> None:
    """Write a verified `scratchpad` module to a folder. Call it inside `mlir_context()`.

    Without `weights`, whoever runs the export passes them after the inputs.
    """
    write_plans([Plan("main", module, weights)], folder, schema)


@paused_collector()
def write_plans(plans: Sequence[Plan], folder: StrPath, schema: str) -> None:
    """Writes a manifest for each plan, over one set of bundles and one copy of the weights.

    That of the first plan is `manifest.json`, which lists them all.
    """
    if schema not in SCHEMAS:
        raise Error(f"schema must be one of {SCHEMAS}, but is {schema!r}")
    for stage in {stage_of(plan.module) for plan in plans} - {"scratchpad"}:
        raise Error(f"SuperDSC is written from the scratchpad stage, but the module is at {stage}")
    bundles: dict[Bundle, str] = {}
    programs = [Manifest(plan.module, bundles) for plan in plans]
    weights, suffixes = _Weights(), ["", *(f"_{n}" for n in range(1, len(plans)))]
    keys = [
        weights.add(program, plan.weights) for program, plan in zip(programs, plans, strict=True)
    ]
    entries = [
        {"name": plan.entry, "manifest": f"manifest{suffix}.json"}
        for plan, suffix in zip(plans, suffixes, strict=True)
    ]
    with atomic_folder(folder, "SuperDSC bundles") as fresh:
        for bundle, name in bundles.items():
            bundle.write(fresh / name, schema)
        stored = weights.write(fresh, programs[0].cards)
        for plan, program, own, suffix in zip(plans, programs, keys, suffixes, strict=True):
            manifest = {
                "format": "ktir-superdsc",
                "version": VERSION,
                "schema": schema,
                **({} if suffix else {"entries": entries}),
                **(stored if own else {"weights": None}),
                "stored_as": {name: key for name, key in own.items() if key != name},
                "literals": _write_tensors(
                    fresh / f"literals{suffix}.safetensors", program.literals
                ),
                "host": _write_host_functions(fresh / f"host{suffix}.mlir", plan.module),
            }
            text = _format_manifest(manifest | program.fields())
            (fresh / f"manifest{suffix}.json").write_text(text)


class _Weights:
    """The parameters of all the plans. One that two plans divide differently is stored twice."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._users: dict[str, tuple[Manifest, str]] = {}

    def add(self, program: Manifest, weights: Mapping[str, HostTensor] | None) -> dict[str, str]:
        """Gives the key under which each of a plan's parameters is stored."""
        if weights is None:
            return {}
        keys = {}
        for name in (name for name in program.parameters if name != CARD):
            if name not in weights:
                raise Error(f"there is no value for the weight {name}")
            keys[name] = self._pool.add(name, weights[name], program.shards.get(name))
            self._users[keys[name]] = program, name
        return keys

    def write(self, folder: Path, cards: int) -> dict[str, object]:
        """Gives the fields by which a manifest names the files."""
        divided = [key for key, (program, name) in self._users.items() if name in program.shards]
        whole = {key: self._array(key) for key in self._users if key not in divided}
        files: dict[str, object] = {
            "weights": _write_tensors(folder / "weights.safetensors", whole)
        }
        if divided:
            files["card_weights"] = [
                _write_tensors(
                    folder / f"shards-{card}.safetensors",
                    {key: self._array(key, card) for key in divided},
                )
                for card in range(cards)
            ]
        return files

    def _array(self, key: str, card: int = 0) -> Array:
        program, name = self._users[key]
        array, (shape, dtype) = self._pool.tensors[key].array(), program.values[name]
        if (shard := program.shards.get(name)) and array.shape == shard.whole(shape):
            array = shard.take(array, card, program.cards)
        if (array.shape, array.dtype) != (shape, dtype):
            found = f"{array.dtype}{list(array.shape)}"
            raise Error(f"the weight {name} must be {dtype}{list(shape)}, but is {found}")
        return array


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
