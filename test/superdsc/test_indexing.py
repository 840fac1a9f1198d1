import pytest
import torch

import ktir
from helpers.workloads import Function

VALUES = torch.arange(6 * 70.0).reshape(6, 70).half()
COLUMNS = (torch.arange(6 * 4).reshape(6, 4) * 11) % 70


@pytest.mark.parametrize("cores", [1, 32])
@pytest.mark.parametrize(
    "function",
    [lambda x, i: x.gather(1, i), lambda x, i: x.T.gather(0, i.T) + 1],
    ids=["rows", "columns"],
)
def test_a_dim_may_move_both_the_index_and_the_table(function, cores, tmp_path):
    program = ktir.compile(Function(function), (VALUES, COLUMNS), cores=cores, strict=True)
    program.export_superdsc(tmp_path)
    (result,) = ktir.superdsc.run(tmp_path, VALUES, COLUMNS)
    assert torch.equal(torch.from_numpy(result), function(VALUES, COLUMNS))
