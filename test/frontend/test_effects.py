"""A call does to Python objects what the model would do, and compiling does nothing to them."""

import copy
import functools
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan

import ktir
from helpers.oracle import error
from helpers.stateful import ROUTES, Holding, X, assert_same_calls

total = None


@dataclass
class State:
    h: torch.Tensor
    steps: int = 0


@dataclass(slots=True)
class Slotted:
    h: torch.Tensor


class Bare:
    __slots__ = ("h",)

    def __init__(self, h):
        self.h = h


def in_dictionary(x, state):
    state["h"] = state["h"] + x
    return state["h"] * 2


def in_nested_list(x, state):
    state["layers"][0][1] = state["layers"][0].pop(0) + x
    state["layers"][0].insert(0, x)
    return x + 1


def in_attribute(x, state):
    state.h = state.h + x
    return state.h * 2


def counted(x, state):
    state.steps += 1
    state.last = x * state.steps
    return state.last + 1


def appended(x, state):
    state.append(x * 2)
    return sum(state)


def swapped(x, state):
    state["a"], state["b"] = state["b"], state.pop("a")
    return state["a"].add_(x) * 1


ARGUMENTS = {
    "dictionary": (in_dictionary, lambda: {"h": X.clone()}, lambda state: state),
    "nested": (in_nested_list, lambda: {"layers": ([X * 2, X * 3, X * 4],)}, lambda state: state),
    "dataclass": (counted, lambda: State(X.clone()), vars),
    "slots": (in_attribute, lambda: Slotted(X.clone()), lambda state: state.h),
    "bare slots": (in_attribute, lambda: Bare(X.clone()), lambda state: state.h),
    "empty list": (appended, list, list),
    "defaultdict": (lambda x, state: appended(x, state["all"]), lambda: defaultdict(list), dict),
    "deque": (appended, lambda: deque(maxlen=2), list),
    "swap": (swapped, lambda: {"a": X * 2, "b": X * 3}, lambda state: [state["a"], state["b"]]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_writes_to_an_argument(name):
    step, make, content = ARGUMENTS[name]
    program, ours, theirs = ktir.compile(step), make(), make()
    assert_same_calls(lambda x: program(x, ours), lambda x: step(x, theirs))
    assert error(content(ours), content(theirs)) == 0


def test_a_loaded_program_writes_to_its_arguments(tmp_path):
    ktir.compile(in_dictionary, (X, {"h": X})).save(tmp_path)
    program, ours, theirs = ktir.load(tmp_path), {"h": X}, {"h": X}
    assert_same_calls(lambda x: program(x, ours), lambda x: in_dictionary(x, theirs))
    arrays = {"h": X.numpy()}
    program(X.numpy(), arrays)
    assert isinstance(arrays["h"], np.ndarray) and (arrays["h"] == 2 * X.numpy()).all()


def test_a_container_that_is_written_is_passed_once():
    state = {"h": X}
    with pytest.raises(ktir.Error, match=r"writes to a\.h, which it reaches in two ways"):
        ktir.compile(lambda a, b: in_dictionary(X, a) + b["h"])(state, state)
    assert state["h"] is X


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_hugging_face_cache(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=20, initializer_range=0.2, num_hidden_layers=1, **sizes)
    model, ids = hf.LlamaModel(config).half().eval(), torch.randint(20, (1, 5))
    program = ktir.compile(model)
    ours, theirs = (
        hf.DynamicCache(config=config) if kind == "dynamic" else hf.StaticCache(config, 8)
        for _ in range(2)
    )
    for tokens in ids.split([3, 1, 1], 1):
        result = program(tokens, past_key_values=ours)
        with torch.no_grad():
            assert error(result[0], model(tokens, past_key_values=theirs)[0]) < 1e-2
        assert result.past_key_values is ours
    assert ours.get_seq_length() == 5


def in_tuple(self, x):
    self.state = self.cell(x, self.state)
    return self.state[0]


def from_none(self, x):
    self.h = x * 1 if self.h is None else self.h + x
    return self.h * 2


def ring(self, x):
    self.rows[self.at] = x[0]
    self.at += 1
    return self.rows.sum(0)


def one_of_two(self, x):
    self.h = self.h + x
    return self.h - self.c


def shifted(self, x):
    self.c, self.h = self.h, x
    return self.c * 2


def remembered(self, x):
    self.past, self.h = [self.h, *self.past[:1]], self.h + x
    return sum(self.past)


def detached(self, x):
    self.h = self.h.add_(x).detach()
    return self.h * 2


def grown(self, x):
    self.h = torch.cat([self.h, x])
    return self.h.sum(0)


def through_data(self, x):
    self.h.data[1] += x[0]
    self.c.data.add_(1)
    return self.h * self.c


def on_the_class(self, x):
    type(self).calls += 1
    return x * self.calls


def in_an_array(self, x):
    self.count[0] += 1
    return x * float(self.count[0])


def closure():
    total = X.clone()

    def accumulate(x):
        nonlocal total
        total = total + x
        return total * 1

    return accumulate


def hooked():
    seen, model = {}, Holding(lambda self, x: self.inner(x) + seen["out"], inner=nn.ReLU())
    model.inner.register_forward_hook(lambda module, args, out: seen.update(out=out * 2))
    return model


MODELS = {
    "tuple": lambda: Holding(in_tuple, cell=nn.LSTMCell(6, 6).half(), state=(X * 0, X * 0)),
    "None": lambda: Holding(from_none, h=None),
    "None as a buffer": lambda: Holding(from_none, {"h": None}),
    "position": lambda: Holding(ring, {"rows": X * 0}, at=0),
    "one tensor twice": lambda: Holding(one_of_two, **dict.fromkeys("hc", X.clone())),
    "shift": lambda: Holding(shifted, {"h": X * 2, "c": X * 3}),
    "old value kept": lambda: Holding(remembered, {"h": X * 2}, past=[]),
    "detached": lambda: Holding(detached, {"h": X * 2}),
    "growing buffer": lambda: Holding(grown, {"h": X[:0]}),
    "data of buffers": lambda: Holding(through_data, {"h": X * 2, "c": X * 3}),
    "data of attributes": lambda: Holding(through_data, h=X * 2, c=X * 3),
    "list": lambda: Holding(lambda self, x: appended(x, self.all), all=[]),
    "object": lambda: Holding(lambda self, x: in_attribute(x, self.s), s=SimpleNamespace(h=X * 2)),
    "class": lambda: type("Counting", (Holding,), {"calls": 0})(on_the_class),
    "array": lambda: Holding(in_an_array, count=np.zeros(1)),
    "random": lambda: Holding(lambda self, x: x * self.rng.random(), rng=random.Random(0)),
    "closure": closure,
    "hook": hooked,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_state_is_followed(name, route):
    ours, theirs = (torch.manual_seed(0) and MODELS[name]() for _ in range(2))
    assert_same_calls(ROUTES[route](ours, X), theirs)
    assert_same_calls(ours, theirs, calls=1)


def test_a_global_is_followed(monkeypatch):
    def accumulate(x):
        global total
        total = x * 1 if total is None else total + x
        return total * 1

    monkeypatch.setitem(globals(), "total", None)
    program = ktir.compile(accumulate, (X,))
    assert total is None
    program(X)
    assert torch.equal(program(X), 2 * X) and torch.equal(total, 2 * X)


def test_state_of_one_shape_is_compiled_once_and_spares_the_old_tensor():
    for name in ("tuple", "shift"):
        model = MODELS[name]()
        program, start = ktir.compile(model, (X,)), copy.copy(model._buffers)
        first = program.variant
        for _ in range(3):
            program(X)
        assert program.variant.stages is first.stages
    assert torch.equal(start["h"], X * 2)


def set_up_once(self, x):
    self.width, self.last = x.shape[1], x * 2
    return self.last * self.width


@pytest.mark.parametrize("make", [MODELS["shift"], hooked, lambda: Holding(set_up_once)])
def test_buffers_and_effects_that_no_later_call_needs_are_saved(make, tmp_path):
    names = set(vars(model := make()))
    ktir.compile(model, (X,)).save(tmp_path)
    assert set(vars(model)) == names
    assert_same_calls(ktir.load(tmp_path), make())


@pytest.mark.parametrize(
    ("name", "changed"), [("position", "at"), ("tuple", "state"), ("None", "h"), ("list", "all")]
)
def test_other_state_cannot_be_saved(name, changed, tmp_path):
    with pytest.raises(ktir.Error, match=f"the model changes {changed} as it runs"):
        ktir.compile(MODELS[name](), (X,)).save(tmp_path)


def test_a_tensor_that_cannot_be_followed_is_refused_by_name_and_line():
    def later(self, x):
        y = x * 2
        self.later = lambda: y
        return x + 1

    line = later.__code__.co_firstlineno + 1
    with pytest.raises(ktir.Error, match=rf"test_effects.py:{line}.* in later, inside a new func"):
        ktir.compile(model := Holding(later), (X,))
    assert not hasattr(model, "later")


def assigning_data(self, x):
    self.h.data = self.h + x


def keeping_a_view(self, x):
    self.row = self.h[0]
    return self.row.add_(1)


def keeping_a_view_of_a_new_tensor(self, x):
    self.both = x * 0
    self.row = self.both[0].add_(1)


def keeping_one_list_twice(self, x):
    self.a = self.b = []


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (keeping_a_view, "keeps in row a view of a tensor that it writes to"),
        (keeping_a_view_of_a_new_tensor, "a view of a tensor that it writes to"),
        (keeping_one_list_twice, "keeps one new list in two places"),
        (assigning_data, r"test_effects.py:\d+: .*assignment to .data"),
        (
            lambda self, x: x * (float(self.n), self.n.add_(1))[0],
            "changes n, and also reads its value",
        ),
    ],
)
def test_state_that_is_refused(run, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(model := Holding(run, {"h": X.clone()}, n=torch.tensor(0.0)), (X,))
    assert torch.equal(model.h, X) and model.n == 0


def test_state_behind_a_bound_method():
    seen = []
    note = seen.append
    program = ktir.compile(lambda x: note(x * 2) or -x, (X,))
    assert not seen
    program(X)
    assert error(seen, [X * 2]) == 0


def test_state_made_in_inference_mode():
    def step(self, x):
        self.h = self.h + x.contiguous().mul_(2)
        return self.total.add_(self.h) * 1

    with torch.inference_mode():
        ours, theirs = (Holding(step, {"total": X * 1}, h=X * 1) for _ in range(2))
        assert_same_calls(program := ktir.compile(ours, (X,)), theirs)
        program(x := X.t().contiguous().t())
        assert torch.equal(x, X)


def test_an_iterator_is_refused_before_it_is_advanced():
    steps = iter([1, 2])
    with pytest.raises(ktir.UnsupportedError, match="may advance the iterator steps"):
        ktir.compile(lambda x: x * next(steps), (X,))
    assert next(steps) == 1


@pytest.mark.parametrize("generator", [random, np.random])
def test_global_generators_are_drawn_from_at_each_call(generator):
    def noisy(x):
        return x * generator.random()

    results = []
    for run in (ktir.compile(noisy, (X,)), noisy):
        generator.seed(0)
        results.append([run(X), run(X)])
    assert error(*results) < 5e-3


def test_a_failed_compilation_changes_nothing():
    @functools.cache
    def ones():
        return torch.ones(6)

    def failing(self, x):
        self.notes.append(x * ones())
        self.h[0] = 1
        torch.add(self.h, 1, out=self.h)
        torch.manual_seed(1)
        torch.set_default_dtype(torch.float64)
        return associative_scan(lambda a, b: a + b + a.item(), x, 0, combine_mode="generic")

    notes, generator = [], torch.get_rng_state()
    with pytest.raises(ktir.Error):
        ktir.compile(model := Holding(failing, notes=notes, h=X.clone()), (X,))
    assert model.notes is notes and not notes and torch.equal(model.h, X)
    assert type(ones()) is torch.Tensor and ones().dtype == torch.float32
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch._C._functorch.peek_interpreter_stack() is None


@pytest.mark.parametrize("fault", ["not finite", "out of range"])
def test_a_refused_call_changes_nothing(fault):
    def step(self, x, ids, notes):
        if not x.isfinite().all():
            x = x.nan_to_num()
        notes.append(self.total.add_(x) * 1)
        self.h = self.h + x
        return self.rows.index_copy_(0, ids, x[:1].mul_(2)) * 1

    model = Holding(step, {name: X.clone() for name in ("total", "h", "rows")})
    program, twin, notes = ktir.compile(model), copy.deepcopy(model), []
    x, at = (X / 0, 0) if fault == "not finite" else (X.clone(), 9)
    before = x.clone()
    with pytest.raises(ktir.Error, match=fault):
        program(x, torch.tensor([at]), notes)
    assert error((x, model.state_dict(), notes), (before, twin.state_dict(), [])) == 0
    results = [run(X.clone(), torch.tensor([1]), []) for run in (program, twin)]
    assert error((results[0], model.state_dict()), (results[1], twin.state_dict())) == 0


@pytest.mark.parametrize("make", [closure, hooked, MODELS["tuple"]])
def test_verifying_changes_nothing(make):
    ours, theirs = (torch.manual_seed(0) and make() for _ in range(2))
    assert ktir.verify(ours, (X,)).ok
    assert_same_calls(ours, theirs, calls=1)


def test_verifying_a_model_that_returns_the_argument_that_it_wrote():
    state = {"h": X}
    accuracy = ktir.verify(lambda x, s: (in_dictionary(x / 7, s), s), (X, state), threshold=1e-6)
    assert 1e-6 < accuracy.error < 5e-3 and "trace" not in str(accuracy) and state["h"] is X


def test_writing_test_vectors_changes_nothing(tmp_path):
    model = Holding(lambda self, x: self.h.add_(x) * 2, {"h": X.clone()})
    ktir.compile(model).export_ktir(tmp_path, (X,))
    assert torch.equal(model.h, X)
