import copy
import random
import warnings

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._sympy.functions import FloorDiv, PythonMod

import ktir
from helpers import models
from helpers.oracle import error
from ktir.errors import RecompileWarning
from ktir.frontend.varying import bucket
from ktir.frontend.varying.formulas import normal
from ktir.frontend.varying.template import value_of

BOTH = ({0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=200)},)
LENGTH = ({1: Dim("length", min=1, max=200)},)
W = torch.randn(16, 16, generator=torch.manual_seed(0)) / 4
TAPS = torch.randn(16, 16, 3, generator=torch.manual_seed(1)) / 7
TABLE = torch.randn(256, 16, generator=torch.manual_seed(2))


def attend(x, **options):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], **options)[:, 0]


def labels(x):
    return (x[..., 0] > 0).long() * 3 - (x[..., 1] > 1).long() * ((x[..., 0] > 0).long() * 3 + 100)


def in_chunks(x):
    """Running sums within chunks of 16, and then over the chunks, as a state-space layer has."""
    batch, length, _ = x.shape
    chunks = F.pad(x, (0, 0, 0, (16 - length % 16) % 16)).reshape(batch, -1, 16, 16).cumsum(2)
    before = F.pad(chunks[:, :, -1], (0, 0, 1, 0)).cumsum(1)
    total = chunks + before[:, :-1, None] - before[:, -1, None, None]
    return total.reshape(batch, -1, 16)[:, :length] / 8


# Each takes and gives [batch, length, 16].
PADDED = {
    "linear": lambda x: F.gelu(x @ W),
    "flattened": lambda x: (x.reshape(-1, 16) @ W).view(x.shape),
    "heads": lambda x: x.unflatten(2, (2, 8)).transpose(1, 2).flatten(0, 1).softmax(1)
    .unflatten(0, (-1, 2)).transpose(1, 2).flatten(2),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "mean of all": lambda x: x + x.flatten(0, 1).mean(0),
    "variance": lambda x: x / (x.var(1, keepdim=True, correction=0) + 1).sqrt(),
    "extremes": lambda x: x * x.amax(1, keepdim=True) - x.min(0).values,
    "softmax": lambda x: x + x.softmax(1) + x.logsumexp((0, 1)),
    "scores": lambda x: (x @ x.mT / 16).softmax(-1) @ x,
    "einsum": lambda x: x @ torch.einsum("bsi,bsj->bij", x, x).tanh() / 16,
    "attention": attend,
    "causal": lambda x: attend(x, is_causal=True),
    "biased": lambda x: attend(x, attn_mask=x[:, None, None, :, 0]),
    "convolution": lambda x: F.conv1d(x.mT, TAPS, padding=1).mT,
    "shifted": lambda x: F.pad(x, (0, 0, 1, 1), value=0.5)[:, 2:],
    "pooled": lambda x: F.max_pool2d(x[:, None], 3, 1, 1)[:, 0],
    "running": lambda x: x.cumsum(1) / x.shape[1],
    "last": lambda x: x + x[:, -1, None] - x[:, -1:] / 2,
    "prefixed": lambda x: x + torch.cat([x[:, :1] * 2, x], 1).mean(1, keepdim=True),
    "positions": lambda x: x + TABLE[: x.shape[1]] + TABLE[torch.arange(x.shape[1])],
    "labelled": lambda x: x + F.cross_entropy(x.view(-1, 16), labels(x).view(-1))
    + F.cross_entropy(x.mT, labels(x), W[0].abs(), label_smoothing=0.1),
    "next token": lambda x: x + F.nll_loss(x[:, :-1].flatten(0, 1), labels(x)[:, 1:].flatten())
    + x[:, 1:].flatten(0, 1).exp().mean(0),
    "shifted labels": lambda x: x + F.pad(labels(x), (0, 1), value=-100)[:, 1:, None] / 99,
    "losses": lambda x: x + F.mse_loss(x, x.tanh()) + F.huber_loss(x, -x, reduction="sum") / 999
    + F.binary_cross_entropy(x.sigmoid(), (x > 1).float(), reduction="none"),
    "first and rest": lambda x: x + x.split([1, x.shape[1] - 1], 1)[1].mean(1, keepdim=True),
    "runs": lambda x: x + x.flatten(1)[:, -16:, None].mT + x.flatten(1)[:, 3:].mean(),
    "norm": lambda x: F.layer_norm(x, (16,)) + F.normalize(x, dim=1),
}  # fmt: skip
EXACT = {
    "flip": lambda x: x + x.flip(1),
    "roll": lambda x: x.roll(1, 1),
    "suffixed": lambda x: torch.cat([x, x[:, :1]], 1)[:, 1:],
    "scrambled": lambda x: x.transpose(0, 1).reshape(x.shape),
    "root": lambda x: x / x.shape[1] ** 0.5,
    "branch": lambda x: x * 2 if x.shape[1] > 20 else x.flip(1),
    "flat position": lambda x: x[0].T.argmax(),
    "shrinking": lambda x: TABLE[: -x.shape[1]].sum(0),
    "rest and last": lambda x: x.split([x.shape[1] - 1, 1], 1)[1],
    "padded before": lambda x: F.pad(x, (0, 0, 99 - x.shape[1], 0))[:, -1:],
    "norm over all": lambda x: F.layer_norm(x, x.shape[1:]),
    "merged two ways": lambda x: (x.flatten(0, 1).T @ x.transpose(0, 1).flatten(0, 1))[0],
    "causal over all": lambda x: attend(x.flatten(0, 1)[None], is_causal=True).view(x.shape),
    "rows for all": lambda x: x.flatten(0, 1)[:, 0] @ TABLE[: x.shape[0] * x.shape[1]],
}


@pytest.fixture(autouse=True)
def padding_is_nan(monkeypatch):
    monkeypatch.setattr(bucket, "FILLER", float("nan"))


def sample(batch, length):
    return torch.randn(batch, length, 16, generator=torch.manual_seed(length))


def compilations(model, sizes, spec=BOTH):
    program = ktir.compile(model, dynamic_shapes=spec)
    with ktir.profile() as profile:
        for x in (sample(*each) for each in sizes):
            assert error(program(x), model(x)) <= 1e-2, x.shape
    return profile.to_dict()["compilations"]


@pytest.mark.parametrize("name", PADDED)
def test_sizes_share_a_bucket(name):
    assert compilations(PADDED[name], [(3, 5), (4, 37), (3, 64)]) == 1


@pytest.mark.parametrize("name", EXACT)
def test_a_size_without_a_rule_is_exact(name):
    assert compilations(EXACT[name], [(3, 5), (3, 37)]) == 2


@pytest.mark.slow
def test_a_scan_in_chunks_shares_a_bucket():
    assert compilations(in_chunks, [(3, 37), (4, 17), (3, 63), (3, 50)]) == 1


def test_a_formula_keeps_its_value_in_normal_form():
    draw, sizes = random.Random(0), sympy.symbols("a b", integer=True, positive=True)

    def formula(depth):
        if not depth:
            return draw.choice([*sizes, *sizes, sympy.Integer(draw.randint(1, 20))])
        x, y, n = formula(depth - 1), formula(depth - 1), draw.choice([2, 4, 6, 16])
        forms = x + y, x - n * y, x * y, n - x, FloorDiv(x, n), PythonMod(x, n)
        return draw.choice(forms)

    for each in (formula(3) for _ in range(60)):
        for values in ({size: draw.randint(1, 70) for size in sizes} for _ in range(4)):
            assert value_of(normal(each), values) == value_of(each, values), each


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_drawn_programs(seed):
    draw = random.Random(seed)
    steps = draw.choices([*PADDED.values()] * 3 + [*EXACT.values()], k=3)

    def model(x):
        for step in steps:
            x = (x + step(x)).tanh()
        return x, x.sum(1) / 64

    compilations(model, [(draw.randint(1, 5), draw.choice([1, 2, 9, 63, 65])) for _ in range(3)])


def test_a_size_of_one_takes_the_models_own_branch():
    def model(x):
        return x.squeeze() + (1 if x.shape[1] == 1 else 2)

    assert compilations(model, [(2, 9), (2, 1), (1, 9), (1, 11), (2, 12)]) == 3


@pytest.mark.slow
def test_a_returned_size_is_the_calls_own():
    program = ktir.compile(lambda x: (x * 2, x.shape[1]), dynamic_shapes=LENGTH)
    assert [program(sample(2, length))[1] for length in (5, 37)] == [5, 37]


def test_a_bucket_that_the_model_is_too_small_for_is_cut_down():
    table = TABLE[:100].clone()
    sizes = [(2, 70), (2, 90)]
    assert compilations(lambda x: x + table[: x.shape[1]], sizes, ({1: Dim.AUTO},)) == 1


def test_an_index_past_the_real_rows_is_an_error():
    program = ktir.compile(lambda x, at: x[:, at], dynamic_shapes=(*LENGTH, None))
    x = sample(2, 9).half()
    assert torch.equal(program(x, torch.tensor([-2, 8])), x[:, [-2, 8]])
    with pytest.raises(ktir.Error, match="out of"):
        program(x, torch.tensor([0, 9]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_transformers_save_and_load(name, tmp_path):
    model, _ = models.tiny(name)
    model.config.use_cache, wide = False, copy.deepcopy(model).float()
    dims = {0: Dim("batch", min=1, max=4), 1: Dim("length", min=2, max=32)}

    def inputs(batch, length):
        ids = torch.randint(1, 300, (batch, length), generator=torch.manual_seed(length))
        return {
            "input_ids": ids,
            "attention_mask": (ids % 5 > 0).long().index_fill(1, torch.tensor(0), 1),
        }

    spec = {"input_ids": dims, "attention_mask": dims}
    ktir.compile(model, kwargs=inputs(3, 9), dynamic_shapes=spec, strict=True).save(tmp_path / "p")
    loaded = ktir.load(tmp_path / "p")
    with ktir.profile() as profile, torch.no_grad():
        for given in inputs(4, 21), inputs(3, 5), inputs(1, 7):
            ours, theirs = loaded(**given), wide(**given)
            assert error(next(iter(ours.values())), theirs[0]) <= 1e-2
    assert profile.to_dict()["compilations"] == 2
    with pytest.raises(ktir.Error, match="dim 1 of input_ids is 33, which is out of range"):
        loaded(**inputs(2, 33))


def test_state_and_weights_are_followed():
    class Counting(nn.Linear):
        def forward(self, x):
            self.total.add_(x.sum((0, 1)))
            return super().forward(x)

    model = Counting(16, 16)
    model.register_buffer("total", torch.zeros(16))
    program, twin = ktir.compile(model, dynamic_shapes=BOTH), copy.deepcopy(model)
    for x in sample(2, 9), sample(3, 70):
        assert error((program(x), model.total), (twin(x), twin.total)) <= 1e-2
        model.bias, twin.bias = (nn.Parameter(x[0, 0].clone()) for _ in range(2))


@pytest.mark.parametrize(
    ("spec", "shapes", "message"),
    [
        ((*LENGTH, None), [(2, 201), (2, 201)], "201, which is out of range.*from 1 to 200"),
        (LENGTH * 2, [(2, 3), (2, 4)], "is 4 and dim 1 of x is 3, but .* ties both to length"),
        (({1: 8 * Dim("k", max=9)}, None), [(2, 12), (2, 12)], "in steps of 8"),
        ({"z": {0: Dim.AUTO}}, [(2, 3), (2, 3)], "names 'z', but the call has x, y"),
        ({"x": {5: Dim.AUTO}}, [(2, 3), (2, 3)], "names dim 5"),
        ({"x": {0: "batch"}}, [(2, 3), (2, 3)], "use torch.export.Dim"),
        (True, [(2, 3), (2, 3)], "an entry for each argument"),
    ],
)
def test_refusals(spec, shapes, message):
    with pytest.raises(ktir.Error, match=message):
        ktir.compile(lambda x, y: x + y, dynamic_shapes=spec)(*(sample(*s) for s in shapes))


def test_with_examples_the_other_dims_are_fixed():
    program = ktir.compile(lambda x: x.exp(), (sample(2, 9),), dynamic_shapes=LENGTH)
    with pytest.raises(ktir.Error, match=r"compiled for x torch.float32\[2, -1, 16\]"):
        program(sample(3, 9))


def test_many_compilations_warn_once():
    program = ktir.compile(torch.neg)
    with warnings.catch_warnings(record=True, action="always") as raised:
        for size in range(1, 11):
            program(torch.ones(size))
    (warning,) = [each for each in raised if each.category is RecompileWarning]
    assert "dynamic_shapes" in str(warning.message)


@pytest.mark.models
def test_minilm_embeds_sentences_of_any_length():
    import transformers

    model, _ = models.checkpoint("minilm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.CHECKPOINTS["minilm"])
    words, draw, wide = (models.TEXT + " ") * 3, random.Random(0), copy.deepcopy(model).float()
    names, length = ("input_ids", "attention_mask", "token_type_ids"), Dim("length", max=512)
    program = ktir.compile(model, dynamic_shapes={name: {1: length} for name in names}, strict=True)
    with ktir.profile() as profile, torch.no_grad():
        for _ in range(200):
            text = " ".join(words.split()[: int(2 ** draw.uniform(0, 8.3))])
            inputs = tokenizer(text, return_tensors="pt")
            assert error(program(**inputs)[0].mean(1), wide(**inputs)[0].mean(1)) <= 1e-2
    assert profile.to_dict()["compilations"] <= 4


ROWS = {0: Dim("rows", max=100)}


@pytest.mark.parametrize(
    "sizes",
    [
        (ROWS, (ROWS, ROWS), {"last": ROWS}),
        {"first": ROWS, "terms": [ROWS, ROWS], "named": {"last": ROWS}},
        (ROWS,) * 4,
    ],
)
def test_variadic_arguments(sizes):
    def total(first, *terms, **named):
        return first + sum(terms) + named["last"]

    x = torch.arange(48.0).view(8, 6)
    program = ktir.compile(total, (x, x, x), {"last": x}, dynamic_shapes=sizes)
    assert torch.equal(program(x[:5], x[:5], x[:5], last=x[:5]), x[:5] * 4)


def test_a_size_that_varies_is_an_int_to_the_model():
    program = ktir.compile(
        lambda x: x * (2 if isinstance(x.shape[0], int) else 3), dynamic_shapes=(ROWS,)
    )
    with ktir.profile() as profile:
        for rows in 5, 7:
            assert torch.equal(program(torch.ones(rows, 4)), torch.full((rows, 4), 2.0))
    assert profile.to_dict()["compilations"] == 1


def test_a_symbolic_trace_that_fails_leaves_no_mark():
    def step(x, seen):
        seen.append(random.random())
        return x.add_(1) * {5: 2}[x.shape[0]]  # a symbol cannot be hashed

    found = []
    for run in ktir.compile(step, dynamic_shapes={"x": ROWS}), step:
        random.seed(0)
        x, seen = torch.ones(5, 4), []
        found.append((run(x, seen).tolist(), x.tolist(), seen))
    assert found[0] == found[1]
