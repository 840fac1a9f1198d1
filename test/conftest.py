import gc
import os

# Each worker has one core, where a library's idle threads would only spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """A full collection would walk all that the tests have imported, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
