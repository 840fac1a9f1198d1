"""Rules can emit time loops."""

import pytest
import torch

import ktir
from ktir.passes.torch_to_ktir.loops import empty, repeat
from ktir.passes.torch_to_ktir.primitives import matmul
from ktir.passes.torch_to_ktir.table import OPS, rule


@torch.library.custom_op("loops_test::echo", mutates_args=())
def echo(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """For each matrix of `x`, a recurrence over its rows from the last to the first."""
    result = torch.empty_like(x)
    for n, rows in enumerate(x):
        state = torch.zeros_like(rows[:1])
        for t in reversed(range(len(rows))):
            result[n, t] = state = state @ (w * 0.1) + rows[t]
    return result


echo.register_fake(lambda x, w: torch.empty_like(x))


def lower_echo(x, w):
    count, length, width = x.shape

    def matrix(outer, result):
        rows = outer.select(x, 0)

        def row(trip, state, states):
            state = matmul(state, w * 0.1) + trip.select(rows, 0, backwards=True)
            return state, trip.write(states, 0, state, length - 1, -1)

        _, states = repeat(length, row, x.full((1, width), 0), empty(x, rows.shape))
        return [outer.write(result, 0, states.unsqueeze(0))]

    return repeat(count, matrix, empty(x, x.shape))[0]


@pytest.fixture
def echo_rule():
    rule("loops_test::echo")(lower_echo)
    yield
    del OPS["loops_test.echo"]


@pytest.mark.parametrize("shape", [(3, 5, 100), (1, 4, 64), (2, 1, 8)])
def test_nested_loops_that_carry_and_stack(shape, echo_rule, tmp_path):
    torch.manual_seed(0)
    args = torch.randn(shape).half(), torch.randn(shape[-1], shape[-1]).half()
    program, expected = ktir.compile(lambda x, w: echo(x, w), args, strict=True), echo(*args)
    program.export_superdsc(tmp_path)
    exported = torch.as_tensor(ktir.superdsc.run(tmp_path, *args)[0])
    for result in program(*args), program.check(*args), exported:
        torch.testing.assert_close(result, expected, rtol=0, atol=0.03)
    graph = program.ir("graph", pretty=True)
    assert graph.index("compute mul") < graph.index("time_loop")  # it depends on no trip
