"""Sweep PyTorch's own OpInfo samples in float16, and count the ops that ktir gets right.

    python benchmarks/opinfo.py [--eager] [--workers 2] [--json FILE] [-v] [PATTERN ...]

Each sample is compiled, run under the checker and compared with PyTorch in float32.
With --eager, one sample of each op runs on the torch device "spyre" instead.
docs/coverage.md defines the verdicts. The exit status is 1 if any op is wrong or broken.
"""

import argparse
import importlib
import json
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree

import ktir
from ktir.accuracy import deviation

SAMPLES = 10
THRESHOLD = 2e-2
SECONDS_PER_OP = 300

VERDICTS = {
    "wrong": "wrong",
    "broken": "crashed, hung or faulted",
    "refused": "refused",
    "host": "right on the host",
    "arithmetic": "right on the device, with arithmetic",
    "moved": "right on the device, by moving data only",
    "idle": "right with no device work",
}
"""An op gets the first of these that any of its samples gets."""
MOVES = {"identity", "ReStickifyOpHBM", "dl16tofp32", "fp32todl16"}
UNDEFINED = ("*empty*", "rand*", "resize_", "resize_as_")
"""Ops whose results are random or uninitialised, besides those that OpInfo runs under a seed."""


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def is_repeatable(op: Any) -> bool:
    names = getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_random = "wrapper_set_seed" in names and "attention" not in op.name
    return not is_random and not any(fnmatchcase(op.name, pattern) for pattern in UNDEFINED)


OPS = {
    op.full_name: op
    for op in opinfo.op_db
    if torch.float16 in op.supported_dtypes("cpu") and is_repeatable(op)
}


def judge(op: Any, sample: Any, eagerly: bool) -> Outcome | None:
    """None if the sample has no repeatable answer in PyTorch."""
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given: torch.Tensor) -> list[torch.Tensor]:
        supply = iter(given)
        filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, tree)
        return [torch.as_tensor(x) for x in pytree.tree_leaves(op(first, *args, **kwargs))]

    try:
        state = torch.get_rng_state()
        eager = function(*(x.clone() for x in tensors))
    except Exception:
        return None
    if not torch.equal(state, torch.get_rng_state()):
        return None
    try:
        ours, on_host, opfuncs = (_on_the_device if eagerly else _compiled)(function, tensors)
    except ktir.CheckError as error:
        return Outcome("broken", str(error))
    except ktir.Error as error:
        return Outcome("broken" if "ktir-opt" in str(error) else "refused", str(error))

    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in eager]:
        return Outcome("wrong", "a result has another shape or dtype")
    worst = max(map(_error, ours, _reference(function, tensors, eager), eager), default=0.0)
    if worst > THRESHOLD:
        return Outcome("wrong", f"error {worst:.3g}")
    if on_host:
        return Outcome("host", ", ".join(sorted(set(on_host))))
    return Outcome("arithmetic" if opfuncs - MOVES else "moved" if opfuncs else "idle")


def _compiled(function: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """The results, the ops that ran on the host, and the OpFuncs."""
    program = ktir.compile(function, tuple(tensors))
    ours, report = program.check(*(x.clone() for x in tensors)), program.report().to_dict()
    return ours, report["host_ops"], {entry["opfunc"] for entry in report["ops"]}


def _on_the_device(function: Any, tensors: Sequence[torch.Tensor]) -> Any:
    from ktir.integrations.device import eager

    eager.WARNED.clear()
    with ktir.profile() as profile:
        try:
            ours = [x.cpu() for x in function(*(x.to("spyre") for x in tensors))]
        except (
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:  # as for an index that must be on the CPU
            raise ktir.Error(str(error)) from None
    ops = (op for program in profile.programs for op in program.report().ops)
    return ours, list(map(str, eager.WARNED)), {op.opfunc for op in ops}


def _reference(function: Any, tensors: Sequence[torch.Tensor], eager: Any) -> Any:
    """PyTorch in float32, unless that changes the question, as it does for a view of the bits."""
    try:
        wide = function(*(x.float() if x.dtype == torch.float16 else x.clone() for x in tensors))
    except RuntimeError:
        return eager
    return wide if [x.shape for x in wide] == [x.shape for x in eager] else eager


def _error(ours: torch.Tensor, wide: torch.Tensor, eager: torch.Tensor) -> float:
    """Giving what PyTorch's float16 gives is right too: an overflow, say, or a tied comparison."""

    def plain(x: torch.Tensor) -> Any:
        x = x.detach().to_dense().resolve_conj()
        return (torch.view_as_real(x.cdouble()) if x.is_complex() else x.double()).numpy()

    if not (ours.is_floating_point() or ours.is_complex()):
        return 0.0 if torch.equal(ours, eager) or torch.equal(ours, wide) else float("inf")
    return min(deviation("", plain(ours), plain(x)).error for x in (wide, eager))


def outcomes_of(name: str, eagerly: bool) -> list[Outcome]:
    torch.manual_seed(0)
    outcomes = []
    samples = list(islice(OPS[name].sample_inputs("cpu", torch.float16), SAMPLES))
    largest = sorted(
        samples,
        key=lambda s: sum(x.numel() for x in pytree.tree_leaves(s.input) if torch.is_tensor(x)),
    )[-1:]
    for n, sample in enumerate(largest if eagerly else samples):
        try:
            outcome = judge(OPS[name], sample, eagerly)
        except Exception as error:
            outcome = Outcome("broken", repr(error))
        if outcome:
            detail = outcome.detail and f"sample {n}: {' '.join(outcome.detail.split())}"
            outcomes.append(outcome._replace(detail=detail))
    return outcomes


def _serve(pipe: Connection, eagerly: bool) -> None:
    if eagerly:
        importlib.import_module("ktir.spyre")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # Attention's samples with dropout are told by their use of the generator, which this hides.
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    while True:
        pipe.send(outcomes_of(pipe.recv(), eagerly))


class _Worker:
    def __init__(self, eagerly: bool) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=_serve, args=(theirs, eagerly), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, name: str) -> None:
        self.name, self.deadline = name, time.monotonic() + SECONDS_PER_OP
        self.pipe.send(name)

    def collect(self) -> list[Outcome] | None:
        """None while it is still at work. One that has died or hung is ended."""
        try:
            if self.pipe.poll():
                return list(self.pipe.recv())
            if time.monotonic() < self.deadline:
                return None
            fate = f"no answer in {SECONDS_PER_OP} s"
        except (EOFError, OSError):
            fate = "the process died"
        self.process.kill()
        self.process.join()
        return [Outcome("broken", fate)]


def sweep(names: Sequence[str], workers: int, eagerly: bool) -> Iterator[tuple[str, list[Outcome]]]:
    pending, busy, idle = list(reversed(names)), [], []  # type: ignore[var-annotated]
    while pending or busy:
        while pending and len(busy) < workers:
            busy.append(idle.pop() if idle else _Worker(eagerly))
            busy[-1].start(pending.pop())
        wait([worker.pipe for worker in busy], timeout=1)
        for worker in list(busy):
            if (outcomes := worker.collect()) is not None:
                busy.remove(worker)
                idle += [worker] if worker.process.is_alive() else []
                yield worker.name, outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of ops, with wildcards")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--json", type=Path, help="write each op's verdict to this file")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every op")
    options = parser.parse_args()
    names = [name for name in OPS if any(fnmatchcase(name, p) for p in options.patterns)]
    if not names or options.workers < 1:
        parser.error("expected a pattern that matches an op, and at least one worker")

    verdicts, samples = {}, 0
    for name, outcomes in sweep(names, options.workers, options.eager):
        if outcomes:
            samples += len(outcomes)
            verdicts[name] = worst = min(outcomes, key=lambda o: list(VERDICTS).index(o.verdict))
            if options.verbose or worst.verdict in ("wrong", "broken"):
                print(f"{worst.verdict:10} {name} {worst.detail}"[:300], flush=True)
    counts = Counter(outcome.verdict for outcome in verdicts.values())
    print(f"\n{len(verdicts)} ops, {samples} samples, PyTorch {torch.__version__}")
    for verdict, meaning in reversed(VERDICTS.items()):
        print(f"{counts[verdict]:5}  {meaning}")
    if options.json:
        rows = {name: outcome._asdict() for name, outcome in sorted(verdicts.items())}
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    return int(counts["wrong"] + counts["broken"] > 0)


if __name__ == "__main__":
    sys.exit(main())
