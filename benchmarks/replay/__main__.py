"""Compare what the working tree exports with what a git commit does, byte for byte.

    python -m benchmarks.replay [REV] [-k REGEX] [--fresh]

Each side compiles the cases in a process of its own, into build/replay. The commit's side is kept
for the next run. Exits with 1 if a file differs, or if the working tree cannot compile a case.
"""

import argparse
import compileall
import difflib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import version
from itertools import islice
from operator import truediv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "replay"
LIBRARIES = ("torch", "torch-mlir", "transformers", "numpy")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "SENCORES": "32", "LX_PLANNING": "1"}
MOST_DIFFS, MOST_LINES, WIDTH = 3, 20, 160

Results = dict[str, dict[str, float | str]]


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"replay: `git {' '.join(arguments)}` failed")
    return done.stdout


def install(commit: str, folder: Path) -> Path:
    """Arrange a commit's packages as its pyproject.toml maps them, and give the path to import."""
    subprocess.run(["tar", "x", "-C", folder], input=git("archive", commit), check=True)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    for package, source in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(folder / source, folder.joinpath("site", *package.split(".")))
    compileall.compile_dir(folder / "site", quiet=1)  # or late imports would count as compiling
    return folder / "site"


def record(site: Path, out: Path, pattern: str) -> None:
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-P", "-m", "benchmarks.replay.record", site, out, pattern]
    path = {"PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    if subprocess.run(command, env=os.environ | ENVIRONMENT | path).returncode:
        sys.exit(f"replay: nothing was recorded for {site}")


def recorded_at(commit: str, pattern: str, fresh: bool) -> Path:
    """The pattern is part of the key, since a case compiles faster after others like it."""
    sources = [path.read_text() for path in sorted(HERE.glob("[a-z]*.py"))]
    key = repr([sources, pattern, str(ROOT), sys.version, *map(version, LIBRARIES)])
    out = BUILD / f"{commit[:12]}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    if fresh or not (out / "results.json").exists():
        print(f"compiling with {commit[:7]}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            record(install(commit, Path(folder)), out, pattern)
    return out


def files_in(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def diff(name: str, old: bytes | None, new: bytes | None) -> list[str]:
    if old is None or new is None:
        return [f"only in the {'working tree' if old is None else 'commit'}"]
    sides = [content.decode(errors="replace") for content in (old, new)]
    if name.endswith(".json"):
        sides = [json.dumps(json.loads(side), indent=1) for side in sides]
    lines = difflib.unified_diff(*(side.splitlines() for side in sides), n=2, lineterm="")
    return [line[:WIDTH] for line in islice(lines, 2, 2 + MOST_LINES)] or ["spelled differently"]


def compare(before: Path, after: Path) -> int:
    """Print how two recordings differ, and give the number of cases that differ or fail."""
    was, now = (json.loads((side / "results.json").read_text()) for side in (before, after))
    faults = files = 0
    for case in now:
        old, new = files_in(before / case), files_in(after / case)
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        files += len(new)
        if "error" in now[case]:
            print(f"{case}: fails in the working tree: {now[case]['error']}")
        elif "error" in was[case]:
            print(f"{case}: fails in the commit: {was[case]['error']}")
        elif changed:
            times = f"{was[case]['modelled_us']:,.1f} -> {now[case]['modelled_us']:,.1f} us"
            print(f"{case}: {len(changed)} of {len(old | new)} files differ; modelled {times}")
            if faults < MOST_DIFFS:
                # The lists of files change with any file's name, and say the least.
                name = min(changed, key=lambda n: (n not in old or n not in new, "/." in n, n))
                print(f"  {name}", *diff(name, old.get(name), new.get(name)), sep="\n    ")
        else:
            continue
        faults += 1
    print(f"{faults} of {len(now)} cases differ or fail ({files:,} files)")
    print_times(was, now)
    return faults


def print_times(was: Results, now: Results) -> None:
    timed = [case for case in now if "error" not in was[case] | now[case]]

    def seconds(step: str) -> list[float]:
        return [sum(float(side[case][step]) for case in timed) for side in (now, was)]

    for step in ("compile", "export") if timed else ():
        new, old = seconds(step)
        load = truediv(*seconds("yardstick"))
        print(
            f"{step}: {new / old / load:.2f} times the commit's "
            f"({new:.1f} s of CPU against {old:.1f} s, on a machine {load:.2f} times as slow)"
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="replay", description=__doc__.partition("\n")[0])
    parser.add_argument("rev", nargs="?", default="HEAD", help="any commit since release 0.1.0")
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose names match")
    parser.add_argument("--fresh", action="store_true", help="compile with the commit again")
    options = parser.parse_args()
    commit = git("rev-parse", "--verify", f"{options.rev}^{{commit}}").decode().strip()
    before, after = recorded_at(commit, options.k, options.fresh), BUILD / "working"
    print("compiling with the working tree", flush=True)
    record(ROOT, after, options.k)
    if faults := compare(before, after):
        print(f"for all of it: diff -r {os.path.relpath(before)} {os.path.relpath(after)}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
