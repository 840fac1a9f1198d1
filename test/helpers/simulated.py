"""Running hand-built plans and edited loop nests on the simulator."""

import re

from ktir.dialect.context import mlir_context
from ktir.dialect.module import set_stage
from ktir.dialect.syntax import print_upstream, read_upstream
from ktir.passes.lower_to_loops import LowerToLoops
from ktir.sim import Simulator
from ktir.support.host import ArrayTensor


def loops_text(module):
    """Lower a module from `helpers.planned`, without the checks that a pipeline would make."""
    LowerToLoops().run(module)
    set_stage(module, "loops")
    return print_upstream(module)


def simulator_of(text, host_call=None):
    with mlir_context():
        return Simulator(read_upstream(text, "loops.mlir").operation, host_call)


def simulate(text, *arrays, check=False):
    return simulator_of(text).run([ArrayTensor(array) for array in arrays], check)


def edited(text, pattern, replacement):
    """Change the first match, which must exist."""
    changed = re.sub(pattern, replacement, text, count=1)
    assert changed != text
    return changed
