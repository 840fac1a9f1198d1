"""Sharing calls of compiled code between the CPU's cores.

To wake a Python thread takes as long as a small matrix product. So helper threads wait in compiled
code, watching a board on which a caller posts the parts of a call. They go back to sleep when
nothing has been posted for a millisecond or so.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from struct import pack

from ktir.sim.native.jit import Kernel

_CPUS = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
THREADS = min(_CPUS, 16)

# The board holds a lock, the number of parts that nobody has taken, the number that are done, and
# the posted job. A job holds a kernel, its arguments, the number of its parts, and those parts.
# With a job, this posts it, takes parts, and returns when all are done. Without one, it helps.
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
llvm.func internal @kernel(%board: !llvm.ptr, %job: !llvm.ptr) {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %address = llvm.ptrtoint %job : !llvm.ptr to i64
  %helps = arith.cmpi eq, %address, %c0 : i64
  scf.if %helps {
    %patience = arith.constant 4000 : i64
    %last = scf.while (%idle = %c0) : (i64) -> i64 {
      %waits = arith.cmpi slt, %idle, %patience : i64
      scf.condition(%waits) %idle : i64
    } do {
    ^bb0(%idle: i64):
      %any = llvm.call @take(%board) : (!llvm.ptr) -> i1
      %more = arith.addi %idle, %c1 : i64
      %next = arith.select %any, %c0, %more : i64
      scf.yield %next : i64
    }
  } else {
    %count_at = llvm.getelementptr %job[2] : (!llvm.ptr) -> !llvm.ptr, i64
    %count = llvm.load %count_at : !llvm.ptr -> i64
    %lock = llvm.cmpxchg %board, %c0, %c1 acquire monotonic : !llvm.ptr, i64
    %is_ours = llvm.extractvalue %lock[1] : !llvm.struct<(i64, i1)>
    scf.if %is_ours {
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
      llvm.store %c0, %board atomic release {alignment = 8} : i64, !llvm.ptr
    } else {
      scf.for %n = %c0 to %count step %c1 : i64 {
        llvm.call @part(%job, %n) : (!llvm.ptr, i64) -> ()
      }
    }
  }
  llvm.return
}
"""


class Job:
    """A call of `kernel(part, *addresses)` for each of some parts, in any order."""

    def __init__(self, kernel: Kernel, parts: Sequence[bytes]) -> None:
        self._kernel, self._parts = kernel, parts
        self._crew = _crew_kernel() if len(parts) > 1 else None

    def on(self, *addresses: int) -> Callable[[], None]:
        """Gives the call for these addresses, which keeps nothing alive at them."""
        routine, arguments = self._kernel.routine, pack(f"{len(addresses)}q", *addresses)
        if self._crew is None:
            return partial(routine, self._parts[0], arguments)
        fields = self._kernel.address, address_of(arguments), len(self._parts)
        job = pack(f"{3 + len(self._parts)}q", *fields, *map(address_of, self._parts))
        return partial(_share, pack("q", address_of(job)), (job, arguments, self._parts))


def address_of(data: bytes) -> int:
    return ctypes.c_size_t.from_buffer(ctypes.c_char_p(data)).value


class _Crew:
    """The helper threads of one process, and their board."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(max(THREADS - 1, 1), "ktir")
        self.board = (ctypes.c_int64 * 4)()
        self.helpers: list[Future[None]] = []

    def wake(self) -> None:
        self.helpers = [each for each in self.helpers if not each.done()]
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            for _ in range(THREADS - 1 - len(self.helpers)):
                self.helpers.append(self.pool.submit(_crew_kernel().routine, self.board, bytes(8)))


def _share(job: bytes, alive: object) -> None:
    """Another thread's job may be on the board, and then the caller does all of its own."""
    crew = _crew(os.getpid())
    crew.wake()
    _crew_kernel().routine(crew.board, job)


@contextmanager
def helped_by(work: Callable[[], object]) -> Iterator[None]:
    """Offers work to another thread. The block's end waits for it, if one has taken it up."""
    helper = None
    try:
        with suppress(RuntimeError):
            helper = _crew(os.getpid()).pool.submit(work)
        yield
    finally:
        if helper and not helper.cancel():
            helper.result()


@cache
def _crew(process: int) -> _Crew:
    """A forked process needs one of its own."""
    return _Crew()


@cache
def _crew_kernel() -> Kernel:
    return Kernel(_CREW, pointers=2)
