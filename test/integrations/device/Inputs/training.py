import copy
import warnings
from functools import partial

import torch
from torch import nn

import ktir

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
x, y, curves = torch.randn(12, 8), torch.randint(3, (12,)), []
for device in "cpu", "spyre":
    own = copy.deepcopy(model).to(device)
    optimizer, losses = torch.optim.AdamW(own.parameters(), 0.02), []
    for _ in range(8):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(own(x.to(device)), y.to(device))).backward()
        optimizer.step()
        losses.append(loss.item())
    curves.append(losses)
torch.testing.assert_close(*curves, atol=1e-2, rtol=0)

warnings.simplefilter("error", ktir.HostOpWarning)
for fused in (
    partial(torch.optim.Adam, weight_decay=0.1, amsgrad=True),
    partial(torch.optim.AdamW, maximize=True),
    partial(torch.optim.SGD, momentum=0.9, dampening=0.2),
    torch.optim.SGD,
):
    weights = [x.clone().to(device).requires_grad_() for device in ("cpu", "spyre")]
    for weight in weights:
        optimizer = fused([weight], 0.1, fused=True)
        for _ in range(3):
            weight.grad = weight.detach() * 2
            optimizer.step()
    torch.testing.assert_close(weights[1].cpu(), weights[0])
