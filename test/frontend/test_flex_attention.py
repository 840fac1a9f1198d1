"""`flex_attention` by each route, against eager PyTorch in float32."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    and_masks,
    create_block_mask,
    flex_attention,
)

import ktir
from helpers.oracle import error

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH = 96
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.02])
TABLE = torch.linspace(-2, 2, 8 * LENGTH).reshape(4, -1).sin()
DOCUMENTS = torch.stack([torch.arange(LENGTH) // 40, torch.arange(LENGTH) // 25])


def qkv(length=LENGTH, shared=4, dtype=torch.float16):
    draw = torch.Generator().manual_seed(0)
    return [torch.randn(2, n, length, 64, generator=draw).to(dtype) for n in (4, shared, shared)]


def eager(function, *args):
    """It spares PyTorch a compilation of its own."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return function(
            *(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in args)
        )


def causal(b, h, i, j):
    return j <= i


def window(b, h, i, j):
    return (j <= i) & (i - j < 32)


def alibi(score, b, h, i, j):
    return score + SLOPES[h] * (j - i)


def blocks(mask_mod, length=LENGTH, batch=None):
    return create_block_mask(mask_mod, batch, None, length, length, device="cpu")


def attention_in(program):
    _, text = program.ir("graph").split("ktir.attention")
    return text.split(" = ktir.")[0]


def assert_attends(function, *args, **options):
    program = ktir.compile(function, args, strict=True, **options)
    assert error(program(*args), eager(function, *args)) < 5e-3
    return program


SCORE_MODS = {
    "none": None,
    "alibi": alibi,
    "far_from_zero": lambda s, b, h, i, j: s + 3000 + (j - i) % 2,
    "cap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "table": lambda s, b, h, i, j: s + TABLE[h][i - j + LENGTH],
    "hiding": lambda s, b, h, i, j: torch.where(i > j + b, s, -inf),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_a_score_mod_becomes_steps_of_attention(name):
    assert attention_in(assert_attends(lambda *x: flex_attention(*x, SCORE_MODS[name]), *qkv()))


def test_any_other_score_mod_runs_as_plain_ops():
    assert_attends(lambda *x: flex_attention(*x, lambda s, *_: s * s.sigmoid()), *qkv())


def test_the_logsumexp():
    mask = blocks(lambda b, h, i, j: j < i)
    assert_attends(
        lambda *x: flex_attention(*x, alibi, mask, return_aux=AuxRequest(lse=True)), *qkv()
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_shared_heads_and_a_scale(dtype):
    def attend(*x):
        return flex_attention(*x, alibi, blocks(causal), scale=0.2, enable_gqa=True)

    assert "band" in attention_in(assert_attends(attend, *qkv(shared=2, dtype=dtype)))


def test_a_mask_that_depends_on_an_input_keeps_its_band():
    def attend(q, k, v, documents):
        mask = and_masks(causal, lambda b, h, i, j: documents[b, i] == documents[b, j])
        return flex_attention(q, k, v, block_mask=blocks(mask, batch=2))

    program, others = assert_attends(attend, *qkv(), DOCUMENTS), (*qkv(), DOCUMENTS // 2)
    assert "band" in attention_in(program)
    assert error(program(*others), eager(attend, *others)) < 5e-3


def test_a_block_mask_as_an_argument():
    def attend(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    documents, program = DOCUMENTS.clone(), ktir.compile(attend, strict=True)

    def same(b, h, i, j):
        return documents[b, i] == documents[b, j]

    for mod in window, causal, same, same:
        documents //= 2
        args = *qkv(), blocks(mod, batch=2)
        assert error(program(*args), eager(attend, *args)) < 5e-3


@pytest.mark.parametrize("spelling", ["block_mask", "score_mod"])
def test_a_window_takes_the_time_of_the_same_mask(spelling):
    def masked(*x):
        places = torch.arange(512)
        return F.scaled_dot_product_attention(*x, window(0, 0, places[:, None], places))

    how = {
        "block_mask": blocks(window, 512),
        "score_mod": lambda s, *place: torch.where(window(*place), s, -inf),
    }
    ours, theirs = (
        ktir.compile(function, qkv(512), strict=True).report().to_dict()["time_us"]
        for function in (lambda *x: flex_attention(*x, **{spelling: how[spelling]}), masked)
    )
    assert ours == pytest.approx(theirs, rel=0.01)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes, self.mask = nn.Parameter(SLOPES.clone()), blocks(window)

    def forward(self, q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + self.slopes[h] * j, self.mask)


@pytest.mark.slow
@torch.no_grad()
def test_an_exported_program():
    model = Layer()
    program = ktir.compile(torch.export.export(model, tuple(qkv())), strict=True)
    assert error(program(*qkv()), eager(model, *qkv())) < 5e-3
    assert "band" in attention_in(program)


@pytest.mark.slow
@torch.no_grad()
def test_torch_compile():
    model = Layer()
    compiled = torch.compile(model, backend="ktir", fullgraph=True, options={"strict": True})
    with ktir.profile() as profile:
        for _ in range(2):
            assert error(compiled(*qkv()), eager(model, *qkv())) < 5e-3
            model.slopes.neg_()
    assert all("band" in attention_in(program) for program in profile.programs) and profile.programs


@pytest.mark.slow
def test_lengths_share_a_bucket():
    def attend(*x):
        return flex_attention(*x, lambda s, b, h, i, j: s - SLOPES[h] * (i - j).abs())

    dims = ({2: torch.export.Dim("length", max=128)},) * 3
    program = ktir.compile(lambda q, k, v: attend(q, k, v), qkv(), dynamic_shapes=dims, strict=True)
    for length in 70, 101:
        assert error(program(*qkv(length)), eager(attend, *qkv(length))) < 5e-3
    assert attention_in(program)


def test_autocast():
    def attend(*x):
        with torch.autocast("cpu", torch.float16):
            return flex_attention(*x, alibi)

    assert (
        assert_attends(attend, *qkv(dtype=torch.float32))(*qkv(dtype=torch.float32)).itemsize == 2
    )
