"""Comparing how tensors lie in memory, and what a write to each one reaches."""

import torch


def layout_of(tensors):
    """For each tensor: the first one in its storage, its shape, its offset and its strides."""
    addresses = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
    return [
        (
            addresses.index(address),
            tuple(x.shape),
            x.storage_offset(),
            [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1],
        )
        if address
        else tuple(x.shape)
        for x, address in zip(tensors, addresses, strict=True)
    ]


def assert_same_memory(ours, theirs):
    """Both lists have equal values, laid out and shared alike."""
    assert layout_of(ours) == layout_of(theirs)
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)
