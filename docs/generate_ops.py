"""Writes docs/ops.md from the table of lowering rules."""

import sys
from collections import defaultdict
from pathlib import Path

from ktir.passes.torch_to_ktir import RULES

INTRODUCTION = """\
# Supported ops

<!-- Written by docs/generate_ops.py from the table of rules. -->

Each op of a model goes to the first of these places that takes it:

| Place | Takes | Shown as |
|---|---|---|
| load time | any op of weights and constants alone | a `"load"` function, run once |
| preparation | index, mask and position arithmetic on integer inputs | `prep_ops` in the report |
| the device | the ops below, and any op that PyTorch decomposes into them | `ops` in the report |
| a graph break | any other op with results of known shape | a warning, and `host_ops` |

`strict=True` refuses graph breaks. [Adding an op](adding-an-op.md) shows how to remove one.

## Limits

- The device computes on float16, bfloat16, float32 and bool. Ops on float64 or complex numbers,
  casts from floats to integers, and random numbers are graph breaks.
- Integers that the device makes, such as the positions from `argmax` and `topk`, are held as
  floats and are exact up to 2^24. Using them as indices is a graph break.
- Both forms of GELU run as the tanh form, which is the one that the device has. They differ by
  5e-4 at most, which a deep encoder can amplify to 1e-2.
- Where the device has no float32, as in a matmul, and in the squares of a norm, values are held in
  DL16. It has 10 significant bits, saturates near 8.6e9, and flushes to zero below about 1e-9.
- The turn of a rotary embedding, `cat(-x2, x1) * sin`, runs as a product with a constant matrix.
  That is exact, except that an infinity in `x` makes its whole head NaN.
- An op whose result's shape depends on the data (`nonzero`, `x[mask]`), `item()` and `torch.cond`
  cannot be compiled. `torch.compile(model, backend="ktir")` splits a model around them.
- Nor can a branch on a tensor's values, unless it is a test for overflow, made of `isfinite`,
  `isinf` and `isnan`. Then the branch for finite values is compiled, the test runs on the device,
  and a call that fails it raises `ktir.Error`. In MLIR and in exports, the verdicts of those tests
  are one more result, after the model's own.

## Rules

| Family | Covers | ATen ops |
|---|---|---|
"""


def page() -> str:
    families: dict[str, set[str]] = defaultdict(set)
    for name, rule in RULES.items():
        namespace, stem, *_ = name.split(".")
        if namespace == "aten":
            families[rule.lower.__module__].add(stem)
    rows = []
    for module, stems in sorted(families.items()):
        summary = (sys.modules[module].__doc__ or "").splitlines()[0]
        names = ", ".join(f"`{stem}`" for stem in sorted(stems))
        rows.append(f"| {module.rpartition('.')[2]} | {summary} | {names} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page())
