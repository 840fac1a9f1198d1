"""Integers are exact at any size, whether they are results or the device goes on to use them."""

import pytest
import torch
import torch.nn.functional as F

import ktir
import ktir.superdsc
from helpers.oracle import opfuncs

NOISE = torch.Generator().manual_seed(0)
X = torch.randn(3, 5, generator=NOISE).half()
IDS = torch.randint(-(2**62), 2**62, (3, 5), generator=NOISE) >> torch.arange(5) * 12
IDS[:, 1] = IDS[:, 0] + 1


def chosen(x, ids):
    return torch.where(x > -1, ids, -1)


def written(x, ids):
    ids = ids.clone()
    ids[:, 2] = x.argmax(1)
    return ids


CASES = {
    "where": chosen,
    "cat": lambda x, ids: torch.cat([ids, x.argmax(-1, keepdim=True)], 1),
    "write": written,
    "fill": lambda x, ids: x.argmin(0).masked_fill(x[0] > 0, 2**40 + 1),
    "views": lambda x, ids: F.pad(chosen(x, ids).t().flip(0)[1:], (1, 0), value=-(2**33) - 1),
    "like_a_float": lambda x, ids: chosen(x, ids)[:1].expand_as(x),
    "gather": lambda x, ids: chosen(x, ids).gather(1, ids % 5),
    "sums": lambda x, ids: (ids * (x > 0)).sum(1) - chosen(x, ids).cumsum(1)[:, 3] + 7,
    "product": lambda x, ids: chosen(x, ids) * -ids * 3,
    "large_product_of_small": lambda x, ids: (x.argmax(1) + 4099) ** 2 * 1001,
    "wraps": lambda x, ids: chosen(x, ids).int() * 77777,
    "choices": lambda x, ids: chosen(x, ids).abs().clamp(3, 2**50 + 1).minimum(ids.flip(1)),
    "extremes": lambda x, ids: chosen(x, ids).amax(1) + chosen(x, ids).min(),
    "positions": lambda x, ids: sum(chosen(x, ids)[:, :2].max(1)) + chosen(x, ids).argmin(),
    "pieces": lambda x, ids: torch.max(*chosen(x, ids)[:, :4].split(2, 1)),
    "tests": lambda x, ids: (chosen(x, ids) == ids + 1).long() + (chosen(x, ids) < ids + 1),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_what_follows_from_them(name):
    """The difference is a small number only if the device has every bit."""
    expected = CASES[name](X, IDS)

    def function(x, ids, near):
        integers = CASES[name](x, ids)
        return integers, (integers - near).half() * x[0, 0]

    args = X, IDS, expected - 2
    program = ktir.compile(function, args, strict=True, cores=1)
    torch.testing.assert_close(program(*args), function(*args), rtol=0, atol=0)


def test_ids_joined_with_the_devices_own():
    ids, logits = torch.tensor([[19_001, 2**24 + 1], [70_003, 2**31 + 5]]), torch.zeros(2, 3001)
    logits[0, 2999] = logits[1, 2051] = 9
    ours = ktir.compile(CASES["cat"], strict=True).check(logits.half(), ids)
    assert torch.equal(ours, CASES["cat"](logits, ids))


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
def test_narrow_integers_wrap():
    program = ktir.compile(lambda x: (x > 0).sum(-1).to(torch.uint8) + 200)
    assert program(torch.ones(3, 300).half()).tolist() == [(300 + 200) % 256] * 3


def test_the_host_finishes_results_after_the_last_launch(tmp_path):
    program = ktir.compile(lambda x, ids: (chosen(x, ids), x.exp()), (X, IDS), strict=True)
    report = program.report().to_dict()
    assert (report["host_ops"], report["prep_ops"], report["kernels"]) == (
        [],
        ["aten.where.ScalarOther"],
        1,
    )
    assert opfuncs(program) == {"greaterthan": 1, "exp": 1}
    program.export_superdsc(tmp_path)
    assert torch.equal(torch.as_tensor(ktir.superdsc.run(tmp_path, X, IDS)[0]), chosen(X, IDS))
    assert torch.equal(program.check(X, IDS)[0], chosen(X, IDS))


def test_small_integers_stay_on_the_device():
    def accuracy(x, labels):
        return (x.argmax(1) == labels).sum() + (x > 0).sum() * 3

    program = ktir.compile(accuracy, (X, IDS[:, 0]), strict=True)
    assert program.report().to_dict()["prep_ops"] == []
    assert program(X, X.argmax(1)) == accuracy(X, X.argmax(1))


def test_what_bytes_cannot_do_is_a_graph_break_only_if_the_device_needs_it():
    def position(x, ids):
        return chosen(x, ids).cummax(1)[1][:, 1]

    assert torch.equal(ktir.compile(position, strict=True)(X, IDS), position(X, IDS))
    with pytest.warns(ktir.HostOpWarning, match="runs on the host"):
        ours = ktir.compile(lambda x, ids: position(x, ids) * x[:, 0])(X, IDS)
    assert torch.equal(ours, position(X, IDS) * X[:, 0])


def test_state_holds_large_integers(tmp_path):
    def step(x, ids):
        return ids.copy_(chosen(x, ids) + 1) * 1

    ours, expected = IDS.clone(), IDS.clone()
    program = ktir.compile(step, (X, ours), strict=True)
    assert torch.equal(program(X, ours), step(X, expected))
    program.export_superdsc(tmp_path)
    ktir.superdsc.run(tmp_path, X, ours)
    assert torch.equal(ours, step(X, expected))
