"""Backward passes, which run in the caller's thread and give it their exceptions."""

import ctypes
import threading
from contextlib import suppress

import torch

from ktir.frontend.torch_private import DEVICE_TYPE, AutogradEngine, DeviceGuard, set_engine


class _Interrupted(threading.local):
    error: BaseException | None = None


_interrupted = _Interrupted()
_raise_pending = ctypes.pythonapi.PyErr_Occurred
"""ctypes raises whatever exception is pending when a function of Python's returns."""


class Guard(DeviceGuard):
    """PyTorch asks for the device's type in destructors, even while a hook's exception unwinds.

    To call Python then is an error, and an error in a destructor aborts the process. So the
    exception is put aside, for the engine to raise.
    """

    __slots__ = ()

    def type_(self) -> object:  # type: ignore[override]
        try:
            _raise_pending()
        except BaseException as error:
            _interrupted.error = error
        return DEVICE_TYPE


class _Engine(AutogradEngine):
    def run_backward(self, *args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
        _interrupted.error = None
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)
        except SystemError:
            if _interrupted.error is None:
                raise
        try:
            raise _interrupted.error
        finally:
            _interrupted.error = None


def register() -> None:
    """Call it before the device exists.

    The engine starts a thread for each device at its first pass, and never again. With such a
    thread, no forked worker could use autograd, even on the CPU. So that pass is made here.
    """
    # In a fork of a process with a GPU the pass is refused, as any other would be.
    with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
        torch.zeros((), device="cpu", requires_grad=True).backward()
    set_engine(_Engine())
