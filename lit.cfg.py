"""lit runs every `.mlir` file under test/, with this environment's tools on PATH."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]  # injected by lit
root = Path(__file__).parent

config.name = "ktir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
# lit excludes by name at any depth, and test/ repeats the names of the source folders.
config.excludes = {"Inputs", *os.listdir(root)} - {"test", *os.listdir(root / "test")}
config.test_source_root = str(root)
config.test_exec_root = str(root / "build" / "lit")
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
