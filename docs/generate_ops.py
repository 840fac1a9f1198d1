"""Writes docs/ops.md from the table of lowering rules."""

import sys
from collections import defaultdict
from pathlib import Path

from ktir.passes.torch_to_ktir.table import OPS

INTRODUCTION = """\
# Supported ops

<!-- Written by docs/generate_ops.py from the table of rules. -->

Each op of a model goes to the first of these places that takes it:

| Place | Takes | Shown as |
|---|---|---|
| load time | any op of weights and constants alone | a `"load"` function, run once |
| preparation | indices, masks, positions; large integers; patches | `prep_ops` in the report |
| the device | the ops below, and any op that PyTorch decomposes into them | `ops` in the report |
| a graph break | any other op with results of known shape | a warning, and `host_ops` |

`strict=True` refuses graph breaks. [Adding an op](adding-an-op.md) shows how to remove one.

## Limits

- The device computes on float16, bfloat16, float32 and bool. Ops on float64 or complex numbers,
  casts from floats to integers, and random numbers are graph breaks. But the device casts to int32
  or int64 from float16, or straight after a `clamp` to limits under 2^24. An infinity or NaN then
  fails the call, since it has no integer.
- The turn of a rotary embedding, `cat(-x2, x1) * sin`, runs as a product with a constant matrix.
  That is exact for finite values. An infinity in `x` makes its whole head NaN, where PyTorch
  spoils two elements; every score of that head is then not finite in either.
- An op whose result's shape depends on the data (`nonzero`, `x[mask]`) and `item()` are refused.
  `torch.compile` splits the graph around them, and around a Python `if` on a tensor.
- `torch.cond`, `while_loop` and custom ops are graph breaks. [Experts, indices and
  recurrences](dynamic-work.md) says what else that depends on data stays on the device.
- `ktir.compile` refuses that `if` too, unless it is a test for overflow, made of `isfinite`,
  `isinf` and `isnan`. Then the branch for finite values is compiled, the test runs on the device,
  and a call that fails it raises `ktir.Error`. In MLIR and in exports, the verdicts of those tests
  are one more result, after the model's own.

## Accuracy

Each pointwise, reduction and norm rule holds over the whole range of its type, with infinities and
NaN. [Coverage](coverage.md#the-whole-range) gives the tolerances. Where an OpFunc has no float32
form (`log`, `tanh`, `softplus`, GELU), float32 is built from others.

The exceptions come from DL16, which has 10 significant bits, saturates at 8.6e9 and flushes below
4.7e-10. `program.check` gives a `ktir.RangeWarning`, with the line and the OpFunc, if a value
saturates there, or if a flush loses more than the rounding of its tensor's largest value.

| Op | What is in DL16 | Goes wrong for |
|---|---|---|
| float16 `rms_norm` | the squares | a row with an infinity, not finite in PyTorch either |
| any 16-bit op under `numerics="dl16"` | every value | finite values outside DL16's range |

Under `numerics="dl16"` the largest value stands for infinity, which draws no warning.
`signbit` and `copysign` take every NaN as positive.

## Float32 products

The matrix unit has no float32. So matmuls, convolutions, attention and recurrent layers follow
`torch.set_float32_matmul_precision`, as they do on a GPU.

| Precision | Runs on | Accuracy |
|---|---|---|
| `"highest"`, the default | the vector unit, [in blocks](planning.md#float32-products) | full |
| `"high"` or `"medium"`, or `fast_math=True` | the matrix unit | 10 bits |

For the matrix unit, each row of the left operand and each column of the right is divided by a power
of two, which the result is then multiplied by. Values of any magnitude so keep their 10 bits,
unless they are under 1e-10 of the largest in their row or column. A convolution has a scale for
each image and for each filter.

- The setting is read at each call, and a program is compiled for each. `allow_tf32` and
  `fp32_precision` count as they do for `torch.backends.cuda.matmul`. cuDNN's own switches do not.
- IR states it in `ktir.options` as `float32_matmul_precision`. IR, saved programs and exports keep
  the precision that they were made with.
- A model that sets `"high"` for a while gets exact products throughout. One that sets `"highest"`
  while its caller allows rounding, or that leaves the setting changed, is refused.
- If exact products take most of a plan's time, the report's first line says so. That sentence is
  `advice` in its dictionary, and their time is `float32_products_us`.

## Integers

The device holds integers as float32, which is exact below 2^24. The compiler bounds each one, so
positions and counts stay there. One that may be larger, such as `torch.where(x > 0, ids, 0)`, is
finished on the host after the last launch, and shows in `prep_ops`. If the device goes on to use
it, the device also computes it, as eight separate bytes. That covers moves, sums, products,
comparisons and extremes; any other op there is a graph break.

## Fast math

`fast_math=True` allows these.

| Op | Becomes |
|---|---|
| float32 products | [rounded to 10 bits](#float32-products), whatever PyTorch's setting is |
| float32 work between float16 values, as in a spelled-out norm | DL16; see below |
| a state-space layer's decays: the running sum of a masked broadcast | a product with ones |
| a gain before linear layers, or a multiplier after one | part of their weights, rounded again |
| attention with heads of 16 or 32 | one over whole sticks, where an infinity reaches other heads |
| `torch._int_mm` | the int8 matrix unit, whose sums keep [10 bits](low-precision.md) |
| a cast from float32 to float8 | two roundings, the first to DL16 |
| the exact GELU | `gelufwd`, the tanh form: one op for eight, and up to 5e-4 off |
| the exact GELU's slope | 16-bit ops, which are up to 4e-4 off in float16 where it crosses zero |
| float32 `tanh`, `softplus`, `mish`, `elu` and GELU | the 16-bit OpFuncs |
| `erf` | the `tanh` of a cubic, within 4e-4 |
| a float16 layer norm over one dim | [the device's fused ops](planning.md#layer-norms) |
| other norms, `var`, `std`, `log_softmax`, `glu`, powers | plain formulas in the tensor's width |
| average pools | sums in the tensor's own width |
| floor division, `fmod` | one rounded quotient |
| `sin`, `cos`, `tan` | right for angles up to 2^25 |
| a 16-bit additive mask | a plain sum, which drowns the scores of a row that is all masked |

Where a model widens float16 values, works on them and rounds them again, its products, sums of two,
means, `rsqrt`, `silu` and `sigmoid` are done in DL16, with 10 bits and magnitudes from 1e-9 to 8e9.
Differences, running sums, exponentials other than decays, and the squares of computed values stay
in float32. So does all that leads to a difference or an exponential, to a sine, a logarithm
or a softmax, or to a float32 result, back to the last matrix product.

## Rules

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
