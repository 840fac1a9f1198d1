"""A write reaches whatever it would reach in PyTorch, or is refused."""

import pytest
import torch

import ktir
from helpers.oracle import error
from helpers.stateful import ROUTES, Holding, X, assert_same_calls

LAYOUTS = [
    lambda: X.clone(),
    lambda: X.t().clone(memory_format=torch.contiguous_format).t(),
    lambda: X.repeat(1, 2)[:, :6],
]


def _of_an_intermediate(x):
    y = x * 1
    y.contiguous().mul_(2)
    return y


def _source_written_later(x):
    flat = x.flatten()
    x.add_(1)
    return flat * 1


VIEW_OR_COPY = {
    "contiguous": lambda x: x.contiguous().mul_(2) + 1,
    "transposed": lambda x: x.t().contiguous().mul_(2) + 1,
    "reshape": lambda x: x.reshape(-1)[2:].zero_() + 1,
    "asked": lambda x: (x if x.is_contiguous() else x.clone()).mul_(2) + 1,
    "intermediate": _of_an_intermediate,
    "source": _source_written_later,
}


@pytest.mark.parametrize("name", VIEW_OR_COPY)
def test_strides_decide_between_a_view_and_a_copy(name):
    function = VIEW_OR_COPY[name]
    program = ktir.compile(function, (LAYOUTS[1](),))
    for layout in LAYOUTS:
        ours, theirs = layout(), layout()
        assert error((program(ours), ours), (function(theirs), theirs)) == 0


def test_a_loaded_program_checks_strides_only_if_they_matter(tmp_path):
    ktir.compile(VIEW_OR_COPY["contiguous"], (X,)).save(tmp_path)
    with pytest.raises(ktir.Error, match=r"strides of x, which were \[6, 1\]"):
        ktir.load(tmp_path)(LAYOUTS[1]())
    ktir.compile(lambda x: (x.contiguous() * 2).relu_(), (X,)).save(tmp_path)
    assert torch.equal(ktir.load(tmp_path)(LAYOUTS[1]()), (X * 2).relu())


WRITES = {
    "row": lambda y: y[1].add_(y[2]),
    "idle dropout": lambda y: torch.dropout(y, 0.5, False).neg_(),
    "idle cast": lambda y: y.type_as(y).neg_(),
    "diagonal": lambda y: y.diagonal().add_(1),
    "narrow": lambda y: y.narrow(1, 1, 2).neg_(),
    "unbind": lambda y: y.unbind(1)[2].neg_(),
    "idle expand": lambda y: y.expand(1, 4, 6).mul_(2),
    "other dtype": lambda y: y.view(torch.int16).bitwise_and_(0x7FFF),
    "wider operand": lambda y: y.add_(torch.full((6,), 2.0)),
    "out": lambda y: torch.neg(y[0], out=y[1]),
    "data": lambda y: y.data.mul_(2),
    "detach": lambda y: y.detach()[1].mul_(2),
    "foreach": lambda y: torch._foreach_mul_([y[0], y[2]], 2),
}


@pytest.mark.filterwarnings("ignore::ktir.HostOpWarning")
@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "input") for name in WRITES), *((name, "h") for name in ("row", "data", "detach"))],
)
def test_a_write_through_a_view(name, target):
    def step(self, x):
        y = x if target == "input" else self.h
        WRITES[name](y)
        return y + x

    ours, theirs = (Holding(step, h=LAYOUTS[1]()) for _ in range(2))
    assert_same_calls(ktir.compile(ours, (X,)), theirs, calls=2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda y: y.unfold(0, 2, 4).mul_(2), "through unfold"),
        (lambda y: y.unfold(0, 2, 1)[1].zero_(), "through unfold"),
        (lambda y: y.expand(3, 4, 6)[1].add_(1), "through an expanded"),
        (lambda y: torch.broadcast_tensors(y[0], y)[0].fill_(1), "through an expanded"),
        (lambda y: y.as_strided((2, 2), (1, 1)).zero_(), "memory"),
        (lambda y: torch.atleast_2d(y[0], y[1])[1].neg_(), "atleast_2d also gives views"),
        (lambda y: torch.einsum("ij->ji", y)[1].neg_(), "einsum also gives views"),
        (lambda y: y.t_(), "changes the shape"),
    ],
)
def test_a_write_that_values_cannot_express_is_refused(write, message):
    with pytest.raises(ktir.UnsupportedError, match=message):
        ktir.compile(lambda y: (write(y), y + 1)[1], (X,))


def _two_buffers(self, x):
    self.keys.add_(x)
    return self.both.sum(0)


def test_buffers_that_view_each_other():
    both = torch.zeros(2, 4, 6).half()
    with pytest.raises(ktir.Error, match="writes to keys, which shares memory with both"):
        ktir.compile(Holding(_two_buffers, {"both": both, "keys": both[0]}), (X,))
    model = Holding(_two_buffers, {"both": both[:1], "keys": both[1]})
    program = ktir.compile(model, (X,))
    program(X)
    assert torch.equal(both[1], X)
    model.keys = both[0]
    with pytest.raises(ktir.Error, match="writes to keys, which shares memory with both"):
        program(X)


def test_one_buffer_under_two_names():
    ours, theirs = (Holding(_two_buffers, dict.fromkeys(("both", "keys"), X * 1)) for _ in range(2))
    assert_same_calls(ktir.compile(ours, (X,)), theirs)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("written", ["h", "arg0"])
def test_a_buffer_passed_as_an_input(route, written):
    def step(self, x):
        (self.h if written == "h" else x).add_(1)
        return self.h + x

    program = ROUTES[route](model := Holding(step, {"h": X.clone()}), X)
    with pytest.raises(ktir.Error, match=f"writes to {written}, which shares memory with"):
        program(model.h)
    assert torch.equal(model.h, X)


def test_inputs_that_overlap_each_other_or_themselves():
    base = X.repeat(2, 1)
    program = ktir.compile(lambda a, b: a.add_(100) + b, (X, X))
    for run in (program, ktir.compile(program.ir("loops"))):
        with pytest.raises(ktir.Error, match="writes to a, which shares memory with b"):
            run(base[:4], base[1:5])
        with pytest.raises(ktir.Error, match="writes to a, which is not writable"):
            run(base.as_strided((4, 6), (2, 1)), X)
    assert torch.equal(program(base[::2], base[1::2]), X[::2].repeat(2, 1) + 100 + base[1::2])


def test_an_argument_written_in_place_is_returned_itself(tmp_path):
    (program := ktir.compile(lambda x: x.add_(1), (X,))).save(tmp_path)
    x = X.clone()
    assert ktir.load(tmp_path)(program(x)) is x and torch.equal(x, X + 2)


def test_torch_compile_refuses_a_write_through_unfold():
    torch.compiler.reset()
    with pytest.raises(ktir.UnsupportedError, match="through unfold"):
        torch.compile(lambda x: x.unfold(0, 1, 2).mul_(2) + 1, backend="ktir")(X.clone())


def test_torch_compile_sees_a_write_through_another_input():
    def step(a, b):
        return a.add_(100) + b

    torch.compiler.reset()
    ours, theirs = X.clone(), X.clone()
    assert error(torch.compile(step, backend="ktir")(ours, ours), step(theirs, theirs)) == 0
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_through_idle_calls_on_a_tensor_that_is_closed_over(layout):
    def step(held, x):
        held.to(held.dtype)[1].zero_()
        held.contiguous()[2].neg_()
        held.reshape(-1)[0].add_(1)
        return held + x

    ours, theirs = layout(), layout()
    assert error((ktir.compile(lambda x: step(ours, x))(X), ours), (step(theirs, X), theirs)) == 0
