"""One bound for every cache that outlives a compilation."""

from functools import lru_cache

memoized = lru_cache(maxsize=1 << 14)
"""Large enough for all that one model derives, and small enough for a server that compiles many."""
