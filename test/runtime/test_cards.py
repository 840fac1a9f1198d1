import copy
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ktir
from helpers import models
from helpers.decoders import assert_generates_as_pytorch, decoder, prompts
from helpers.oracle import error, reference

PLAN = {"0": "colwise", "2": "rowwise"}
RANK = Path(__file__).parent / "Inputs/rank.py"
X = torch.randn(5, 64, generator=torch.manual_seed(0)).half()


def mlp(width=256):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64)).half()


def assert_every_route_matches(model, ids, cards, folder):
    model.config.use_cache = False
    expected = copy.deepcopy(model).float()(ids).logits
    program = ktir.compile(model, (ids,), cards=cards, strict=True)
    program.save(folder / "saved")
    program.export_superdsc(folder / "export")
    assert ktir.superdsc.verify(folder / "export")
    plain = program(ids).logits
    assert error(plain, expected) <= 2e-2
    assert torch.equal(program.check(ids).logits, plain)
    assert torch.equal(ktir.load(folder / "saved")(ids).logits, plain)
    (exported,) = ktir.superdsc.run(folder / "export", ids.numpy())
    assert error(torch.from_numpy(exported), expected) <= 2e-2
    model.config.use_cache = True
    generator = ktir.compile_generator(model, 64, cards=cards, strict=True)
    assert_generates_as_pytorch(generator, model, {"input_ids": ids}, count=3)
    return program.report().to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("cards", [2, 4, 8])
@pytest.mark.parametrize("name", ["granite", "qwen2", "mixtral"])
def test_decoders(name, cards, tmp_path):
    model = decoder(name, num_hidden_layers=1, intermediate_size=512)
    report = assert_every_route_matches(model, prompts(9)["input_ids"], cards, tmp_path)
    assert report["weight_bytes"] < 0.8 * 2 * sum(each.numel() for each in model.parameters())


@pytest.mark.models
def test_smollm2_on_three_cards(tmp_path):
    model, inputs = models.checkpoint("smollm2", tokens=12)
    assert_every_route_matches(model, inputs["input_ids"], 3, tmp_path)


def test_the_report_is_one_cards_with_collectives_apart():
    target = ktir.Target(link_latency_ns=3000, link_bytes_per_ns=2)
    program = ktir.compile(mlp(), (X,), cards=4, tp_plan=PLAN, target=target)
    report = program.report().to_dict()
    assert report["collective_us"] == pytest.approx(3 + 2 * 3 / 4 * X.nbytes / 2000)
    assert report["macs"] == 2 * 5 * 64 * 64 and "assumed" in str(program.report())
    for stage in "graph", "spmd", "loops":
        assert ktir.compile(program.ir(stage, pretty=True)).ir() == program.ir()


@pytest.mark.parametrize(
    "options",
    [
        {"cards": 2, "tp_plan": PLAN},
        {"quantize": "int8", "quantize_exclude": ["2"]},
        {"splits": {"0": {"n": 2}}},
    ],
    ids=lambda options: [*options][-1],
)
def test_ir_resumes_under_an_option_that_names_modules(options):
    program = ktir.compile(mlp(), (X,), **options)
    for stage in "torch", "graph", "sticks", "spmd", "scratchpad":
        assert ktir.compile(program.ir(stage)).ir() == program.ir()


def test_shards_are_quantised_and_follow_the_model():
    model = mlp(512)
    program = ktir.compile(model, (X,), cards=2, tp_plan=PLAN, quantize="int8")
    for _ in range(2):
        assert error(program(X), reference(model, X)) <= 3e-2
        model[2].weight.detach().neg_()
    assert "xi8" in program.ir("graph", pretty=False)


class Divided(nn.Module):
    """A column-wise layer, and whatever comes after it."""

    def __init__(self, width, rest):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rest = nn.Linear(64, width).half(), rest

    def forward(self, x):
        return self.rest(self.first(x))


def fused_attention(qkv):
    return F.scaled_dot_product_attention(*qkv.view(1, 5, 3, 2, 16).permute(2, 0, 3, 1, 4))


@pytest.mark.parametrize(
    ("width", "rest"),
    [
        (96, fused_attention),
        (96, lambda y: F.embedding(torch.arange(30), y.view(30, 16))),
        (96, lambda y: y[:, :1]),
        (101, torch.flatten),
        (101, lambda y: y.reciprocal() @ torch.eye(101, 3, dtype=y.dtype)),
    ],
    ids=["fused", "table", "column", "flattened", "summed"],
)
def test_what_follows_a_divided_layer_costs_one_collective(width, rest):
    model = Divided(width, rest)
    program = ktir.compile(model, (X,), cards=2, tp_plan={"first": "colwise"}, strict=True)
    assert error(program(X), reference(model, X)) <= 1e-2
    assert program.ir("graph").count("ktir.all_") == 1


def collectives(program):
    return [program.ir("graph").count(f"ktir.all_{kind}") for kind in ("reduce", "gather")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "shared", "cards", "attention"),
    [
        (6, 3, 2, "sdpa"),
        (9, 3, 4, "eager"),
        (6, 2, 4, "sdpa"),
        (2, 2, 4, "sdpa"),
        (3, 1, 5, "sdpa"),
    ],
)
def test_heads_that_the_cards_do_not_divide(heads, shared, cards, attention, tmp_path):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": shared, "head_dim": 16}
    model = decoder("llama", num_hidden_layers=1, hidden_size=16 * heads, **sizes)
    model.set_attn_implementation(attention)
    ids = prompts(9)["input_ids"]
    program = ktir.compile(model, (ids,), {"use_cache": False}, cards=cards, strict=True)
    expected = copy.deepcopy(model).float()(ids).logits
    assert error(program.check(ids, use_cache=False).logits, expected) <= 2e-2
    assert collectives(program) == [3, 1]  # The embedding and the head have one each.
    if cards == 2:
        assert_every_route_matches(model, ids, cards, tmp_path)


@pytest.mark.slow
def test_a_division_is_found_for_a_fused_projection(tmp_path):
    model = decoder("gpt2", num_hidden_layers=1, hidden_size=48, num_attention_heads=3)
    assert_every_route_matches(model, prompts(9)["input_ids"], 2, tmp_path)
    program = ktir.compile(model, kwargs=prompts(9) | {"use_cache": False}, cards=2)
    assert collectives(program) == [2, 0]


@pytest.mark.parametrize("cards", [2, 3])
def test_a_division_is_found_after_a_layer_that_pairs_with_none(cards):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 200, batch_first=True)
    model = nn.Sequential(nn.Linear(64, 64), layer, nn.Linear(64, 3)).half().eval()
    x = torch.stack([X, -X])
    program = ktir.compile(model, (x,), cards=cards, strict=True)
    assert error(program.check(x), reference(model, x)) <= 1e-2
    assert collectives(program) == [2, 0]


def test_refusals():
    with pytest.raises(ktir.Error, match="'3', which matches no module"):
        ktir.compile(mlp(), (X,), cards=2, tp_plan={"3": "colwise"})
    with pytest.raises(ktir.Error, match="from 1 to 8"):
        ktir.compile(mlp(), (X,), cards=9, tp_plan=PLAN)


def test_a_model_that_is_too_large_says_how_many_cards_hold_it():
    model, inputs = models.granite_8b(tokens=1, layers=2)
    with pytest.raises(ktir.Error, match="; it needs at least 3 cards"):
        ktir.compile(
            model, kwargs=inputs | {"use_cache": False}, target=ktir.Target(ddr_bytes=600 << 20)
        )


@pytest.fixture
def ranks(tmp_path):
    """Each rank's copy of the saved program lacks the other's shards."""
    program = ktir.compile(mlp(), (X,), cards=2, tp_plan=PLAN)
    torch.save((X, mlp()), tmp_path / "case.pt")
    program.save(tmp_path / "saved")
    for rank in range(2):
        others = shutil.ignore_patterns(f"shards-{1 - rank}*")
        shutil.copytree(tmp_path / "saved", tmp_path / f"saved{rank}", ignore=others)
    with socket.create_server(("127.0.0.1", 0)) as free:
        return program(X), str(free.getsockname()[1])


@pytest.mark.slow
def test_torchrun_gives_the_results_of_one_process(ranks, tmp_path):
    expected, port = ranks
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, RANK, tmp_path]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    for rank in range(2):
        results = torch.load(tmp_path / f"rank{rank}.pt")
        assert torch.equal(results["loaded"], expected) and torch.equal(
            results["compiled"], expected
        )
        assert error(results["dtensor"], expected) <= 5e-3


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_other(ranks, tmp_path):
    """They are started by hand, since torchrun would end the other itself."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ranks[1], "GLOO_SOCKET_IFNAME": "lo"}
    first, second = (
        subprocess.Popen(
            [sys.executable, RANK, tmp_path, "dying"],
            env=os.environ | place | {"RANK": str(rank), "WORLD_SIZE": "2"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    )
    assert "rank 0 has lost another rank" in first.communicate(timeout=300)[1]
    second.communicate()
    assert (first.returncode, second.returncode) == (1, 9)
