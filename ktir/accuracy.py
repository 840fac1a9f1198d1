"""Comparing a compiled model with PyTorch, and finding the module where accuracy is lost."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ktir.api import compile
from ktir.dialect.bindings import attribute_of
from ktir.dialect.context import mlir_context
from ktir.dialect.interface import arguments_of
from ktir.dialect.module import main_of
from ktir.errors import Error, HostOpWarning
from ktir.machine.formats import DL16_MAX, Array
from ktir.program import as_call
from ktir.runtime.compilation import log

THRESHOLD = 1e-2


class Deviation(NamedTuple):
    """How far the output of one module is from the reference, errors before it included."""

    module: str
    error: float
    """max |ours - reference| / max |reference|; infinite for integers or booleans that differ."""
    overflow: bool
    largest: float
    """The largest finite magnitude in the reference."""


@dataclass(frozen=True)
class Accuracy:
    """What `ktir.verify` found."""

    threshold: float
    error: float
    """The largest error in any of the model's results."""
    modules: list[Deviation]
    """In the order in which they finish."""
    trace_error: float | None = None
    """If the trace is at fault: the error of the traced graph, when PyTorch itself runs it."""

    @property
    def ok(self) -> bool:
        return self.error <= self.threshold

    @property
    def first(self) -> Deviation | None:
        """The first module that overflows, or whose error passes the threshold."""
        return next((m for m in self.modules if m.overflow or m.error > self.threshold), None)

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so an unbounded error is None."""
        return {
            "ok": self.ok,
            "threshold": self.threshold,
            "error": _bounded(self.error),
            "trace_at_fault": self.trace_error is not None,
            "first_module": self.first and self.first.module,
            "modules": [m._asdict() | {"error": _bounded(m.error)} for m in self.modules],
        }

    def __str__(self) -> str:
        verdict = "within" if self.ok else "over"
        text = f"The error is {self.error:.2e}, {verdict} the threshold of {self.threshold:g}."
        if self.trace_error is not None:
            text += (
                " The trace is at fault, not the lowering: PyTorch itself is "
                f"{self.trace_error:.2e} off on the graph that was traced. Look for code "
                "that acts differently when traced, as by testing torch.compiler.is_compiling()."
            )
        if self.first is None:
            return text
        module, error, overflow, largest = self.first
        if overflow:
            return f"{text} Values first overflow in {module}, where they reach {largest:.3g}."
        return f"{text} The first module over it is {module}, with {error:.2e}."


def verify(
    module: object,
    args: Any = None,
    kwargs: dict[str, object] | None = None,
    *,
    threshold: float = THRESHOLD,
    modules: bool = True,
    **options: Any,
) -> Accuracy:
    """Compile a PyTorch model, run it under the checker, and compare it with PyTorch.

    The reference is PyTorch in float32, on the same rounded weights and inputs. A fault that the
    checker finds raises `ktir.CheckError`.

    Args:
        module: An `nn.Module`, a function or an `ExportedProgram`.
        args: The arguments to run it on.
        kwargs: The keyword arguments to run it on.
        threshold: The largest error that passes.
        modules: Whether to compile a second time with each submodule's output as a result, to
            find where the error arises.
        options: Any options of `ktir.compile`.
    """
    from ktir.frontend import reference_models

    if not isinstance(threshold, int | float) or not 0 <= threshold < inf:
        raise Error(f"threshold must be a number that is not negative, but is {threshold!r}")
    if not callable(module):
        raise Error(f"verify needs a PyTorch model to compare with, not a {type(module).__name__}")
    if args is None and kwargs is None:
        args, kwargs = getattr(module, "example_inputs", None) or (None, None)
    call, dtype = as_call(args, kwargs), options.get("dtype")

    model = reference_models.as_module(module)
    program = compile(reference_models.isolated(model), *call, **options)
    args, kwargs = reference_models.copy_of(call)
    with reference_models.undone(model, call):
        ours = reference_models.arrays_of(program.check(*args, **kwargs))
    log.info("Running PyTorch")
    wanted = reference_models.reference(model, call, dtype)
    error, trace_error = _worst(ours, wanted), None
    if error > threshold:
        with suppress(Error):  # PyTorch has no float32 form of some op, so there is no verdict
            alone = _worst(_traced(model, call, options), wanted)
            trace_error = alone if alone > threshold and alone >= error / 2 else None
    if not (modules and reference_models.has_submodules(model)):
        return Accuracy(threshold, error, [], trace_error)

    # DL16 holds values that float16 cannot, so those have to leave the device as float32.
    probe = reference_models.Probe(model, widen=options.get("numerics") == "dl16")
    expected = reference_models.reference(probe.model, call, dtype)
    options["strict"] = False
    with warnings.catch_warnings(action="ignore", category=HostOpWarning):
        program = compile(probe.model, *call, **options)
    args, kwargs = reference_models.copy_of(call)
    with reference_models.undone(model, call):
        rows = zip(
            probe.names, reference_models.arrays_of(program(*args, **kwargs)), expected, strict=True
        )
    return Accuracy(threshold, error, [deviation(*row) for row in rows], trace_error)


def _traced(
    model: object, call: tuple[tuple[object, ...], dict[str, object]], options: dict[str, Any]
) -> list[Array]:
    """The results of the traced graph, from the state that the model began in."""
    from ktir.frontend import evaluator, reference_models
    from ktir.frontend.capture.model import import_model

    args, kwargs = reference_models.copy_of(call)
    with mlir_context():
        imported = import_model(
            reference_models.isolated(model), args, kwargs, options.get("dtype")
        )
        module, inputs = imported.module.operation, iter(imported.signature.flatten(args, kwargs))
        main, described = evaluator.HostFunction(main_of(module)), arguments_of(module)
        written = sum(map(bool, attribute_of(main_of(module), "res_attrs") or ()))
    tensors = [next(inputs) if a.kind == "input" else imported.weights[a.name] for a in described]
    outputs = reference_models.traced(main, [each.array() for each in tensors])[written:]
    dtypes = tuple(outputs[n].dtype.name for n in range(len(imported.signature.result_dtypes)))
    with reference_models.undone(model, call):
        signature = replace(imported.signature, result_dtypes=dtypes, places=())
        return reference_models.arrays_of(signature.unflatten(outputs, True, (args, kwargs)))


def _worst(ours: list[Array], reference: list[Array]) -> float:
    return max(
        (deviation("", *pair).error for pair in zip(ours, reference, strict=True)), default=0.0
    )


def deviation(module: str, ours: Array, reference: Array) -> Deviation:
    """Where the reference is infinite or NaN, ours must be so too, or saturated."""
    if ours.shape != reference.shape:
        raise Error(f"cannot compare shape {list(ours.shape)} with {list(reference.shape)}")
    if reference.dtype.kind in "biu":
        largest = float(np.abs(reference.astype(np.float64)).max(initial=0))
        return Deviation(module, 0.0 if np.array_equal(ours, reference) else inf, False, largest)
    ours, reference = (np.ravel(each).astype(np.float64) for each in (ours, reference))
    finite = np.isfinite(reference)
    saturated = (np.abs(ours) == DL16_MAX) & (ours * np.sign(reference) > 0)
    largest = float(np.abs(reference[finite]).max(initial=0))
    if not np.isfinite(ours[finite]).all():
        return Deviation(module, inf, True, largest)
    if not (
        (ours == reference) | (np.isnan(ours) & np.isnan(reference)) | saturated | finite
    ).all():
        return Deviation(module, inf, False, largest)
    error = float(np.abs(ours[finite] - reference[finite]).max(initial=0)) / (largest or 1)
    overflow = bool((saturated & finite & (np.abs(reference) > DL16_MAX)).any())
    return Deviation(module, error, overflow, largest)


def _bounded(error: float) -> float | None:
    return error if error < inf else None
