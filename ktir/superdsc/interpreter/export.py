"""Runs a folder that `export_superdsc` wrote: its copies, host calls and launches."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ktir.errors import Error
from ktir.machine.formats import DL16_FINITE, DL16_MAX, Array
from ktir.machine.shards import CARD, Shard
from ktir.superdsc.interpreter.arguments import as_array, check_written
from ktir.superdsc.interpreter.device import Device
from ktir.superdsc.interpreter.exchange import Exchange
from ktir.superdsc.interpreter.execute import execute
from ktir.superdsc.interpreter.fields import Field, read_json, read_text
from ktir.superdsc.interpreter.formats import FP16
from ktir.superdsc.interpreter.library import Library
from ktir.superdsc.interpreter.memory import HBM_BYTES
from ktir.superdsc.interpreter.transfer import Transfer

MANIFEST = "manifest.json"
_MAX_RANK = 32


class _Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Export:
    """Decodes every step before it runs any, and writes to arguments only when all have run."""

    def __init__(self, path: Path, card: int = 0) -> None:
        self.path = path
        self.manifest = manifest = read_json(path)
        manifest["format"].expect("ktir-superdsc")
        self.version = manifest["version"].integer(1, 4)
        self.cards = 1 if manifest.get("cards").value is None else manifest["cards"].integer(1, 8)
        self.peers = [self]
        """Every card's export, in order."""
        self.sent: Array = np.empty(0)
        self.library = Library()
        self.device = Device()
        self.types = {name: _type(entry) for name, entry in manifest["values"].members().items()}
        self.values: dict[str, Array] = {}
        self.transfers: list[Transfer] = []
        self.exchanges: list[Exchange] = []
        self.written: set[str] = set()
        self.launches = [
            (launch["bundle"].neighbour(), launch["arguments"].integers())
            for launch in manifest["launches"].elements()
        ]
        own = manifest.get("card_weights")
        shards = [] if own.value is None else own.elements()[card : card + 1]
        weights, renamed = _stored(manifest["weights"], *shards), manifest.get("stored_as", {})
        keys = {
            x.value: renamed.get(x.value, x.value).text()
            for x in self._names(manifest["parameters"])
        }
        self.stored = {name: weights[key] for name, key in keys.items() if key in weights}
        """The file and the key of each parameter and literal."""
        self.stored |= _stored(manifest["literals"])
        self.arguments = self._names(manifest["inputs"])
        if manifest["weights"].value is None and not shards:
            self.arguments += (x for x in self._names(manifest["parameters"]) if x.value != CARD)
        self.values |= {CARD: np.array([card], np.int64)} if CARD in self.types else {}
        self.outputs = self._names(manifest["outputs"])
        readers: dict[str, Callable[[Field], Callable[[], Callable[[], None] | None]]] = {
            "copy_in": self._copy_in,
            "launch": self._launch,
            "call": self._call,
            "copy_out": self._copy_out,
            "copy_back": self._copy_back,
            "cast": self._cast,
            "cast_back": self._cast_back,
            "all_reduce": self._exchange,
            "all_gather": self._exchange,
        }
        self.steps: list[Callable[[], Callable[[], None] | None]] = [
            step["op"].lookup(readers, "step")(step) for step in manifest["steps"].elements()
        ]

    def entries(self) -> list[tuple[str, Path]]:
        """Gives the entry point and the manifest of each plan in the folder, this one first."""
        if (listed := self.manifest.get("entries")).value is None:
            return [("main", self.path)]
        return [(each["name"].text(), each["manifest"].neighbour()) for each in listed.elements()]

    def takes(self, args: Sequence[object]) -> bool:
        """Whether these arguments have the shapes and the dtypes that this plan was made for."""
        for name, arg in zip(self.arguments, args, strict=False):
            (shape, dtype), shard = self.type_of(name), self._shard(name)
            array = as_array(arg, f"argument {name.value!r}")
            if (array.shape, array.dtype) != (shard.whole(shape) if shard else shape, dtype):
                return False
        return len(args) == len(self.arguments)

    def run(self, args: Sequence[object]) -> list[Array]:
        """Run every card, a step at a time, on arguments that are whole."""
        names = [name.value for name in self.arguments]
        if len(args) != len(names):
            self.manifest["inputs"].fail(f"takes the arguments {names}, but got {len(args)}")
        self.peers += [Export(self.path, card) for card in range(1, self.cards)]
        given = {n: as_array(arg, f"argument {n!r}") for n, arg in zip(names, args, strict=True)}
        for card, peer in enumerate(self.peers):
            peer.peers = self.peers
            for name in self.arguments:
                part = self._part(name, given[name.value], card)
                peer._define(name, part.copy() if name.value in self.written else part)
        check_written(dict(zip(names, args, strict=True)), self.written)
        for steps in zip(*(peer.steps for peer in self.peers), strict=True):
            for finish in filter(None, [step() for step in steps]):
                finish()
        results = [np.array(self._value(name)) for name in self.outputs]
        for name in self.arguments:
            if name.value in self.written:
                parts, shard = [peer._value(name) for peer in self.peers], self._shard(name)
                given[name.value][...] = shard.join(parts) if shard else parts[0]
        return results

    def _shard(self, name: Field) -> Shard | None:
        shards = self.manifest.get("shards")
        if shards.value is None or (stated := shards.get(name.value)).value is None:
            return None
        try:
            return Shard.read(stated.value, self.type_of(name).shape, self.cards)
        except Error as error:
            stated.fail(str(error))

    def _part(self, name: Field, whole: Array, card: int) -> Array:
        if (shard := self._shard(name)) is None:
            return whole
        if whole.shape != (shape := shard.whole(self.type_of(name).shape)):
            name.fail(f"{name.value!r} must have shape {shape}, but has {whole.shape}")
        return shard.take(whole, card, self.cards)

    def type_of(self, name: Field) -> _Type:
        return name.lookup(self.types, "value")

    def _transfer(self, step: Field, to_device: bool) -> Transfer:
        self.transfers.append(Transfer.read(step, self.type_of(step["value"]).shape, to_device))
        return self.transfers[-1]

    def _copy_in(self, step: Field) -> Callable[[], None]:
        name = step["value"]
        transfer = self._transfer(step, to_device=True)
        fill, limit = step.get("fill"), step.get("limit")
        if type(fill.value) not in (float, type(None)):
            fill.integer(-HBM_BYTES)
        bound = None if limit.value is None else limit.integer()
        if type((saturate := step.get("saturate", False)).value) is not bool:
            saturate.reject("true or false")
        # Before version 4 there was no such field, and every copy was taken to saturate.
        is_limited = transfer.format is FP16 and self.version >= 4

        def run() -> None:
            values = self._value(name)
            if bound is not None:
                _check_indices(values, bound, name)
            values = _in_range(values, saturate.value) if is_limited else values
            transfer.upload(values, self.device.hbm, fill.value)

        return run

    def _launch(self, step: Field) -> Callable[[], None]:
        bundle, arguments = self.launches[step["index"].integer(0, len(self.launches) - 1)]

        def run() -> None:
            self.device.clear_lx()
            for op, symbols in self.library.calls(bundle, arguments):
                execute(op, symbols, self.device.hbm, self.device.lx, strict=True)

        return run

    def _exchange(self, step: Field) -> Callable[[], Callable[[], None]]:
        """The step sends, and gives what is left to do once every card has."""
        self.exchanges.append(exchange := Exchange.read(step, self.cards))

        def send() -> Callable[[], None]:
            self.sent = exchange.send(self.device.hbm)
            return lambda: exchange.receive([peer.sent for peer in self.peers], self.device.hbm)

        return send

    def _call(self, step: Field) -> Callable[[], None]:
        function = step["function"].text()
        arguments, results = self._names(step["arguments"]), self._names(step["results"])
        self.manifest["host"].neighbour()

        def run() -> None:
            values = [self._value(name) for name in arguments]
            try:
                returned = self._host(function, values)
            except Error as error:
                step["function"].fail(str(error))
            if len(returned) != len(results):
                step["results"].fail(f"{function} returns {len(returned)} values")
            for name, value in zip(results, returned, strict=True):
                self._define(name, value)

        return run

    def _copy_out(self, step: Field) -> Callable[[], None]:
        name = step["value"]
        dtype, transfer = self.type_of(name).dtype, self._transfer(step, to_device=False)
        return lambda: self._define(name, transfer.download(self.device.hbm, dtype))

    def _copy_back(self, step: Field) -> Callable[[], None]:
        dtype, transfer = self.type_of(step["value"]).dtype, self._transfer(step, to_device=False)
        return self._overwrite(step, lambda part: transfer.download(self.device.hbm, dtype, part))

    def _cast(self, step: Field) -> Callable[[], None]:
        name, result = step["value"], step["result"]
        dtype = self.type_of(result).dtype
        return lambda: self._define(result, _converted(self._value(name), dtype))

    def _cast_back(self, step: Field) -> Callable[[], None]:
        source, (shape, dtype) = step["source"], self.type_of(step["value"])
        if self.type_of(source).shape != shape:
            source.reject(f"a value of shape {shape}")
        return self._overwrite(step, lambda part: _converted(self._value(source)[part], dtype))

    def _overwrite(self, step: Field, read: Callable[[Any], Array]) -> Callable[[], None]:
        name = step["value"]
        shape = self.type_of(name).shape
        self.written.add(name.value)

        def run() -> None:
            target, part = self._value(name), self._changed_part(step, shape)
            if not target.flags.writeable:
                name.fail(f"the model writes to {name.value!r}, which is read-only")
            target[part] = read(part)
            self.values[name.value] = target

        return run

    def _changed_part(self, step: Field, shape: tuple[int, ...]) -> Any:
        if step.get("dim").value is None:
            return ...
        dim = step["dim"].integer(0, len(shape) - 1)
        rows: Array | slice
        if step.get("rows").value is None:
            rows = slice(*step["range"].integers(count=2))
        else:
            rows = self._value(step["rows"]).reshape(-1)
            _check_indices(rows, shape[dim], step["rows"])
        return (*[slice(None)] * dim, rows)

    @cached_property
    def _host(self) -> Callable[[str, Sequence[Array]], Sequence[Array]]:
        # Only an export that has host functions pays for importing MLIR and torch.
        from ktir.dialect.context import mlir_context
        from ktir.dialect.syntax import read_upstream
        from ktir.frontend.evaluator import Evaluator

        path = self.manifest["host"].neighbour()
        with mlir_context():
            return Evaluator(read_upstream(read_text(path), str(path)).operation)

    def _names(self, names: Field) -> list[Field]:
        for name in (elements := names.elements()):
            self.type_of(name)
        return elements

    def _define(self, name: Field, value: Array) -> None:
        if (given := _Type(value.shape, value.dtype)) != self.type_of(name):
            name.fail(f"{name.value!r} must be {self.type_of(name)}, but is {given}")
        self.values[name.value] = value

    def stored_value(self, name: Field) -> Array | None:
        """The value of a weight or a literal, if the files hold it."""
        return self._value(name) if name.value in self.stored else None

    def _value(self, name: Field) -> Array:
        """A stored tensor is read on each use, so that the host never holds all the weights."""
        shape, dtype = self.type_of(name)
        if name.value in self.values:
            return self.values[name.value]
        if name.value not in self.stored:
            name.fail(f"nothing has given {name.value!r} a value")
        file, key = self.stored[name.value]
        value: Array = _read_tensors(file, lambda tensors: tensors.get_tensor(key))
        if value.dtype not in (dtype, np.uint8) or value.nbytes != prod(shape) * dtype.itemsize:
            file.fail(f"{name.value!r} in {file.value} is not {self.type_of(name)}")
        return value.reshape(-1).view(dtype).reshape(shape)


def _type(entry: Field) -> _Type:
    shape, name = entry["shape"].integers(), entry["dtype"].text()
    if len(shape) > _MAX_RANK or prod(size or 1 for size in shape) > HBM_BYTES:
        entry["shape"].reject("the shape of a tensor that the device could hold")
    kind = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    if not isinstance(kind, type) or not np.can_cast(kind, np.complex128, "same_kind"):
        entry["dtype"].reject("the name of a number type of NumPy or ml_dtypes")
    return _Type(shape, np.dtype(kind))


def _stored(*files: Field) -> dict[str, tuple[Field, str]]:
    return {
        key: (file, key)
        for file in files
        if file.value is not None
        for key in _read_tensors(file, lambda tensors: list(tensors.keys()))
    }


def _read_tensors(file: Field, read: Callable[[Any], Any]) -> Any:
    path = file.neighbour()
    if not path.is_file():
        file.reject("the name of a file")
    try:
        with safe_open(path, "numpy") as tensors:
            return read(tensors)
    except (SafetensorError, OSError, TypeError) as error:
        file.fail(f"{file.value} cannot be read: {error}")


@np.errstate(all="ignore")
def _converted(values: Array, dtype: np.dtype[np.generic]) -> Array:
    return values.astype(dtype)


def _in_range(values: Array, saturates: bool) -> Array:
    """What DL16 gets. Unless the host saturates first, whatever is too large becomes NaN."""
    if saturates and values.dtype == np.float16:
        return values  # only its infinities are too large, and encoding saturates those
    single = _converted(values, np.dtype(np.float32))
    if saturates:
        return np.where(np.isinf(single), single, single.clip(-DL16_FINITE, DL16_FINITE))
    return np.where(np.abs(single) > DL16_MAX, np.float32("nan"), single)


def _check_indices(values: Array, limit: int, name: Field) -> None:
    if not np.issubdtype(values.dtype, np.integer):
        name.fail(f"{name.value!r} must hold integers, but has dtype {values.dtype}")
    if (wrong := values[(values < 0) | (values >= limit)]).size:
        name.fail(f"index {wrong[0]} in {name.value!r} is out of range for a size of {limit}")
