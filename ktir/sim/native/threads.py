"""The helper threads, which share calls of compiled code between the CPU's cores.

To wake a Python thread takes as long as a small matrix product. So helper threads wait in compiled
code, watching a board on which a caller posts the parts of a call. They go back to sleep when
nobody has used the board for a millisecond or so.
"""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import TypeVar

from ktir.sim.native.jit import Kernel

T = TypeVar("T")

_CPUS = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
_WANTED = os.environ.get("OMP_NUM_THREADS", "")
THREADS = min(_CPUS, 16, max(int(_WANTED), 1) if _WANTED.isdecimal() else _CPUS)
_PATIENCE = 4000
"""How many times a helper looks at an unused board before it goes back to sleep."""

# The board holds a lock, the number of parts that nobody has taken, the number that are done, the
# posted job, and the helpers' patience.
# A job holds a kernel, its arguments, the number of its parts, and those parts.
# Given a list of jobs, which starts with their number, the kernel does one after another: it posts
# a job, takes parts, and goes on when all are done. Given no list, it helps.
_CREW = """
llvm.func @sched_yield() -> i32
llvm.func internal @take(%board: !llvm.ptr) -> i1 {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %left_at = llvm.getelementptr %board[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %left = llvm.load %left_at atomic acquire {alignment = 8} : !llvm.ptr -> i64
  %any = arith.cmpi sgt, %left, %c0 : i64
  scf.if %any {
    %fewer = arith.subi %left, %c1 : i64
    %swap = llvm.cmpxchg %left_at, %left, %fewer acq_rel acquire : !llvm.ptr, i64
    %won = llvm.extractvalue %swap[1] : !llvm.struct<(i64, i1)>
    scf.if %won {
      %job_at = llvm.getelementptr %board[3] : (!llvm.ptr) -> !llvm.ptr, i64
      %job = llvm.load %job_at : !llvm.ptr -> !llvm.ptr
      llvm.call @part(%job, %fewer) : (!llvm.ptr, i64) -> ()
      %done_at = llvm.getelementptr %board[2] : (!llvm.ptr) -> !llvm.ptr, i64
      %done = llvm.atomicrmw add %done_at, %c1 release : !llvm.ptr, i64
    }
  } else {
    %yielded = llvm.call @sched_yield() : () -> i32
  }
  llvm.return %any : i1
}
llvm.func internal @part(%job: !llvm.ptr, %n: i64) {
  %kernel = llvm.load %job : !llvm.ptr -> !llvm.ptr
  %arguments_at = llvm.getelementptr %job[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %arguments = llvm.load %arguments_at : !llvm.ptr -> !llvm.ptr
  %parts = llvm.getelementptr %job[3] : (!llvm.ptr) -> !llvm.ptr, i64
  %part_at = llvm.getelementptr %parts[%n] : (!llvm.ptr, i64) -> !llvm.ptr, i64
  %part = llvm.load %part_at : !llvm.ptr -> !llvm.ptr
  llvm.call %kernel(%part, %arguments) : !llvm.ptr, (!llvm.ptr, !llvm.ptr) -> ()
  llvm.return
}
llvm.func internal @share(%board: !llvm.ptr, %job: !llvm.ptr, %count: i64) {
  %c0 = arith.constant 0 : i64
  %left_at = llvm.getelementptr %board[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %done_at = llvm.getelementptr %board[2] : (!llvm.ptr) -> !llvm.ptr, i64
  %job_at = llvm.getelementptr %board[3] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %job, %job_at : !llvm.ptr, !llvm.ptr
  llvm.store %c0, %done_at atomic monotonic {alignment = 8} : i64, !llvm.ptr
  llvm.store %count, %left_at atomic release {alignment = 8} : i64, !llvm.ptr
  scf.while : () -> () {
    %done = llvm.load %done_at atomic acquire {alignment = 8} : !llvm.ptr -> i64
    %goes_on = arith.cmpi slt, %done, %count : i64
    scf.condition(%goes_on)
  } do {
    %any = llvm.call @take(%board) : (!llvm.ptr) -> i1
    scf.yield
  }
  llvm.return
}
llvm.func internal @kernel(%board: !llvm.ptr, %jobs: !llvm.ptr) {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %address = llvm.ptrtoint %jobs : !llvm.ptr to i64
  %helps = arith.cmpi eq, %address, %c0 : i64
  scf.if %helps {
    %patience_at = llvm.getelementptr %board[4] : (!llvm.ptr) -> !llvm.ptr, i64
    %last = scf.while (%idle = %c0) : (i64) -> i64 {
      %patience = llvm.load %patience_at atomic monotonic {alignment = 8} : !llvm.ptr -> i64
      %waits = arith.cmpi slt, %idle, %patience : i64
      scf.condition(%waits) %idle : i64
    } do {
    ^bb0(%idle: i64):
      %any = llvm.call @take(%board) : (!llvm.ptr) -> i1
      %lock = llvm.load %board atomic monotonic {alignment = 8} : !llvm.ptr -> i64
      %in_use = arith.cmpi ne, %lock, %c0 : i64
      %more = arith.addi %idle, %c1 : i64
      %next = arith.select %in_use, %c0, %more : i64
      scf.yield %next : i64
    }
  } else {
    %length = llvm.load %jobs : !llvm.ptr -> i64
    %first = llvm.getelementptr %jobs[1] : (!llvm.ptr) -> !llvm.ptr, i64
    %lock = llvm.cmpxchg %board, %c0, %c1 acquire monotonic : !llvm.ptr, i64
    %is_ours = llvm.extractvalue %lock[1] : !llvm.struct<(i64, i1)>
    scf.for %position = %c0 to %length step %c1 : i64 {
      %job_at = llvm.getelementptr %first[%position] : (!llvm.ptr, i64) -> !llvm.ptr, i64
      %job = llvm.load %job_at : !llvm.ptr -> !llvm.ptr
      %count_at = llvm.getelementptr %job[2] : (!llvm.ptr) -> !llvm.ptr, i64
      %count = llvm.load %count_at : !llvm.ptr -> i64
      %several = arith.cmpi sgt, %count, %c1 : i64
      %shares = arith.andi %is_ours, %several : i1
      scf.if %shares {
        llvm.call @share(%board, %job, %count) : (!llvm.ptr, !llvm.ptr, i64) -> ()
      } else {
        scf.for %n = %c0 to %count step %c1 : i64 {
          llvm.call @part(%job, %n) : (!llvm.ptr, i64) -> ()
        }
      }
    }
    scf.if %is_ours {
      llvm.store %c0, %board atomic release {alignment = 8} : i64, !llvm.ptr
    }
  }
  llvm.return
}
"""


class _Offer:
    """Work that a helper does, unless it has been withdrawn by then."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.work: Callable[[], object] | None = work
        """None once it is done or withdrawn."""
        self._failure: BaseException | None = None
        self._busy = Lock()

    def take_up(self) -> None:
        with self._busy:
            try:
                if work := self.work:
                    work()
            except BaseException as failure:
                self._failure = failure
            self.work = None

    def withdraw(self) -> None:
        """Waits for a helper that has begun the work, and raises what the work raised."""
        self.work = None
        with self._busy:
            if self._failure:
                raise self._failure


class _Crew:
    """The helper threads of one process, and their board.

    A `ThreadPoolExecutor` takes its locks in Python code. An interrupt there leaves one locked, and
    the next call would wait for it for ever. So the locks and the queue here are written in C.
    """

    def __init__(self) -> None:
        self.board = (ctypes.c_int64 * 5)()
        self._offers: SimpleQueue[_Offer | None] = SimpleQueue()
        self._threads: list[Thread] = []
        self._watches: list[_Offer] = []
        self._is_dismissed = False

    def post(self, offer: _Offer) -> None:
        if not self._is_dismissed and len(self._threads) < THREADS - 1:
            with suppress(RuntimeError):  # Python is exiting, or the system has no more threads
                (thread := Thread(target=self._serve, name="ktir", daemon=True)).start()
                self._threads.append(thread)
        if self._threads:
            self._offers.put(offer)

    def wake(self) -> None:
        """Has every helper watch the board."""
        self.board[4] = 0 if self._is_dismissed else _PATIENCE
        self._watches = [each for each in self._watches if each.work]
        for _ in range(THREADS - 1 - len(self._watches)):
            self.post(watch := _Offer(partial(crew_kernel().routine, self.board, bytes(8))))
            self._watches.append(watch)

    def recall(self) -> None:
        """Takes the helpers off the board, where a loop of calls could keep them for ever."""
        self.board[4] = 0

    def dismiss(self) -> None:
        """Ends the helpers, which must be out of compiled code before Python frees it."""
        threads, self._threads, self._is_dismissed = self._threads, [], True
        self.recall()
        self._offers.put(None)
        for thread in threads:
            thread.join()

    def _serve(self) -> None:
        while offer := self._offers.get():
            offer.take_up()
        self._offers.put(None)  # for the next helper


def run_jobs(jobs: bytes, is_shared: bool, alive: object) -> None:
    """Another thread's jobs may be on the board, and then the caller does all of its own."""
    crew = _crew(os.getpid())
    if is_shared:
        crew.wake()
    crew_kernel().routine(crew.board, jobs)


@contextmanager
def helped_by(work: Callable[[], object]) -> Iterator[None]:
    """Offers work to another thread. The block's end waits for it, if one has taken it up."""
    crew, offer = _crew(os.getpid()), _Offer(work)
    try:
        crew.recall()
        crew.post(offer)
        yield
    finally:
        offer.withdraw()


def for_each(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Shares work that lets go of the GIL between the threads, in the caller's context."""
    waiting = iter(list(items))

    def take() -> None:
        for item in waiting:
            work(item)

    with ExitStack() as helpers:
        for _ in range(THREADS - 1):
            helpers.enter_context(helped_by(partial(copy_context().run, take)))
        take()


@cache
def _crew(process: int) -> _Crew:
    """A forked process needs one of its own."""
    return _Crew()


atexit.register(lambda: _crew(os.getpid()).dismiss())


@cache
def crew_kernel() -> Kernel:
    return Kernel(_CREW, pointers=2)
