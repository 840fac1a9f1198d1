"""The three ways to run a plan."""

import torch

import ktir.superdsc
from ktir.frontend.calling import trees


def _tensor(array):
    return torch.as_tensor(array.astype("f4") if array.dtype.name == "bfloat16" else array)


def three_runs(program, inputs, folder):
    """The tensors that the plain run, the checked run and the SuperDSC interpreter give."""
    program.export_superdsc(folder)
    ktir.superdsc.verify(folder)
    exported = ktir.superdsc.run(folder, *trees.flatten(inputs)[0])
    runs = program(*inputs), program.check(*inputs), [_tensor(x) for x in exported]
    return [trees.flatten(results)[0] for results in runs]


def assert_runs_match(program, function, inputs, folder, tolerance):
    """Each run is within a share of the largest result of PyTorch in float32."""
    expected = function(*(x.float() if x.is_floating_point() else x for x in inputs))
    for results in three_runs(program, inputs, folder):
        for ours, theirs in zip(results, trees.flatten(expected)[0], strict=True):
            limit = tolerance * float(theirs.nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(
                ours.to(theirs.dtype), theirs, rtol=0, atol=limit, equal_nan=True
            )


def noted_runs(program):
    """Gives a list that gains the keyword arguments and the result of each later run."""
    calls, run = [], program.run

    def noting(variant, args, kwargs):
        calls.append((kwargs, run(variant, args, kwargs)))
        return calls[-1][1]

    program.run = noting
    return calls
