"""The requests that vLLM's scheduler is running, and the work that each of its steps asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheGroup

from ktir.integrations.hugging_face.paged_model import Work
from ktir.integrations.hugging_face.pages import Group


@dataclass
class _Request:
    tokens: list[int]
    pages: list[list[int]]
    done: int
    """How many of the tokens the cache has."""


def departed(step: SchedulerOutput) -> set[str]:
    """Names the requests to forget before a step. One that is sent whole again starts afresh."""
    again = (new.req_id for new in step.scheduled_new_reqs)
    return {*step.finished_req_ids, *(step.preempted_req_ids or ()), *again}


class Sequences:
    """Follows the scheduler, which sends a request whole once and then only what has changed."""

    def __init__(self, groups: Sequence[Group], theirs: Sequence[KVCacheGroup]) -> None:
        self._groups = [(x, y.block_size) for x, y in zip(groups, theirs, strict=True)]
        self._requests: dict[str, _Request] = {}

    def advance(self, step: SchedulerOutput) -> dict[str, Work]:
        """Gives each scheduled request's work, in the order in which to do it.

        A new request may read a page that an earlier one fills in this very step, so vLLM's order
        must be kept. Only running requests depend on no other. Those with one token go first, so
        that they share a launch.
        """
        for name in departed(step):
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            tokens, pages = [*new.prefill_token_ids], [[*each] for each in new.block_ids]
            self._requests[new.req_id] = _Request(tokens, pages, new.num_computed_tokens)
        old, counts = step.scheduled_cached_reqs, step.num_scheduled_tokens
        for name, added in zip(old.req_ids, old.new_block_ids, strict=True):
            for listed, more in zip(self._requests[name].pages, added or (), strict=False):
                listed.extend(more)
        first = [name for name in old.req_ids if counts[name] == 1]
        return {name: self._take(name, counts[name]) for name in dict.fromkeys([*first, *counts])}

    def wants_token(self, name: str) -> bool:
        """Tells whether the last step reached the end of the request's tokens."""
        return self._requests[name].done == len(self._requests[name].tokens)

    def append(self, name: str, token: int) -> None:
        self._requests[name].tokens.append(token)

    def _take(self, name: str, count: int) -> Work:
        request = self._requests[name]
        start, stop = request.done, request.done + count
        request.done = stop
        pages = [
            # The state after a token lies in the page that would hold that token.
            [listed[(start - 1) // size] if start else 0, listed[(stop - 1) // size]]
            if group.recurs
            else listed
            for (group, size), listed in zip(self._groups, request.pages, strict=True)
        ]
        return Work(request.tokens[start:stop], start, pages)
