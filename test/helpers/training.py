"""Small models to train, and PyTorch's own loop to compare a step with."""

import torch
import torch.nn.functional as F
from torch import nn, optim


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


def adamw(model):
    return optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)


def eager(model, optimizer, max_grad_norm=None, accumulate=1):
    calls = []
    optimizer.zero_grad()

    def step(**batch):
        ((loss := getattr(result := model(**batch), "loss", result)) / accumulate).backward()
        calls.append(None)
        if len(calls) % accumulate == 0:
            if max_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def curve(step, batches, start=0, scheduler=None):
    losses = []
    for seed, batch in enumerate(batches, start):
        torch.manual_seed(seed)
        losses.append(step(**batch).item())
        if scheduler:
            scheduler.step()
    return torch.tensor(losses)
