"""Short spellings for small kernels in upstream's syntax. Types are written as `4x8xf32`."""

from itertools import count
from math import prod

import numpy as np

import ktir

_serial = count()


def _shape(type):
    return [int(size) for size in type.split("x")[:-1]]


def _dims(rank):
    return ", ".join(f"d{dim}" for dim in range(rank))


def box(*sizes, corner=None):
    ends = enumerate(zip(corner or [0] * len(sizes), sizes, strict=True))
    bounds = ", ".join(f"d{d} - {low} >= 0, {low + n - 1} - d{d} >= 0" for d, (low, n) in ends)
    return f"affine_set<({_dims(len(sizes))}) : ({bounds})>"


def view(name, pointer, type, space="memory_space<global>", corner=None):
    shape = _shape(type)
    strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return (
        f"{name} = ktdp.construct_memory_view {pointer}, sizes: {shape}, strides: {strides} "
        f"{{coordinate_set = {box(*shape, corner=corner)}, memory_space = #ktdp.{space}}} "
        f": memref<{type}>\n"
    )


def _tile(memory, whole, type, at=None, set=None, order=None, symbols=""):
    rank, name = len(_shape(whole)), f"%tile{next(_serial)}"
    tile = f"!ktdp.access_tile<{type.rpartition('x')[0]}xindex>".replace("<xindex", "<index")
    order = order or f"({_dims(rank)}) -> ({_dims(rank)})"
    at, set = at or ", ".join(["%c0"] * rank), set or box(*_shape(type))
    text = (
        f"{name} = ktdp.construct_access_tile {memory}[{at}] {symbols} "
        f"{{access_tile_set = {set}, access_tile_order = affine_map<{order}>}} "
        f": memref<{whole}> -> {tile}\n"
    )
    return text, name, tile


def load(result, memory, whole, type=None, **where):
    text, name, tile = _tile(memory, whole, type or whole, **where)
    return f"{text}{result} = ktdp.load {name} : {tile} -> tensor<{type or whole}>\n"


def store(value, memory, whole, type=None, **where):
    text, name, tile = _tile(memory, whole, type or whole, **where)
    return f"{text}ktdp.store {value}, {name} : tensor<{type or whole}>, {tile}\n"


def function(body, x, y, grid="[1]", scalars="", name="k"):
    """Has views `%X` and `%Y` of the pointers `%x` and `%y`, `%core`, and `%c0` to `%c8`."""
    constants = "".join(f"%c{n} = arith.constant {n} : index\n" for n in range(9))
    return (
        f"func.func @{name}(%x: index, %y: index{scalars}) attributes {{grid = {grid}}} {{\n"
        f"{constants}%core = ktdp.get_compute_tile_id : index\n"
        f"{view('%X', '%x', x)}{view('%Y', '%y', y)}{body}\nreturn\n}}\n"
    )


_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "bool": "i1"}


def type_of(array):
    element = _NAMES.get(array.dtype.name, f"i{array.itemsize * 8}")
    return "x".join([*map(str, array.shape), element])


def assert_gives(body, x, expected, grid="[1]", scalars="", rtol=0, **arguments):
    """Traced, replayed and checked, `%y` must go from zeros to `expected`."""
    kernel = ktir.load_kernel(function(body, type_of(x), type_of(expected), grid, scalars))
    for run in (kernel.run, kernel.run, kernel.check):
        result = run(x=x, y=np.zeros_like(expected), **arguments)["y"]
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=rtol)


def assert_maps(body, x, expected, **options):
    """The body makes `%out` from `%in`, on one core."""
    body = load("%in", "%X", type_of(x)) + body + "\n" + store("%out", "%Y", type_of(expected))
    assert_gives(body, x, expected, **options)
