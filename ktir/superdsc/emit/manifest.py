"""What the host does in an export: copies, calls and launches, over named values."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import isnan, prod

import numpy as np
from torch_mlir import ir

from ktir.dialect.aten import read_literal
from ktir.dialect.attributes import HostInfo, Placement, host_info
from ktir.dialect.bindings import OpError, attribute_of, body, functions
from ktir.dialect.derivations import derivations_of
from ktir.dialect.host_program import CopyBack, CopyIn, CopyOut, HostStep, host_program
from ktir.dialect.interface import arguments_of
from ktir.dialect.module import options_of, target_of
from ktir.dialect.ops import AssignOp
from ktir.dialect.schedule import Buffer, Exchange, Kernel, LayerCall, read_schedule
from ktir.layout import Layout
from ktir.machine.backend_checks import BrokenRule
from ktir.machine.backend_rules import Rule
from ktir.machine.dci import copy_nests
from ktir.machine.formats import DL16, DL16_FINITE, F32, Array
from ktir.machine.readings import LONG_BUNDLE
from ktir.machine.shards import Shard
from ktir.superdsc.emit.bundle import Bundle, bundle_of
from ktir.superdsc.emit.formats import dci_dtype, host_format_name, saturate
from ktir.superdsc.emit.model import Json
from ktir.superdsc.emit.sums import stacked, sum_bundle
from ktir.support.memo import memoized
from ktir.target import REGION_BYTES, TENSOR_BYTES


class Manifest:
    """The host program of a planned module, with a name for each host value."""

    def __init__(self, module: ir.Operation, bundles: dict[Bundle, str]) -> None:
        """Adds each bundle that the module launches to `bundles`, with the name of its folder."""
        planned = read_schedule(module)
        schedule = planned.as_run()
        self.values: dict[str, HostInfo] = {}
        self.parameters: list[str] = []
        self.literals: dict[str, Array] = {}
        self.bundles = bundles
        self.cards = options_of(module).cards
        self.shards: dict[str, Shard] = {}
        target = target_of(module)
        self._target = replace(target, ddr_bytes=min(target.ddr_bytes, TENSOR_BYTES))
        self._end = max(
            (_lawful_end(x) for f in (planned, *planned.layers) for x in f.own_buffers), default=0
        )
        self._known: dict[Hashable, tuple[str, list[int]]] = {}
        self._names: dict[ir.Value, str] = {}
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._functions, self._derivations = functions(module), derivations_of(module)
        self._arguments: list[str] = []
        self._numbers: dict[Buffer, int] = {}
        self._buffers: list[Json] = []
        self._launches: list[Json] = []
        self._steps: list[Json] = []
        arguments = zip(body(schedule.function).arguments, arguments_of(module), strict=True)
        for value, argument in arguments:
            names = self._inputs if argument.kind == "input" else self.parameters
            names.append(self._define(value, argument.name))
            self._arguments.append(names[-1])
            if argument.shard:
                self.shards[names[-1]] = argument.shard
        for step in host_program(schedule):
            self._read(step)

    def fields(self) -> Json:
        """The manifest, but for what it says about the other files."""
        limits = ("cores", "lx_bytes", "span_bytes", "ddr_bytes")
        shards = {name: shard.fields() for name, shard in self.shards.items()}
        return {
            "target": {name: getattr(self._target, name) for name in limits},
            **({"cards": self.cards, "shards": shards} if self.cards > 1 else {}),
            "inputs": self._inputs,
            "outputs": self._outputs,
            "parameters": self.parameters,
            "values": {
                name: {"shape": shape, "dtype": dtype.name}
                for name, (shape, dtype) in self.values.items()
            },
            "buffers": self._buffers,
            "launches": self._launches,
            "steps": self._steps,
        }

    def _define(self, value: ir.Value, name: str | None = None) -> str:
        self._names[value] = self._declare(host_info(value.type), name)
        return self._names[value]

    def _declare(self, info: HostInfo, name: str | None = None) -> str:
        name = name or f"%{len(self.values)}"
        while name in self.values:
            name += "_"
        self.values[name] = info
        return name

    def _folder(self, bundle: Bundle) -> str:
        return self.bundles.setdefault(bundle, f"bundle_{len(self.bundles)}")

    def _kernel(self, kernel: Kernel) -> None:
        """A layer's kernel is translated once for all the calls whose buffers coincide alike."""
        touched = [x for op in kernel.ops for x in op.buffers if not x.memory.in_lx]
        firsts = {buffer: n for n, buffer in reversed(list(enumerate(touched)))}
        if (key := (kernel.op, *map(firsts.get, touched))) not in self._known:
            bundle, buffers = bundle_of(kernel)
            self._known[key] = self._folder(bundle), [firsts[buffer] for buffer in buffers]
        folder, positions = self._known[key]
        unrolled = sum(prod(op.trips) for op in kernel.ops)
        self._launch(folder, [touched[n] for n in positions], rolled=unrolled > LONG_BUNDLE)

    def _launch(self, folder: str, buffers: Sequence[Buffer], rolled: bool = False) -> None:
        self._add("launch", index=len(self._launches))
        self._launches.append(
            {
                "bundle": folder,
                "arguments": [buffer.memory.address for buffer in buffers],
                "sizes": [buffer.size for buffer in buffers],
                "buffers": [self._number(buffer) for buffer in buffers],
                "rolled": rolled,
            }
        )

    def _number(self, buffer: Buffer) -> int:
        """Gives a buffer's position in the list of them all, to which its first use adds it."""
        if buffer not in self._numbers:
            self._numbers[buffer] = len(self._buffers)
            self._buffers.append({"size": buffer.size})
        return self._numbers[buffer]

    def _place(self, buffer: Buffer) -> Json:
        number = self._number(buffer)
        return {"address": buffer.memory.address, "size": buffer.size, "buffer": number}

    def _read(self, step: HostStep) -> None:
        match step:
            case Kernel():
                self._kernel(step)
            case CopyIn():
                self._copy_in(step)
            case CopyOut(copy):
                self._copy_out(copy.buffer, self._define(copy.host))
            case CopyBack():
                self._copy_back(step)
            case Exchange():
                self._exchange(step)
            case LayerCall():
                raise OpError(step.op, "is a call inside a layer")
            case _ if isinstance(step.opview, AssignOp):
                source, value = (self._names[operand] for operand in step.operands)
                self._add("cast_back", source=source, value=value, dim=None, rows=None, range=None)
            case _ if step.name == "func.call":
                self._add(
                    "call",
                    function=(callee := attribute_of(step, "callee")),
                    load=attribute_of(self._functions[callee], "ktir.kind") == "load",
                    arguments=[self._names[operand] for operand in step.operands],
                    results=[self._define(result) for result in step.results],
                )
            case _ if step.name == "torch.vtensor.literal":
                self.literals[self._define(step.result)] = read_literal(step)
            case _ if step.name == "func.return":
                self._outputs = [self._names[operand] for operand in step.operands]
            case _:
                raise OpError(step, "has no place in a SuperDSC export")

    def _copy_in(self, step: CopyIn) -> None:
        (_, host, buffer), fill, limit = step
        name, saturates = self._names[host], buffer.layout.format.bits == 16
        if saturates and name in self.literals:
            name, saturates = self._finite(name), False
        if (staged := self._staged(name, buffer, to_device=True)) != name:
            self._add("cast", value=name, result=staged)
        copy = self._copy(staged, buffer, to_device=True)
        self._add("copy_in", **copy, fill=_fill(fill, buffer), limit=limit, saturate=saturates)
        if buffer.resident and (derivation := self._derivations.get(host)):
            # Buffers of two plans that agree in all of this have the same bytes.
            recipe = repr((derivation.recipe, buffer.layout, fill, limit)).encode()
            self._buffers[self._number(buffer)]["holds"] = {
                "recipe": hashlib.sha256(recipe).hexdigest()[:32],
                "of": [self._arguments[n] for n in derivation.arguments],
            }

    def _finite(self, literal: str) -> str:
        """The literal, or a new one within DL16's range. The host may need the first as it is."""
        values = self.literals[literal].astype(np.float64)
        if not (np.abs(values) > DL16_FINITE).any():
            return literal
        name = self._declare(HostInfo(values.shape, np.dtype(np.float32)))
        self.literals[name] = np.vectorize(saturate, [np.float32])(values, DL16)
        return name

    def _copy_out(self, buffer: Buffer, name: str) -> None:
        staged = self._staged(name, buffer, to_device=False)
        self._add("copy_out", **self._copy(staged, buffer, to_device=False))
        if staged != name:
            self._add("cast", value=staged, result=name)

    def _copy_back(self, step: CopyBack) -> None:
        name, buffer = self._names[step.copy.host], step.copy.buffer
        part = {"dim": step.dim, "rows": step.rows and self._names[step.rows], "range": step.range}
        if (staged := self._staged(name, buffer, to_device=False)) == name:
            self._add("copy_back", **self._copy(name, buffer, to_device=False), **part)
        else:
            self._copy_out(buffer, staged)
            self._add("cast_back", value=name, source=staged, **part)

    def _exchange(self, step: Exchange) -> None:
        def side(buffer: Buffer, arrives: bool) -> Json:
            dci = dci_of(
                HostInfo(buffer.layout.shape, np.dtype(np.float32)), buffer.layout, arrives
            )
            dci = dci | {f"dataformat_{x}_": buffer.layout.format.superdsc for x in ("src", "dst")}
            return {"value": step.collective, "dci": dci}

        source = side(step.source, False) | self._place(step.source)
        result, fill = side(step.result, True), _fill(step.fill, step.result)
        fields = {"elements": step.elements, "source": source}
        if step.collective == "all_gather" or step.source.layout.format.bits == 16:
            self._add(
                step.collective, **fields, result=result | self._place(step.result), fill=fill
            )
            return
        if step.source.layout.format is not F32:
            raise BrokenRule(
                f"a sum of {step.source.layout.format} breaks {Rule.ALL_REDUCE_FORMAT}"
            )
        bundle, layout = sum_bundle(step.result.layout, self.cards, self._target)
        terms = Buffer(layout, Placement("ddr", self._end), layout.bytes)
        _lawful_end(terms)
        result["dci"] = stacked(result["dci"], step.result.layout, self.cards)
        share = fill and fill / self.cards  # the padding is added up too
        self._add("all_gather", **fields, result=result | self._place(terms), fill=share)
        self._launch(self._folder(bundle), [terms, step.result])

    def _staged(self, name: str, buffer: Buffer, to_device: bool) -> str:
        """The value itself, or a new one in a dtype that a DCI can convert."""
        shape, dtype = self.values[name]
        via = dci_dtype(dtype, buffer.layout.format, to_device)
        return name if via == dtype else self._declare(HostInfo(shape, via))

    def _copy(self, name: str, buffer: Buffer, to_device: bool) -> Json:
        dci = {"dci_dsName_": name, **dci_of(self.values[name], buffer.layout, to_device)}
        return {"value": name, **self._place(buffer), "dci": dci}

    def _add(self, op: str, **fields: object) -> None:
        self._steps.append({"op": op, **fields})


def _lawful_end(buffer: Buffer) -> int:
    """Gives a buffer's end in LPDDR5, or raises if it was planned for more than a card has."""
    end = 0 if buffer.memory.in_lx else buffer.memory.address + buffer.size
    if end and buffer.size > REGION_BYTES:
        raise BrokenRule(f"a buffer of {buffer.size:,} bytes breaks {Rule.BUFFER_SIZE}")
    if end > TENSOR_BYTES:
        raise BrokenRule(f"a buffer that ends at byte {end:,} breaks {Rule.MEMORY_SIZE}")
    return end


def _fill(fill: float | None, buffer: Buffer) -> float | None:
    return None if fill is None or isnan(fill) else saturate(fill, buffer.layout.format)


@memoized
def dci_of(host: HostInfo, layout: Layout, to_device: bool) -> Json:
    """A `DataConversionInfo`, whose shapes and loops are listed innermost first."""
    on_host, on_device = ("src", "dst") if to_device else ("dst", "src")
    shapes = (host.shape[::-1] or (1,), layout.device_size[::-1])
    return {
        "isHostToSen_": to_device,
        f"dataformat_{on_host}_": host_format_name(host.dtype),
        f"dataformat_{on_device}_": layout.format.superdsc,
        "input_shape_": shapes[not to_device],
        "output_shape_": shapes[to_device],
        "dcsi_": [
            {
                "size_": nest.sizes[::-1],
                f"stride_{on_host}_": nest.host_strides[::-1],
                f"stride_{on_device}_": nest.device_strides[::-1],
                f"offset_{on_host}_": nest.host_offset,
                f"offset_{on_device}_": nest.device_offset,
            }
            for nest in copy_nests(layout)
        ],
    }
