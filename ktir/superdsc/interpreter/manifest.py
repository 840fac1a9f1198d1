"""Reads and checks one manifest of an export, which gives its steps as plain values."""

from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ktir.errors import Error
from ktir.machine.shards import CARD, Shard
from ktir.superdsc.interpreter.fields import Field, read_json
from ktir.superdsc.interpreter.formats import FP16
from ktir.superdsc.interpreter.memory import HBM_BYTES, STICK_BYTES
from ktir.superdsc.interpreter.stored import HostType, Stored, tensors_in
from ktir.superdsc.interpreter.transfer import Buffer, Transfer

MANIFEST = "manifest.json"
_MAX_RANK = 32


class CopyIn(NamedTuple):
    value: Field
    transfer: Transfer
    fill: float | None
    limit: int | None
    saturate: bool | None
    """Whether the host brings the values within DL16's range, or None if that does not apply."""


class Launch(NamedTuple):
    bundle: Path
    buffers: list[Buffer]
    addresses: tuple[int, ...]
    """Where the plan put the buffers. A runtime chooses its own places."""
    rolled: bool


class Call(NamedTuple):
    function: Field
    arguments: list[Field]
    results: list[Field]
    is_load: bool
    """Whether it only prepares weights, and so gives the same results for the same arguments."""


class Cast(NamedTuple):
    value: Field
    result: Field


class CopyOut(NamedTuple):
    value: Field
    transfer: Transfer


class WriteBack(NamedTuple):
    """Overwrites a host value from a buffer or from another value. With `dim`, only some `rows`."""

    value: Field
    source: Transfer | Field
    dim: int | None
    rows: Field | slice


class Exchange(NamedTuple):
    source: Transfer
    result: Transfer
    sums: bool
    fill: float | None


Step = CopyIn | Launch | Call | Cast | CopyOut | WriteBack | Exchange


class Manifest:
    """One plan of an export. A name of a host value stays a `Field`, so that errors can cite it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = root = read_json(path)
        root["format"].expect("ktir-superdsc")
        self.version = root["version"].integer(1, 5)
        self.cards = 1 if root.get("cards").value is None else root["cards"].integer(1, 8)
        self.types = {name: _type(entry) for name, entry in root["values"].members().items()}
        self.lists_buffers = self.version >= 5
        """Earlier manifests know a buffer only by its address in the plan."""
        listed = root["buffers"].elements() if self.lists_buffers else []
        self.buffers = [self._buffer(entry) for entry in listed]
        self.transfers: list[Transfer] = []
        """The copies between a host value and a buffer."""
        self.launches = [self._launch(entry) for entry in root["launches"].elements()]
        self.stored = [self._stored(card) for card in range(self.cards)]
        """For each card, where the files hold each parameter and literal."""
        self.arguments = self._names(root["inputs"])
        if root["weights"].value is None and not root.get("card_weights").value:
            self.arguments += (x for x in self._names(root["parameters"]) if x.value != CARD)
        self.outputs = self._names(root["outputs"])
        readers: dict[str, Callable[[Field], Step]] = {
            "copy_in": self._copy_in,
            "launch": lambda step: self.launches[step["index"].integer(0, len(self.launches) - 1)],
            "call": self._call,
            "copy_out": lambda step: CopyOut(step["value"], self._transfer(step, to_device=False)),
            "copy_back": lambda step: self._write_back(step, self._transfer(step, to_device=False)),
            "cast": lambda step: Cast(self._name(step["value"]), self._name(step["result"])),
            "cast_back": self._cast_back,
            "all_reduce": self._exchange,
            "all_gather": self._exchange,
        }
        self.steps = [step["op"].lookup(readers, "step")(step) for step in root["steps"].elements()]
        self.written = {step.value.value for step in self.steps if isinstance(step, WriteBack)}

    def entries(self) -> list[tuple[str, Path]]:
        """Gives the entry point and the manifest of each plan in the folder, this one first."""
        if not (listed := self.root.get("entries")).value:
            return [("main", self.path)]
        return [(each["name"].text(), each["manifest"].neighbour()) for each in listed.elements()]

    def type_of(self, name: Field) -> HostType:
        return name.lookup(self.types, "value")

    def shard_of(self, name: Field) -> Shard | None:
        """Gives how the cards divide an argument or a parameter, if they do."""
        shards = self.root.get("shards")
        if shards.value is None or (stated := shards.get(name.value)).value is None:
            return None
        try:
            return Shard.read(stated.value, self.type_of(name).shape, self.cards)
        except Error as error:
            stated.fail(str(error))

    def _stored(self, card: int) -> dict[str, Stored]:
        root, own = self.root, self.root.get("card_weights")
        shards = [] if own.value is None else own.elements()[card : card + 1]
        weights, renamed = tensors_in(root["weights"], *shards), root.get("stored_as", {})
        names = [name.value for name in self._names(root["parameters"])]
        keys = {name: renamed.get(name, name).text() for name in names}
        found = {name: weights[key] for name, key in keys.items() if key in weights}
        return found | tensors_in(root["literals"])

    def _buffer(self, entry: Field) -> Buffer:
        size = entry["size"].integer(1, HBM_BYTES)
        if size % STICK_BYTES:
            entry["size"].reject(f"a multiple of {STICK_BYTES}")
        if (holds := entry.get("holds")).value is None:
            return Buffer(size)
        parameters = tuple(name.value for name in self._names(holds["of"]))
        return Buffer(size, recipe=holds["recipe"].text(), parameters=parameters)

    def _listed(self, number: Field) -> Buffer:
        return self.buffers[number.integer(0, len(self.buffers) - 1)]

    def _launch(self, entry: Field) -> Launch:
        bundle, addresses = entry["bundle"].neighbour(), entry["arguments"].integers()
        if not self.lists_buffers:
            return Launch(bundle, [Buffer(0, address) for address in addresses], addresses, False)
        buffers = [self._listed(number) for number in entry["buffers"].elements(len(addresses))]
        if len(set(buffers)) < len(buffers):
            entry["buffers"].reject("a list of different buffers")
        return Launch(bundle, buffers, addresses, _flag(entry, "rolled"))

    def _copied(self, step: Field) -> Buffer:
        """Gives the buffer at one end of a copy."""
        address = step["address"].integer(0, HBM_BYTES)
        if address % STICK_BYTES:
            step["address"].reject(f"a multiple of {STICK_BYTES}")
        size = step["size"].integer(1, HBM_BYTES - address)
        if not self.lists_buffers:
            return Buffer(size, address)
        if (buffer := self._listed(step["buffer"])).size != size:
            step["size"].reject(f"{buffer.size}, the size of its buffer")
        return buffer

    def _transfer(self, step: Field, to_device: bool) -> Transfer:
        shape = self.type_of(step["value"]).shape
        self.transfers.append(Transfer.read(step, self._copied(step), shape, to_device))
        return self.transfers[-1]

    def _copy_in(self, step: Field) -> CopyIn:
        transfer, saturate = self._transfer(step, to_device=True), _flag(step, "saturate")
        limit = None if step.get("limit").value is None else step["limit"].integer()
        # Before version 4 there was no such field, and encoding alone saturated.
        applies = transfer.format is FP16 and self.version >= 4
        return CopyIn(step["value"], transfer, _fill(step), limit, saturate if applies else None)

    def _call(self, step: Field) -> Call:
        step["function"].text()
        arguments, results = self._names(step["arguments"]), self._names(step["results"])
        self.root["host"].neighbour()
        return Call(step["function"], arguments, results, _flag(step, "load"))

    def _cast_back(self, step: Field) -> WriteBack:
        source, shape = step["source"], self.type_of(step["value"]).shape
        if self.type_of(source).shape != shape:
            source.reject(f"a value of shape {shape}")
        return self._write_back(step, source)

    def _write_back(self, step: Field, source: Transfer | Field) -> WriteBack:
        value = step["value"]
        if step.get("dim").value is None:
            return WriteBack(value, source, None, slice(None))
        dim = step["dim"].integer(0, len(self.type_of(value).shape) - 1)
        if step.get("rows").value is None:
            return WriteBack(value, source, dim, slice(*step["range"].integers(count=2)))
        return WriteBack(value, source, dim, self._name(step["rows"]))

    def _exchange(self, step: Field) -> Exchange:
        count, sums = step["elements"].integer(1, HBM_BYTES), step["op"].value == "all_reduce"
        source, result, total = step["source"], step["result"], count * (1 if sums else self.cards)
        return Exchange(
            Transfer.read(source, self._copied(source), (count,), to_device=False),
            Transfer.read(result, self._copied(result), (total,), to_device=True),
            sums,
            _fill(step),
        )

    def _name(self, name: Field) -> Field:
        self.type_of(name)
        return name

    def _names(self, names: Field) -> list[Field]:
        return [self._name(name) for name in names.elements()]


def read_plans(path: Path) -> list[tuple[str, Manifest]]:
    """Reads every plan that the manifest at `path` lists, each with the name of its entry point."""
    first = Manifest(path)
    plans = [(name, first if own == path else Manifest(own)) for name, own in first.entries()]
    for _, other in plans:
        if (other.version, other.cards) != (first.version, first.cards):
            other.root.fail(f"must have the version and the cards of {path.name}")
    return plans


def _type(entry: Field) -> HostType:
    shape, name = entry["shape"].integers(), entry["dtype"].text()
    if len(shape) > _MAX_RANK or prod(size or 1 for size in shape) > HBM_BYTES:
        entry["shape"].reject("the shape of a tensor that the device could hold")
    kind = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    if not isinstance(kind, type) or not np.can_cast(kind, np.complex128, "same_kind"):
        entry["dtype"].reject("the name of a number type of NumPy or ml_dtypes")
    return HostType(shape, np.dtype(kind))


def _flag(entry: Field, name: str) -> bool:
    if type((flag := entry.get(name, False)).value) is not bool:
        flag.reject("true or false")
    return flag.value


def _fill(step: Field) -> float | None:
    fill = step.get("fill")
    return fill.value if isinstance(fill.value, float | None) else fill.integer(-HBM_BYTES)
