"""Other people's data, which the project may read but not hold."""

import os
from pathlib import Path

import pytest


def reference_path(*parts):
    """A path under KTIR_REFERENCE_DATA; skips the test when that is unset."""
    root = os.environ.get("KTIR_REFERENCE_DATA")
    if not root:
        pytest.skip("KTIR_REFERENCE_DATA is not set")
    return Path(root, *parts)
