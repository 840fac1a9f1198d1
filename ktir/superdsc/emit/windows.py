"""The fields that only convolutions and pools have. Torch-Spyre writes those of a depthwise
convolution a little differently, and so do we."""

from ktir.superdsc.emit.model import Json, Sdsc

PADDING = "padded_fullspan_wunneeded"
"""The input holds its windows' whole reach, borders included."""


def is_windowed(sdsc: Sdsc) -> bool:
    return any(dim.window for dim in sdsc.dims.values())


def is_depthwise(sdsc: Sdsc) -> bool:
    return sdsc.opfunc == "depthwiseconv2dnative"


def slides(sdsc: Sdsc, operand: int, name: str) -> bool:
    return operand == 0 and sdsc.dims[name].window is not None


def reach(sdsc: Sdsc, name: str, positions: int) -> int:
    """The elements of the input that so many windows along a dim cover."""
    window = sdsc.dims[name].window
    assert window is not None
    return window.stride * (positions - 1) + window.dilation * (sdsc.dims[window.tap].size - 1) + 1


def padding_sizes(sdsc: Sdsc, of_tile: bool) -> Json:
    depthwise = is_depthwise(sdsc)
    unneeded = {"unneededPad_": 0, "unneededPadFront_": 0, "unneededPadBack_": 0}
    return {
        name: {
            "padFront_": 0,
            "padBack_": 0,
            **(unneeded if depthwise else {}),
            "totalSize_": reach(sdsc, name, dim.tile if of_tile and depthwise else dim.size),
            "stride_": dim.window.stride,
            "dilation_": dim.window.dilation,
            "windowDim_": dim.window.tap,
        }
        for name, dim in sdsc.dims.items()
        if dim.window is not None
    }


def organisation(sdsc: Sdsc, operand: int, memory: str, classic: bool) -> Json:
    """What an operand's `memOrg_` says of one memory, besides that it is present."""
    if not is_windowed(sdsc) or sdsc.operands[operand].in_lx or (is_depthwise(sdsc) and operand):
        return {}
    fields: Json = {"isPadded": int(operand < len(sdsc.operands) - 1), "isZeroPadded": 0}
    if classic and not is_depthwise(sdsc):
        fields |= {"dsOffset": 0, "allocateNode_": sdsc.node_name(operand) * (memory == "hbm")}
    return fields
