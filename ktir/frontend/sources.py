"""The PyTorch models that the command line can name, each with arguments to run it on."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ktir.errors import Error
from ktir.frontend.calling import trees
from ktir.frontend.calling.calls import by_name
from ktir.frontend.tensors import NUMPY_DTYPES, to_torch, torch_dtype
from ktir.machine.formats import Array
from ktir.support.arrays import converted
from ktir.support.plugins import import_source, running


@dataclass(frozen=True)
class Example:
    model: Any
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)

    def with_inputs(self, arrays: Mapping[str, Array]) -> "Example":
        """Replace arguments by name or path, in their dtypes. `arr_0` and so on go by position."""
        exported = isinstance(self.model, torch.export.ExportedProgram)
        model = self.model.module() if exported else self.model
        signature = inspect.signature(getattr(model, "forward", model))
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positions = [f"arr_{n}" for n in range(len(arrays))]
        by_position = arrays.keys() == set(positions)
        given = by_name(names, [arrays[n] for n in positions], {}) if by_position else dict(arrays)
        count = max(len(self.args), len(arrays) * by_position)

        tensors, tree = trees.flatten(by_name(names, self.args, self.kwargs))
        paths = [path for path, leaf in tree.paths() if leaf.kind == "tensor"]
        for n, path in enumerate(paths):
            if path in given:
                dtype = NUMPY_DTYPES[torch_dtype(tensors[n])]
                tensors[n] = to_torch(converted(given.pop(path), dtype, path))
        kwargs = trees.unflatten(tree, tensors)
        for name, array in given.items():
            kwargs[name] = to_torch(converted(array, _likely_dtype(model, array), name))
        args = tuple(kwargs.pop(name) for name in by_name(names, range(count), {}))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"the inputs do not fit the model: {error}") from None
        return Example(self.model, args, kwargs)


def _likely_dtype(model: object, array: Array) -> np.dtype[np.generic]:
    """With no example to go by: PyTorch's type for indices, or that of the model's weights."""
    if array.dtype == np.int32:
        return np.dtype(np.int64)
    if array.dtype not in (np.float32, np.float64):
        return array.dtype
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    floats = (each.dtype for each in weights if each.is_floating_point() and each.itemsize > 1)
    return NUMPY_DTYPES[next(floats, torch.float32)]


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def from_factory(file: str, name: str) -> Example:
    """Call a function that returns a model, `(model, args)` or `(model, args, kwargs)`."""
    factory = getattr(import_source(file), name, None)
    if not callable(factory):
        raise Error(f"{file} defines no function named '{name}'")
    with running(f"{file}:{name}"):
        made = factory()
    if (example := example_in(made)) is None:
        raise Error(f"{file}:{name} must return a model, (model, args) or (model, args, kwargs)")
    return example


def made_by(source: object) -> object:
    """Calls a factory, which is a function with no parameters. Anything else stands for itself."""
    is_factory = inspect.isfunction(source) and not inspect.signature(source).parameters
    return source() if is_factory else source  # type: ignore[operator]


def example_in(made: object) -> Example | None:
    match made if isinstance(made, tuple) else (made,):
        case (torch.export.ExportedProgram() as model,):
            return Example(model, *model.example_inputs or ())
        case (model,) if callable(model):
            return Example(model)
        case (model, Mapping() as kwargs) if callable(model):
            return Example(model, (), dict(kwargs))
        case (model, args) if callable(model):
            return Example(model, tuple(args) if isinstance(args, tuple | list) else (args,))
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return Example(model, tuple(args), dict(kwargs))
    return None


def from_archive(path: str) -> Example:
    """Load what `torch.export.save` wrote. That unpickles, and so can run code."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it logs a traceback before it raises
    try:
        with open(path, "rb") as file:  # given a path, it insists on a lower-case suffix
            program = torch.export.load(file)
    except Exception as error:
        raise Error(f"cannot read {path}: it is not a whole torch.export archive") from error
    finally:
        logger.setLevel(level)
    return Example(program, *program.example_inputs or ())
