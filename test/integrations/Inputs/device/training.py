import copy

import torch
from torch import nn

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
