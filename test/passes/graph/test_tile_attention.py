"""Long attention, made short by a small LX, in all three executors."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._higher_order_ops import scan

import ktir
from helpers.oracle import error, reference
from helpers.runs import assert_runs_match
from helpers.workloads import meta
from ktir.dialect.attention import Band
from ktir.passes.graph.band_blocks import tiles_of
from ktir.passes.graph.tile_attention import TileAttention

SMALL = ktir.Target(cores=4, lx_bytes=1 << 15)


def positions(q, k):
    """How far each key lies after each query."""
    return (
        torch.arange(k.shape[-2], device=q.device)
        - torch.arange(q.shape[-2], device=q.device)[:, None]
    )


def sdpa(mask=lambda *_: None, **options):
    return lambda q, k, v, *rest: F.scaled_dot_product_attention(
        q, k, v, mask(q, k, *rest), enable_gqa=True, **options
    )


def spelled(adjust):
    def attend(q, k, v, *rest):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = adjust(q @ k.mT * 0.2, q, k, *rest)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    return attend


def future(q, k):
    return torch.full((q.shape[-2], k.shape[-2]), -inf, dtype=q.dtype, device=q.device).triu(1)


def lowest_where(hidden, like):
    return torch.zeros_like(hidden, dtype=like.dtype).masked_fill(
        hidden, torch.finfo(torch.half).min
    )


BANDED = {
    "causal": sdpa(is_causal=True),
    "window": sdpa(lambda q, k, _: (positions(q, k) <= 0) & (positions(q, k) > -70)),
    "window on both sides": sdpa(lambda q, k, _: positions(q, k).abs() < 40),
    "rows that see nothing": sdpa(lambda q, k, _: positions(q, k) < -90),
    "causal and padded": sdpa(lambda q, k, real: (positions(q, k) <= 0) & real[:, None, None]),
    "additive": sdpa(lambda q, k, _: future(q, k)),
    "spelled additive": spelled(lambda s, q, k, _: s + lowest_where(positions(q, k) > 0, q)),
    "spelled and capped": spelled(
        lambda s, q, k, _: (s.tanh() * 5).masked_fill(torch.ones(s.shape[-2:]).tril() == 0, -inf)
    ),
}
OTHERS = {
    "full": sdpa(),
    "padded": sdpa(lambda q, k, real: real[:, None, None]),
    "biased": sdpa(
        lambda q, k, real: lowest_where(~real, q)[:, None, None] + positions(q, k).to(q.dtype) / 64
    ),
    "spelled": spelled(lambda s, *_: s),
    "spelled and padded": spelled(lambda s, q, k, real: s.where(real[:, None, None], -inf)),
}


def arguments(dtype, queries, keys, heads=(4, 2)):
    torch.manual_seed(0)
    shapes = [(2, heads[0], queries, 24), *[(2, heads[1], keys, 24)] * 2]
    real = torch.arange(keys) >= torch.tensor([[0], [150]])  # more than a block of left padding
    return (*(torch.randn(shape).to(dtype) for shape in shapes), real)


def assert_right(function, args, folder, tolerance=1e-2, target=SMALL, **options):
    program = ktir.compile(function, args, target=target, strict=True, **options)
    assert_runs_match(program, function, args, folder, tolerance)
    assert "ktir.attention" in program.ir("graph") and "ktir.time_loop" in program.ir("sticks")
    return program


@pytest.mark.slow
@pytest.mark.parametrize("name", BANDED | OTHERS)
def test_each_kind_of_mask(name, tmp_path):
    args = arguments(torch.half, *((260, 260) if name in BANDED else (70, 600)), heads=(2, 1))
    program = assert_right((BANDED | OTHERS)[name], args, tmp_path)
    whole = args[0][..., 0].numel() * args[1].shape[-2] * 48
    done = sum(op.macs for op in program.report().ops)
    assert done < 0.75 * whole if name in BANDED else done == whole


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["causal and padded", "biased"])
def test_other_dtypes(name, dtype, tmp_path):
    args = arguments(dtype, 330, 330 if name in BANDED else 600, heads=(1, 1))
    assert_right((BANDED | OTHERS)[name], args, tmp_path, tolerance=2e-2)


@pytest.mark.parametrize("length", [9, 260])
@pytest.mark.parametrize("is_additive", [False, True])
def test_a_mask_and_is_causal_both_apply(length, is_additive):
    *args, _ = arguments(torch.half, length, length, heads=(1, 1))
    bias = torch.randn(length, length).half() + 2000  # which would drown the scores in 16 bits
    args.append(bias if is_additive else bias > 2000)
    attend = sdpa(lambda q, k, mask: mask, is_causal=True)
    program = ktir.compile(attend, tuple(args), target=SMALL, strict=True)
    assert error(program(*args), reference(attend, *args)) <= 1e-2


def test_a_mask_that_gets_its_dim_for_heads_last():
    def mask(q, k, real):
        return ((positions(q, k) <= 0) & real[:, None, :]).view(2, 1, 9, 9)

    real = torch.arange(9) < torch.tensor([[2], [9]])
    args = *torch.randn(3, 2, 2, 9, 16).half(), real  # as many sequences as heads
    assert error(ktir.compile(sdpa(mask), args)(*args), reference(sdpa(mask), *args)) <= 1e-2


def test_a_lowest_fill_hides_nothing_from_a_row_that_is_all_padding():
    def masked(scores, q, k, real):
        scores = scores.where(real[:, None, None], -inf)
        return scores.masked_fill(positions(q, k) > 0, torch.finfo(torch.half).min)

    args, attend = arguments(torch.half, 260, 260, heads=(1, 1)), spelled(masked)
    program = ktir.compile(attend, args, target=SMALL, strict=True)
    assert error(program(*args), reference(attend, *args)) <= 1e-2


@pytest.mark.slow
def test_grouped_heads_under_the_baseline_planner(tmp_path):
    assert_right(
        BANDED["causal"], arguments(torch.half, 200, 200, (6, 2)), tmp_path, planner="baseline"
    )


@pytest.mark.parametrize("name", ["full", "padded", "spelled"])
def test_all_rows_at_once_with_queries_along_the_sticks(name, tmp_path):
    args, target = arguments(torch.half, 64, 700, (2, 2)), replace(SMALL, lx_bytes=98_304)
    program = assert_right(OTHERS[name], args, tmp_path, target=target)
    assert "swap" in ktir.compile(program.ir("graph"), passes=[TileAttention()]).ir("graph")


def test_ragged_keys_need_no_pass_over_the_scores(tmp_path):
    q, k, v, _ = arguments(torch.half, 520, 530, (2, 1))
    args = q[:1] / 4 + 1.5, k[:1] / 4 - 1.5, v[:1] + 1  # a key of zeros would take all the weight
    program = ktir.compile(sdpa(), args, strict=True)
    assert_runs_match(program, sdpa(), args, tmp_path, tolerance=1e-2)
    clears = [op for op in program.report().ops if op.opfunc == "where3"]
    assert all(op.sizes[-2:] != (520, 576) for op in clears)


def test_a_sum_over_a_thousand_blocks_keeps_its_small_terms():
    q, k = torch.zeros(1, 1, 8, 8).half(), torch.zeros(1, 1, 133_000, 8).half()
    v = torch.linspace(1, 2, len(k[0, 0]))[:, None].expand(k.shape).half()
    target = ktir.Target(cores=1, lx_bytes=1 << 15)
    program = ktir.compile(sdpa(), (q, k, v), target=target, numerics="dl16")
    torch.testing.assert_close(program(q, k, v), torch.full_like(q, 1.5), rtol=5e-3, atol=0)


@pytest.mark.parametrize("keys", [300, 37_000])
@pytest.mark.parametrize("numerics", ["ieee", "dl16"])
def test_weights_are_summed_by_a_product_and_in_two_levels(keys, numerics, tmp_path):
    """The short rows are taken whole. The long ones make groups of blocks, and some are left."""
    torch.manual_seed(0)
    args = tuple(torch.randn(1, *shape, 64).half() for shape in [(2, 64), (1, keys), (1, keys)])
    target, attend = ktir.Target(cores=1, lx_bytes=1 << 20), sdpa()
    program = ktir.compile(attend, args, target=target, numerics=numerics, strict=True)
    assert_runs_match(program, attend, args, tmp_path, 2e-2)
    assert "sum" not in {op.opfunc for op in program.report().ops}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "window", "spelled additive"])
def test_neither_scores_nor_mask_are_stored(name):
    args = meta(1, 4, 16384, 128), meta(1, 1, 16384, 128), meta(1, 1, 16384, 128), meta(1)
    report = ktir.compile(BANDED[name], args, strict=True).report().to_dict()
    assert report["ddr_bytes"] < 4 * report["min_ddr_bytes"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    *[st.integers(1, 500)] * 2,
    *[st.none() | st.integers(-300, 300)] * 2,
    st.sampled_from([64, 128]),
)
def test_blocks_cover_a_band_once(queries, keys, low, high, width):
    band = Band(
        *(far if own is None else own for own, far in zip((low, high), Band(), strict=True))
    )
    rows, columns = np.ogrid[:queries, :keys]
    seen = np.zeros((queries, keys), int)
    for tiles in tiles_of(band, queries, keys, 128, (width, 2 * width)):
        for trip in range(tiles.trips):
            for start, size, count, (least, most) in tiles.blocks:
                i, j = np.ogrid[: tiles.size, : size * count]
                at = tiles.start + trip * tiles.size + i, start + trip * tiles.shift + j
                seen[at] += (least <= j - i) & (j - i <= most)
    assert (seen == ((band.low <= columns - rows) & (columns - rows <= band.high))).all()


@pytest.mark.parametrize("length", [20, 260])
def test_attention_in_the_body_of_a_scan(length):
    def function(first, keys):
        def step(x, k):
            x = F.scaled_dot_product_attention(x, k, k, is_causal=True).contiguous()
            return x, x.clone()

        return scan(step, first, keys)[0]

    torch.manual_seed(0)
    args = torch.randn(2, length, 24).half(), torch.randn(3, 2, length, 24).half()
    program = ktir.compile(function, args, target=SMALL, strict=True)
    expected = args[0].float()
    for k in args[1].float():
        expected = F.scaled_dot_product_attention(expected, k, k, is_causal=True)
    assert error(program(*args), expected) <= 1e-2
