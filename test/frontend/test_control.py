"""`cond`, `while_loop` and custom ops that write are graph breaks, by either way of compiling."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan

import ktir
from helpers.oracle import error, reference

pytestmark = pytest.mark.filterwarnings("ignore:.*on the host")


@torch.library.custom_op("control_test::spread_", mutates_args={"parts", "spare"})
def spread_(x: torch.Tensor, parts: list[torch.Tensor], spare: torch.Tensor | None) -> torch.Tensor:
    for n, part in enumerate(parts):
        part.add_(x, alpha=n + 1)
    return x * 3


spread_.register_fake(lambda x, parts, spare: torch.empty_like(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        def low(x):
            return torch.cond(x.amin() < -9, torch.neg, lambda x: x * 2, (x,))

        return torch.cond(x.mean() > 0, lambda x: self.linear(x), low, (x.contiguous() + 1,)) - 1


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((8,), 0.5))

    def forward(self, x):
        start = torch.zeros((), dtype=torch.int64), x * 4
        return torch.while_loop(
            lambda n, x: x.abs().amax() > 1, lambda n, x: (n + 1, x * self.scale), start
        )


class Writing(nn.Module):
    def forward(self, x):
        y = (x + x).T
        return spread_(x[0, :4], [y[1], y[6]], None), y - 1


class Scanning(Branching):
    def forward(self, x):
        return scan(lambda h, row: (self.linear(h).tanh() + row, h * 2), x[0].clone(), x)


MODELS = [Branching, Halving, Writing]


def samples():
    torch.manual_seed(0)
    return [(torch.randn(4, 8) + shift).half() for shift in (3, -3, -20)]


@pytest.mark.parametrize("kind", MODELS)
def test_it_is_right_after_save_and_load(kind, tmp_path):
    xs, model = samples(), kind().half()
    program = ktir.compile(model, (xs[0],))
    program.save(tmp_path / "saved")
    loaded = ktir.load(tmp_path / "saved")
    for x in xs:
        assert error(program.check(x), reference(model, x)) <= 5e-3
        assert error(loaded(x), program(x)) == 0


@pytest.mark.parametrize("kind", [*MODELS, Scanning])
@pytest.mark.parametrize("trains", [False, True])
def test_through_torch_compile(kind, trains):
    xs, model = samples(), kind().half()
    compiled = torch.compile(model, backend="ktir")
    with torch.set_grad_enabled(trains):
        for x in (*xs, xs[0].repeat(2, 1)[:4], xs[1].T.contiguous().T):
            assert error(compiled(x), reference(model, x)) <= 5e-3


@pytest.mark.parametrize("kind", [Branching, Halving, Scanning])
def test_gradients(kind):
    x, model = samples()[0], kind().half()
    ours, expected = (
        torch.autograd.grad(run(x)[-1].sum(), list(model.parameters()))
        for run in (torch.compile(model, backend="ktir"), model)
    )
    assert error(ours, expected) <= 1e-2


@pytest.mark.parametrize("kind", MODELS)
def test_strict_names_the_line(kind):
    pattern = r"(cond|while_loop|control_test.spread_) at \S*test_control.py:\d+"
    with pytest.raises(ktir.UnsupportedError, match=pattern):
        ktir.compile(kind().half(), (samples()[0],), strict=True)


def test_a_constant_inside_a_branch():
    def scaled(x):
        return torch.cond(x.sum() < 0, torch.neg, lambda x: x * torch.tensor([2] * 8), (x,))

    x = samples()[0]
    assert torch.equal(ktir.compile(scaled)(x), x * 2)
    with pytest.raises(Exception, match="make it outside, and pass it in"):
        torch.compile(scaled, backend="ktir")(x)


def test_a_custom_op_writes_an_input():
    x, y = samples()[:2]
    expected = y + x
    ktir.compile(lambda x, y: spread_(x, [y], None), (x, y))(x, y)
    assert torch.equal(y, expected)


def test_a_custom_op_may_not_write_what_it_reads():
    def overlapping(x):
        y = x + 1
        return spread_(y[:2], [y[1:3]], None)

    with pytest.raises(
        ktir.UnsupportedError, match=r"spread_ at \S*test_control.py:\d+: it writes"
    ):
        ktir.compile(overlapping, (samples()[0],))


def test_an_error_inside_a_body_names_its_line():
    def look_up(x, i):
        return torch.cond(x.sum() > 0, lambda x, i: x[i], lambda x, i: -x[i], (x, i))

    with pytest.raises(ktir.Error, match=r"aten.index.Tensor at \S*test_control.py:\d+ failed"):
        ktir.compile(look_up)(samples()[0], torch.tensor([7]))
