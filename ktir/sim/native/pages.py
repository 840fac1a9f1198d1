"""Having the system commit fresh memory on a spare thread, before the uploads get to it.

The first write to a page costs several times what the copy into it does, and a first run keeps
only one thread busy while it traces and compiles.
"""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from ktir.machine.formats import Array
from ktir.sim.native import jit
from ktir.sim.native.threads import THREADS, helped_by

WORTH_A_THREAD = 1 << 24
"""In bytes."""

# `%table` holds a flag that ends the work, the number of arrays, and each one's address and size.
# To add 0 atomically is a write that changes nothing, whatever another thread stores meanwhile.
_KERNEL = f"""
llvm.func internal @kernel(%table: !llvm.ptr) {{
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %page = arith.constant {mmap.PAGESIZE} : i64
  %nothing = arith.constant 0 : i8
  {jit.fields("%table", ("flag", "count"))}
  scf.for %n = %c0 to %count step %c1 : i64 {{
    %row = llvm.getelementptr %table[%n, 2] : (!llvm.ptr, i64) -> !llvm.ptr, !llvm.array<2 x i64>
    {jit.fields("%row", ("address", "size"))}
    %start = llvm.inttoptr %address : i64 to !llvm.ptr
    scf.for %offset = %c0 to %size step %page : i64 {{
      %ended = llvm.load %flag_at atomic monotonic {{alignment = 8}} : !llvm.ptr -> i64
      %goes_on = arith.cmpi eq, %ended, %c0 : i64
      scf.if %goes_on {{
        {jit.advanced("%byte", "%start", "%offset")}
        %old = llvm.atomicrmw volatile add %byte, %nothing monotonic : !llvm.ptr, i8
      }}
    }}
  }}
  llvm.return
}}
"""


@contextmanager
def committing(arrays: Sequence[Array]) -> Iterator[None]:
    """Commits the pages of contiguous arrays while the block runs, and changes none of their bytes.

    The block is expected to fill them in order. The thread starts with the last, so that the two
    do not wait for the same page.
    """
    if THREADS == 1 or sum(array.nbytes for array in arrays) < WORTH_A_THREAD or not jit.is_on():
        yield
        return
    rows = [(0, len(arrays)), *((array.ctypes.data, array.nbytes) for array in reversed(arrays))]
    table, routine = np.array(rows, np.int64), _kernel().routine

    def commit(held: object = arrays) -> None:  # they must live as long as the thread needs them
        routine(table.ctypes.data, None)

    with helped_by(commit):
        try:
            yield
        finally:
            table[0, 0] = 1


@cache
def _kernel() -> jit.Kernel:
    return jit.Kernel(_KERNEL, pointers=1)
