"""The templates of one model, and the choice of a bucket for each call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ktir.frontend.varying.bucket import Bucket, Misfit, padding_of
from ktir.frontend.varying.ranges import Range
from ktir.frontend.varying.template import Sizes, Template

SMALLEST_LENGTH = 64
"""A stick holds as many. Only an input's first dim, the batch, has smaller buckets."""


class Family:
    """A template and the programs that have been made from it."""

    def __init__(self, template: Template, ranges: Sequence[Range]) -> None:
        self.template, self._padding = template, padding_of(template)
        self._programs: dict[Any, Any] = {}
        self._least: dict[Any, int] = {}
        self._most = dict(template.limits)
        names = (each.name for each in template.signature.inputs)
        forms = dict(zip(names, template.inputs, strict=True))
        for each in ranges:
            shape = forms[each.input].shape
            symbol, is_batch = shape[each.dim], each.dim == 0 and len(shape) > 1
            self._least[symbol] = min(
                self._least.get(symbol, SMALLEST_LENGTH), 1 if is_batch else SMALLEST_LENGTH
            )
            self._most[symbol] = min(self._most.get(symbol, each.most), each.most)

    def program_for(self, sizes: Sizes, compile: Callable[[Bucket], Any]) -> Any:
        """That of the bucket, or of the exact sizes if the graph does not hold at the bucket's."""
        for padded, is_exact in self._candidates(sizes):
            if (key := (is_exact, *padded.items())) not in self._programs:
                bucket = None
                with suppress(*() if is_exact else (Misfit,)):
                    bucket = Bucket(self.template, None if is_exact else self._padding, padded)
                self._programs[key] = bucket and compile(bucket)
            if self._programs[key]:
                break
        return self._programs[key]

    def _candidates(self, sizes: Sizes) -> Iterator[tuple[Mapping[Any, int], bool]]:
        if symbols := self._padding.symbols:
            padded = {s: self._bucket(s, n) if s in symbols else n for s, n in sizes.items()}
            if self._padding.covers(sizes, padded):
                yield padded, False
        yield sizes, True

    def _bucket(self, symbol: Any, size: int) -> int:
        power = max(1 << (size - 1).bit_length(), self._least.get(symbol, 1))
        return min(power, self._most.get(symbol, power))
