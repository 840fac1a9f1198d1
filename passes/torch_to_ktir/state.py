"""Writing a mutated argument back to the host, and only the rows of it that changed."""

from typing import NamedTuple

from ktir.formats import I32
from ktir.passes.torch_to_ktir.tensor import Tensor
from ktir.passes.torch_to_ktir.values import Buffer, Computed, Host, Upload, writes_to


class WriteBack(NamedTuple):
    source: Buffer
    argument: Host
    dim: int | None = None
    rows: Host | None = None
    range: tuple[int, int] | None = None


def write_back(value: Tensor, argument: Host) -> WriteBack:
    builder = value.builder
    if value.host is not None:
        format = I32 if value.dtype.kind in "iu" else None
        return WriteBack(builder.upload(value.host, argument.shape, format), argument)
    whole = WriteBack(builder.dense(value.view, argument.shape).buffer, argument)
    writes, base = writes_to(whole.source)
    if not (writes and isinstance(base, Upload) and base.host is argument):
        return whole
    return _by_rows(whole, writes) or _by_range(whole, writes) or whole


def _by_rows(whole: WriteBack, writes: list[Computed]) -> WriteBack | None:
    for dim in range(len(whole.source.shape)):
        if all(write.compute.result[dim].indirect for write in writes):
            index, *others = {write.operands[-1] for write in writes}
            if not others and isinstance(index, Upload):
                return whole._replace(dim=dim, rows=index.host)
    return None


def _by_range(whole: WriteBack, writes: list[Computed]) -> WriteBack | None:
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
