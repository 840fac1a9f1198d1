"""What IBM's back end takes, beyond what its schema says.

The planners, the emitter and `ktir.superdsc.verify` all name their faults from this one table.
A source is a file under `torch_spyre/_inductor/` in Torch-Spyre at 9a6b71e4 (August 2026), the same
at a later commit, or the number of an issue or pull request there.
"""

from enum import Enum


class Rule(Enum):
    MASK_UNSPLIT = (
        "a masked dim is not split over cores",
        "work_division_constraints.py; #3799",
    )
    MASK_FORM = (
        "a mask is one range, and a float32 mask's value has equal 16-bit halves",
        "#2534, #4492; codegen/superdsc.py at 003d3a0",
    )
    CONVERSION_DIMS = (
        "a conversion has a dim besides the stick's",
        "codegen/superdsc.py",
    )
    TABLE_UNSPLIT = (
        "a gather or scatter splits no dim of its table, which would give wrong numbers",
        "work_division_constraints.py; indirect_access_work_division.md at 0c814e9",
    )
    INDEX_FORM = (
        "the index comes first, has only dims that do not move the table, and has its stick dim "
        "last, where every operand's page size is 1",
        "codegen/superdsc.py, codegen/compute_ops.py",
    )
    WINDOW_FIELDS = (
        "a windowed input states its padding fields",
        "codegen/compute_ops.py",
    )
    CONV_SHAPE = (
        "conv2d has 2 to 9 taps, at most 3 a side, no dilation, no back gap and whole sticks of "
        "input channels; with a stride, its windows end at the width's end and its rows and "
        "columns are not split",
        "decompositions.py, work_division_constraints.py",
    )
    WINDOW_RESULT = (
        "the result of a convolution or a pool is not in LX",
        "scratchpad/utils.py at 004111a",
    )
    FP8_LANES = (
        "fp8's coordInfo states the order of its lanes",
        "codegen/compute_ops.py",
    )
    FP8_DEPTH = (
        "an fp8 matmul does not split K",
        "work_division_constraints.py",
    )
    RESTICKIFY_SCALES = (
        "a restickify has no negative scale",
        "spyre_kernel.py, _restickify_restore_elided_dim",
    )
    DCI_SHAPE = (
        "a DCI's shape is never empty",
        "../csrc/spyre_mem.cpp",
    )
    DCI_FORMATS = (
        "a DCI converts only between the formats that the runtime supports",
        "../csrc/types_mapping.h",
    )
    SPLIT_SUM_RESULT = (
        "a split reduction does not write to LX",
        "scratchpad/utils.py at 004111a; #3840, #3955",
    )
    LX_GAP = (
        "an operand in LX has no gap",
        "scratchpad/utils.py at 004111a",
    )
    SHUFFLE_FORM = (
        "a shuffle copies a whole tensor from LX to LX under one label, with scales of 1; each "
        "node states its own division, and the root's is the destination's",
        "codegen/compute_ops.py",
    )
    SHUFFLE_BALANCE = (
        "a shuffle's source cores hold different slices and feed equally many destinations, which "
        "draw on equally many sources; destination slices repeat only evenly, and where each of "
        "their splits divides the source's",
        "scratchpad/lx_relayout.py, and the same at 018f4db; #3440",
    )
    SHUFFLE_OVERLAP = (
        "a shuffle's two buffers do not overlap",
        "scratchpad/lx_relayout.py",
    )
    SHUFFLE_STAGGER = (
        "a shuffle does not move staggered data",
        "scratchpad/lx_relayout.py",
    )
    SHUFFLE_LOOP = (
        "a shuffle is not inside a loop",
        "scratchpad/lx_relayout.py",
    )

    def __init__(self, statement: str, source: str) -> None:
        self.statement, self.source = statement, source

    @property
    def label(self) -> str:
        """How messages and the manual name the rule, such as `mask-unsplit`."""
        return self.name.lower().replace("_", "-")

    def __str__(self) -> str:
        return f"the back end's rule {self.label} ({self.statement})"
