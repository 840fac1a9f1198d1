"""What the `ktir` command's MODEL argument names, and how each kind is compiled and run."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import ktir
from ktir.arrays import read_arrays
from ktir.dialect.interface import Argument
from ktir.dialect.syntax import read_text
from ktir.errors import Error
from ktir.formats import Array
from ktir.host import ArrayTensor
from ktir.options import Options
from ktir.plugins import import_source
from ktir.saved import is_saved
from ktir.stages import log

if TYPE_CHECKING:
    from ktir.frontend.sources import Example

KINDS = "hf:NAME, a Hugging Face folder, FILE.py:FACTORY, FILE.pt2, FILE.mlir or a saved program"

_OPTIONS = ("cores", *(option.name for option in fields(Options)))


@dataclass(frozen=True)
class Model:
    """A MODEL argument, opened. `example` is there if it is a PyTorch model."""

    name: str
    options: dict[str, Any]
    inputs: dict[str, Array] | None
    example: "Example | None" = None

    def compile(self) -> ktir.Program:
        if self.example is not None:
            example = self.example
            return ktir.compile(example.model, example.args, example.kwargs, **self.options)
        if self.is_kernel():
            raise Error(f"{self.name} is a lone kernel with no plan; use `ktir run` or `verify`")
        if not Path(self.name).is_dir():
            return ktir.compile(Path(self.name), **self.options)
        if self.options:
            given = ", ".join(self.options)
            raise Error(f"{self.name} is already compiled, so {given} cannot be changed")
        return ktir.load(self.name)

    def run(self, check: bool) -> dict[str, Array]:
        """The results, by name."""
        if self.is_kernel():
            kernel = ktir.load_kernel(Path(self.name))
            return (kernel.check if check else kernel.run)(**self.inputs or {})
        executable = self.compile().executable
        if self.example is not None:
            tensors = executable.signature.flatten(self.example.args, self.example.kwargs)
        else:
            tensors = [ArrayTensor(array) for array in self._arrays_for(executable.inputs)]
        return _named(executable.signature.unflatten(executable.run(tensors, check), False))

    def is_kernel(self) -> bool:
        if self.example is not None or Path(self.name).is_dir():
            return False
        text = read_text(self.name)
        return "ktdp." in text and "ktir.stage" not in text

    def _arrays_for(self, arguments: list[Argument]) -> list[Array]:
        given, names = self.inputs or {}, [argument.name for argument in arguments]
        if "arr_0" in given or len(set(names)) < len(names):
            names = [f"arr_{position}" for position in range(len(arguments))]
        pairs = list(zip(arguments, names, strict=True))
        if set(given) != set(names):
            needs = ", ".join(f"{name} ({a.info.dtype}{list(a.info.shape)})" for a, name in pairs)
            raise Error(
                f"{self.name} needs --inputs with {needs}; got {', '.join(given) or 'none'}"
            )
        return [_converted(given[name], argument) for argument, name in pairs]


def open_model(flags: argparse.Namespace) -> Model:
    name, path = flags.model, Path(flags.model)
    options = {key: value for key in _OPTIONS if (value := getattr(flags, key)) is not None}
    for plugin in flags.load_pass_plugin:
        import_source(plugin)
    if flags.passes:
        options["passes"] = _passes(flags.passes)
    inputs = read_arrays(flags.inputs) if flags.inputs else None
    is_hugging_face = name.startswith("hf:") or (path / "config.json").is_file()
    factory = re.fullmatch(r"(.+\.py):(\w+)", name)
    if not is_hugging_face and (flags.meta or flags.batch or flags.seq):
        raise Error("--batch, --seq and --meta apply only to Hugging Face models")
    if not (is_hugging_face or factory or path.exists()):
        raise Error(f"cannot read {name}: there is no such file or folder")
    if not (is_hugging_face or factory or path.suffix == ".pt2"):
        if not (is_saved(path) if path.is_dir() else path.suffix in (".mlir", ".ktir")):
            raise Error(f"cannot tell what {name} is: expected {KINDS}")
        return Model(name, options | ({"dtype": flags.dtype} if flags.dtype else {}), inputs)

    log.info("Loading %s", name)
    from ktir.frontend import sources

    if is_hugging_face:
        dtype, sizes = (
            sources.dtype_named(flags.dtype or "float16"),
            (flags.batch or 1, flags.seq or 128),
        )
        example = sources.from_hugging_face(name.removeprefix("hf:"), dtype, *sizes, flags.meta)
    else:
        example = sources.from_factory(*factory.groups()) if factory else sources.from_archive(name)
        if flags.dtype:
            options["dtype"] = sources.dtype_named(flags.dtype)
    example = example.with_inputs(inputs) if inputs else example
    if not (example.args or example.kwargs):
        raise Error(f"{name} comes with no example arguments; give them with --inputs FILE")
    return Model(name, options, inputs, example)


def _passes(pipeline: str) -> list[ktir.Pass]:
    from ktir.passes.registry import parse_pipeline

    steps = parse_pipeline(pipeline)
    if unknown := [step for step in steps if isinstance(step, str)]:
        raise Error(f"no plugin defines a pass named {unknown[0]}; see --load-pass-plugin")
    return [step for step in steps if not isinstance(step, str)]


def _converted(array: Array, argument: Argument) -> Array:
    """Floats are rounded to the argument's dtype, since an `.npz` file cannot hold bfloat16."""
    shape, dtype = argument.info
    kinds = {"f" if each.kind in "fV" else each.kind for each in (array.dtype, dtype)}
    if array.shape != shape or (array.dtype != dtype and kinds != {"f"}):
        found = f"{array.dtype}{list(array.shape)}"
        raise Error(f"{argument.name} must be {dtype}{list(shape)}, but is {found}")
    return array.astype(dtype)


def _named(result: Any, name: str = "") -> dict[str, Array]:
    """A lone result is `output`; others are named by their keys and positions."""
    if isinstance(result, np.ndarray | np.generic):
        return {name or "output": np.asarray(result)}
    branches: dict[str, Any] = {}
    if isinstance(result, Mapping):
        branches = {f"{name}.{key}" if name else str(key): item for key, item in result.items()}
    elif isinstance(result, tuple | list):
        branches = {f"{name or 'output'}.{n}": item for n, item in enumerate(result)}
    return {k: v for key, item in branches.items() for k, v in _named(item, key).items()}
