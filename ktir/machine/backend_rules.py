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
        "the coordInfo of an fp8 matmul's first input states the order of its lanes",
        "codegen/compute_ops.py",
    )
    FP8_WEIGHT_FOLD = (
        "the coordInfo of an fp8 weight covers each core's tile in order, in two levels",
        "#4116, #4235, #4483",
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
    FINITE_UPLOAD = (
        "no infinity is uploaded to DL16, where it would become NaN",
        "#4234",
    )
    BUFFER_SIZE = (
        "a buffer takes at most 16 GiB",
        "constants.py; #2556, #3892, #4542",
    )
    MEMORY_SIZE = (
        "a card's buffers lie within 96 GiB",
        "constants.py; #2556, #3892, #4542",
    )
    ALL_REDUCE_FORMAT = (
        "an all-reduce adds only 16-bit floats",
        "../csrc/distributed/spyre_ccl.cpp",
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
        "draw on equally many sources; on as many cores, destination slices repeat only if each "
        "split divides the source's, and on a multiple of them each core draws on one source",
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
    SHUFFLE_READER = (
        "a gather or scatter does not read a shuffle's result",
        "scratchpad/lx_relayout.py, and the same at 018f4db",
    )
    MASK_OP = (
        "only a reduction along the stick, or exp, is masked",
        "codegen/superdsc.py; #821, #3799",
    )
    REDUCED_DIMS = (
        "a reduction over several dims splits none of them",
        "work_division_constraints.py at 005affd",
    )
    TOPK_SPLIT = (
        "top-k does not split the dim that it searches, and gives each core at most 4 results",
        "work_division_constraints.py",
    )
    TAPS_UNSPLIT = (
        "the taps of a window are not split over cores",
        "codegen/superdsc.py",
    )
    DEPTHWISE_SHAPE = (
        "a depthwise convolution has at most 9 taps a side, no dilation and no back gap; with a "
        "stride, its rows and columns are not split",
        "lowering.py, decompositions.py, work_division_constraints.py, codegen/superdsc.py",
    )
    POOL_SHAPE = (
        "avgpoolfwd has two windows, each of 2 taps or more, and no dilation",
        "lowering.py, codegen/superdsc.py",
    )
    POOL_INPUT = (
        "the input of a pool is not in LX",
        "scratchpad/utils.py at 004111a",
    )
    FP8_WEIGHT = (
        "qfp8wt does not split K",
        "work_division_constraints.py",
    )
    SPAN = (
        "a core spans at most 65,535 pages of 4,096 bytes of a tensor",
        "work_division.py; #3415",
    )

    def __init__(self, statement: str, source: str) -> None:
        self.statement, self.source = statement, source

    @property
    def label(self) -> str:
        """How messages and the manual name the rule, such as `mask-unsplit`."""
        return self.name.lower().replace("_", "-")

    def __str__(self) -> str:
        return f"the back end's rule {self.label} ({self.statement})"


_TO_AND_FROM = {
    "IEEE_FP32": "IEEE_FP32 SEN169_FP16 BFLOAT16 SEN143_FP8 SENINT8 SENINT4 SENUINT2",
    "SEN169_FP16": "SEN169_FP16 IEEE_FP16 BFLOAT16 BOOL SENINT16 IEEE_INT64",
    "IEEE_INT64": "IEEE_INT32 SENUINT32",
    **{name: name for name in ("SEN143_FP8", "SENINT8", "SENINT4", "IEEE_INT32", "SENUINT32")},
}
DCI_CONVERSIONS = frozenset(
    {("IEEE_FP16", "IEEE_FP32"), ("IEEE_FP16", "BFLOAT16")}.union(
        *({(a, b), (b, a)} for a, others in _TO_AND_FROM.items() for b in others.split())
    )
)
"""The (source, destination) formats that `Rule.DCI_FORMATS` allows."""
