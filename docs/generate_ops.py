"""Writes docs/ops.md from the table of lowering rules."""

import sys
from collections import defaultdict
from pathlib import Path

from ktir.passes.torch_to_ktir.table import OPS

INTRODUCTION = """\
# Supported ops

<!-- Written by docs/generate_ops.py from the table of rules. -->

This page says which of PyTorch's ops run on the card, and how their results can differ from
PyTorch's. The quickest way to check a model is to compile it with `strict=True`, or to run
`ktir compile MODEL --strict`. That fails, with the op and the model's line, if the card cannot run
something. [The last section](#rules) lists the ops.

## Where an op runs

Each op of a model goes to the first of these places that takes it:

| Place | It takes | It shows as |
|---|---|---|
| Load time | Any op on weights and constants alone. The host runs it once. | A `"load"` function |
| Preparation | Work that the host does around each call; see below. | `prep_ops` in the report |
| The card | [These ops](#rules), and any that PyTorch decomposes into them. | `ops` in the report |
| A graph break | Any other op whose results have a known shape. | A warning, and `host_ops` |

Preparation is arithmetic on indices, masks and positions, the last steps on
[large integers](#integers), and cutting a convolution's input into patches if it has few channels.

At a *graph break*, the card stops, the host copies the operands out and runs the op, and the card
goes on. The result is right, but the modelled time leaves the op out. `strict=True` refuses graph
breaks, and [Adding an op](adding-an-op.md) shows how to remove one.

## Limits

The card computes on float16, bfloat16, float32 and bool, and on [small integers](#integers). These
are graph breaks:

- Random numbers, ops on float64, and most ops on complex numbers. A complex product between
  `view_as_complex` and `view_as_real`, as in some rotary embeddings, does run on the card.
- `torch.cond`, `while_loop` and custom ops. Other work that depends on the data, such as sorting
  and choosing experts, [stays on the card](dynamic-work.md).
- Most casts from floats to integers. The card does cast to int32 or int64 from float16, and from
  any float straight after a `clamp` to limits under 2^24. An infinity or a NaN then makes the call
  fail, since it has no integer.

`ktir.compile` refuses the following, because a plan has fixed shapes and takes no branches.
`torch.compile` accepts them, by splitting the graph around them.

- An op whose result has a shape that depends on the data, such as `nonzero` or `x[mask]`.
- `item()`, and a Python `if` on a tensor's value.

One kind of `if` is allowed: a test for overflow, made of `isfinite`, `isinf` and `isnan`, such as
`if not x.isfinite().all()`. ktir compiles the branch that finite values take, and runs the test on
the card. A call that would take the other branch raises `ktir.Error`. In MLIR and in exports, the
outcomes of these tests are one more result, after the model's own.

## Accuracy

Every pointwise op, reduction and norm is right over the whole range of its dtype, including
infinities and NaN, within [these tolerances](coverage.md#the-whole-range). The card has some
functions only in 16 bits: `log`, `tanh`, `softplus` and GELU. For float32, ktir builds those from
other ops, so that they keep their accuracy.

Most of the exceptions come from *DL16*, the card's own 16-bit float. It has 10 significant bits,
saturates at 8.6e9, and flushes magnitudes below 4.7e-10 to zero.

- Under `numerics="dl16"`, every 16-bit value is stored in DL16, so a finite value outside that
  range comes out wrong. DL16's largest value stands for infinity.
- A float16 `rms_norm` holds its squares in DL16. That matters only for a row with an infinity,
  whose result is not finite in PyTorch either.
- `signbit` and `copysign` take every NaN to be positive.
- The rotation in a rotary embedding, `cat(-x2, x1) * sin`, runs as a product with a constant
  matrix, which is exact for finite values. But an infinity in `x` makes its whole head NaN, where
  PyTorch spoils only two elements. In both cases, none of that head's attention scores is finite.

To learn whether DL16's range affects your model, call `program.check`. It gives a
`ktir.RangeWarning`, with the line and the op, if a finite value saturates. It also warns if
flushing a value to zero loses more than rounding the largest value in its tensor does.

## Float32 products

Each core has a fast *matrix unit*, which has no float32, and a slower *vector unit*, which does.
For matmuls, convolutions, attention and recurrent layers in float32, you choose between the two
with `torch.set_float32_matmul_precision`, much as you allow TF32 on a GPU:

| Precision | Runs on | Keeps |
|---|---|---|
| `"highest"`, the default | The vector unit, [in blocks](planning.md#float32-products) | All bits |
| `"high"` or `"medium"`, or `fast_math=True` | The matrix unit | 10 bits |

The matrix unit is 30 to 70 times faster, in modelled time. If exact products take most of a plan's
time, the first line of its report says so. In the report's dictionary, that sentence is `advice`,
and their time is `float32_products_us`.

The matrix unit works in DL16, whose range is much smaller than float32's. So ktir divides each row
of the left operand, and each column of the right, by a power of two, and multiplies the result by
those powers afterwards. A convolution has such a scale for each image and for each filter. A value
of any magnitude then keeps its 10 bits, unless it is under 1e-10 of the largest in its row or
column.

- The setting is read at each call, and the model is compiled once for each setting that it meets.
- `allow_tf32` and `fp32_precision` count as they do for `torch.backends.cuda.matmul`. cuDNN's own
  switches do not count.
- IR, saved programs and exports keep the precision that they were made with. IR states it in
  `ktir.options`, as `float32_matmul_precision`.
- A plan has one precision throughout. If the model itself sets `"high"` for a while, it still gets
  exact products. If it sets `"highest"` while its caller allows rounding, or leaves the setting
  changed when it returns, it is refused.

## Integers

The card holds an integer as a float32, which is exact below 2^24. The compiler works out a bound
for each integer, so it knows that positions and counts are small enough, and keeps them on the
card.

Some integers may be larger, such as `torch.where(x > 0, ids, 0)` for an input `ids`. If such an
integer is only a result, the host finishes it after the card's work, and it shows in `prep_ops`. If
the card goes on to use it, the card computes it too, as eight separate bytes. That works for moves,
sums, products, comparisons, maxima and minima. Any other op on such an integer is a graph break.

## Fast math

By default, ktir makes no approximation beyond rounding. `fast_math=True` allows the cheaper forms
below. Use [`ktir verify --fast-math`](cli.md#verifying) to see what they cost your model.

| Op | What runs instead |
|---|---|
| Float32 products | They are [rounded to 10 bits](#float32-products), whatever PyTorch's setting. |
| A float32 `(a[:, None] * b).sum(-1)` | A matmul, rounded in the same way. |
| `torch._int_mm` | An int8 matmul, with [10-bit sums](low-precision.md#exact-int8-products). |
| Float32 work between float16 values | The same work in DL16, as described below. |
| A gain before linear layers, or a factor after one | It goes into the weights, rounding them. |
| Attention with heads of width 16 or 32 | Heads run side by side, so an infinity spreads. |
| A strided convolution with few channels | One over blocks of pixels, where an infinity spreads. |
| A state-space layer's decays | Their running sums become a product with a triangle of ones. |
| A cast from float32 to float8 | It rounds twice, first to DL16. |
| The exact GELU | The tanh form, `gelufwd`, which is one op and not eight. It is up to 5e-4 off. |
| The exact GELU's gradient | 16-bit ops. In float16 they are up to 4e-4 off at its zero. |
| Float32 `tanh`, `softplus`, `mish`, `elu` and GELU | The card's 16-bit ops. |
| `erf` | The `tanh` of a cubic, which is within 4e-4. |
| A float16 layer norm over one dim | [The card's fused ops](planning.md#layer-norms). |
| Other norms, `var`, `std`, `log_softmax`, `glu`, powers | Plain formulas, in the tensor's dtype. |
| Average pools | Sums in the tensor's dtype. |
| Floor division, `fmod` | A formula with one rounded quotient. |
| `sin`, `cos`, `tan` | A shorter form, which is right for angles up to 2^25. |
| A 16-bit additive mask | A plain sum, so a row that is all masked loses its scores. |

Models often widen float16 values to float32, work on them and round them again, as in a norm that
is written out by hand. Under `fast_math`, the products, additions, means, `rsqrt`, `silu` and
`sigmoid` in such a stretch are done in DL16, which has 10 bits and magnitudes from 1e-9 to 8e9.

Ops that would magnify that rounding stay in float32. These are differences, running sums,
exponentials other than a state-space layer's decays, and squares of computed values. So does all
the work, back to the last matrix product, that leads to a difference, an exponential, a sine, a
logarithm, a softmax or a float32 result.

## Rules

ATen is PyTorch's set of basic operators, and a *rule* turns one of them into ops of the card, which
IBM calls *OpFuncs*. These have a rule. Many others run too, because PyTorch decomposes them into
these; [coverage](coverage.md) has the counts.

| Family | Covers | ATen ops |
|---|---|---|
"""


def page() -> str:
    families: dict[str, set[str]] = defaultdict(set)
    for name, rule in OPS.items():
        namespace, stem, *_ = name.split(".")
        if namespace == "aten" and rule.lower:
            families[rule.lower.__module__].add(stem)
    rows = []
    for module, stems in sorted(families.items()):
        summary = (sys.modules[module].__doc__ or "").splitlines()[0]
        names = ", ".join(f"`{stem}`" for stem in sorted(stems))
        rows.append(f"| {module.rpartition('.')[2]} | {summary} | {names} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page())
