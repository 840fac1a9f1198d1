"""The rule by which sizes are rounded up to buckets, and the buckets of one template."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

from ktir.frontend.varying.bucket import Bucket, Misfit, padding_of
from ktir.frontend.varying.padding import log
from ktir.frontend.varying.ranges import Range
from ktir.frontend.varying.template import Sizes, Template
from ktir.support.host import HostTensor

SMALLEST_LENGTH = 64
"""A stick holds as many. Only an input's first dim, the batch, has smaller buckets."""


def bucket_for(size: int, least: int, most: int | None) -> int:
    """Rounds a size up to a power of two within limits. Every bucket in ktir comes from here."""
    power = max(1 << (size - 1).bit_length(), least)
    return power if most is None else min(power, most)


class Family:
    """A template, with the weights that all of its buckets share."""

    def __init__(
        self,
        template: Template,
        ranges: Sequence[Range],
        weights: Mapping[str, HostTensor],
        is_meta: bool,
    ) -> None:
        self.template, self._padding = template, padding_of(template)
        self.weights, self.is_meta = weights, is_meta
        self._misfits: set[Hashable] = set()
        self._least: dict[Hashable, int] = {}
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

    def choices(self, sizes: Sizes) -> Iterator[tuple[Hashable, Callable[[], Bucket | None]]]:
        """Gives the key and the maker of the bucket for some sizes, and then of the exact sizes.

        The first maker gives None if the graph does not hold at the bucket's sizes.
        """
        if symbols := self._padding.symbols:
            padded = {s: self._rounded(s, n) if s in symbols else n for s, n in sizes.items()}
            key = "padded", *padded.items()
            if key not in self._misfits and self._padding.covers(sizes, padded):
                yield key, partial(self._padded, key, padded)
        yield ("exact", *sizes.items()), partial(Bucket, self.template, None, sizes)

    def _padded(self, key: Hashable, sizes: Sizes) -> Bucket | None:
        try:
            return Bucket(self.template, self._padding, sizes)
        except Misfit as reason:
            log.info("Compiling for exact sizes, and not for the bucket: %s", reason)
            self._misfits.add(key)
            return None

    def _rounded(self, symbol: Hashable, size: int) -> int:
        return bucket_for(size, self._least.get(symbol, 1), self._most.get(symbol))
