"""The runtime's rules for the DCI descriptor of a copy."""

from collections.abc import Iterator

import numpy as np

from ktir.machine.backend_rules import DCI_CONVERSIONS, Rule
from ktir.superdsc.interpreter.transfer import Transfer

_HOST_DTYPES = {
    "BOOL": "bool",
    "IEEE_FP16": "float16",
    "BFLOAT16": "bfloat16",
    "IEEE_FP32": "float32",
    "SEN143_FP8": "float8_e4m3fn",
    "SENINT4": "int4",
    "SENINT8": "int8",
    "SENINT16": "int16",
    "SENUINT32": "uint32",
    "IEEE_INT32": "int32",
    "IEEE_INT64": "int64",
}


def check(transfer: Transfer, dtype: np.dtype[np.generic]) -> Iterator[str]:
    """`dtype` is that of the host's value."""
    dci = transfer.step["dci"]
    loops = [nest["size_"] for nest in dci["dcsi_"].elements()]
    for shape in (dci["input_shape_"], dci["output_shape_"], *loops):
        if not shape.integers():
            yield shape.breach(Rule.DCI_SHAPE, "is empty")
    source, result = dci["dataformat_src_"], dci["dataformat_dst_"]
    host = source if dci["isHostToSen_"].value else result
    if (source.text(), result.text()) not in DCI_CONVERSIONS:
        yield dci.breach(Rule.DCI_FORMATS, f"converts {source.value} to {result.value}")
    elif _HOST_DTYPES.get(host.value) != dtype.name:
        yield host.breach(Rule.DCI_FORMATS, f"is {host.value}, but the host's value is {dtype}")
