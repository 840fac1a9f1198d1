"""Tokens per second of simulated generation, against eager PyTorch in float32.

    python benchmarks/generate.py [--tokens N] [--long N]

With --long, it also generates that many tokens and prints how far the process grows.
"""

import argparse
import copy
import gc
import statistics

import torch
from simulate import checkpoint, memory, milliseconds

import ktir


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--long", type=int, default=0)
    options = parser.parse_args()
    model, inputs = checkpoint("smollm2", tokens=16)
    lengths = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    models = copy.deepcopy(model).float(), ktir.compile_generator(model, 16 + options.tokens)
    calls = [lambda m=m: m.generate(**inputs, **lengths, do_sample=False) for m in models]
    first, *rounds = [[milliseconds(call) for call in calls] for _ in range(4)]
    eager, ours = (options.tokens * 1e3 / statistics.median(x) for x in zip(*rounds, strict=True))
    print(f"eager {eager:.1f} tokens/s, simulated {ours:.1f}: {ours / eager:.2f} times")
    print(f"the first call, which compiles: {first[1] / first[0]:.1f} times eager's")
    shorter = {name: x[:, 1:] for name, x in inputs.items() if name == "input_ids"}
    new, again = (milliseconds(lambda: models[1](**shorter, logits_to_keep=1)) for _ in range(2))
    print(f"a prompt of a new length: {new / again:.1f} times the same again, {again:.0f} ms")
    if options.long:
        torch.manual_seed(0)
        gc.collect()
        before = memory("RssAnon")
        for _ in range(-(-options.long // options.tokens)):
            calls[1]()
        gc.collect()
        print(f"{options.long} more tokens: {memory('RssAnon') - before:+.1f} MiB")


if __name__ == "__main__":
    main()
