"""The simulator's helper threads, under failures, interrupts and the end of the process."""

import subprocess
import sys
from threading import Event

import pytest

from ktir.sim.native import threads

WITH_A_HELPER = "from ktir.sim.native import threads; threads.THREADS = 2"
INTERRUPTS = """
import sys
from threading import Event
from ktir.sim.native.threads import for_each, helped_by

def interrupt(frame, event, _):  # as Ctrl-C may, whenever a function that is written in C returns
    global left
    if event == "c_return" and (left := left - 1) == 0:
        raise KeyboardInterrupt

for at in range(100):
    left = at
    try:
        sys.setprofile(interrupt if at else None)
        for_each(abs, range(4))
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    with helped_by((helped := Event()).set):
        helped.wait()
assert left > 0
"""
BUSY_AT_EXIT = """
import os
crew = threads._crew(os.getpid())
crew.board[0] = 1  # as it is while a daemon thread runs a program
threads.crew_kernel().compile()
crew.wake()
"""
BUSY_AT_AN_OFFER = f"""{BUSY_AT_EXIT}
from threading import Event
with threads.helped_by((helped := Event()).set):
    helped.wait()
"""


@pytest.mark.parametrize(
    "code", [INTERRUPTS, BUSY_AT_EXIT, BUSY_AT_AN_OFFER], ids=["interrupts", "exit", "offer"]
)
def test_nothing_waits_for_ever(code):
    subprocess.run([sys.executable, "-c", WITH_A_HELPER + code], timeout=120, check=True)


def test_a_helpers_failure_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    begun = Event()

    def fail():
        begun.set()
        raise MemoryError

    with pytest.raises(MemoryError), threads.helped_by(fail):
        begun.wait()
