"""Sizes that no card could hold are refused before they are planned or allocated."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers.workloads import meta
from ktir.passes.framework.registry import find_pass

X, MILLION = torch.ones(4, 64).half(), 10**6


def causal(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def masked(x):
    mask = torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool, device=x.device).tril()
    return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)


CASES = {
    "input": (torch.neg, meta(MILLION, MILLION)),
    "input over one region": (torch.neg, meta(9 * 2**20, 1024)),
    "input for the host": (lambda x: x.sort()[0][:5], meta(10**10)),
    "expanded input": (torch.neg, X[:1].expand(10**9, 64)),
    "empty input": (torch.neg, meta(0, 2**60)),
    "meta input to real weights": (nn.Linear(64, 8).half(), meta(MILLION**2, 64)),
    "weight": (nn.Linear(MILLION, MILLION, device="meta").half(), meta(1, MILLION)),
    "result": (lambda x: x.repeat(MILLION, 1000), X),
    "arange": (lambda x: x + torch.arange(10**11).sum(), X),
    "zeros": (lambda x: x + torch.zeros(MILLION, MILLION).cumsum(0).sum(), X),
    "expand": (lambda x: x[:1, :1].expand(MILLION, MILLION).cumsum(0).sum(), X),
    "attention": (causal, meta(1, 1, 10**7, 64)),
    "attention inside": (lambda x: causal(x[None, None].repeat(1, 1, 10**9, 1)).sum(), X),
    "mask": (masked, meta(1, 1, 10**8, 64)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_before_planning(name, monkeypatch):
    monkeypatch.setattr(find_pass("ktir-plan"), "run", lambda *_: pytest.fail("it was planned"))
    model, x = CASES[name]
    with pytest.raises(ktir.UnsupportedError, match="at most 17,179,869,184"):
        ktir.compile(model, (x,))


def test_an_intermediate_over_one_region_is_refused():
    with pytest.raises(ktir.UnsupportedError, match="a buffer has at most 17,179,869,184"):
        ktir.compile(lambda x: (x[:, None] * x).softmax(0).cumsum(1).sum(), (meta(100_003),))


def test_sizes_beyond_64_bits_are_refused():
    with pytest.raises(ktir.Error, match="Overflow"):
        ktir.compile(lambda x: x + torch.zeros(2**63).sum(), (X,))
    with pytest.raises(ktir.Error, match=r"less than 2\*\*63"):
        ktir.Target(ddr_bytes=2**70)


@pytest.mark.parametrize("most", [2**25, 10**12, 2**70])
def test_a_range_may_reach_further_than_any_card(most, tmp_path):
    model, x = nn.Linear(1024, 8).half(), torch.ones(3, 1024).half()
    program = ktir.compile(model, dynamic_shapes={"input": {0: torch.export.Dim("n", max=most)}})
    y = program(x)
    with pytest.raises(ktir.Error):
        program(x[:1].expand(min(most, 10**12), -1))
    program.save(tmp_path / "saved")
    assert torch.equal(ktir.load(tmp_path / "saved")(x), y)
