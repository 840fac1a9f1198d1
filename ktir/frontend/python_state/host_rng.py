"""Python's and NumPy's global generators, which a trace cannot see into."""

import pickle
import random

import numpy as np


def state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def restore(saved: bytes) -> None:
    pythons, numpys = pickle.loads(saved)
    random.setstate(pythons)
    np.random.set_state(numpys)
