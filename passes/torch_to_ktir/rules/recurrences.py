"""Recurrent layers and `scan`, each as a time loop whose body is lowered once."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from ktir.dialect.aten import Call, Slot
from ktir.passes.torch_to_ktir import moves
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.dtypes import FLOAT32
from ktir.passes.torch_to_ktir.loops import Trip, empty, repeat
from ktir.passes.torch_to_ktir.lowering import Body
from ktir.passes.torch_to_ktir.macs import macs_of
from ktir.passes.torch_to_ktir.rules.activations import relu, sigmoid, tanh
from ktir.passes.torch_to_ktir.rules.contractions import linear
from ktir.passes.torch_to_ktir.table import rule
from ktir.passes.torch_to_ktir.tensor import Tensor, full, where
from ktir.passes.torch_to_ktir.values import NoLowering
from ktir.target import MAX_TRIPS, STICK_BYTES

Tensors = Sequence[Tensor]


def _scan(
    step: Callable[..., Tensors], states: Tensors, xs: Tensors, ys: Tensors, backwards: bool = False
) -> list[Tensor]:
    """Runs `step` over the rows of `xs`, and gives the last states and then the filled `ys`.

    `step(*states, *rows of xs)` gives the next states and a row of each of `ys`. Of the `ys` that
    are passed in, only the shapes and dtypes count.
    """
    length, count, way = xs[0].shape[0], len(states), -1 if backwards else 1

    def body(start: int, trip: Trip, *carried: Tensor) -> Tensors:
        rows = (trip.slice(x, 0, 1, start, way).reshape(x.shape[1:]) for x in xs)
        given = step(*carried[:count], *rows)
        pairs = zip(carried[count:], given[count:], strict=True)
        return [*given[:count], *(trip.write(y, 0, x.unsqueeze(0), start, way) for y, x in pairs)]

    carried = [*states, *(empty(y, y.shape) for y in ys)]
    for done in range(0, length, MAX_TRIPS):
        start = length - 1 - done if backwards else done
        carried = repeat(min(length - done, MAX_TRIPS), partial(body, start), *carried)
    return carried


def _scan_macs(call: Call) -> int:
    (body,), (x, *_) = call.bodies, call.args[1]
    return int(x.shape[0] * sum(map(macs_of, body.calls)))


@rule("higher_order::scan", macs=_scan_macs)
def scan(body: Body, init: Tensors, xs: Tensors, closed: Tensors, *, builder: Builder) -> Tensors:
    rows = body.results[len(init) :]
    if any(0 in x.shape for x in (*init, *xs)) or any(0 in row.shape for row in rows):
        raise NoLowering("an operand is empty")
    ys = [full(builder, (xs[0].shape[0], *row.shape), 0, row.dtype) for row in rows]
    body.expect_exact(*init)
    return _scan(lambda *given: body(*given, *closed), init, xs, ys)


# Recurrent layers. What adds up over the steps, and the gate that lets it last, are in float32:
# DL16 has no value between 0.999 and 1, and a state would lose every small change to rounding.


def _lstm(given: Tensors, own: Tensors, _: Tensor, cell: Tensor) -> Tensors:
    enter, update, leave = (given[n] + own[n] for n in (0, 2, 3))
    kept = sigmoid((given[1] + own[1]).to(FLOAT32))
    cell = cell * kept + sigmoid(enter) * tanh(update)
    return sigmoid(leave) * tanh(cell.to(leave.dtype)), cell


def _gru(given: Tensors, own: Tensors, state: Tensor) -> Tensors:
    update = tanh(given[2] + sigmoid(given[0] + own[0]) * own[2])
    return [update + (state - update) * sigmoid((given[1] + own[1]).to(FLOAT32))]


_CELLS: dict[str, tuple[int, Callable[..., Tensors]]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "rnn_tanh": (1, lambda given, own, _: [tanh(given[0] + own[0])]),
    "rnn_relu": (1, lambda given, own, _: [relu(given[0] + own[0])]),
}
"""The number of gates, and the next states from the input's and the state's share of each."""


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, weight, bias, out=Slot((*x.shape[:-1], weight.shape[0]), x.dtype))


def _in_whole_sticks(weight: Tensor, gates: int) -> Tensor:
    """Adds rows of zeros after each gate's, so that the next gate's results start a stick."""
    size, rest = weight.shape[0] // gates, weight.shape[1:]
    if gates == 1 or not (extra := -size % (STICK_BYTES // 2)):
        return weight
    split = weight.reshape((gates, size, *rest))
    if weight.on_host:
        widths = (*(0, 0) * len(rest), 0, extra)
        padded = split.aten("constant_pad_nd", widths, 0, shape=(gates, size + extra, *rest))
    else:
        padded = moves.pad(split, [(0, extra), *[(0, 0)] * len(rest)], 0)
    return padded.reshape((gates * (size + extra), *rest))


def _direction(
    kind: str, x: Tensor, states: Tensors, weights: Tensors, masks: Tensors, backwards: bool
) -> Tensors:
    """Runs one layer one way over [steps, batch, features]. Gives the last states and outputs.

    If there is a mask, a sequence keeps its states through the steps at which that is false.
    """
    (gates, cell), dtype = _CELLS[kind], x.dtype
    size = weights[0].shape[0] // gates
    weights, projection = (weights[:-1], weights[-1]) if len(weights) % 2 else (weights, None)
    of_input, of_state, *biases = (_in_whole_sticks(weight, gates) for weight in weights)
    # Only a GRU keeps the state's bias apart, since a gate scales it.
    state_bias = biases.pop() if biases and kind == "gru" else None
    inputs = _linear(x, of_input, sum(biases[1:], biases[0]) if biases else None)

    def split(row: Tensor) -> Tensors:
        return [row.slice(-1, n * row.shape[-1] // gates, size) for n in range(gates)]

    def step(*carried: Tensor) -> Tensors:
        olds, (row, *tests) = carried[: len(states)], carried[len(states) :]
        own = _linear(olds[0].to(dtype), of_state, state_bias)
        output, *others = cell(split(row), split(own), *olds)
        news = [_linear(output, projection) if projection else output, *others]
        for test in tests:
            news = [where(test, new, old) for new, old in zip(news, olds, strict=True)]
        return *news, news[0]

    starts = [*states[:-1], states[-1].to(FLOAT32 if gates > 1 else dtype)]
    outputs = x.full((x.shape[0], *states[0].shape), 0)
    return [y.to(dtype) for y in _scan(step, starts, [inputs, *masks], [outputs], backwards)]


def _layers(
    kind: str,
    x: Tensor,
    given: Tensor | Tensors,
    weights: Tensors,
    *args: *tuple[bool, int, float, bool, bool, bool],
    masks: Tensors = (),
) -> Tensors:
    _, layers, dropout, train, bidirectional, batch_first = args
    if dropout and train and layers > 1:
        raise NoLowering("the device has no random numbers (model.eval() turns dropout off)")
    states, ways = [given] if isinstance(given, Tensor) else given, 1 + bidirectional
    x, each, lasts = x.transpose(0, 1) if batch_first else x, len(weights) // (layers * ways), []
    for layer in range(layers):
        outputs = []
        for n in range(layer * ways, (layer + 1) * ways):
            starts, own = [s.select(0, n) for s in states], weights[n * each : (n + 1) * each]
            *last, output = _direction(kind, x, starts, own, masks, backwards=bool(n % ways))
            lasts.append([state.unsqueeze(0) for state in last])
            outputs.append(output)
        x = moves.concatenate(outputs, -1)
    stacks = (moves.concatenate(alike, 0) for alike in zip(*lasts, strict=True))
    return [x.transpose(0, 1) if batch_first else x, *stacks]


def _layer_macs(call: Call) -> int:
    """Every weight matrix meets each step of each sequence."""
    x, _, weights, *_ = call.args
    return int(prod(x.shape[:2]) * sum(prod(w.shape) for w in weights if len(w.shape) == 2))


@rule("ktir::packed_recurrence", macs=_layer_macs)
def packed_recurrence(
    x: Tensor,
    states: Tensors,
    weights: Tensors,
    is_real: Tensor,
    kind: str,
    *settings: *tuple[bool, int, float, bool, bool],
) -> Tensors:
    return _layers(kind, x, states, weights, *settings, False, masks=[is_real.unsqueeze(2)])


def _recurrent_layer(kind: str) -> None:
    rule(f"{kind}.input", macs=_layer_macs)(lambda *args: _layers(kind, *args))


for _kind in _CELLS:
    _recurrent_layer(_kind)
