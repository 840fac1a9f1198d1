"""Tokens per second of SmolLM2 under vLLM, against transformers' `generate` in float32.

    .venv-vllm/bin/python benchmarks/vllm_tokens.py [--tokens N] [BATCH ...]

Both sides decode greedily from the same prompts, and must choose the same first tokens.
"""

import argparse
import os
import statistics

import torch
from simulate import checkpoint, milliseconds

PROMPT = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("batches", nargs="*", type=int, default=[1, 8])
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    os.environ |= {"KTIR_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    most, tokens = max(options.batches), options.tokens
    model, inputs = checkpoint("smollm2", torch.float32, tokens=PROMPT + most)
    limits = {"max_model_len": PROMPT + tokens, "max_num_seqs": most}
    llm = LLM(model.name_or_path, dtype="float16", enable_prefix_caching=False, **limits)
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    for batch in options.batches:
        ids = inputs["input_ids"][0].unfold(0, PROMPT, 1)[:batch]
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]

        def eager(ids=ids):
            made = model.generate(ids, attention_mask=torch.ones_like(ids), **lengths)
            return made[:, PROMPT].tolist()

        def served(prompts=prompts):
            return [
                x.outputs[0].token_ids[0] for x in llm.generate(prompts, greedy, use_tqdm=False)
            ]

        if served() != eager():
            raise ValueError("the two sides chose different tokens")
        rounds = [[milliseconds(eager), milliseconds(served)] for _ in range(3)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        rate = batch * tokens * 1e3 / ours
        print(f"batch {batch}: {rate:.1f} tokens/s, in {ours / theirs:.2f} times eager's time")


if __name__ == "__main__":
    main()
