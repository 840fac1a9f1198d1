"""`python -m ktir.spyre script.py ...` runs a script with the device registered."""

import argparse
import runpy
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m ktir.spyre", description='Run a script with "spyre" as a torch device.'
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    script = parser.parse_args(sys.argv[1:2]).script
    if not script.is_file():
        parser.error(f"{script} is not a file")
    del sys.argv[0]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
