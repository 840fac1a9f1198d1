"""`tensor`: making, reshaping and slicing values."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ktir.errors import Error
from ktir.sim.addressing import Selection, Subscript, axis_subscripts
from ktir.sim.decode import Op
from ktir.sim.interpreter import DYNAMIC, Interpreter, Operand, rule
from ktir.sim.memory import Blank, Constant
from ktir.sim.ops.ktdp import DistributedView, MemoryView
from ktir.sim.tensors import Shape, Strided, Value, along


def _result_shape(run: Interpreter, op: Op, dynamic: Sequence[Operand] = ()) -> Shape:
    return run.sizes(op.types[0].shape or (), dynamic)


def blank(run: Interpreter, op: Op, shape: Shape) -> Strided:
    tensor = run.tape.spread(np.zeros((), op.types[0].element.compute), shape)
    tensor.place = Blank(tensor.place.bytes)
    return tensor


@rule("tensor.empty")
def empty(run: Interpreter, op: Op, *sizes: Operand) -> Strided:
    return blank(run, op, _result_shape(run, op, sizes))


@rule("tensor.splat")
def splat(run: Interpreter, op: Op, value: Value, *sizes: Operand) -> Strided:
    return run.tape.spread(value, _result_shape(run, op, sizes))


@rule("tensor.dim", "memref.dim")
def dim(
    run: Interpreter, op: Op, source: Strided | MemoryView | DistributedView, index: Operand
) -> Value:
    shape = run.shape_of(source) if isinstance(source, Strided) else source.shape
    if (position := run.uniform(index)) not in range(len(shape)):
        raise Error(f"asks for dim {position} of a value of rank {len(shape)}")
    return np.asarray(shape[position])


def reshape(run: Interpreter, tensor: Strided, shape: Shape) -> Strided:
    if prod(shape) != prod(run.shape_of(tensor)) or min(shape, default=0) < 0:
        raise Error(f"cannot reshape {list(run.shape_of(tensor))} to {list(shape)}")
    return tensor if shape == run.shape_of(tensor) else run.tape.reshape(tensor, shape)


@rule("tensor.cast")
def cast(run: Interpreter, op: Op, tensor: Strided) -> Strided:
    sizes = zip(op.types[0].shape or (), run.shape_of(tensor), strict=True)
    return reshape(
        run, tensor, tuple(has if wanted == DYNAMIC else wanted for wanted, has in sizes)
    )


@rule("tensor.collapse_shape")
def collapse_shape(run: Interpreter, op: Op, tensor: Strided) -> Strided:
    groups = op.attributes["reassociation"]
    return reshape(run, tensor, tuple(prod(tensor.shape[d] for d in group) for group in groups))


@rule("tensor.expand_shape")
def expand_shape(run: Interpreter, op: Op, tensor: Strided, *sizes: Operand) -> Strided:
    return reshape(run, tensor, run.sizes(op.attributes["static_output_shape"], sizes))


@rule("tensor.reshape")
def reshape_to(run: Interpreter, op: Op, tensor: Strided, sizes: Strided) -> Strided:
    shape = op.types[0].shape or ()
    if DYNAMIC in shape:
        shape = tuple(
            run.uniform(extract(run, op, sizes, np.asarray(n))) for n in range(len(shape))
        )
    return reshape(run, tensor, shape)


@rule("tensor.extract")
def extract(run: Interpreter, op: Op, tensor: Strided, *indices: Value) -> Value:
    """Inside a structured op, the indices may differ from one element to the next."""
    rank = max([len(run.grid.shape), *(len(index.shape) for index in indices)])
    shape = np.broadcast_shapes((1,) * rank, *(index.shape for index in indices))
    subscripts = [Subscript(index) for index in indices]
    selection = Selection(shape[: rank - len(run.grid.shape)], subscripts, run.active)
    element = run.tape.take(tensor, selection)
    return run.known(element) if isinstance(element.place, Constant) else element


@rule("tensor.insert")
def insert(run: Interpreter, op: Op, value: Value, into: Strided, *indices: Value) -> Strided:
    result = run.tape.duplicate(into, op.types[0].element)
    selection = Selection((), [Subscript(index) for index in indices], run.active)
    run.tape.put(result, selection, run.tape.spread(value, ()))
    return result


@rule("tensor.from_elements")
def from_elements(run: Interpreter, op: Op, *elements: Value) -> Strided:
    if not any(isinstance(element, Strided) for element in elements):
        stacked = np.array([np.broadcast_to(run.known(e), run.grid.shape) for e in elements])
        return reshape(run, run.tape.spread(stacked, (len(elements),)), _result_shape(run, op))
    pieces = [run.tape.spread(element, (1,)) for element in elements]
    return reshape(run, _concatenate(run, op, pieces, 0), _result_shape(run, op))


@rule("tensor.concat")
def concat(run: Interpreter, op: Op, *pieces: Strided) -> Strided:
    return _concatenate(run, op, pieces, op.attributes["dim"])


def _concatenate(run: Interpreter, op: Op, pieces: Sequence[Strided], dim: int) -> Strided:
    shape, start = list(run.shape_of(pieces[0])), 0
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    result = run.tape.duplicate(blank(run, op, tuple(shape)), op.types[0].element)
    for piece in pieces:
        subscripts = axis_subscripts(len(shape))
        subscripts[dim] = subscripts[dim]._replace(start=start)
        run.tape.put(result, Selection(run.shape_of(piece), subscripts), piece)
        start += piece.shape[dim]
    return result


def _slice(run: Interpreter, op: Op, operands: Sequence[Operand]) -> Selection:
    *_, starts_given, sizes, steps_given = op.segments(operands)
    offsets, strides = iter(starts_given), iter(steps_given)
    starts = [
        run.known(next(offsets)) if n == DYNAMIC else n for n in op.attributes["static_offsets"]
    ]
    steps = [
        run.uniform(next(strides)) if n == DYNAMIC else n for n in op.attributes["static_strides"]
    ]
    subscripts = [Subscript(start, ((n, steps[n]),)) for n, start in enumerate(starts)]
    return Selection(run.sizes(op.attributes["static_sizes"], sizes), subscripts, run.active)


@rule("tensor.extract_slice")
def extract_slice(run: Interpreter, op: Op, source: Strided, *bounds: Operand) -> Strided:
    selection = _slice(run, op, (source, *bounds))
    # The result's type leaves out some dims of size 1.
    wanted, shape = list(op.types[0].shape or ()), []
    for static, size in zip(op.attributes["static_sizes"], selection.shape, strict=True):
        if wanted and static == wanted[0]:
            shape.append(size)
            wanted.pop(0)
    return reshape(run, run.tape.take(source, selection), tuple(shape))


@rule("tensor.insert_slice")
def insert_slice(
    run: Interpreter, op: Op, piece: Strided, into: Strided, *bounds: Operand
) -> Strided:
    selection = _slice(run, op, (piece, into, *bounds))
    result = run.tape.duplicate(into, op.types[0].element)
    run.tape.put(result, selection, reshape(run, piece, selection.shape))
    return result


def _generate(run: Interpreter, op: Op, shape: Shape) -> Strided:
    rank = len(shape) + len(run.grid.shape)
    (value,) = run.run(op.blocks[0], [along(dim, size, rank) for dim, size in enumerate(shape)])
    return run.tape.spread(value, shape)


@rule("tensor.generate")
def generate(run: Interpreter, op: Op, *sizes: Operand) -> Strided:
    return _generate(run, op, _result_shape(run, op, sizes))


@rule("tensor.pad")
def pad(run: Interpreter, op: Op, tensor: Strided, *amounts: Operand) -> Strided:
    _, before, after = op.segments((tensor, *amounts))
    low = run.sizes(op.attributes["static_low"], before)
    high = run.sizes(op.attributes["static_high"], after)
    shape = run.shape_of(tensor)
    padded = _generate(run, op, tuple(map(sum, zip(low, shape, high, strict=True))))
    result = run.tape.duplicate(padded, op.types[0].element)
    subscripts = [Subscript(start, ((dim, 1),)) for dim, start in enumerate(low)]
    run.tape.put(result, Selection(shape, subscripts), tensor)
    return result
