"""Time compilation against torch.export and a cold Inductor compile.

    python benchmarks/compile_time.py [--repeats N] [PART ...]

Every timing is taken in a new process, so no cache is warm. Each tool first handles a toy
model there, which leaves its imports out. Exits with 1 if a figure is over its limit.
"""

import argparse
import compileall
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "test"))

TOLERANCE = 2e-2
CHAIN = 1024


class Sample(NamedTuple):
    seconds: float
    peak_mib: float
    added_mib: float


def load(name: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    import torch
    from transformers.utils import logging

    from helpers import models, workloads

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if name.isdigit():
        return workloads.pointwise_chain(int(name)), tuple(torch.randn(2, 256, 512).half()), {}
    if ":" in name:
        kind, size = name.split(":")
        return workloads.GROWING[kind](int(size)), (torch.randn(8, 64).half(),), {}
    model, inputs = models.granite_8b(512) if name == "granite" else models.checkpoint(name)
    model.config.use_cache = False  # torch.export refuses a cache among the results
    return model, (), inputs


def export(model: Any, args: Any, kwargs: Any) -> None:
    import torch

    torch.export.export(model, args, kwargs)


def inductor(model: Any, args: Any, kwargs: Any) -> None:
    import torch

    with torch.no_grad():
        torch.compile(model.float())(*args, **kwargs)


def compile_only(model: Any, args: Any, kwargs: Any) -> None:
    import ktir

    ktir.compile(model, args, kwargs, strict=True).ir("loops", pretty=False)


def compile_and_run(model: Any, args: Any, kwargs: Any) -> Any:
    import ktir

    return ktir.compile(model, args, kwargs, strict=True)(*args, **kwargs)


def compile_and_export(model: Any, args: Any, kwargs: Any) -> None:
    import ktir

    with tempfile.TemporaryDirectory() as folder:
        ktir.compile(model, args, kwargs, strict=True).export_superdsc(folder)


def in_this_process(tool: Callable[..., Any], name: str) -> Sample:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        import torch

        from helpers.oracle import error, reference

        model, args, kwargs = load(name)
        if tool is inductor:  # Inductor's own precision on a CPU
            kwargs = {k: x.float() if x.is_floating_point() else x for k, x in kwargs.items()}
        toy = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU())
        tool(
            toy.half(),
            (torch.ones(2, 64, dtype=torch.float32 if tool is inductor else torch.half),),
            {},
        )
        before, start = peak_mib(), time.perf_counter()
        result = tool(model, args, kwargs)
        sample = Sample(time.perf_counter() - start, peak_mib(), peak_mib() - before)
    if result is not None and error(result, reference(model, *args, **kwargs)) > TOLERANCE:
        raise RuntimeError(f"{name} gave a wrong result")
    return sample


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(repeats: int, *jobs: tuple[Callable[..., Any], str]) -> list[Sample]:
    """The jobs take turns, so that a slow spell of the machine falls on all of them."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rounds = [[pool.apply(in_this_process, job) for job in jobs] for _ in range(repeats)]
    return [Sample(*map(median, zip(*job, strict=True))) for job in zip(*rounds, strict=True)]


def show(what: str, ours: float, peer: str, theirs: float, limit: float, unit: str = "s") -> bool:
    figures = f"{ours:8.2f} {unit:3} {peer:>18} {theirs:8.2f} {unit:3}"
    print(f"{what:36}{figures} ratio {ours / theirs:5.2f} (<= {limit})", flush=True)
    return ours / theirs <= limit


def models(repeats: int) -> list[bool]:
    met = []
    for name, limit in {"bert": 1.6, "vit": 2.0, "smollm2": 0.7}.items():
        row = partial(show, f"{name}, compile and first run")
        jobs = ((tool, name) for tool in (compile_and_run, export, inductor))
        ours, exported, cold = (sample.seconds for sample in measure(repeats, *jobs))
        met += [row(ours, "torch.export", exported, limit), row(ours, "cold Inductor", cold, 0.2)]
    return met


def second_bucket() -> float:
    import torch

    import ktir

    model, _, inputs = load("bert")
    sizes = {name: {1: torch.export.Dim("length", max=512)} for name in inputs}
    short, long = ({n: x[:, :1].repeat(1, k) for n, x in inputs.items()} for k in (40, 100))
    program = ktir.compile(model, kwargs=short, dynamic_shapes=sizes, strict=True)
    program.ir("loops", pretty=False)
    start = time.perf_counter()
    program.select(program.entries["main"], (), long).stages["loops"]
    return time.perf_counter() - start


def bucket(repeats: int) -> list[bool]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours = median(pool.apply(second_bucket) for _ in range(repeats))
    (peer,) = measure(repeats, (export, "bert"))
    return [show("bert, a second bucket", ours, "torch.export", peer.seconds, 0.6)]


def cache(repeats: int) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, KTIR_CACHE_DIR=folder):
        measure(1, (compile_only, "bert"))
        ours, peer = measure(repeats, (compile_only, "bert"), (export, "bert"))
    return [show("bert, with a warm cache", ours.seconds, "torch.export", peer.seconds, 1.5)]


def growth(repeats: int) -> list[bool]:
    from helpers.workloads import GROWING

    met = []
    for kind in GROWING:
        small, large = measure(repeats, *((compile_only, f"{kind}:{n}") for n in (100, 1000)))
        row = partial(show, f"1000 {kind}")
        met.append(row(large.seconds, "100", small.seconds, 13))
        met.append(row(large.added_mib, "100", small.added_mib, 13, "MiB"))
    return met


def show_growth(what: str, *runs: Callable[[], object]) -> list[bool]:
    """Compares a run with one of ten times the size, in time and in Python's memory."""
    seconds, peaks = [], []
    for run in runs:
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
        tracemalloc.start()
        run()
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    row = partial(show, f"ten times the {what}")
    return [row(seconds[1], "once", seconds[0], 13), row(peaks[1], "once", peaks[0], 13, "MiB")]


def loops(_: int) -> list[bool]:
    """Verifies the export of a recurrence, which is one time loop."""
    import torch

    import ktir

    layer = torch.nn.LSTM(64, 64).half()
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        for folder, steps in (short, 400), (long, 4000):
            ktir.compile(layer, torch.ones(steps, 8, 64).half()).export_superdsc(folder)
        ktir.superdsc.verify(short)
        runs = (partial(ktir.superdsc.verify, folder) for folder in (short, long))
        return show_growth("trips to verify", *runs)


def memory(_: int) -> list[bool]:
    """A server's process, before and after 200 compilations that follow the first 50."""
    import torch
    from simulate import memory as status

    import ktir

    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True).half().eval()
    sizes = []
    for number in range(1, 251):
        x = torch.randn(1, number * 7 % 307, 128).half()
        ktir.compile(layer, (x,))(x)
        gc.collect()
        sizes.append(status("RssAnon"))
    return [show("200 more shapes", max(sizes), "the first 50", max(sizes[:50]), 1.05, "MiB")]


def granite(repeats: int) -> list[bool]:
    ours, peer = measure(repeats, (compile_and_export, "granite"), (export, "granite"))
    row = partial(show, "Granite 8B, module to SuperDSC")
    return [
        row(ours.seconds, "torch.export", peer.seconds, 0.25),
        row(ours.peak_mib, "limit", 2048, 1, "MiB"),
    ]


def chain(repeats: int) -> list[bool]:
    jobs = (compile_only, str(CHAIN)), (compile_only, str(10 * CHAIN)), (export, str(CHAIN))
    short, long, peer = measure(repeats, *jobs)
    row, base = partial(show, f"{10 * CHAIN} pointwise ops"), f"{CHAIN} ops"
    return [
        show(f"{CHAIN} pointwise ops", short.seconds, "torch.export", peer.seconds, 5),
        row(long.seconds, base, short.seconds, 12),
        row(long.added_mib, base, short.added_mib, 12, "MiB"),
    ]


def opt(repeats: int) -> list[bool]:
    def seconds(*command: Any) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    tool, file = (
        Path(sys.executable).with_name("ktir-opt"),
        ROOT / "test/passes/sticks/stickify.mlir",
    )
    commands = (
        (tool, file, "--split-input-file", "--ktir-stickify"),
        (sys.executable, "-c", "import torch_mlir.ir"),
    )
    rounds = [[seconds(*command) for command in commands] for _ in range(5 * repeats)]
    ours, peer = (median(column) for column in zip(*rounds, strict=True))
    return [show("ktir-opt on a small file", ours, "importing MLIR", peer, 2)]


def main() -> None:
    every = models, bucket, cache, granite, chain, growth, loops, memory, opt
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for package in ("ktir", "dialect", "passes", "tools"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as pip has done for the peers
    results = [met for name in options.parts or parts for met in parts[name](options.repeats)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
