"""Checkpoints behind sentence-transformers and pipelines, with `model.compile(backend="ktir")`.

    python benchmarks/drop_in.py [--batch N] [--half] [embed rerank classify find_entities]

Each runs on 200 texts of mixed lengths. The last columns compare a call with the same call through
`ktir.compile` and `dynamic_shapes`, in the worst of the buckets.
"""

import argparse
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.export import Dim
from transformers.utils import logging

import ktir

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from helpers import text_tasks
from helpers.oracle import error

TASKS = {task.__name__: task for task in text_tasks.CHECKPOINTS}


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def latency_us(run):
    with ktir.profile() as profile:
        run()
    return sum(each.report().totals()["latency_us"] for each in profile.programs)


def call_ratios(model, args, kwargs, repeats):
    """Gives the modelled latency and the CPU time of a call, each over that of `ktir.compile`."""
    features = args[0] if args and isinstance(args[0], Mapping) else kwargs
    tensors = {name: x for name, x in features.items() if torch.is_tensor(x)}

    def call(forward, tensors):
        given = type(features)({**features, **tensors})
        return forward(**given) if features is kwargs else forward(given, **kwargs)

    def forward(tensors):
        return {x: y for x, y in call(model.forward, tensors).items() if x not in features}

    length = {1: Dim("length", max=512)}
    program = ktir.compile(forward, dynamic_shapes=[dict.fromkeys(tensors, length)])
    runs = lambda: call(model, tensors), lambda: program(tensors)
    ours, theirs = map(latency_us, runs)
    times = zip(*([seconds(run) for run in runs] for _ in range(repeats)), strict=True)
    fastest, peer = map(min, times)
    return ours / theirs, fastest / peer


def measure(task, flags):
    torch.compiler.reset()
    model, run = task(text_tasks.CHECKPOINTS[task], flags.batch)
    calls = {}

    def note(_, args, kwargs):
        features = args[0] if args and isinstance(args[0], Mapping) else kwargs
        bucket = max(features["input_ids"].shape[1] - 1, 63).bit_length()
        calls[bucket] = tuple(type(x)(x) if x is features else x for x in args), dict(kwargs)

    with model.register_forward_pre_hook(note, with_kwargs=True):
        expected = run(texts := text_tasks.texts())
    if flags.half:
        model.half()
    model.compile(backend="ktir")
    with ktir.profile() as profile, text_tasks.resident_uploads() as uploads:
        found = run(texts)
    uploaded = sum(uploads) / sum(each.numel() for each in model.parameters())
    with torch.inference_mode():
        ratios = [call_ratios(model, *call, flags.repeats) for call in calls.values()]
    modelled, cpu = map(max, zip(*ratios, strict=True))
    print(
        f"{task.__name__:14} {error(found, expected):8.1e} {profile.to_dict()['compilations']:13}"
        f" {uploaded:8.2f} {modelled:9.2f} {cpu:9.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--half", action="store_true")
    flags = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    print("task              error  compilations  uploads  modelled  CPU time")
    for name in flags.tasks:
        measure(TASKS[name], flags)


if __name__ == "__main__":
    main()
