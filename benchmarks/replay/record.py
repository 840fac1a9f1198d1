"""One side of a replay: export the cases with the ktir in SITE, through its released API alone.

python -m benchmarks.replay.record SITE OUT REGEX
"""

import gc
import json
import re
import sys
import time
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import ktir
from benchmarks.replay.case import CASES, Case, f16


def yardstick() -> float:
    """The CPU time of work that ktir has no part in, which tells how loaded the machine is."""
    start = time.process_time()
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),))
    return time.process_time() - start


def export(case: Case, out: Path) -> dict[str, float | str]:
    torch.manual_seed(0)
    model, args, kwargs = case.build()
    gc.freeze()  # or one case would pay for scanning all that came before it
    unit, start = yardstick(), time.process_time()
    program = ktir.compile(model, args, kwargs, **case.options)
    compiled = time.process_time()
    for schema in ("lean", "classic"):
        program.export_superdsc(out / schema, schema=schema)
    program.export_ktir(out / "ktir")
    times = {"compile": compiled - start, "export": time.process_time() - compiled}
    return times | {"yardstick": unit, "modelled_us": program.report().to_dict()["time_us"]}


def main(site: str, out: str, pattern: str) -> None:
    assert Path(ktir.__file__).parents[1].samefile(site), f"imported {ktir.__file__}"
    warnings.simplefilter("ignore", ktir.HostOpWarning)
    for module in ("models", "drawn"):
        import_module(f"benchmarks.replay.{module}")
    if not (names := [name for name in CASES if re.search(pattern, name)]):
        sys.exit(f"no case matches {pattern!r}; there are {', '.join(CASES)}")
    with TemporaryDirectory() as folder:  # keeps imports out of the times
        export(Case(lambda: (torch.nn.Softmax(-1), (f16(2, 2),), {}), {}), Path(folder))
    results = {}
    for name in names:
        try:
            results[name] = export(CASES[name], Path(out, name))
        except Exception as error:
            traceback.print_exc(limit=-3)
            results[name] = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    Path(out).mkdir(parents=True, exist_ok=True)
    Path(out, "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
