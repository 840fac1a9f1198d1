"""What is remembered between compilations is bounded."""

import torch

import ktir
from ktir.support import memo


def test_a_compilation_forgets_what_has_piled_up():
    double = memo.memoized(lambda n: 2 * n)
    for count, kept in ((5000, 0), (3, 3)):
        memo.make_room()
        assert [double(n) for n in range(count)][-1] == 2 * count - 2
        ktir.compile(torch.neg, (torch.ones(2, 64).half(),))
        assert double.cache_info().currsize == kept
