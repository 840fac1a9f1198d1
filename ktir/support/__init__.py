"""Plumbing that knows nothing of compilers."""
