"""The ways to get a `Program`: compile a model or a generator, or load a saved one."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch_mlir import ir

from ktir.card import Card
from ktir.dialect.context import mlir_context
from ktir.dialect.interface import model_arguments_of
from ktir.dialect.syntax import read_text, read_upstream
from ktir.errors import Error
from ktir.passes.framework.base import Pass
from ktir.passes.framework.pipeline import verify_input
from ktir.program import Program, as_call, loaded
from ktir.runtime.cards import Cards
from ktir.runtime.entry import Entry
from ktir.runtime.planning import Planner
from ktir.runtime.saved import read_saved
from ktir.runtime.settings import Splits, settings_for
from ktir.runtime.variant import MainSignature, Variant
from ktir.sim.device import Writes
from ktir.support.files import StrPath
from ktir.target import Target

if TYPE_CHECKING:
    from ktir.frontend.tensors import Dtype

_MLIR = str | os.PathLike | ir.Module | ir.Operation | ir.OpView


def compile(
    module: object,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    cores: int | None = None,
    lx_planning: bool | None = None,
    planner: str | None = None,
    splits: Splits | None = None,
    dtype: "Dtype | None" = None,
    numerics: str | None = None,
    fast_math: bool | None = None,
    quantize: str | None = None,
    quantize_exclude: Sequence[str] | None = None,
    strict: bool | None = None,
    target: Target | None = None,
    passes: Sequence[Pass] = (),
    dynamic_shapes: object = None,
    cache_dir: StrPath | None = None,
    cards: int | None = None,
    tp_plan: Mapping[str, object] | None = None,
    card: Card | None = None,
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
        quantize: `"int8"`, `"fp8"` or `"int4"`, to compute linear layers with weights in that
            format and inputs in 8 bits.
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
            `"rowwise"`. The default is the model's own, or else one that is found from its graph.
        card: A `ktir.Card` to share with other programs. One that does not fit is refused.
    """
    options = {name: value for name, value in locals().items() if name in _OPTIONS}
    if isinstance(module, _MLIR):
        if dtype is not None or dynamic_shapes is not None:
            name = "dynamic_shapes" if dtype is None else "dtype"
            raise Error(f"{name} applies to a PyTorch model; MLIR states its own types")
        variant = _resume(module, _planner(module, options))
        if card:
            card.admit(variant)
        # MLIR may have been edited, so alone on a card it runs at the addresses that it states.
        return _program(module, {"main": Entry.of([variant])}, card, shared=False)

    call = None if args is None and kwargs is None else as_call(args, kwargs)
    if (export := sys.modules.get("torch.export")) and isinstance(module, export.ExportedProgram):
        call, module = call or as_call(*module.example_inputs or (None, None)), module.module()
    entry = _entry(options, module, fixed=call is not None)
    if call:
        entry.select(*call)
    return _program(module, {"main": entry}, card)


_OPTIONS = {
    p.name for p in inspect.signature(compile).parameters.values() if p.kind is p.KEYWORD_ONLY
}


def compile_generator(
    model: object, max_length: int = 2048, cache_dtype: str | None = None, **options: Any
) -> Any:
    """A stand-in for a Hugging Face model, whose `generate` runs its `program`.

    Args:
        model: A decoder or an encoder-decoder. The generator shares all of its state.
        max_length: The most tokens that a sequence may have, with its prompt.
        cache_dtype: `"fp8"` keeps keys and values in 8 bits, with the checkpoint's scales if it
            has them.
        options: Those of `ktir.compile`.
    """
    program, new_entry = empty_program(model, options, Writes.CARD)
    if "transformers" not in sys.modules:
        raise Error(f"expected a Hugging Face model, but got a {type(model).__name__}")
    from ktir.integrations.hugging_face.generation import Setup
    from ktir.integrations.hugging_face.lending import Lender
    from ktir.integrations.hugging_face.stand_in import generator_of

    lender = Lender(max_length, memory_of_cards(model, options))
    return generator_of(model, Setup(program, new_entry, lender, cache_dtype))


def load(folder: StrPath) -> Program:
    """Read what `program.save` wrote. No code from the folder is run and nothing is unpickled."""
    return loaded(read_saved(folder))


def empty_program(
    model: object, options: Mapping[str, Any], writes: Writes, replicas: int = 1
) -> tuple[Program, Callable[..., Entry]]:
    """Gives a program for an integration to fill, and a function that makes its entry points.

    Their plans agree on the layouts of the weights, and leave their state on the card.
    """
    if unknown := sorted(options.keys() - (_OPTIONS - {"dynamic_shapes"})):
        raise Error(f"{unknown[0]!r} is not one of the options that apply here")
    options = {**options, "replicas": replicas}
    _entry(options, model)  # which compiles nothing, but refuses a bad option
    program = _program(model, {}, options.get("card"), writes)
    return program, partial(_entry, {**options, "shares_weights": True}, warns=False)


def memory_of_cards(model: object, options: Mapping[str, Any]) -> int:
    """Gives the bytes of LPDDR5 that all of a program's cards have together."""
    cards: int = options.get("cards") or 1
    return _planner(model, options).settings.target_for(None).ddr_bytes * cards


def _program(
    model: object,
    entries: dict[str, Entry],
    card: Card | None,
    writes: Writes = Writes.HOST,
    shared: bool = True,
) -> Program:
    program = Program(entries, Cards(writes, shared, card.simulated if card else None))
    if card:
        card.enrol(program, getattr(model, "__name__", type(model).__name__))
    return program


def _entry(
    options: Mapping[str, Any],
    model: object,
    dynamic_shapes: object = None,
    fixed: bool = False,
    warns: bool = True,
    planned_as: object = None,
) -> Entry:
    """`planned_as` has the modules that the options name, if the model only replays its ops."""
    planner, card = (
        _planner(model if planned_as is None else planned_as, options),
        options.get("card"),
    )
    if not callable(model):
        name = type(model).__name__
        raise Error(f"cannot compile a {name}: expected a module, a function, an export or MLIR")
    from ktir.runtime.tracer import Tracer

    varying, spec = None, options.get("dynamic_shapes", dynamic_shapes)
    tracer = Tracer(model, options.get("dtype"), planner, warns and not (fixed and spec is None))
    if spec is not None:
        from ktir.runtime.buckets import Varying

        varying = Varying(tracer, spec, fixed)
    return Entry(planner, tracer, varying, fixed=fixed, admit=card.admit if card else None)


def _planner(model: object, options: Mapping[str, Any]) -> Planner:
    given = {name: x for name, x in options.items() if name not in ("dtype", "dynamic_shapes")}
    passes, card = given.pop("passes", ()), given.pop("card", None)
    settings = settings_for(model, **given)
    if not isinstance(passes, list | tuple) or not all(isinstance(p, Pass) for p in passes):
        raise Error(f"passes must be a list of ktir.Pass instances, but is {passes!r}")
    if not isinstance(card, Card | None):
        raise Error(f"card must be a ktir.Card, but is {card!r}")
    settings = card.settings_from(settings) if card else settings
    return Planner(settings, passes)


def _resume(source: StrPath | ir.Module | ir.Operation | ir.OpView, planner: Planner) -> Variant:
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
        return Variant(planner.plan(module), signature, {})
