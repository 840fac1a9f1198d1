"""Arguments for the examples of ktir-cpu, IBM's reference interpreter, and a way to run it."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Indices:
    """An array of integers below `limit`, distinct if there are enough."""

    shape: tuple[int, ...]
    limit: int
    dtype: type = np.int32


@dataclass(frozen=True)
class Floats:
    shape: tuple[int, ...]
    dtype: type = np.float32


def _ffn(rows, width, hidden):
    return (rows, width), (width, hidden), (width, hidden), (hidden, width), (rows, width)


_NORM, _SQUARE = [(256, 4096)] * 3, (64, 64)
_ROWS, _COLUMNS = Indices(_SQUARE, 64), Indices(_SQUARE, 64)

# In the order of each kernel's arguments. A bare shape is an array of float16.
ARGUMENTS = {
    "ktir/ffn_swiglu.mlir": _ffn(1, 64, 128),
    "ktir/ffn_swiglu_4core.mlir": _ffn(4, 256, 1024),
    "ktir/nested_yield.ktir": (Floats((4,)),),
    "ktir/reduce_generic.mlir": ((1, 4),),
    "ktir/reduce_multiop.mlir": ((1, 8),),
    "ktir/ring_reduce.mlir": ((4, 128), (1, 128)),
    "ktir/ring_reduce_inner_loop.mlir": ((4, 128), (1, 128), 3),
    "ktir/scalar_broadcast.mlir": ((1, 1), (4, 64)),
    "ktir/softmax_wide.mlir": ((2, 262144),) * 2,
    "latency/matmul_small.mlir": ((16, 64), _SQUARE, (16, 64), 64, 8, 32, 32),
    "latency/ring_reduce_multi_group.mlir": ((16, 128), (4, 128)),
    "latency/rmsnorm_4core_2x2.mlir": (*_NORM, 4096, 1e-5, 1024),
    "latency/rmsnorm_4core_4x1.mlir": (*_NORM, 4096, 1e-5, 1024),
    "latency/rope_fwd_4x2.mlir": ((163840, 128), (4096, 64), (4096, 64), (163840, 128)),
    "latency/softmax_small.mlir": (_SQUARE, _SQUARE, 64),
    "latency/softmax_small_explicit.mlir": (_SQUARE, _SQUARE, 64),
    "rfc/distributed-view-copy-dynamic.mlir": (_SQUARE, _SQUARE, (64, 128), 64),
    "rfc/distributed-view-copy-rowmerge-dynamic.mlir": (_SQUARE, _SQUARE, (128, 64), 64),
    "sdsc/sdpa_pv_ksplit.mlir": ((1, 8192), (8192, 128), (1, 128)),
    "triton-ktir/indexed_add.mlir": (
        *((128, 64, 8, 128), (2, 32, 8, 128), Indices((2,), 128, np.int64), (2, 32, 8, 128), 0),
    ),
    "triton-ktir/layernorm_fwd_ktir.mlir": (
        *[(1151, 8192)] * 4,
        (1151,),
        (1151,),
        8192,
        1e-5,
        1024,
    ),
    "triton-ktir/matmul_fwd_ktir.mlir": ((64, 2048), (2048, 8192), (64, 8192), 2048, 32, 512, 128),
    "triton-ktir/paged_attention.mlir": (
        *[(8, 32, 128)] * 2,
        *[(64, 16, 8, 128)] * 2,
        *(Indices((1, 16), 64), 0, 0, 8, 120, 128**-0.5),
    ),
    "triton-ktir/sdpa_2d.mlir": ((32, 64),) * 4,
    "triton-ktir/softmax_fwd_ktir.mlir": ((4096, 1024), (4096, 1024), 4096),
    "triton-ktir/vector_add_dynamic_ktir.mlir": (*[Floats((1024,))] * 3, 1024),
    "triton-ktir/vector_add_ktir.mlir": (*[(4096,)] * 3, 128),
}


def examples_folder():
    """Raises ImportError without ktir-cpu, which must be a checkout to have its examples."""
    import ktir_cpu

    folder = Path(ktir_cpu.__file__).parents[1] / "examples"
    if not folder.is_dir():
        raise ImportError("ktir_cpu is not a checkout, so it has no examples")
    return folder


def arguments_for(kernel, descriptions):
    random = np.random.default_rng(0)

    def make(description):
        match description:
            case tuple(shape):
                return make(Floats(shape, np.float16))
            case Floats(shape, dtype):
                return (random.standard_normal(shape, np.float32) / 4).astype(dtype)
            case Indices(shape, limit, dtype):
                return random.choice(limit, shape, replace=np.prod(shape) > limit).astype(dtype)
        return description

    return dict(zip(kernel.arguments, map(make, descriptions), strict=True))


def with_addresses_as_arguments(text):
    """Make a pointer argument of each constant address, so that a kernel's memory can be seen."""
    constant = re.compile(r"%(\w+_addr(?:ess)?) += arith.constant \d+ +: index")
    declared = ", ".join(f"%{name}: index" for name in sorted(constant.findall(text)))
    return re.sub(r"(func.func @\w+)\(\)", rf"\1({declared})", constant.sub("", text))


def load_peer(text, name):
    """A function that runs a kernel on ktir-cpu."""
    from ktir_cpu import KTIRInterpreter

    interpreter = KTIRInterpreter()
    interpreter.load(text)
    return lambda **arguments: interpreter.execute_function(name, **arguments)


def worst_error(ours, theirs):
    """Over all arrays, the largest difference relative to the array's largest value."""
    assert ours.keys() == theirs.keys()
    pairs = ((ours[name].astype(np.float32), theirs[name].astype(np.float32)) for name in ours)
    return np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs])
