"""Running a test under one of PyTorch's precisions for float32 matmuls."""

from contextlib import contextmanager

import torch


@contextmanager
def matmul_precision(name):
    """It also serves as a decorator."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
