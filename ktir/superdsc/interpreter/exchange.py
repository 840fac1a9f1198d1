"""A manifest's collectives. Every card sends, and then every card receives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktir.machine.formats import Array
from ktir.superdsc.interpreter.fields import Field
from ktir.superdsc.interpreter.memory import HBM_BYTES, ByteStore
from ktir.superdsc.interpreter.transfer import Transfer


class Exchange(NamedTuple):
    source: Transfer
    result: Transfer
    sums: bool
    fill: float | None

    @staticmethod
    def read(step: Field, cards: int) -> "Exchange":
        count, sums = step["elements"].integer(1, HBM_BYTES), step["op"].value == "all_reduce"
        source = Transfer.read(step["source"], (count,), to_device=False)
        result = Transfer.read(step["result"], (count if sums else cards * count,), to_device=True)
        if type((fill := step.get("fill")).value) not in (float, type(None)):
            fill.integer(-HBM_BYTES)
        return Exchange(source, result, sums, fill.value)

    def send(self, memory: ByteStore) -> Array:
        return self.source.download(memory, np.dtype(np.float32))

    @np.errstate(all="ignore")
    def receive(self, sent: Sequence[Array], memory: ByteStore) -> None:
        self.result.upload(np.sum(sent, 0) if self.sums else np.stack(sent), memory, self.fill)
