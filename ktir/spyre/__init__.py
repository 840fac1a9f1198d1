"""Importing this makes "spyre" a torch device, whose arithmetic runs on the simulator."""

from ktir.integrations.device.registration import register

__all__: list[str] = []

_libraries = register()  # their kernels last as long as they do
