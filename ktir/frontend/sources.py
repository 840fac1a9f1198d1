"""The PyTorch models that the command line can name, each with arguments to run it on."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ktir.errors import Error
from ktir.formats import Array
from ktir.frontend.tensors import to_torch
from ktir.plugins import import_source, running


@dataclass(frozen=True)
class Example:
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def with_inputs(self, arrays: Mapping[str, Array]) -> "Example":
        """Replace arguments by name. NumPy's `arr_0`, `arr_1` and so on go by position."""
        tensors = {name: to_torch(array) for name, array in arrays.items()}
        if (args := [tensors.get(f"arr_{n}") for n in range(len(tensors))]) and all(
            arg is not None for arg in args
        ):
            return replace(self, args=(*args, *self.args[len(args) :]))
        exported = isinstance(self.model, torch.export.ExportedProgram)
        model = self.model.module() if exported else self.model
        signature = inspect.signature(getattr(model, "forward", model))
        names = list(signature.parameters)[: len(self.args)]
        args = [tensors.pop(n, arg) for n, arg in zip(names, self.args, strict=False)]
        result = Example(self.model, (*args, *self.args[len(args) :]), self.kwargs | tensors)
        try:
            signature.bind(*result.args, **result.kwargs)
        except TypeError as error:
            raise Error(f"the inputs do not fit the model: {error}") from None
        return result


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
    raise Error(f"{file}:{name} must return a model, (model, args) or (model, args, kwargs)")


def from_archive(path: str) -> Example:
    """Load what `torch.export.save` wrote. That unpickles, and so can run code."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it logs a traceback before it raises
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise Error(f"cannot read {path}: it is not a whole torch.export archive") from error
    finally:
        logger.setLevel(level)
    return Example(program, *program.example_inputs or ())


def from_hugging_face(name: str, dtype: torch.dtype, batch: int, seq: int, meta: bool) -> Example:
    """A checkpoint as its own architecture, on seeded random inputs. No remote code is run."""
    try:
        import transformers
    except ImportError:
        raise Error("Hugging Face models need transformers: install ktir's `hf` extra") from None
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        architecture = (config.architectures or ["AutoModel"])[0]
        kind: Any = getattr(transformers, architecture, transformers.AutoModel)
        if meta:
            with torch.device("meta"):
                build = getattr(kind, "from_config", None) or kind._from_config
                model = build(config, dtype=dtype)
        else:
            model = kind.from_pretrained(name, config=config, dtype=dtype)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"cannot load {name} with transformers: {reason}") from error
    inputs = _random_inputs(model, dtype, batch, seq)
    return Example(model.eval(), (), pytree.tree_map(lambda x: x.to(model.device), inputs))


def _random_inputs(model: Any, dtype: torch.dtype, batch: int, seq: int) -> dict[str, torch.Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)

    def tokens() -> torch.Tensor:
        if seq > (longest := getattr(config, "max_position_embeddings", None) or seq):
            raise Error(f"--seq is {seq}, but the model has only {longest} positions")
        return torch.randint(config.get_text_config().vocab_size, (batch, seq), generator=generator)

    def features(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=generator).to(dtype)

    match model.main_input_name:
        case "input_ids":
            inputs = {"input_ids": tokens()}
        case "pixel_values":
            size = getattr(config, "image_size", 224)
            size = size if isinstance(size, tuple | list) else (size, size)
            inputs = {"pixel_values": features(getattr(config, "num_channels", 3), *size)}
        case "input_features" if hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions
            inputs = {"input_features": features(config.num_mel_bins, frames)}
        case _:
            return {}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens()
    return inputs
