"""The records of ops that have no lowering, and whose family has no file.

The host runs these, or PyTorch decomposes them, which happens only after a graph is padded.
"""

from math import inf

from ktir.passes.torch_to_ktir.dims import (
    Arange,
    Norm,
    Pointwise,
    Positionwise,
    Reduction,
    Split,
    argument,
)
from ktir.passes.torch_to_ktir.table import Place, declare

declare("rand*", "bernoulli*", "normal*", "uniform*", "multinomial", place=Place.RANDOM)
declare("rrelu*", "poisson*", "exponential", "geometric", "cauchy", place=Place.RANDOM)
declare("log_normal", "binomial", "_standard_gamma", "*dropout", place=Place.RANDOM)
declare("prims.normal", "prims.uniform", place=Place.RANDOM)

declare("addcdiv", "addcmul", "lerp.*", "ktir::widened", dims=Pointwise())
declare("arange", "arange.*", dims=Arange())
declare("eye", "eye.m", "broadcast_tensors", dims=Positionwise())
declare("tensor_split.indices", "tensor_split.sections", dims=Split(argument(2)))
declare("nansum", "count_nonzero", "count_nonzero.dim_IntList", dims=Reduction(argument(1), 0))
declare("logsumexp", dims=Reduction(argument(1), -inf))
declare("linalg_vector_norm", "norm.*", dims=Norm())
