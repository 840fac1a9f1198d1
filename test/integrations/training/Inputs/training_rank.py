"""One of the ranks that test_training_options.py starts: training_rank.py FOLDER."""

import copy
import os
import sys
from pathlib import Path

import torch

import ktir

folder, results = Path(sys.argv[1]), {}
original, batches = torch.load(folder / "case.pt", weights_only=False)
for option in "replicas", "cards":
    model = copy.deepcopy(original)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    step = ktir.compile_training(
        model, optimizer, lambda y: y.square().mean(), accumulate=2, **{option: 2}
    )
    torch.manual_seed(0)
    results[option] = [step(x) for x in batches], model.state_dict()
    assert len(step.cards.cards) == 1
torch.save(results, folder / f"rank{os.environ['RANK']}.pt")
