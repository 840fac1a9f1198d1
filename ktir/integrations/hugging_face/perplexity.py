"""A language model's perplexity on a text, on the simulated card and in PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ktir.api import compile
from ktir.errors import Error
from ktir.frontend.sources import dtype_named
from ktir.integrations.hugging_face.loading import load_config, load_model, loading
from ktir.runtime.compilation import log


class Perplexities(NamedTuple):
    ours: float
    pytorch: float
    tokens: int
    """How many tokens were predicted."""


def perplexity(
    logits_of: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor, window: int
) -> float:
    """Predicts each of `ids` but the first, from those before it in a run of `window` tokens.

    `logits_of` takes one run at a time, as a batch of one.
    """
    runs = list(zip(ids[:-1].split(window), ids[1:].split(window), strict=True))
    loss = torch.zeros((), dtype=torch.float64)
    for number, (given, wanted) in enumerate(runs, 1):
        log.info("Scoring window %d of %d", number, len(runs))
        with torch.no_grad():
            loss += F.cross_entropy(logits_of(given[None])[0].float(), wanted, reduction="sum")
    return float((loss / (len(ids) - 1)).exp())


def compare_perplexity(
    name: str, text: str, window: int, dtype: str, options: dict[str, Any]
) -> Perplexities:
    """Compiles a checkpoint with these options, and compares it with PyTorch's run in float32.

    The first window runs under the checker. Those after it would only repeat its addresses.
    """
    config = load_config(name)
    with loading(name) as transformers:
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        kinds = config.architectures or ()
        if causal is None or causal.__name__ not in kinds:
            raise Error(f"perplexity needs a causal language model, but {name} is {list(kinds)}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = torch.tensor(tokenizer(text)["input_ids"])
    if len(ids) < 2:
        raise Error(f"perplexity needs a text of at least 2 tokens, but this one has {len(ids)}")
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or window
    if min(window, len(ids) - 1) > longest > 0:
        raise Error(f"--seq is {window}, but the model has only {longest} positions")

    program = compile(load_model(name, config, dtype_named(dtype), meta=False), **options)
    first = iter([program.check])
    ours = perplexity(lambda run: next(first, program)(run, use_cache=False).logits, ids, window)
    exact = load_model(name, load_config(name), torch.float32, meta=False)
    theirs = perplexity(lambda run: exact(run, use_cache=False).logits, ids, window)
    return Perplexities(ours, theirs, len(ids) - 1)
