"""Comparing a compiled model with PyTorch in float32, on the same rounded weights and inputs."""

import copy
import re
from collections import Counter

import torch

import ktir
import ktir.superdsc
from ktir.frontend.calling import trees
from ktir.frontend.reference_models import arrays_of


def _widened(tensor):
    return tensor.detach().clone().float() if tensor.is_floating_point() else tensor.clone()


def reference(model, *args, **kwargs):
    if isinstance(model, torch.nn.Module):
        model = copy.deepcopy(model).float()
    tensors, tree = trees.flatten((args, kwargs))
    args, kwargs = trees.unflatten(tree, [_widened(tensor) for tensor in tensors])
    with torch.no_grad():
        return model(*args, **kwargs)


def error(ours, expected):
    """The worst, over all results, of max |difference| / max |expected|."""
    worst = 0.0
    for a, b in zip(trees.flatten(ours)[0], trees.flatten(expected)[0], strict=True):
        assert a.shape == b.shape
        if not b.is_floating_point():
            assert torch.equal(a, b)
            continue
        a, b = a.detach().double(), b.detach().double()
        finite = b.isfinite()
        torch.testing.assert_close(a[~finite], b[~finite], equal_nan=True)
        assert a[finite].isfinite().all()
        if finite.any():
            scale = b[finite].abs().max().clamp(min=1e-30)
            worst = max(worst, float((a - b)[finite].abs().max() / scale))
    return worst


def assert_matches(model, *args, tolerance=5e-3, **options):
    """Compile with `strict=True` unless told otherwise, run, and give the program."""
    program = ktir.compile(model, args, **{"strict": True} | options)
    assert error(program.check(*args), reference(model, *args)) <= tolerance
    return program


def opfuncs(program):
    """How often each OpFunc occurs in the `graph` stage."""
    return Counter(re.findall(r'opfunc = "(\w+)"', program.ir("graph", pretty=False)))


def assert_runs_everywhere(model, *args, folder, tolerance=5e-3, **options):
    """As `assert_matches`, and its export must verify and give the same in DL16."""
    program = assert_matches(model, *args, tolerance=tolerance, **options)
    program.export_superdsc(folder)
    ktir.superdsc.verify(folder)
    expected = trees.flatten(reference(model, *args))[0]
    exported = [torch.as_tensor(each) for each in arrays_of(ktir.superdsc.run(folder, *args))]
    assert error(exported, expected) <= 2 * tolerance
    return program
