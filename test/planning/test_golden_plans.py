"""Whole plans as text, so that a change to one shows in review. `make goldens` rewrites them."""

import torch.nn.functional as F
from expecttest import assert_expected_inline

import ktir
from helpers.workloads import meta


def plan(function, *shapes):
    """A line for each op: OpFunc, sizes, splits, trips, and the memory of operands and result."""
    program = ktir.compile(function, tuple(meta(*shape) for shape in shapes), strict=True)
    return "".join(map(line, program.report().to_dict()["ops"]))


def line(op):
    sizes = "x".join(map(str, op["sizes"]))
    splits = " ".join(f"{loop}/{count}" for loop, count in op["splits"].items() if count > 1)
    *operands, result = op["memory"]
    memory = f"{' '.join(operands)} -> {result}"
    return f"{op['opfunc']:15} {sizes:18} {splits:14} trips {op['trips']:<3} {memory}\n"


def test_matmul_and_softmax():
    found = plan(lambda x, y: (x @ y).softmax(-1), (512, 256), (256, 1024))
    assert_expected_inline(
        found,
        """\
batchmatmul     512x1024x256       m/8 n/4        trips 1   ddr ddr -> lx
max             512x1024           d0/8 d1/4      trips 1   lx -> ddr
sub             512x1024           d0/8 d1/4      trips 1   lx ddr -> lx
exp             512x1024           d0/8 d1/4      trips 1   lx -> lx
sum             512x1024           d0/8 d1/4      trips 1   lx -> ddr
realdiv         512x1024           d0/8 d1/4      trips 1   lx ddr -> ddr
""",
    )


def test_looped_softmax():
    found = plan(lambda x: x.softmax(-1), (16384, 4096))
    assert_expected_inline(
        found,
        """\
identity        16384x4096         d0/32          trips 4   ddr -> lx
max             16384x4096         d0/32          trips 4   lx -> lx
sub             16384x4096         d0/32          trips 4   lx lx -> lx
exp             16384x4096         d0/32          trips 4   lx -> lx
sum             16384x4096         d0/32          trips 4   lx -> lx
realdiv         16384x4096         d0/32          trips 4   lx lx -> ddr
""",
    )


def test_attention():
    found = plan(F.scaled_dot_product_attention, *[(1, 32, 2048, 128)] * 3)
    assert_expected_inline(
        found,
        """\
identity        32x2048x128        d0/32          trips 1   ddr -> lx
mul             32x2048x128        d0/32          trips 1   lx ddr -> ddr
identity        32x2048x128        d1/32          trips 8   ddr -> lx
batchmatmul     32x2048x2048x128   m/32           trips 8   lx ddr -> lx
max             32x2048x2048       d1/32          trips 8   lx -> lx
sub             32x2048x2048       d1/32          trips 8   lx lx -> lx
exp             32x2048x2048       d1/32          trips 8   lx -> lx
batchmatmul     32x2048x64x2048    m/32           trips 8   lx ddr -> lx
batchmatmul     32x2048x128x2048   m/32           trips 8   lx ddr -> lx
realdiv         32x2048x2x64       d1/32          trips 8   lx lx -> ddr
""",
    )


def test_mlp():
    found = plan(lambda x, up, down: F.silu(x @ up) @ down, (128, 768), (768, 3072), (3072, 768))
    assert_expected_inline(
        found,
        """\
batchmatmul     128x3072x768       m/4 n/8        trips 1   ddr ddr -> lx
silu            128x3072           d0/4 d1/8      trips 1   lx -> lx
batchmatmul     128x768x3072       m/4 k/8        trips 1   lx ddr -> ddr
""",
    )
