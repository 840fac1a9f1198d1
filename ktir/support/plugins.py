"""Running a user's Python file or module, which may define passes or build a model."""

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ktir.errors import Error

FACTORY = re.compile(r"(.+\.py):(\w+)")
"""This matches the name of a function in a file, as in `models.py:tiny`."""


def import_source(name: str) -> ModuleType:
    """Import `path/to/file.py`, with its folder on the path as for a script, or a dotted name."""
    with running(name):
        if not name.endswith(".py"):
            return importlib.import_module(name)
        path = Path(name).resolve()
        if not path.is_file():
            raise Error(f"cannot read {name}: there is no such file")
        key = f"ktir_user_{path.stem}".replace(".", "_")
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec and spec.loader  # any .py file has both
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


@contextmanager
def running(what: str) -> Iterator[None]:
    """Turn an exception in someone else's code into one line that says where it was raised."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frames_outside = [frame for frame in frames[2:] if "importlib" not in frame.filename]
        place = "".join(f" ({frame.filename}:{frame.lineno})" for frame in frames_outside[-1:])
        raise Error(f"{what} raised {type(error).__name__}: {error}{place}") from error
