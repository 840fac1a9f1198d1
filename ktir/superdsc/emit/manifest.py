"""What the host does in an export: copies, calls and launches, over named values."""

from functools import cache
from math import isnan
from typing import Any

from torch_mlir import ir

from ktir.dci import copy_nests
from ktir.dialect.aten import read_literal
from ktir.dialect.attributes import HostInfo, host_info
from ktir.dialect.bindings import OpError, attribute_of, body
from ktir.dialect.interface import arguments_of
from ktir.dialect.module import target_of
from ktir.dialect.schedule import Kernel, read_schedule
from ktir.formats import Array
from ktir.layout import Layout
from ktir.superdsc.emit.bundle import Bundle, bundle_of
from ktir.superdsc.emit.formats import dci_dtype, host_format_name, saturate
from ktir.superdsc.emit.model import Json


class HostProgram:
    """The `main` function of a planned module, read once."""

    def __init__(self, module: ir.Operation) -> None:
        schedule = read_schedule(module)
        self.values: dict[str, HostInfo] = {}
        self.parameters: list[str] = []
        self.literals: dict[str, Array] = {}
        self.bundles: dict[Bundle, str] = {}
        self._target, self._buffers = target_of(module), schedule.buffers
        self._names: dict[ir.Value, str] = {}
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._launches: list[Json] = []
        self._steps: list[Json] = []
        arguments = zip(body(schedule.main).arguments, arguments_of(module), strict=True)
        for value, argument in arguments:
            names = self._inputs if argument.kind == "input" else self.parameters
            names.append(self._define(value, argument.name))
        for step in schedule.steps:
            if isinstance(step, Kernel):
                self._launch(step)
            else:
                self._read(step)

    def fields(self) -> Json:
        """The manifest, but for what it says about the other files."""
        limits = ("cores", "lx_bytes", "span_bytes", "ddr_bytes")
        return {
            "target": {name: getattr(self._target, name) for name in limits},
            "inputs": self._inputs,
            "outputs": self._outputs,
            "parameters": self.parameters,
            "values": {
                name: {"shape": shape, "dtype": dtype.name}
                for name, (shape, dtype) in self.values.items()
            },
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

    def _launch(self, kernel: Kernel) -> None:
        bundle, addresses = bundle_of(kernel)
        folder = self.bundles.setdefault(bundle, f"bundle_{len(self.bundles)}")
        self._add("launch", index=len(self._launches))
        self._launches.append({"bundle": folder, "arguments": addresses})

    def _read(self, op: ir.Operation) -> None:
        operands = list(op.operands)
        match op.name:
            case "ktir.upload":
                self._upload(op)
            case "ktir.download":
                self._download(operands[0], self._define(op.result))
            case "ktir.write_back":
                self._write_back(op)
            case "ktir.assign":
                source, value = (self._names[operand] for operand in operands)
                self._add("cast_back", source=source, value=value, dim=None, rows=None, range=None)
            case "func.call":
                self._add(
                    "call",
                    function=attribute_of(op, "callee"),
                    arguments=[self._names[operand] for operand in operands],
                    results=[self._define(result) for result in op.results],
                )
            case "torch.vtensor.literal":
                self.literals[self._define(op.result)] = read_literal(op)
            case "func.return":
                self._outputs = [self._names[operand] for operand in operands]
            case "ktir.empty":
                pass
            case _:
                raise OpError(op, "has no place in a SuperDSC export")

    def _upload(self, op: ir.Operation) -> None:
        fill, format = attribute_of(op, "fill"), self._buffers[op.result].layout.format
        name = self._names[op.operands[0]]
        if (staged := self._staged(name, op.result, to_device=True)) != name:
            self._add("cast", value=name, result=staged)
        self._add(
            "copy_in",
            **self._copy(staged, op.result, to_device=True),
            fill=None if fill is None or isnan(fill) else saturate(fill, format),
            limit=attribute_of(op, "limit"),
        )

    def _download(self, device: ir.Value, name: str) -> None:
        staged = self._staged(name, device, to_device=False)
        self._add("copy_out", **self._copy(staged, device, to_device=False))
        if staged != name:
            self._add("cast", value=staged, result=name)

    def _write_back(self, op: ir.Operation) -> None:
        device, host, *rows = op.operands
        name = self._names[host]
        part = {
            "dim": attribute_of(op, "dim"),
            "rows": self._names[rows[0]] if rows else None,
            "range": attribute_of(op, "range"),
        }
        if (staged := self._staged(name, device, to_device=False)) == name:
            self._add("copy_back", **self._copy(name, device, to_device=False), **part)
        else:
            self._download(device, staged)
            self._add("cast_back", value=name, source=staged, **part)

    def _staged(self, name: str, device: ir.Value, to_device: bool) -> str:
        """The value itself, or a new one in a dtype that a DCI can convert."""
        shape, dtype = self.values[name]
        via = dci_dtype(dtype, self._buffers[device].layout.format, to_device)
        return name if via == dtype else self._declare(HostInfo(shape, via))

    def _copy(self, name: str, device: ir.Value, to_device: bool) -> Json:
        buffer = self._buffers[device]
        dci = {"dci_dsName_": name, **_dci(self.values[name], buffer.layout, to_device)}
        return {"value": name, "address": buffer.memory.address, "size": buffer.size, "dci": dci}

    def _add(self, op: str, **fields: Any) -> None:
        self._steps.append({"op": op, **fields})


@cache
def _dci(host: HostInfo, layout: Layout, to_device: bool) -> Json:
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
