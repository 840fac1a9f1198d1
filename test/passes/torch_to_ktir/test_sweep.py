"""Each pointwise, reduction and norm rule over the whole range of each type, element by element.

The reference is PyTorch in float64, rounded to the type. The checker must not warn.
"""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import ktir
from ktir.passes.torch_to_ktir.table import OPS

pytestmark = pytest.mark.filterwarnings("error::ktir.RangeWarning")

TOLERANCES = {torch.float16: 2.5e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5}
"""Relative: two and a half steps of a 16-bit type."""
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def binades(dtype, count):
    """From the least subnormal to the largest value."""
    info = torch.finfo(dtype)
    low, high = torch.tensor([info.tiny * info.eps, info.max], dtype=torch.float64).log2()
    return torch.logspace(low, high, count, 2, dtype=torch.float64).clamp(max=info.max)


def values(dtype, count):
    near = torch.tensor([1e-7, 1e-5, 1e-3, 0.03, 0.5]).double()
    notable = torch.tensor([0, 0.1, 0.5, 1, 2, 3, 1.57, 3.14, 11.1, 88.9, inf]).double()
    middle = torch.linspace(0, 12, count // 2).double()
    sizes = torch.cat([binades(dtype, count), notable, 1 + near, 1 - near, middle])
    return torch.cat([sizes, -sizes, torch.tensor([nan])]).to(dtype)


def named(home, names):
    return {name: getattr(home, name) for name in names.split()}


UNARY = {
    "exact": named(torch, "abs neg floor ceil trunc fix round frac sign sgn isnan isinf isfinite")
    | named(torch, "logical_not relu angle")
    | {"relu6": F.relu6, "hardtanh": F.hardtanh, "signbit": lambda x: x.signbit() & ~x.isnan()}
    | {"clamp": lambda x: (x.clamp(-2, 3), x.clip(max=1), x.clamp_min(0), x.clamp_max(0))}
    | {"nan_to_num": lambda x: x.nan_to_num(1, 2, 3)},
    "roots": named(torch, "sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p")
    | {"pow": lambda x: [x**n for n in (0, 3, 7, -2, 0.5, -0.5, 1.75, -0.25, 100, inf)]},
    "hyperbolic": named(torch, "sinh cosh tanh asinh acosh atanh erf erfc erfinv"),
    "circular": named(torch, "sin cos tan asin acos atan"),
    "activations": named(F, "sigmoid silu mish softplus elu selu hardsigmoid hardswish gelu")
    | {"log_sigmoid": F.logsigmoid, "tanh_gelu": lambda x: F.gelu(x, approximate="tanh")}
    | {"gelu_backward": lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x)}
    | {"leaky_relu": lambda x: [F.leaky_relu(x, slope) for slope in (0, 0.125, 2)]},
}
BINARY = {
    "exact": named(torch, "maximum minimum fmax fmin eq ne lt le gt ge")
    | named(torch, "logical_and logical_or logical_xor")
    | {"where": lambda a, b: a.where(b > 0, b), "masked_fill": lambda a, b: a.masked_fill(b > 0, 2)}
    | {"copysign": lambda a, b: a.copysign(b.nan_to_num(1))},
    "arithmetic": named(torch, "add sub rsub mul div hypot atan2 logaddexp pow")
    | {"alpha": lambda a, b: a.add(b, alpha=0.25), "glu": lambda a, b: F.glu(torch.cat([a, b], 1))}
    | {"prelu": lambda a, b: F.prelu(a, b[0])},
}
ROWS = {
    "exact": {n: lambda x, n=n: getattr(x, n)(1) for n in ("amax", "amin", "any", "all")}
    | {n: lambda x, n=n: getattr(x, n)(1)[0] for n in ("max", "min", "cummax", "cummin")}
    | {n: lambda x, n=n: getattr(x, n)(1) for n in ("argmax", "argmin")},
    "sums": {n: lambda x, n=n: getattr(x.abs() / 128, n)(1) for n in ("sum", "mean", "cumsum")}
    | {n: lambda x, n=n: getattr(x[:, :2], n)(1) for n in ("prod", "cumprod")}
    | {n: lambda x, n=n: getattr(x, n)(1) for n in ("var", "std", "softmax", "log_softmax")}
    | {"logcumsumexp": lambda x: x[:, :2].logcumsumexp(1)},
    "norms": {
        "layer_norm": lambda x: [F.layer_norm(x, x.shape[1:], eps=eps) for eps in (1e-5, 1e-12)],
        "rms_norm": lambda x: [F.rms_norm(x, x.shape[1:], eps=eps) for eps in (1e-6, 0)],
        "group_norm": lambda x: F.group_norm(x.unflatten(1, (10, 7)), 2),
        "instance_norm": lambda x: F.instance_norm(x[None]),
        "batch_norm": lambda x: F.batch_norm(x.t(), None, None, training=True),
    },
}
ABSOLUTE = {"gelu": 0.06, "tanh_gelu": 0.06, "logaddexp": 0.1, "logcumsumexp": 0.1}
ABSOLUTE |= {"gelu_backward": ABSOLUTE["gelu"]}
ABSOLUTE |= dict.fromkeys(("sin", "cos", "tan"), 1e-3)
ABSOLUTE |= {"log_softmax": 0.1} | dict.fromkeys(ROWS["norms"], 0.1)
"""Results that are differences, as in PyTorch. Below this size their error is absolute."""
AMPLIFIED = {"pow": 4, "softmax": 4}
"""An exponential turns its argument's rounding into this much more."""


def leaves(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def is_close(got, answer, rtol, atol):
    """A result within the tolerance of the largest value may round to infinity."""
    overflows = got.isinf() & (answer.double() * (1 + rtol)).to(got.dtype).eq(got)
    return got.double().isclose(answer.to(got.dtype).double(), rtol, atol, True) | overflows


def assert_swept(functions, *inputs, exact=False):
    def run(*tensors):
        return {name: leaves(function(*tensors)) for name, function in functions.items()}

    dtype, problems = inputs[0].dtype, []
    info, ours = torch.finfo(dtype), ktir.compile(run, inputs, strict=True, cores=1).check(*inputs)
    reference, eager = run(*(x.double() for x in inputs)), run(*inputs)
    for name in functions:
        rtol = 0 if exact else TOLERANCES[dtype] * AMPLIFIED.get(name, 1)
        # Float32's subnormals have too few bits to compute with.
        least = max(info.tiny, ABSOLUTE.get(name, 0), 1e-32)
        for got, *answers in zip(ours[name], reference[name], eager[name], strict=True):
            assert got.dtype == answers[1].dtype
            # PyTorch's own kernel may overflow where the function does not, and so may ours.
            right = [is_close(got, answer, rtol, rtol * least) for answer in answers]
            if (wrong := ~(right[0] | right[1])).any():
                problems.append(f"{name}: {got[wrong][:4]} for {answers[0][wrong][:4]}")
    assert not problems, "\n".join(problems)


@each_dtype
@pytest.mark.parametrize("family", UNARY)
def test_unary(family, dtype):
    assert_swept(UNARY[family], values(dtype, 2000), exact=family == "exact")


def pairs(dtype):
    return [x.contiguous() for x in torch.meshgrid(*[values(dtype, 40)] * 2, indexing="ij")]


@each_dtype
@pytest.mark.parametrize("family", BINARY)
def test_binary(family, dtype):
    assert_swept(BINARY[family], *pairs(dtype), exact=family == "exact")


@each_dtype
def test_quotients(dtype):
    remainders = named(torch, "fmod remainder") if dtype != torch.float32 else {}
    assert_swept(remainders | named(torch, "floor_divide"), *pairs(dtype))


@each_dtype
@pytest.mark.parametrize("family", ROWS)
def test_rows(family, dtype):
    """Rows of each magnitude, rows far from zero, and rows with one value that is not finite."""
    rows = noise(64, 70).clamp(-3, 3) / 3 * binades(dtype, 64)[:, None]
    odd = noise(4, 70)
    odd[:, 1] = torch.tensor([inf, -inf, nan, 0])
    x = torch.cat([rows, noise(1, 70) + 16, odd, torch.zeros(1, 70)]).to(dtype)
    functions = dict(ROWS[family])
    if family == "norms" and dtype == torch.float16:  # the exception that is tested below
        assert_swept({"rms_norm": functions.pop("rms_norm")}, x[~x.isinf().any(1)])
    assert_swept(functions, x, exact=family == "exact")


def test_an_infinity_in_an_rms_norm_draws_a_warning():
    x = torch.tensor([[inf, 1, 2], [1, 2, 3]]).half()
    with pytest.warns(ktir.RangeWarning, match=r"test_sweep.py:\d+: 'mul' .* saturates"):
        ktir.compile(lambda x: F.rms_norm(x, (3,)), (x,)).check(x)


@pytest.mark.parametrize("function", [torch.sum, lambda x: F.avg_pool1d(x, 3)])
def test_infinities_do_not_cancel_in_partial_sums(function):
    x = torch.tensor([[inf, -inf, 0], [1, 2, 3]]).half()
    torch.testing.assert_close(ktir.compile(function).check(x), function(x), equal_nan=True)


def test_every_rule_of_these_families_is_swept():
    families = {"activations", "arithmetic", "circular", "norms", "reductions", "rounding"}
    families |= {"scans", "transcendentals"}
    tables = (*UNARY.values(), *BINARY.values(), *ROWS.values())
    swept = {name for table in tables for name in table}
    swept |= {"fmod", "remainder", "floor_divide", "clip", "clamp_min", "clamp_max", "var_mean"}
    stems = {name.split(".")[1] for name, rule in OPS.items() if rule.family in families}
    # Those with these in their names are spellings of others, or take booleans alone.
    public = {s for s in stems if not s.startswith(("_", "native_", "bitwise_", "erf_inv"))}
    assert public <= swept
