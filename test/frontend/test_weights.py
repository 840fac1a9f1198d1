"""A program follows the model's weights, however they are reached and however they change."""

import pytest
import torch
from torch import nn

import ktir
from helpers.oracle import assert_matches, error, reference

X = torch.linspace(-2, 2, 600).view(3, 200).half()


def fused_step(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[9, 2] = 50
    torch.optim.SGD([weight], 1.0, fused=True).step()


CHANGES = {
    "in place": lambda model: model[0].load_state_dict(nn.Linear(200, 200).state_dict()),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "one element through NumPy": lambda model: model[0].bias.detach().numpy().put(77, 9),
    "one element of many through data": lambda model: model[0].weight.data[7, 1].fill_(50),
    "a fused optimiser": lambda model: fused_step(model[0].weight),
    "a new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(X[0].clone())),
    "a new module": lambda model: model.__setitem__(0, nn.Linear(200, 200).half()),
    "another dtype": lambda model: model.float()[0].weight.data.neg_(),
}


def test_changes_after_compiling_are_seen():
    model = nn.Sequential(nn.Linear(200, 200)).half()
    program = assert_matches(model, X)
    for name, change in CHANGES.items():
        change(model)
        assert error(program(X), reference(model, X)) < 5e-3, name
    model[0] = nn.Linear(200, 7)
    with pytest.raises(ktir.Error, match=r"0\.(weight|bias) is no longer a tensor of shape"):
        program(X)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_weights_that_a_function_closes_over_are_cast_and_followed(dtype):
    layer, scales, x = nn.Linear(200, 200), torch.rand(200), X.float()

    def function(x):
        return layer(x) * scales

    program = assert_matches(function, x, dtype=dtype)
    assert ("f32" in program.ir("torch", pretty=False)) == (dtype is None)
    with torch.no_grad():
        layer.weight[3, 5] = 50
    assert program(x).dtype == layer.weight.dtype == torch.float32
    assert error(program(x), function(x)) < 5e-3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "view", [torch.t, lambda x: x[:, ::2][:200], lambda x: x[:1].expand(9, -1)]
)
def test_a_weight_of_any_strides_is_uploaded_again_only_once_it_has_changed(mode, view):
    with mode():
        weight = view(whole := torch.zeros(400, 400).half())
        program, x = ktir.compile(lambda x: x + weight), torch.zeros(1).half()
        program(x)
        with ktir.profile() as profile:
            program(x)
        assert profile.to_dict()["uploaded_bytes"] < 400
        whole.numpy()[0, 6] = 5
        assert torch.equal(program(x), weight)


def test_a_submodule_that_leaves_training_mode_is_compiled_again():
    model = nn.Sequential(nn.BatchNorm1d(200)).half()
    program = ktir.compile(model)
    program(X)
    model[0].eval()
    assert error(program(X), reference(model, X)) < 5e-3


def test_tracing_leaves_no_attribute_behind():
    class Remembers(nn.Module):
        def forward(self, x):
            self.last = x * 2
            return self.last

    ktir.compile(model := Remembers(), (X,))
    assert not hasattr(model, "last")


def test_equal_results_do_not_share_memory():
    first, second = ktir.compile(lambda x: (x + 1, x + 1))(X)
    first.zero_()
    assert torch.equal(second, X + 1)
