"""Recurrent layers over packed sequences, whose shapes depend on the lengths, while a trace runs.

A sequence that the model packs stays padded. Stand-ins for its `data` and `batch_sizes` answer what
PyTorch's own Python asks of them, and refuse all else. One that arrives packed is padded for each
recurrent layer, and that layer's output is packed again.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ktir.errors import UnsupportedError
from ktir.frontend.capture.recording import is_tracing
from ktir.frontend.operators import packed_recurrence, required
from ktir.frontend.torch_private import builtin_functions

State = Tensor | Sequence[Tensor]
Forward = Callable[..., tuple[PackedSequence, State]]


def _refuse(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "the shapes of a packed sequence depend on its lengths, so the model may only pass it to "
        "nn.LSTM, nn.GRU, nn.RNN and pad_packed_sequence; work on the padded tensor instead"
    )


class _StandIn:
    __slots__ = ()
    __torch_function__: object = classmethod(_refuse)
    __getitem__ = __iter__ = __len__ = __int__ = __index__ = __bool__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and name != "__dict__":  # which a walk of the results would read
            raise AttributeError(name)
        _refuse()


class PackedData(_StandIn):
    __slots__ = ("device", "dtype", "padded")

    def __init__(self, padded: Tensor) -> None:
        """`padded` is [steps, batch, ...]."""
        self.padded, self.dtype, self.device = padded, padded.dtype, padded.device

    def dim(self) -> int:
        return self.padded.dim() - 1

    def size(self, dim: int = 0) -> int:
        return self.padded.size(dim % self.dim() + 1) if dim % self.dim() else _refuse()


class _LongestLength(_StandIn):
    def __gt__(self, total_length: int) -> bool:
        """Passes PyTorch's check for now. Each call makes it."""
        return False


class BatchSizes(_StandIn):
    __slots__ = ("lengths",)
    device = torch.device("cpu")

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths

    def __getitem__(self, step: object) -> int:  # type: ignore[override]
        return self.lengths.shape[0] if type(step) is int and not step else _refuse()

    def size(self, dim: int | None = None) -> _LongestLength:
        is_unpacking = sys._getframe(1).f_code is pad_packed_sequence.__code__
        return _LongestLength() if is_unpacking else _refuse()


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[PackedData, BatchSizes]:
    padded = x.transpose(0, 1) if batch_first else x
    if lengths.shape != padded.shape[1:2] or not x.numel():
        raise ValueError(f"cannot pack {list(x.shape)} by lengths of shape {list(lengths.shape)}")
    fit = (lengths > 0) & (lengths <= padded.shape[0])
    lengths = required(lengths, fit, "a length to pack is under 1, or over the padded length")
    falls = lengths[:-1] >= lengths[1:]
    lengths = required(lengths, falls, "the lengths to pack rise; pass enforce_sorted=False")
    return PackedData(padded), BatchSizes(lengths)


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).unsqueeze(1)


def _padded(data: Tensor, sizes: Tensor, batch: int) -> tuple[PackedData, BatchSizes]:
    """Stands in for a sequence that is really packed."""
    fit = (sizes[0] == batch) & (sizes.sum() == data.shape[0]) & (sizes[:-1] >= sizes[1:]).all()
    sizes = required(sizes, fit & (sizes > 0), "the batch_sizes do not fit their packed sequence")
    columns = torch.arange(batch, device=sizes.device)
    is_real = columns < sizes.unsqueeze(1)
    rows = torch.where(is_real, (sizes.cumsum(0) - sizes).unsqueeze(1) + columns, 0)
    return PackedData(data[rows]), BatchSizes(is_real.sum(0))


def _packed(padded: Tensor, sizes: Tensor, count: int) -> Tensor:
    ends, rows = sizes.cumsum(0), torch.arange(count, device=sizes.device)
    steps = torch.searchsorted(ends, rows, right=True)
    return padded[steps, rows - (ends - sizes)[steps]]


class _Packing:
    """Takes the place of PyTorch's functions. Each method gets the one that it replaces."""

    def __init__(self) -> None:
        self._batches: dict[int, tuple[Tensor, int]] = {}
        """The `batch_sizes` that layers have seen, by `id`, with the number of their sequences."""

    def forward(
        self, own: Forward, layer: nn.RNNBase, input: object, hx: State | None = None
    ) -> tuple[PackedSequence, State]:
        if not isinstance(input, PackedSequence) or isinstance(input.data, PackedData):
            return own(layer, input, hx)
        data, sizes, order, _ = input
        if order is not None:
            self._batches[id(sizes)] = sizes, order.shape[0]
        elif hx is not None:
            self._batches[id(sizes)] = sizes, (hx if isinstance(hx, Tensor) else hx[0]).shape[1]
        output, state = own(layer, PackedSequence._make((*self._pad(data, sizes), *input[2:])), hx)
        assert isinstance(output.data, PackedData)
        return input._replace(data=_packed(output.data.padded, sizes, data.shape[0])), state

    def _pad(self, data: Tensor, sizes: Tensor) -> tuple[PackedData, BatchSizes]:
        if not isinstance(sizes, Tensor):
            _refuse()
        if id(sizes) not in self._batches:
            raise UnsupportedError(
                "the number of sequences in this PackedSequence depends on a tensor's values; "
                "pack it inside the model, or with enforce_sorted=False, or give the layer a state"
            )
        return _padded(data, sizes, self._batches[id(sizes)][1])

    def unpack(
        self,
        _: object,
        data: Tensor | PackedData,
        sizes: Tensor | BatchSizes,
        batch_first: bool,
        fill: float,
        total: int | _LongestLength,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(data, Tensor):
            data, sizes = self._pad(data, sizes)  # type: ignore[arg-type]
        x, lengths = data.padded, sizes.lengths  # type: ignore[union-attr]
        if isinstance(total, _LongestLength):
            total = x.shape[0]
            message = "no sequence has the padded length; give pad_packed_sequence a total_length"
            lengths = required(lengths, lengths[0] == total, message)
        elif total < x.shape[0]:
            lengths = required(lengths, lengths <= total, "a sequence is over total_length")
        x = nn.functional.pad(x, (*(0, 0) * (x.dim() - 1), 0, total - x.shape[0]))
        is_padding = _steps(total, lengths) >= lengths
        x = x.masked_fill(is_padding.reshape(*x.shape[:2], *(1,) * (x.dim() - 2)), fill)
        return x.transpose(0, 1) if batch_first else x, lengths


def _recur(kind: str, own: Callable[..., Sequence[object]], *args: object) -> Sequence[object]:
    match args:
        case PackedData() as data, BatchSizes() as sizes, state, weights, *settings:
            states = [state] if isinstance(state, Tensor) else state
            is_real = _steps(data.padded.shape[0], sizes.lengths) < sizes.lengths
            output, *last = packed_recurrence(
                data.padded, states, weights, is_real, kind, *settings
            )
            return PackedData(output), *last
    return own(*args)


@contextmanager
def keeping_sequences_padded() -> Iterator[None]:
    def replace(home: object, name: str, ours: Callable[..., object]) -> None:
        @wraps(own := getattr(home, name))
        def either(*args: object, **kwargs: object) -> object:
            return ours(own, *args, **kwargs) if is_tracing() else own(*args, **kwargs)

        stack.enter_context(patch.object(home, name, either))

    packing = _Packing()
    with ExitStack() as stack:
        replace(builtin_functions, "_pack_padded_sequence", lambda _, *args: _pack(*args))
        replace(builtin_functions, "_pad_packed_sequence", packing.unpack)
        for kind in "lstm", "gru", "rnn_tanh", "rnn_relu":
            replace(builtin_functions, kind, partial(_recur, kind))
        for layer in nn.LSTM, nn.GRU, nn.RNN:
            replace(layer, "forward", packing.forward)
        yield
