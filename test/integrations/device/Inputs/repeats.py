"""Ops that come again, on tensors that have changed or grown since."""

import pytest
import torch
from torch.testing import assert_close

import ktir

torch.manual_seed(0)
host_x, host_weight = torch.randn(8, 128), torch.randn(128, 128)
x, weight = host_x.to("spyre"), host_weight.to("spyre")
writes = [
    lambda w: w.mul_(2.0),
    lambda w: w.T[3].mul_(-1.0),
    lambda w: w.data[5].copy_(torch.ones(128)),
    lambda w: w[7].fill_(3),
    lambda w: w[9].lgamma_(),
    lambda w: torch.add(w, w, out=w),
    lambda w: w.untyped_storage()[:512].fill_(0),
    torch.compile(lambda w: w.add_(1), backend="ktir"),
]
for write in writes:
    for _ in range(3):  # by when the weight stays laid out
        assert_close((x @ weight.T).cpu(), host_x @ host_weight.T, atol=2e-3, rtol=1e-4)
    write(weight), write(host_weight)
assert_close((x @ weight.T).cpu(), host_x @ host_weight.T, atol=2e-3, rtol=1e-4)

for _ in range(3):
    assert_close((weight + weight).cpu(), host_weight * 2)
weight.untyped_storage().byteswap(torch.float32)
assert_close((weight + weight).cpu(), weight.cpu() * 2, equal_nan=True)
weight.copy_(host_weight)

line = torch.arange(40.0).to("spyre")
for write in torch.Tensor.copy_, torch.Tensor.nextafter_:
    with pytest.raises(RuntimeError, match="single memory location"):
        write(line[1:], line[:-1])
line[1:].add_(line[:-1])
assert line[1:].tolist() == [*range(1, 79, 2)]

for _ in range(150):  # by when small ops are compiled too
    assert_close((x[:2, :8].exp() + x[1, 8:16]).cpu(), host_x[:2, :8].exp() + host_x[1, 8:16])

rows = torch.tensor([1, 2]).to("spyre")
assert torch.equal(torch.embedding(x, rows).cpu(), host_x[1:3])
with pytest.raises(IndexError):
    torch.embedding(x, rows + 6)
for length in range(9, 14):  # by when the table's length would be padded
    with pytest.raises(IndexError):
        torch.embedding(weight[:length], rows + length - 2)


def attend(keys, new, query):
    keys = torch.cat([keys, new], -2)
    scores = (query @ keys.mT * 0.5).softmax(-1)
    return keys, scores @ keys, scores.cumsum(-1), (scores > 0).all(), keys.sum(-2)


keys, compilations = torch.randn(3, 16, 8), []
for _ in range(8):
    operands = keys, *torch.randn(2, 3, 1, 8)
    with ktir.profile() as profile:
        ours = attend(*(each.to("spyre") for each in operands))
    assert_close([each.cpu() for each in ours], expected := list(attend(*operands)))
    keys = expected[0]
    compilations.append(profile.to_dict()["compilations"])
assert compilations[0] and not any(compilations[3:]), compilations
