"""Gathers and scatters at positions that the device finds."""

import pytest
import torch
import torch.nn.functional as F

import ktir
import ktir.superdsc
from helpers.oracle import assert_matches, assert_runs_everywhere

NOISE = torch.Generator().manual_seed(0)
SCORES = torch.stack([torch.randperm(100, generator=NOISE) for _ in range(5)]).half() / 16
TABLE = torch.randn(100, 70, generator=NOISE).half()


def written(scores, table):
    table = table.clone()
    table[scores[0].topk(5).indices] = scores[:, :70]
    return table


def long_lists(scores, table):
    ids = (scores[:2, :, None] < scores[:2, None]).sum(-1)
    return scores[:2].scatter(1, ids, scores[2:4]), scores[2:4].gather(1, ids)


CASES = {
    "embedding": lambda s, t: F.embedding(s.topk(3).indices, t),
    "one_row": lambda s, t: t[s[0].argmax()[None]],
    "columns": lambda s, t: t.index_select(1, s[:, :70].argmin(1)),
    "from_the_end": lambda s, t: t[s.argmax(1) - 100],
    "arithmetic": lambda s, t: t[s[:, :40].argmax(1) * 2 + torch.arange(5)],
    "beams": lambda s, t: s[s.flatten().topk(3).indices // 100, s.flatten().topk(3).indices % 100],
    "towards_zero": lambda s, t: t[torch.div(s.argmax(1) - 50, 7, rounding_mode="trunc")],
    "take": lambda s, t: t.take(s.argmax(1) * 70),
    "gather": lambda s, t: s.flip(0).gather(1, s.topk(2).indices),
    "scatter": lambda s, t: s.scatter(1, s.topk(3).indices // 30, -s[:, :3]),
    "scatter_a_number": lambda s, t: s.scatter(1, s[:3].topk(2).indices, -1.0),
    "write": written,
    "long_lists": long_lists,
}


@pytest.mark.parametrize("name", CASES)
def test_in_range_by_proof(name, tmp_path):
    program = assert_runs_everywhere(CASES[name], SCORES, TABLE, folder=tmp_path, cores=4)
    assert "aten.gather" not in program.report().to_dict()["prep_ops"] or name == "long_lists"


def test_only_what_needs_a_later_back_end_says_so():
    def unconfirmed(name):
        return ktir.compile(CASES[name], (SCORES, TABLE)).report().to_dict()["unconfirmed"]

    assert "device-indices" in unconfirmed("embedding")
    assert unconfirmed("gather") == []


@pytest.mark.parametrize(
    "function",
    [
        lambda s, t, n: t[s.argmax(1) + n],
        lambda s, t, n: F.embedding(s.argmax(1) + n, t),
        lambda s, t, n: s.gather(1, s.argmax(1, keepdim=True) + n),
        lambda s, t, n: t.index_add(0, s.argmax(1) + n, t[:5]),
    ],
)
def test_out_of_range_is_an_error(function, tmp_path):
    program = assert_matches(function, SCORES, TABLE, torch.tensor(0), cores=1)
    program.export_superdsc(tmp_path)
    for offset in map(torch.tensor, (100, -300, 2**32)):
        with pytest.raises(ktir.Error, match="out of bounds"):
            program(SCORES, TABLE, offset)
    with pytest.raises(ktir.Error, match="out of bounds"):
        ktir.superdsc.run(tmp_path, SCORES, TABLE, offset)


def test_a_failed_call_changes_no_state():
    class Tally(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = torch.nn.Buffer(torch.zeros(4, 70).half())

        def forward(self, scores):
            self.seen.index_add_(0, scores.argmax()[None], scores[None])
            return self.seen * 1

    model, (good, bad) = Tally(), torch.eye(70).half()[[2, 9]]
    program = ktir.compile(model, (good,), strict=True)
    program(good)
    with pytest.raises(ktir.Error, match="index 9 is out of bounds"):
        program(bad)
    assert program(good).nonzero().tolist() == [[2, 2]] and model.seen.sum() == 2


def test_a_large_gather_is_shared_among_cores(tmp_path):
    table = torch.randn(100, 8192, generator=NOISE).half()
    program = assert_runs_everywhere(
        lambda s, t: t[s.topk(4).indices], SCORES, table, folder=tmp_path
    )
    assert "split-gather" in program.report().to_dict()["unconfirmed"]
    assert " spread" in program.ir("graph", pretty=True)
    given = ktir.compile(lambda ids, t: t[ids], (torch.arange(20), table))
    assert given.report().to_dict()["unconfirmed"] == []


def test_nan_is_the_last_of_the_smallest():
    x = torch.tensor([[3, torch.nan, torch.inf, 1, -torch.inf], [4, 3, 2, 1, 0]]).half()
    program = ktir.compile(lambda x: x.topk(5, largest=False), (x,), strict=True)
    torch.testing.assert_close(tuple(program(x)), tuple(x.sort()), equal_nan=True)
