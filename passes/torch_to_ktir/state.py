"""Writing a mutated argument back to the host, and only the rows of it that changed."""

from ktir.passes.torch_to_ktir.dtypes import FLOAT8
from ktir.passes.torch_to_ktir.narrow import before_widening
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import (
    Computed,
    Host,
    Upload,
    WriteBack,
    writes_to,
)


def write_back(value: Tensor, argument: Host) -> WriteBack:
    """Describes the write of an argument's new value, limited to the changed part if known."""
    builder = value.builder
    if value.host is not None and value.dtype.kind in "iu":
        # The value may be another argument, which is about to change too.
        copy = builder.aten("clone", (value.host, None), value.shape, value.dtype)
        return WriteBack(copy, argument)
    if value.host is not None:
        return WriteBack(builder.upload(value.host, argument.shape), argument)
    source = builder.dense(value.view, argument.shape).buffer
    if value.dtype == FLOAT8 and (narrow := before_widening(source)) and writes_to(narrow)[0]:
        source = narrow  # it was updated where it lies, in 8 bits
    whole, (writes, base) = WriteBack(source, argument), writes_to(source)
    if not (writes and isinstance(base, Upload) and base.host is argument):
        return whole
    return _by_rows(whole, writes) or _by_range(whole, writes) or whole


def _by_rows(whole: WriteBack, writes: list[Computed]) -> WriteBack | None:
    """Limits a write-back to listed rows, if all the writes scatter by one uploaded index."""
    for dim in range(len(whole.source.shape)):
        if all(write.compute.result[dim].indirect for write in writes):
            index, *others = {write.operands[-1] for write in writes}
            if not others and isinstance(index, Upload):
                return whole._replace(dim=dim, rows=index.host)
    return None


def _by_range(whole: WriteBack, writes: list[Computed]) -> WriteBack | None:
    """Limits a write-back to a range of one dim, choosing the dim where that saves most."""
    options = []
    for dim, size in enumerate(whole.source.shape):
        start = min(write.written[dim].start for write in writes)
        stop = max(write.written[dim].stop for write in writes)
        if stop - start < size:
            options.append(((stop - start) / size, dim, (start, stop)))
    if not options:
        return None
    _, dim, span = min(options)
    return whole._replace(dim=dim, range=span)
