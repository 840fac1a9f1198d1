"""Every way of running a model follows PyTorch's precision for float32 matmuls, at each call."""

import pytest
import torch
from torch.export import Dim

import ktir
from helpers.precision import matmul_precision

FINE = 1 + 2.0**-14
"""DL16 rounds it to 1."""
X = torch.full((4, 8), FINE)


def picked(x):
    return x @ torch.eye(8)


def is_exact(result):
    assert result.flatten()[0].item() in (1, FINE)
    return result.flatten()[0].item() == FINE


@pytest.fixture(autouse=True)
def default_switches():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:
        switch.fp32_precision = "none"


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: ktir.compile(picked, (X,), cache_dir=folder),
        lambda _: ktir.compile(picked, dynamic_shapes={"x": {0: Dim("rows", max=64)}}),
        lambda _: torch.compile(picked, backend="ktir"),
    ],
    ids=["cached", "buckets", "torch.compile"],
)
def test_it_is_read_at_each_call(make, tmp_path):
    program = make(tmp_path)
    for name in "highest", "high", "highest", "medium":
        with matmul_precision(name):
            assert is_exact(program(X)) == (name == "highest")


def test_a_training_step_reads_it_too():
    model = torch.nn.Linear(8, 8, bias=False)
    torch.nn.init.eye_(model.weight)
    step = ktir.compile_training(model, torch.optim.SGD(model.parameters(), lr=0), torch.mean)
    for name in "high", "highest":
        with matmul_precision(name):
            assert is_exact(step(X)) == (name == "highest")


@pytest.mark.parametrize(
    ("switch", "name", "value", "rounds"),
    [
        (torch.backends.cuda.matmul, "fp32_precision", "tf32", True),
        (torch.backends.cuda.matmul, "allow_tf32", True, True),
        (torch.backends, "fp32_precision", "tf32", True),
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16", False),
    ],
    ids=["cuda", "allow_tf32", "all", "cpu alone"],
)
def test_other_switches_count_as_on_a_gpu(switch, name, value, rounds):
    torch.backends.cuda.matmul.fp32_precision = "none"
    setattr(switch, name, value)
    assert is_exact(ktir.compile(picked)(X)) != rounds
    if value == "tf32":
        setattr(switch, name, "ieee")
        assert is_exact(ktir.compile(picked)(X))


@pytest.mark.parametrize("name", ["highest", "high"])
def test_ir_and_saved_programs_keep_their_own(name, tmp_path):
    with matmul_precision(name):
        program = ktir.compile(lambda x, y: x @ y, (X, torch.eye(8)))
        program.save(tmp_path / "saved")
    with matmul_precision("high" if name == "highest" else "highest"):
        for again in ktir.compile(program.ir("torch")), ktir.load(tmp_path / "saved"):
            assert is_exact(again(X, torch.eye(8))) == (name == "highest")


def test_a_model_that_asks_for_less_gets_exact_products():
    assert is_exact(ktir.compile(matmul_precision("high")(picked))(X))


@matmul_precision("high")
def test_a_model_that_asks_for_more_is_refused():
    with pytest.raises(ktir.UnsupportedError, match=r"matmul_precision\('highest'\)"):
        ktir.compile(matmul_precision("highest")(picked))(X)


@matmul_precision("high")
def test_a_graph_of_dynamos_that_asks_for_more_is_refused():
    def careful(x):
        torch.set_float32_matmul_precision("highest")
        result = picked(x)
        torch.set_float32_matmul_precision("high")
        return result

    with pytest.raises(Exception, match="changes the precision"):
        torch.compile(careful, backend="ktir")(X)


def test_a_model_that_leaves_it_changed_is_refused():
    def careless(x):
        torch.set_float32_matmul_precision("medium")
        return picked(x)

    with pytest.raises(ktir.UnsupportedError, match="changes the precision"):
        ktir.compile(careless)(X)
    assert torch.get_float32_matmul_precision() == "highest"


def test_the_report_begins_with_what_to_set():
    program = ktir.compile(torch.mm, (torch.ones(256, 256),) * 2)
    assert 'set_float32_matmul_precision("high")' in str(program.report()).splitlines()[0]
    with matmul_precision("high"):
        program(torch.ones(256, 256), torch.ones(256, 256))
    report = program.report().to_dict()
    assert (report["advice"], report["float32_matmul_precision"]) == (None, "high")
