"""What the `ktir` command's MODEL argument names, and how each kind is compiled and run."""

import argparse
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import ktir
from ktir.dialect.interface import Argument
from ktir.dialect.syntax import read_text
from ktir.errors import Error
from ktir.machine.formats import Array
from ktir.machine.options import Options
from ktir.runtime.compilation import log
from ktir.runtime.saved import is_saved
from ktir.runtime.settings import Settings
from ktir.support.arrays import converted, read_arrays
from ktir.support.host import ArrayTensor
from ktir.support.plugins import FACTORY, import_source
from ktir.target import TORCH_SPYRE_GAP_NS, Target

if TYPE_CHECKING:
    from ktir.frontend.sources import Example
    from ktir.sim.kernel import LoadedKernel

KINDS = "hf:NAME, a Hugging Face folder, FILE.py:FACTORY, FILE.pt2, FILE.mlir or a saved program"
SEQUENCE_LENGTH = 128

_SUFFIXES = (".py", ".pt2", ".mlir", ".ktir")
_OPTIONS = ("cores", "cache_dir", *(option.name for option in fields(Options)))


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
            raise Error(f"{self.name} is a lone kernel with no plan; use `ktir run` or `report`")
        if not Path(self.name).is_dir():
            return ktir.compile(Path(self.name), **self.options)
        if self.options:
            given = ", ".join(self.options)
            raise Error(f"{self.name} is already compiled, so {given} cannot be changed")
        return ktir.load(self.name)

    def run(self, check: bool) -> dict[str, Array]:
        """The results, by name."""
        if self.is_kernel():
            kernel, arrays = self.kernel()
            return (kernel.check if check else kernel.run)(**arrays)
        program = self.compile()
        variant = program.variant
        if program.driver:
            raise Error(f"{self.name} is a training step; load it with ktir.load to take steps")
        if self.example is not None:
            call = self.example.args, self.example.kwargs
            tensors = variant.signature.flatten(*call)
        else:
            call = None
            tensors = [ArrayTensor(array) for array in self._arrays_for(variant.inputs)]
        return _by_name(
            variant.signature.unflatten(variant.run(tensors, program.cards, check), False, call)
        )

    def kernel(self) -> "tuple[LoadedKernel, dict[str, Array]]":
        """A lone kernel, and the inputs in the types that it views them as."""
        kernel, given = ktir.load_kernel(Path(self.name)), (self.inputs or {}).items()
        return kernel, {name: converted(x, kernel.dtype_for(name, x), name) for name, x in given}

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


def options_from(flags: argparse.Namespace) -> dict[str, Any]:
    """Gives the options of `ktir.compile` that the flags state, apart from `dtype`."""
    options = {key: value for key in _OPTIONS if (value := getattr(flags, key, None)) is not None}
    if target := target_from(flags):
        options["target"] = target
    for plugin in flags.load_pass_plugin:
        import_source(plugin)
    if flags.passes:
        options["passes"] = _passes(flags.passes)
    return options


def target_from(flags: argparse.Namespace) -> Target | None:
    """Gives the target that `--target` names. Unless it states its cores, `SENCORES` applies."""
    if flags.target is None:
        return None
    cores = Settings().target_for(None).cores
    if flags.target == "torch-spyre":
        return Target(cores=cores, launch_gap_ns=TORCH_SPYRE_GAP_NS)
    return Target.load(flags.target, cores=cores)


def is_hugging_face(name: str) -> bool:
    return name.startswith("hf:") or (Path(name) / "config.json").is_file()


def open_model(flags: argparse.Namespace) -> Model:
    """Opens the MODEL argument, whichever kind it is. A PyTorch model comes with an example."""
    name, path, suffix = flags.model, Path(flags.model), Path(flags.model).suffix.lower()
    options = options_from(flags)
    inputs = read_arrays(flags.inputs) if flags.inputs else None
    is_checkpoint = is_hugging_face(name)
    factory = FACTORY.fullmatch(name)
    if not is_checkpoint and (flags.meta or flags.batch or flags.seq):
        raise Error("--batch, --seq and --meta apply only to Hugging Face models")
    if not (is_checkpoint or factory or path.exists()):
        on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and suffix not in _SUFFIXES
        advice = f"; for a Hugging Face model, write hf:{name}" if on_hub else ""
        raise Error(f"cannot read {name}: there is no such file or folder{advice}")
    if not (is_checkpoint or factory or suffix == ".pt2"):
        if not (is_saved(path) if path.is_dir() else suffix in (".mlir", ".ktir")):
            raise Error(f"cannot tell what {name} is: expected {KINDS}")
        return Model(name, options | ({"dtype": flags.dtype} if flags.dtype else {}), inputs)

    log.info("Loading %s", name)
    from ktir.frontend import sources
    from ktir.integrations.hugging_face.loading import from_hugging_face

    if is_checkpoint:
        dtype, sizes = (
            sources.dtype_named(flags.dtype or "float16"),
            (flags.batch or 1, flags.seq or SEQUENCE_LENGTH),
        )
        example = from_hugging_face(name.removeprefix("hf:"), dtype, *sizes, flags.meta)
    else:
        example = sources.from_factory(*factory.groups()) if factory else sources.from_archive(name)
        if flags.dtype:
            options["dtype"] = sources.dtype_named(flags.dtype)
    example = example.with_inputs(inputs) if inputs else example
    if not (example.args or example.kwargs):
        raise Error(f"{name} comes with no example arguments; give them with --inputs FILE")
    return Model(name, options, inputs, example)


def open_program(name: str) -> ktir.Program:
    """Opens a saved program or an MLIR file, with the options that it states."""
    path = Path(name)
    if not path.exists():
        raise Error(f"cannot read {name}: there is no such file or folder")
    if not (is_saved(path) if path.is_dir() else path.suffix.lower() in (".mlir", ".ktir")):
        raise Error(f"{name} is not a saved program or FILE.mlir; `ktir compile -o` saves one")
    return Model(name, {}, None).compile()


def _passes(pipeline: str) -> list[ktir.Pass]:
    from ktir.passes.framework.registry import parse_pipeline

    steps = parse_pipeline(pipeline)
    if unknown := [step for step in steps if isinstance(step, str)]:
        raise Error(f"no plugin defines a pass named {unknown[0]}; see --load-pass-plugin")
    return [step for step in steps if not isinstance(step, str)]


def _converted(array: Array, argument: Argument) -> Array:
    shape, dtype = argument.info
    if array.shape != shape:
        found = f"{array.dtype}{list(array.shape)}"
        raise Error(f"{argument.name} must be {dtype}{list(shape)}, but is {found}")
    return converted(array, dtype, argument.name)


def _by_name(result: object) -> dict[str, Array]:
    """A lone result is `output`; others are named by their keys, fields and positions."""
    arrays: dict[str, Array] = {}
    for name, value in _leaves(result, ""):
        if name in arrays:
            raise Error(f"two of the model's results would both be named {name}")
        arrays[name] = np.asarray(value)
    return arrays


def _leaves(result: object, name: str) -> Iterator[tuple[str, Any]]:
    prefix = f"{name}." if name else ""
    if isinstance(result, np.ndarray | np.generic | bool | int | float):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _leaves(item, f"{prefix}{key}")
    elif isinstance(result, tuple | list):
        for position, item in enumerate(result):
            yield from _leaves(item, f"{name or 'output'}.{position}")
    else:
        from ktir.frontend.calling import trees  # only a PyTorch model returns other objects

        tensors, tree = trees.flatten(result)
        paths = (path for path, leaf in tree.paths(name) if leaf.kind == "tensor")
        yield from zip(paths, tensors, strict=True)
