"""A tensor of rank 0 as an index acts as an integer does, so it gives a view."""

import pytest
import torch

import ktir

SCORES = torch.tensor([3.0, 1, 9, -2, 0]).half()


def assigns(x, i):
    x[..., i] = -torch.inf
    x[None, 1:, i - 4, :2] = x[0, 0, :2].float()
    return x * 2


def adds(x, i):
    x[i] += SCORES
    x[i, i - 3, 0] -= 1


def keeps_a_view(x, i):
    row = x[:, i]
    x.mul_(2)
    row[0] = 7
    return row + 1


@pytest.mark.parametrize("function", [lambda x, i: x[i, :, -i] + 1, assigns, adds, keeps_a_view])
def test_reads_and_writes_follow_the_index(function):
    def model(x, scores):
        return function(x, scores.argmax())

    ours = torch.arange(125).half().view(5, 5, 5)
    program, theirs = ktir.compile(model, (ours, SCORES), strict=True), ours.clone()
    for scores in SCORES, SCORES.roll(-1):
        found, expected = (program.check(ours, scores), ours), (model(theirs, scores), theirs)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_position_in_a_buffer_moves_on_until_it_is_out_of_range():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2, 5).half())
            self.register_buffer("position", torch.tensor(0))

        def forward(self, row):
            self.rows[self.position] = row
            self.position += 1
            return self.rows.sum(0)

    program = ktir.compile(model := Cache(), (SCORES,), strict=True)
    assert torch.equal(program(SCORES), SCORES)
    assert torch.equal(program(SCORES * 2), SCORES * 3)
    with pytest.raises(ktir.Error, match="out of"):
        program(SCORES)
    assert model.position == 2
