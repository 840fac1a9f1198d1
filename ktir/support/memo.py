"""One bound for all that is remembered from one compilation to the next."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper

Result = TypeVar("Result")

_MOST_OF_ONE, _MOST_CARRIED_OVER = 1 << 14, 1 << 12
_memos: list["_lru_cache_wrapper[object]"] = []


def memoized(function: Callable[..., Result]) -> "_lru_cache_wrapper[Result]":
    """For a function whose results can be worked out again."""
    _memos.append(memo := lru_cache(_MOST_OF_ONE)(function))
    return memo


def make_room() -> None:
    """Small programs share their results. Those of larger ones would only pile up in a server."""
    if sum(memo.cache_info().currsize for memo in _memos) > _MOST_CARRIED_OVER:
        for memo in _memos:
            memo.cache_clear()
