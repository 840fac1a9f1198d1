import gc
import os
from importlib import import_module
from unittest.mock import patch

# Each worker has one core, where a library's idle threads would only spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# The simulator's own threads are under test, so it keeps them. NumPy reads the variable first.
import_module("numpy")
with patch.dict(os.environ, OMP_NUM_THREADS="16"):
    import_module("ktir.sim")


def pytest_collection_finish():
    """A full collection would walk all that the tests have imported, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
