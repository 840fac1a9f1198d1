"""`python -m ktir.spyre script.py ...` runs a script, or a module, with the device registered."""

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path


def _is_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module's package exists, but lacks something that it needs
        return False


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m ktir.spyre", description='Run a script with "spyre" as a torch device.'
    )
    parser.add_argument("-m", action="store_true", help="the script is the name of a module")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    start = 2 if sys.argv[1:2] == ["-m"] else 1
    script = (given := parser.parse_args(sys.argv[1 : start + 1])).script
    del sys.argv[:start]
    if given.m:
        if not _is_module(script):
            parser.error(f"there is no module named {script}")
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        if not Path(script).is_file():
            parser.error(f"{script} is not a file")
        sys.path.insert(0, str(Path(script).resolve().parent))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
