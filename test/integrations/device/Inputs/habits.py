import torch
from torch import nn

host = torch.randn(3, 5, 16)
x = host.to("spyre")

pair = [x.clone(), x + 1]
torch._foreach_mul_(pair, 2)
torch.testing.assert_close(pair[1].cpu(), (host + 1) * 2)

waves = torch.complex(host, host)
assert torch.equal(waves.to("spyre").conj().cpu(), waves.conj())
torch.spyre.empty_cache()

layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.arange(5).expand(3, 5) > 3
with torch.no_grad():
    expected = encoder(host, src_key_padding_mask=padding)
    ours = encoder.to("spyre")(x, src_key_padding_mask=padding.to("spyre"))
torch.testing.assert_close(ours.cpu()[:, :4], expected[:, :4], atol=2e-2, rtol=0)


def transposed(x):
    return x.transpose(0, 1) + torch.tensor([2.0], device=x.device)


ours = torch.compile(transposed)(x)
assert ours.stride() == transposed(host).stride()
torch.testing.assert_close(ours.cpu(), transposed(host))


def piece_written(x):
    whole = x * 2
    part = whole[1:].transpose(0, 2)
    torch._dynamo.graph_break()
    part.neg_()
    return whole, part, x[1]


(whole, part, row), expected = torch.compile(piece_written)(x), piece_written(host)
assert (part.stride(), part.storage_offset()) == (expected[1].stride(), 80)
assert whole[1].data_ptr() == part.data_ptr() and row.data_ptr() == x[1].data_ptr()
torch.testing.assert_close(whole.cpu(), expected[0])
