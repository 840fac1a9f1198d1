"""Pausing Python's collector of cycles."""

import gc
import sys

import pytest

from ktir.support.collector import paused_collector


def test_an_interrupt_as_the_collector_is_paused_leaves_it_running():
    def interrupt(frame, event, function):
        if event == "c_return" and function is gc.disable:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), paused_collector():
            pass
    finally:
        sys.setprofile(None)
    assert gc.isenabled()
