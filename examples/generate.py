"""Generate text on the simulator, with one prefill and one decode program that share a cache.

python examples/generate.py "Why is the sky blue?" --tokens 16
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import transformers
from torch import nn

import ktir

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Cache(nn.Module):
    """Keys and values in buffers, which a program keeps on the device between calls."""

    def __init__(self, config: Any, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        shape = (1, config.num_key_value_heads, length, width)
        for layer in range(config.num_hidden_layers):
            self.register_buffer(f"keys_{layer}", torch.zeros(shape, dtype=dtype))
            self.register_buffer(f"values_{layer}", torch.zeros(shape, dtype=dtype))


class Rows:
    """What the model's attention takes for its cache: these positions of a `Cache`."""

    def __init__(self, cache: Cache, positions: torch.Tensor) -> None:
        self.cache, self.positions = cache, positions

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> list[torch.Tensor]:
        return [
            getattr(self.cache, f"{kind}_{layer}").index_copy_(2, self.positions, rows)
            for kind, rows in (("keys", keys), ("values", values))
        ]


class Step(nn.Module):
    """Feeds some tokens to a decoder, and gives the logits that follow the one at `last`."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length
        self.cache = Cache(model.config, length, model.dtype)

    def forward(self, ids: torch.Tensor, start: torch.Tensor, last: torch.Tensor) -> Any:
        positions = start + torch.arange(len(ids))
        visible = torch.arange(self.length) <= positions[:, None]
        mask, cache = visible[None, None], Rows(self.cache, positions)
        return self.model(ids[None], mask, positions[None], cache, logits_to_keep=last).logits[0, 0]


class Generator:
    """A prompt is read `chunk` tokens at a time, so one prefill program serves any length."""

    def __init__(self, model: Any, length: int = 256, chunk: int = 64, **options: Any) -> None:
        self.length, self.chunk = length, chunk
        step = Step(model, -(-length // chunk) * chunk)
        self.prefill, self.decode = (
            ktir.compile(step, _arguments([0], 0, size), strict=True, **options)
            for size in (chunk, 1)
        )

    def greedy(self, prompt: list[int]) -> Iterator[tuple[int, torch.Tensor]]:
        """Each next token with the logits that chose it, until the cache is full."""
        if not 0 < len(prompt) <= self.length:
            raise ktir.Error(f"a prompt takes 1 to {self.length} tokens, not {len(prompt)}")
        for start in range(0, len(prompt), self.chunk):
            # What pads the last chunk is masked out, until decoding overwrites it.
            logits = self.prefill(*_arguments(prompt[start:][: self.chunk], start, self.chunk))
        for position in range(len(prompt), self.length):
            yield (token := int(logits.argmax())), logits
            logits = self.decode(*_arguments([token], position, 1))


def _arguments(tokens: list[int], start: int, size: int) -> tuple[torch.Tensor, ...]:
    ids = torch.tensor(tokens + [0] * (size - len(tokens)))
    return ids, torch.tensor(start), torch.tensor([len(tokens) - 1])


def chat_prompt(tokenizer: Any, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--model", default=CHECKPOINT, help="a chat model of the Llama family")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float16)
    prompt = chat_prompt(tokenizer, options.prompt)
    generator = Generator(model.eval(), max(256, len(prompt) + options.tokens))
    for name, program in (("prefill", generator.prefill), ("decode", generator.decode)):
        print(f"{name}: {program.report().to_dict()['time_us']:.0f} us a call, modelled")
    for token, _ in islice(generator.greedy(prompt), options.tokens):
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
