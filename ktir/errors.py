"""Every error that ktir raises on purpose."""


class Error(Exception):
    """The input cannot be compiled, loaded or run; the message says why."""


class UnsupportedError(Error):
    """The model uses something that has no lowering to the device."""


class CheckError(Error):
    """A checked run found a fault in a program."""


class HostOpWarning(UserWarning):
    """An op cannot run on the device, so the program breaks off and runs it on the host."""
