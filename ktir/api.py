"""The two ways to get a `Program`: compile a model, or load a saved one."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch_mlir import ir

from ktir.dialect.context import mlir_context
from ktir.dialect.interface import model_arguments_of
from ktir.dialect.syntax import read_text, read_upstream
from ktir.errors import Error
from ktir.passes.framework.base import Pass
from ktir.passes.framework.pipeline import verify_input
from ktir.program import Program, as_call
from ktir.runtime.executable import Executable, MainSignature
from ktir.runtime.planning import plan
from ktir.runtime.saved import read_saved
from ktir.runtime.settings import Settings, Splits, settings_for
from ktir.support.files import StrPath
from ktir.target import Target

if TYPE_CHECKING:
    from ktir.sim.device import Card


def compile(
    module: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    cores: int | None = None,
    lx_planning: bool | None = None,
    planner: str | None = None,
    splits: Splits | None = None,
    dtype: Any = None,
    numerics: str | None = None,
    fast_math: bool | None = None,
    quantize: str | None = None,
    quantize_exclude: Sequence[str] | None = None,
    strict: bool | None = None,
    target: Target | None = None,
    passes: Sequence[Pass] = (),
    dynamic_shapes: Any = None,
    cache_dir: StrPath | None = None,
    cards: int | None = None,
    tp_plan: Mapping[str, Any] | None = None,
) -> Program:
    """Compile a model for Spyre. The model itself is left as it is.

    An option that is not given keeps the value that an MLIR input states, or else its default.

    Args:
        module: An `nn.Module`, a function, an `ExportedProgram`, or MLIR at any stage as a
            module, text or path.
        args: Example arguments. With neither these nor `kwargs`, a PyTorch model is compiled at
            its first call with each new set of shapes.
        kwargs: Example keyword arguments.
        cores: How many cores to use, from 1 to 32. The default is `$SENCORES`, or 32.
        lx_planning: Whether to keep intermediates in LX. The default is `$LX_PLANNING`, or true.
        planner: `"joint"` (the default), or `"baseline"` for Torch-Spyre's documented rules.
        splits: Matmul splits pinned by module path, as in `{"*.q_proj": {"m": 4, "n": 8}}`.
        dtype: A torch dtype to compile the whole model in.
        numerics: `"ieee"` (the default), or `"dl16"` to store 16-bit floats as the card does.
        fast_math: Whether to allow cheaper forms that change a function slightly, such as the tanh
            form for the exact GELU.
        quantize: `"int8"`, `"fp8"` or `"int4"`, to compute linear layers in that format, with a
            scale for each output channel and for each token.
        quantize_exclude: Paths of modules to leave out of that, as in `["lm_head", "*.mlp"]`.
        strict: Whether an op that would run on the host raises `ktir.UnsupportedError`.
        target: A `ktir.Target`, for a machine with other limits or another calibration.
        passes: Passes of your own. Each runs at the end of the first stage that it accepts.
        dynamic_shapes: The dims that vary, spelled as for `torch.export`. The program takes any
            size in range, and compiles a bucket of sizes when it first meets one.
        cache_dir: A folder in which to keep plans for later processes. The default is
            `$KTIR_CACHE_DIR`; with neither, nothing is stored.
        cards: How many cards share the model, from 1 (the default) to 8.
        tp_plan: How they divide it: patterns of module paths, each with `"colwise"` or
            `"rowwise"`. The default is the model's own.
    """
    return _compile(**locals())


def _compile(
    module: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    dtype: Any = None,
    passes: Sequence[Pass] = (),
    dynamic_shapes: Any = None,
    **options: Any,
) -> Program:
    settings = settings_for(module, **options)
    if not isinstance(passes, list | tuple) or not all(isinstance(p, Pass) for p in passes):
        raise Error(f"passes must be a list of ktir.Pass instances, but is {passes!r}")
    if isinstance(module, str | os.PathLike | ir.Module | ir.Operation | ir.OpView):
        if dtype is not None or dynamic_shapes is not None:
            name = "dynamic_shapes" if dtype is None else "dtype"
            raise Error(f"{name} applies to a PyTorch model; MLIR states its own types")
        return Program(_resume(module, settings, passes))

    if not callable(module):
        name = type(module).__name__
        raise Error(f"cannot compile a {name}: expected a module, a function, an export or MLIR")
    from ktir.runtime.buckets import Bucketed
    from ktir.runtime.specialise import Specialiser

    call = None if args is None and kwargs is None else as_call(args, kwargs)
    if _is_exported(module):
        call, module = call or as_call(*module.example_inputs or (None, None)), module.module()
    kind: Any = (
        Specialiser if dynamic_shapes is None else partial(Bucketed, dynamic_shapes, bool(passes))
    )
    planned = partial(plan, settings=settings, passes=passes, model=module)
    specialise = kind(module, dtype, settings.target_for(None), planned, fixed=call is not None)
    return Program(specialise(*call) if call else None, specialise)


def compile_generator(model: Any, max_length: int = 2048, **options: Any) -> Any:
    """A stand-in for a Hugging Face model, whose `generate` runs compiled programs.

    Args:
        model: A decoder or an encoder-decoder. The generator shares all of its state.
        max_length: The most tokens that a sequence may have, with its prompt.
        options: Those of `ktir.compile`.
    """
    compile_shared, card = sharing_a_card(model, options)
    if "transformers" not in sys.modules:
        raise Error(f"expected a Hugging Face model, but got a {type(model).__name__}")
    from ktir.integrations.hugging_face.generation import Setup
    from ktir.integrations.hugging_face.stand_in import generator_of

    memory = (options.get("target") or Target()).ddr_bytes * (options.get("cards") or 1)
    return generator_of(model, Setup(max_length, compile_shared, card.read_back, memory))


def load(folder: StrPath) -> Program:
    """Read what `program.save` wrote. No code from the folder is run and nothing is unpickled."""
    return Program(*read_saved(folder))


def sharing_a_card(
    model: Any, options: dict[str, Any], mirrored: bool = False
) -> tuple[Callable[..., Program], "Card"]:
    """A `compile` whose programs hold their weights once, and leave their state on the card."""
    from ktir.sim.device import Card

    known = [
        p.name for p in inspect.signature(compile).parameters.values() if p.kind is p.KEYWORD_ONLY
    ]
    if unknown := sorted(options.keys() - set(known) | options.keys() & {"dynamic_shapes"}):
        raise Error(f"{unknown[0]!r} is not one of the options that apply here")
    _compile(model, **options)  # which compiles nothing yet, but refuses a bad option
    card = Card(mirrored=mirrored)

    def compile_shared(part: Any, args: Any = None, kwargs: Any = None, **more: Any) -> Program:
        program = _compile(part, args, kwargs, **options | more, shares_weights=True)
        program.card = card
        return program

    return compile_shared, card


def _is_exported(module: Any) -> bool:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(module, export.ExportedProgram)


def _resume(source: Any, settings: Settings, passes: Sequence[Pass]) -> Executable:
    filename = "<text>"
    if not isinstance(source, str | os.PathLike):
        # By way of text, since the module may belong to another context.
        with mlir_context():
            text = source.operation.get_asm(enable_debug_info=True)
    elif (
        isinstance(source, str) and ("\n" in source or "{" in source) and not os.path.isfile(source)
    ):
        text = source
    else:
        filename, text = os.fspath(source), read_text(source)
    with mlir_context():
        module = read_upstream(text, filename).operation
        verify_input(module)
        signature = MainSignature(model_arguments_of(module))
        return Executable(plan(module, settings, passes), signature, {})
