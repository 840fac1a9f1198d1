"""IBM's dialects, as far as KTIR kernels use them."""
