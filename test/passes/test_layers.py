"""Equal layers are one function, which changes neither the results nor what ktir says of them."""

import copy
import inspect
import re
from collections import Counter

import pytest
import torch
from torch import nn

import ktir
from helpers.decoders import decoder, prompts
from helpers.oracle import assert_runs_everywhere, error, reference

X = torch.randn(8, 64, generator=torch.manual_seed(0)).half()
TOLERANCE = 5e-3


class Block(nn.Module):
    """It has enough ops to be worth a function. `ending` is given the block, `x` and the result."""

    def __init__(self, ending=None, width=128):
        super().__init__()
        self.up, self.down = nn.Linear(64, width), nn.Linear(width, 64)
        self.ending, self.scale, self.is_gated = ending, 0.5, False
        self.register_buffer("state", torch.randn(8, 64))
        self.register_buffer("rows", torch.randperm(8))
        self.register_buffer("count", torch.tensor([0]))

    def forward(self, x):
        h = self.up(x)
        for _ in range(5):
            h = (h * 0.75 + 0.125).tanh()
        h = self.down(h.sigmoid() if self.is_gated else h.relu()) + x * self.scale
        return self.ending(self, x, h) if self.ending else h


def stack(count, ending=None):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(ending) for _ in range(count))).half().requires_grad_(False)


def calls(program, stage="spmd"):
    """How often each function is called, in the order of their first calls."""
    return list(Counter(re.findall(r"call @(layer\w+)", program.ir(stage))).values())


def test_depth_adds_no_device_ops():
    shallow, deep = (ktir.compile(stack(count), X) for count in (4, 40))
    for stage in ("graph", "sticks", "spmd", "scratchpad", "loops"):
        assert (calls(shallow, stage), calls(deep, stage)) == ([4], [40])
        op = "ktir.launch" if stage == "loops" else "ktir.compute"
        assert shallow.ir(stage).count(op) == deep.ir(stage).count(op) > 0
    assert deep.report().macs == 10 * shallow.report().macs == 40 * 2 * 8 * 64 * 128
    assert error(deep(X), reference(stack(40), X)) <= TOLERANCE


@pytest.mark.slow
def test_depth_adds_no_device_ops_to_a_decoder():
    counts, ids = [], prompts(9)["input_ids"]
    for layers in (4, 40):
        model = decoder("granite", num_hidden_layers=layers)
        model.config.use_cache = False
        program = ktir.compile(model, ids)
        assert sum(calls(program)) == layers
        counts.append(program.ir("scratchpad").count("ktir.compute"))
    assert counts[0] == counts[1] > 0


DIFFERENCES = {
    "constant": lambda model: setattr(model[2], "scale", 0.25),
    "hook": lambda model: model[2].register_forward_hook(lambda _, __, y: -y),
    "inner hook": lambda model: model[2].up.register_forward_pre_hook(lambda _, args: -args[0]),
    "weight's shape": lambda model: model.__setitem__(2, Block(width=192).half()),
    "missing bias": lambda model: setattr(model[2].down, "bias", None),
    "branch": lambda model: setattr(model[2], "is_gated", True),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_layer_that_differs_is_compiled_apart(difference, tmp_path):
    model = stack(4)
    DIFFERENCES[difference](model)
    assert error(reference(stack(4), X), reference(model, X)) > 4 * TOLERANCE
    assert calls(assert_runs_everywhere(model, X, folder=tmp_path)) == [3]


def test_alternating_layers_are_two_functions():
    model = stack(4)
    model[1].scale = model[3].scale = 0.25
    program = ktir.compile(model, X)
    assert calls(program) == [2, 2]
    assert error(program(X), reference(model, X)) <= TOLERANCE


def test_a_later_change_reaches_its_own_layer():
    model = stack(3)
    program = ktir.compile(model, X)
    for change in (lambda model: model[1].down.weight.neg_(), DIFFERENCES["hook"]):
        program(X)
        change(model)
        assert error(program(X), reference(model, X)) <= TOLERANCE


def test_one_layer_called_repeatedly_holds_its_weights_once(tmp_path):
    (block,) = stack(1)
    program = assert_runs_everywhere(nn.Sequential(block, block, block), X, folder=tmp_path)
    assert calls(program) == [3]
    once = ktir.compile(block, X).report().to_dict()
    assert program.report().to_dict()["weight_bytes"] == once["weight_bytes"]


def test_a_layer_leaves_its_operand_to_later_readers(tmp_path):
    model = stack(3, lambda block, x, h: x.index_copy(0, block.rows[:3], h[:3]))

    class Every(nn.Sequential):
        def forward(self, x):
            return [x := block(x) for block in self]

    assert calls(assert_runs_everywhere(Every(*model), X, folder=tmp_path)) == [3]


def _append(block, x, h):
    block.state.index_copy_(0, block.count, h[:1])
    block.count += 1
    return h + block.state


def _assign(block, x, h):
    block.state = block.state * 0.5 + h
    return h


WRITES = {
    "whole": lambda block, x, h: h + block.state.add_(h),
    "slice": lambda block, x, h: h + block.state[1:3].copy_(h[:2]).sum(0) * block.state,
    "append": _append,
    "assign": _assign,
}


@pytest.mark.parametrize("write", WRITES)
def test_each_layer_writes_its_own_state(write, tmp_path):
    model = stack(3, WRITES[write])
    eager, program = copy.deepcopy(model).float(), ktir.compile(model, X, strict=True)
    assert calls(program) == [3]
    program.save(tmp_path / "saved")
    loaded = ktir.load(tmp_path / "saved")
    for run in (program, program.check, program):
        result = run(X)
        assert error(result, eager(X.float())) <= TOLERANCE
        assert error([*model.buffers()], [*eager.buffers()]) <= TOLERANCE
        assert torch.equal(loaded(X), result)


def test_state_that_the_calls_share_is_written_in_order():
    (block,) = stack(1, WRITES["whole"])
    model = nn.Sequential(block, block, block)
    eager, program = copy.deepcopy(model).float(), ktir.compile(model, X)
    for _ in range(2):
        assert error([program(X), block.state], [eager(X.float()), eager[0].state]) <= TOLERANCE


def test_layers_on_two_cards(tmp_path):
    plan = {"*.up": "colwise", "*.down": "rowwise"}
    model = stack(3)
    program = assert_runs_everywhere(model, X, folder=tmp_path / "export", cards=2, tp_plan=plan)
    assert calls(program) == [3]
    assert program.report().macs == 3 * 2 * 8 * 64 * 64
    program.save(tmp_path / "saved")
    assert torch.equal(ktir.load(tmp_path / "saved")(X), program(X))


def test_an_option_picks_out_one_layer():
    program = ktir.compile(stack(4), X, quantize="int8", quantize_exclude=["2.down"])
    assert calls(program) == [3]
    assert [op.module for op in program.report().ops if op.opfunc == "batchmatmul"] == ["2.down"]


def test_each_stage_resumes_with_its_layers():
    program = ktir.compile(stack(3, WRITES["whole"]), X)
    for stage in program.report().stages:
        assert ktir.compile(program.ir(stage, locations=True)).ir() == program.ir()


def line_of(function, text):
    """The place of the first line of a function that has this text."""
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def test_the_report_names_each_layers_own_module_and_line(tmp_path):
    program = ktir.compile(stack(3), X)
    assert calls(program) == [3]
    program.save(tmp_path / "saved")
    lines = {name: line_of(Block.forward, f"self.{name}(") for name in ("up", "down")}
    expected = [f"{line} ({n}.{name})" for n in range(3) for name, line in lines.items()]
    for each in (program, ktir.load(tmp_path / "saved")):
        ops = each.report().ops
        assert [op.source for op in ops if op.opfunc == "batchmatmul"] == expected
        assert Counter(op.module for op in ops if op.opfunc == "tanh") == dict.fromkeys("012", 5)


def test_a_refusal_names_each_layers_own_module_and_line():
    def gamma(block, x, h):
        return h.lgamma()

    with pytest.raises(ktir.UnsupportedError) as refusal:
        ktir.compile(stack(3, gamma), X, strict=True)
    for n in range(3):
        assert f"aten.lgamma at {line_of(gamma, 'h.lgamma')} ({n})" in str(refusal.value)


def test_a_bad_index_names_its_own_layer():
    model = stack(3, lambda block, x, h: h[block.rows])
    model[2].rows[0] = 99
    program = ktir.compile(model, X)
    assert calls(program) == [3]
    with pytest.raises(ktir.Error, match=r"\(2\): index 99 is out of range") as caught:
        program(X)
    line = test_a_bad_index_names_its_own_layer.__code__.co_firstlineno + 1
    assert f"test_layers.py:{line} " in str(caught.value)


def test_training_moves_each_layers_own_weights():
    model = stack(3).float().requires_grad_()
    eager, x = copy.deepcopy(model), X.float()
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.5) for each in (model, eager))
    step = ktir.compile_training(model, ours, lambda y: y.square().mean())
    for _ in range(2):
        theirs.zero_grad()
        (loss := eager(x).square().mean()).backward()
        theirs.step()
        assert error(step(x), loss) <= 1e-5
    assert error([*model.parameters()], [*eager.parameters()]) <= 1e-5


def test_nested_compile_regions_become_calls():
    """The region is a plain function, so no module says where it begins."""

    @torch.compiler.nested_compile_region
    def region(x, weight):
        x = x @ weight
        for _ in range(5):
            x = (x * 0.75 + 0.125).tanh()
        return x

    def model(x, *weights):
        for weight in weights:
            x = region(x, weight)
        return x

    torch.manual_seed(0)
    args = X, *(torch.randn(64, 64).half() / 8 for _ in range(3))
    with ktir.profile() as profile:
        result = torch.compile(model, backend="ktir", fullgraph=True)(*args)
    assert error(result, reference(model, *args)) <= TOLERANCE
    assert list(map(calls, profile.programs)) == [[3]]


def test_the_text_of_the_torch_stage_gives_the_same_layers():
    program = ktir.compile(stack(3), X)
    assert calls(ktir.compile(program.ir("torch"))) == calls(program) == [3]
