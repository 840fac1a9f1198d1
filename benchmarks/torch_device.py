"""The torch device's speed, as a ratio to eager PyTorch in float32.

    python benchmarks/torch_device.py [op] [minilm] [token]

Weights are random. The two sides take turns, and the figures are CPU times. The tokens
are timed at lengths that no earlier call has had, so their figure includes any compiling.
"""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
import transformers as hf

import ktir.spyre  # noqa: F401

TOKENS = 32


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def compared(on_cpu, on_device, rounds):
    """Each side is a function of the round's number. Two rounds go untimed."""
    for n in range(2):
        torch.testing.assert_close(on_device(n).cpu(), on_cpu(n), atol=1e-3, rtol=1e-3)
    sides = on_cpu, on_device
    return [[seconds(partial(side, n)) for side in sides] for n in range(2, rounds + 2)]


def op():
    x, y = torch.randn(2, 64, 256)
    weight = torch.randn(256, 64)
    for name, function, operands in [
        ("add, 64 x 256", torch.add, (x, y)),
        ("gelu, 64 x 256", torch.nn.functional.gelu, (x,)),
        ("matmul, 64 x 256 x 64", torch.mm, (x, weight)),
    ]:

        def repeated(operands, _, function=function):
            for _ in range(200):
                result = function(*operands)
            return result

        moved = [each.to("spyre") for each in operands]
        times = compared(partial(repeated, operands), partial(repeated, moved), 7)
        yield name, *(statistics.median(side) / 200 for side in zip(*times, strict=True))


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    model = hf.BertModel(hf.BertConfig(num_hidden_layers=6, **sizes)).eval()
    moved = copy.deepcopy(model).to("spyre")
    for batch in 1, 4:
        ids = torch.randint(30000, (batch, 128))

        def encode(model, _, ids=ids):
            return model(ids.to(model.device))[0]

        times = compared(partial(encode, model), partial(encode, moved), 5)
        yield f"MiniLM, {batch} x 128", *map(statistics.median, zip(*times, strict=True))


def token():
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    config = hf.LlamaConfig(num_hidden_layers=4, num_key_value_heads=4, eos_token_id=None, **sizes)
    model = hf.LlamaForCausalLM(config).eval()
    prompt, sides = torch.randint(30000, (1, 16)), (model, copy.deepcopy(model).to("spyre"))
    states = {side: (prompt.to(side.device), None) for side in sides}

    def go_on(model, _):
        """Continues one sequence, so the cache never has a length twice."""
        ids, cache = states[model]
        given = model.generate(
            ids, cache=cache, max_new_tokens=TOKENS, return_dict_in_generate=True
        )
        states[model] = given.sequences, given.past_key_values
        return given.sequences

    times = compared(*(partial(go_on, side) for side in sides), 4)
    yield "a token of a Llama", *(statistics.mean(x) / TOKENS for x in zip(*times, strict=True))


@torch.no_grad()
def main():
    workloads = {each.__name__: each for each in (op, minilm, token)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=workloads)
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    print(f"{'':24}{'eager ms':>10}{'device ms':>11}{'ratio':>7}")
    for workload in parser.parse_args().workloads:
        for name, theirs, ours in workloads[workload]():
            print(
                f"{name:24}{theirs * 1e3:10.3f}{ours * 1e3:11.3f}{ours / theirs:7.1f}", flush=True
            )


if __name__ == "__main__":
    main()
