"""What a plan may rest on that neither a real file nor Torch-Spyre of August 2026 confirms.

A form that real bundles use in the same way is not here, even where its details are not public.
"""

from enum import Enum

from ktir.machine.formats import F32, FP8, I4, I8
from ktir.machine.geometry import Geometry
from ktir.machine.ring import is_late_form
from ktir.opfuncs import RESTICKIFY, SHUFFLE, Kind


class Reading(Enum):
    RESTICKIFY_32_BIT = "only later back ends restickify 32-bit data"
    RESTICKIFY_FROM_LX = "only later back ends restickify a tensor that is in LX"
    LONG_BUNDLE = "a bundle that would unroll to over 10,000 ops is compiled with its loops rolled"
    SPLIT_GATHER = "only later back ends share the indices of a gather or a scatter among cores"
    SHUFFLE_BROADCAST = "only later back ends shuffle one box to several cores, or to more cores"
    DEVICE_INDICES = "only later back ends have fp32toint32, which makes indices on the device"
    FLOAT32_BROADCAST = "an August back end crashed on a float32 first input that is broadcast"
    GELU_FORM = "gelufwd is taken to be the tanh form"
    EXX2_LANES = "the formulas and the lanes of the fused layer norm's three OpFuncs are inferred"
    UNUSED_OPFUNC = "the specification lists this OpFunc, but Torch-Spyre never emits it"
    INTEGER_FORMATS = "int8 and int4 are taken to be quantised and packed as fp8 is"
    FP8_GATHER = (
        "a scatter is taken to move fp8, and a gather to widen it; Torch-Spyre does neither"
    )
    NIBBLE_ORDER = "the first int4 of a byte is taken to be in its low bits"
    NARROW_BATCH = "only later back ends have narrow matmuls with a batch"
    NARROW_RATE = "the rate of a narrow matmul is derived from its sticks"

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


WORTH_SPREADING = 2**18
"""The bytes from which a gather gains much by a later back end's sharing it among cores."""
LONG_BUNDLE = 10_000
"""Our own threshold, since Torch-Spyre states only a time limit."""


def readings_of(geometry: Geometry, in_lx: tuple[bool, ...], unrolled: int) -> list[Reading]:
    """The op's kernel has `unrolled` ops once its time loops are unrolled."""
    opfunc, formats = geometry.compute.opfunc, [layout.format for layout in geometry.layouts]
    is_narrow_product = opfunc.kind is Kind.CONTRACTION and formats[0].is_narrow
    rests_on = {
        Reading.RESTICKIFY_32_BIT: opfunc is RESTICKIFY and formats[0].bits == 32,
        Reading.RESTICKIFY_FROM_LX: opfunc is RESTICKIFY and in_lx[0],
        Reading.LONG_BUNDLE: unrolled > LONG_BUNDLE,
        Reading.SPLIT_GATHER: geometry.index is not None and geometry.fold.cores > 1,
        Reading.SHUFFLE_BROADCAST: opfunc is SHUFFLE and is_late_form(geometry),
        Reading.DEVICE_INDICES: opfunc.name == "fp32toint32",
        Reading.FLOAT32_BROADCAST: formats[0] is F32 and _spreads_first_input(geometry),
        Reading.GELU_FORM: opfunc.name == "gelufwd",
        Reading.EXX2_LANES: geometry.compute.normalised is not None,
        Reading.UNUSED_OPFUNC: opfunc.name in ("maxpoolfwd", "mish"),
        Reading.INTEGER_FORMATS: I8 in formats or I4 in formats,
        Reading.FP8_GATHER: geometry.index is not None and formats[0] is FP8,
        Reading.NIBBLE_ORDER: I4 in formats,
        Reading.NARROW_BATCH: is_narrow_product and bool(geometry.compute.roles().batch),
        Reading.NARROW_RATE: is_narrow_product,
    }
    return [reading for reading, holds in rests_on.items() if holds]


def _spreads_first_input(geometry: Geometry) -> bool:
    """Whether the first of several inputs has one value for each whole stick of the result."""
    first, result = geometry.first, geometry.result
    is_dense = result.lane in result.moves and result.lane != geometry.spare
    return len(geometry.compute.inputs) > 1 and is_dense and first.lane not in first.moves
