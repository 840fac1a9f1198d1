"""Fine-tune MiniLM in the card's own number format, and in PyTorch for comparison.

The task is to tell whether a made-up sentence is about an animal, a food, a tool or a place.
"""

import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import ktir

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = (
    "dog cat horse sheep goat tiger rabbit eagle whale wolf mouse bear",
    "bread cheese soup rice cake pasta apple salad pie honey bean pizza",
    "hammer saw drill wrench knife axe shovel needle brush ladder rope nail",
    "city valley beach island village desert forest harbour park river hill town",
)
FRAMES = ("I saw the {}", "that {} was new to me", "we talked about a {}", "where is the {}?")
STEPS, BATCH = 24, 16


def batches(tokenizer: Any, count: int, seed: int) -> Iterator[dict[str, torch.Tensor]]:
    draw = random.Random(seed)
    for _ in range(count):
        labels = [draw.randrange(len(TOPICS)) for _ in range(BATCH)]
        texts = [draw.choice(FRAMES).format(draw.choice(TOPICS[n].split())) for n in labels]
        tokens = tokenizer(texts, padding="max_length", max_length=10, return_tensors="pt")
        yield {**tokens, "labels": torch.tensor(labels)}


def in_pytorch(model: Any, optimizer: Any) -> Callable[..., torch.Tensor]:
    def step(**batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        return loss

    return step


def on_the_card(model: Any, optimizer: Any) -> Callable[..., torch.Tensor]:
    return ktir.compile_training(model, optimizer, numerics="dl16", strict=True)


def main() -> list[float]:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    kind = transformers.AutoModelForSequenceClassification
    pretrained = kind.from_pretrained(CHECKPOINT, num_labels=len(TOPICS))
    pretrained.bert.embeddings.requires_grad_(False)
    accuracies = []
    for route in on_the_card, in_pytorch:
        model = copy.deepcopy(pretrained).train()
        step = route(model, torch.optim.AdamW(model.parameters(), 1e-4))
        torch.manual_seed(1)
        for batch in batches(tokenizer, STEPS, seed=0):
            loss = step(**batch)
        model.eval()
        with torch.no_grad():
            tests = batches(tokenizer, 16, seed=1)
            hits = [model(**batch).logits.argmax(1) == batch["labels"] for batch in tests]
        accuracies.append(torch.cat(hits).float().mean().item())
        print(f"{route.__name__}: last loss {loss.item():.3f}, accuracy {accuracies[-1]:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
