"""What the tests of unusual calls share."""

import contextlib
import sys


def agree(got, want, limit=2e-2):
    got, want = got.detach(), want.detach()
    error = ((got - want).abs().max() / want.abs().max()).item()
    assert error <= limit, f"the error is {error:.2g}"


def interrupt_restore(run, at):
    """Ctrl-C as `Snapshot.restore` is entered for the `at`th time."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        if frame.f_code.co_qualname == "Snapshot.restore" and (count := count + 1) == at:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            run()
    finally:
        sys.settrace(None)
