"""Torch-Spyre's own tests, run against our torch device.

    python benchmarks/torch_spyre_tests.py CHECKOUT [device] [ops] [-k PATTERN] [--log FILE]

CHECKOUT is a clone of Torch-Spyre, which need not be built. Its tests run unedited. Those that
it expects to fail on the card are run like any other, and those that it skips are left out.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol
from torch.utils._pytree import tree_leaves

import ktir
import ktir.spyre
from ktir.integrations.device import eager

SUITES = {
    "device": [
        *("test_spyre.py", "test_stream.py", "test_spyre_generator.py", "test_modules.py"),
        *("test_fallbacks.py", "test_allocator_e2e.py", "tensor/test_resize.py"),
    ],
    "ops": [f"inductor/test_{name}.py" for name in ("overwrite", "fp8_operations", "inductor_ops")],
}
TOO_LARGE = "left out for the size of an input"
TOO_LONG = "stopped at the time limit"
TESTS_IN_A_FORK = 400
CRASH = "crashes"
WRONG = "gives other values"
REASONS = {
    r"test_allocation_size[^$]*but got 4\.": "expects a storage's size to count its padding",
    r"test_mm_autocast_fp32[^$]*'dtype' do not": "compares autocast with a run that has none",
    r"DID NOT RAISE|not raised": "expects a refusal of something that works here",
    r"DID NOT WARN": "expects a warning of the host for an op that needs none here",
    r"does not support int64|int64 downcast": "expects the warning that int64 is narrowed",
    r"torch_spyre|_device_daemon|spyre\.inductor": "uses the insides of Torch-Spyre",
    r"no generated source": "reads the code that Inductor generates",
    r"missing 1 required positional argument: .enable_gqa": "has a fault of its own",
    r"device_tensor_layout was not updated": "expects a tensor to change its layout",
    r"Generator": "needs a generator on the device",
    r"tensor\(.*device='spyre|Regex pattern did not match": "expects other wording",
    r"not implemented for '": "PyTorch's CPU, which is the reference, refuses it too",
    r"not close|not equal|mismatch": WRONG,
}


class Names:
    """An enum of Torch-Spyre's C++ module. Tables that list test cases only name its members."""

    def __getattr__(self, name):
        return name


def lend_tables(checkout):
    """The op tests read their lists of dtypes from Python files of the package."""
    sys.modules["torch_spyre._inductor"].__path__.append(str(checkout / "torch_spyre/_inductor"))
    sys.modules["torch_spyre"].__path__.append(str(checkout / "torch_spyre"))
    for name in "DataFormats", "ElementArrangement":
        setattr(sys.modules["torch_spyre._C"], name, type(name, (Names,), {})())


class WithoutLargeTensors(torch.overrides.TorchFunctionMode):
    """The op tests make all their inputs as they are imported, which takes 7 GB."""

    def __init__(self, largest):
        super().__init__()
        self._largest = largest

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.randn, torch.rand, torch.empty):
            shell = function(*args, **(kwargs or {}) | {"device": "meta"})
            if shell.numel() > self._largest:
                return shell
        return function(*args, **kwargs or {})


class Runner:
    """A pytest plugin. Tests run in a fork, which is replaced if one kills it or takes too long."""

    def __init__(self, arguments, log, known):
        self._known = known
        self.counts, self._arguments, self._log = Counter(), arguments, log

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self):
        with WithoutLargeTensors(self._arguments.largest):
            return (yield)

    def pytest_collectreport(self, report):
        if report.failed:
            pytest.exit(f"cannot read {report.nodeid}:\n{report.longreprtext}", 2)

    def pytest_runtestloop(self, session):
        context, known = multiprocessing.get_context("fork"), self._known
        self.counts.update(known[item.nodeid] for item in session.items if item.nodeid in known)
        random.Random(0).shuffle(session.items)  # so that a run cut short is a fair sample
        while batch := [x for x in session.items if x.nodeid not in known][:TESTS_IN_A_FORK]:
            ours, theirs = context.Pipe(duplex=False)
            (worker := context.Process(target=self._work, args=(batch, theirs))).start()
            theirs.close()
            for item in batch:
                try:
                    self._note(item, *ours.recv())
                except EOFError:
                    worker.join()
                    self._note(item, TOO_LONG if worker.exitcode == -signal.SIGPROF else CRASH, "")
                    break
            worker.join()
        return True

    def _note(self, item, outcome, message):
        self.counts[outcome] += 1
        self._known[item.nodeid] = outcome
        entry = {"test": item.nodeid, "outcome": outcome, "message": message}
        print(json.dumps(entry), file=self._log, flush=True)

    def _work(self, items, pipe):
        for item, following in zip(items, [*items[1:], None], strict=True):
            signal.setitimer(signal.ITIMER_PROF, self._arguments.seconds)
            inputs = tree_leaves([cell.cell_contents for cell in item.function.__closure__ or ()])
            if any(isinstance(x, torch.Tensor) and x.is_meta for x in inputs):
                pipe.send((TOO_LARGE, ""))
                continue
            eager.WARNED.clear()
            torch.compiler.reset()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ktir.HostOpWarning)
                reports = runtestprotocol(item, log=False, nextitem=following)
            uses_host = any(each.category is ktir.HostOpWarning for each in caught)
            pipe.send(verdict(reports, uses_host))
        signal.setitimer(signal.ITIMER_PROF, 0)


def verdict(reports, uses_host):
    if message := "".join(report.longreprtext for report in reports if report.failed):
        error = "\n".join(re.findall(r"^E +(.*)", message, re.MULTILINE)) or message
        name = reports[0].nodeid.rpartition("::")[2]
        known = (why for pattern, why in REASONS.items() if re.search(pattern, f"{name}: {error}"))
        return next(known, error.partition("\n")[0][:120]), message
    if any(report.skipped for report in reports):
        return "skipped by Torch-Spyre", ""
    return "passes, with an op on the host" if uses_host else "passes", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("suites", nargs="*", default=list(SUITES), metavar="device|ops")
    parser.add_argument("-k", default="", help="runs only the tests that match, as in pytest")
    parser.add_argument(
        "--largest", type=int, default=1 << 24, help="the most elements in an input"
    )
    parser.add_argument("--seconds", type=float, default=20, help="the CPU time for one test")
    parser.add_argument(
        "--log",
        default=os.devnull,
        help="a line of JSON for each test; a later run goes on from it",
    )
    arguments = parser.parse_args()
    if not (tests := arguments.checkout.resolve() / "tests").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of Torch-Spyre")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite named {min(unknown)}")
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    lend_tables(tests.parent)
    options = ["-c", os.devnull, "--rootdir", str(tests), "--noconftest", "--runxfail", "-qq"]
    options += ["-p", "no:cacheprovider", "--tb=short", "--no-summary", "-k", arguments.k]
    counts = {}
    with open(arguments.log, "a+") as log:
        log.seek(0)
        known = {entry["test"]: entry["outcome"] for entry in map(json.loads, log)}
        for suite in arguments.suites:
            runner, files = (
                Runner(arguments, log, known),
                [str(tests / name) for name in SUITES[suite]],
            )
            if pytest.main([*options, *files], [runner]) not in (0, 5):
                sys.exit(f"pytest could not run the {suite} tests")
            counts[suite] = runner.counts
            print(f"{suite}: {runner.counts.total()} tests")
            for outcome, count in runner.counts.most_common():
                print(f"{count:6} {outcome}")
    sys.exit(any(each[WRONG] or each[CRASH] for each in counts.values()))


if __name__ == "__main__":
    main()
