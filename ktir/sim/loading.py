"""Where on a card a program's `ktir.buffer` ops come to lie."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import accumulate
from math import prod

from ktir.dialect.ops import BufferOp, CopyBackOp, CopyInOp
from ktir.errors import Error
from ktir.sim.decode import Op
from ktir.sim.device import Card, Holding, Resident
from ktir.sim.elements import element_named
from ktir.sim.faults import Fault
from ktir.sim.function import Launch
from ktir.sim.memory import Allocation
from ktir.sim.pointers import Pointer
from ktir.sim.replay import Replays
from ktir.target import STICK_BYTES, Target

Identify = Callable[[int], Hashable | None]
"""Gives what is equal for equal values of any two programs, if it depends on arguments alone."""


class Loaded:
    """A program on a card. On a shared one, resident buffers move, and the others close up."""

    def __init__(
        self, card: Card, main: Op, target: Target, identify: Identify, defers: bool
    ) -> None:
        declared = {op.results[0]: op for op in main.walk() if op.name == BufferOp.OPERATION_NAME}
        for op in declared.values():
            _check_capacity(op, target)
        holdings = _holdings(main, declared, identify, defers) if card.shared else {}
        ddr, lx = (
            [op for op in declared.values() if op.attributes["space"] == in_ and op not in holdings]
            for in_ in ("ddr", "lx")
        )
        first = min((op.attributes["address"] for op in ddr), default=0) if card.shared else 0
        first -= first % STICK_BYTES
        arena = max(map(_end, ddr), default=0) - first
        # Kernels are traced again when the pitch of LX grows, which a generator's steps would feel.
        per_core = target.lx_bytes if defers else max(map(_end, lx), default=0)
        residents = card.allocate(self, set(holdings.values()), arena, per_core, target)
        self.card, self._memories = card, (card.arena, card.lx)
        buffers: dict[Op, Allocation] = {op: residents[held] for op, held in holdings.items()}
        for ops, memory, base in (ddr, card.arena, first), (lx, card.lx, 0):
            for op in ops:
                kind, stated = (
                    Resident if "resident" in op.attributes else Allocation,
                    op.attributes,
                )
                element = element_named(stated["format"])
                buffers[op] = kind(memory, stated["address"] - base, stated["size"], element)
        self.pointers = {value: Pointer(buffers[op]) for value, op in declared.items()}
        self.launches: dict[Op, tuple[list[Pointer[Allocation]], Launch]] = {}
        """For those outside loops, whose pointers never change."""
        self.replays = Replays()
        self.homes = {op: residents[held] for op, held in holdings.items() if not op.results}
        """Where each `ktir.copy_back` that can be deferred leaves its value."""
        backs = (op.operands[0] for op in main.walk() if op.name == CopyBackOp.OPERATION_NAME)
        self.updated = {buffers[declared[pointer]] for pointer in backs if pointer in declared}
        uploads = (op for op in main.walk() if op.name == CopyInOp.OPERATION_NAME)
        self.unfilled = [
            buffer.bytes[: _uploaded_bytes(op, buffer)]
            for op in uploads
            if (declaration := declared.get(op.operands[1]))
            and type(buffer := buffers[declaration]) is Resident
            and buffer.stamp is None
        ]
        """The memory that the first run is going to upload weights to, in that order."""

    def is_on(self, card: Card) -> bool:
        """A card replaces its arena when a later program needs a larger one."""
        return self._memories == (card.arena, card.lx)


def _uploaded_bytes(upload: Op, buffer: Allocation) -> int:
    assert buffer.element is not None
    return sum(prod(nest.sizes) for nest in upload.attributes["dci"]) * buffer.element.size


def _end(op: Op) -> int:
    return int(op.attributes["address"] + op.attributes["size"])


def _check_capacity(op: Op, target: Target) -> None:
    in_lx = op.attributes["space"] == "lx"
    if _end(op) > (capacity := target.lx_bytes if in_lx else target.ddr_bytes):
        name, cores = ("LX", target.cores) if in_lx else ("LPDDR5", 0)
        needed = f"needs {name} [{op.attributes['address']:#x}, {_end(op):#x})"
        message = f"{needed}, which is over its capacity of {capacity} bytes"
        raise Fault(message, range(cores), op).explain()


def _holdings(
    main: Op, declared: dict[int, Op], identify: Identify, defers: bool
) -> dict[Op, Holding]:
    """For each resident buffer, and for each `ktir.copy_back` that can be deferred."""
    _require_movable([op for op in declared.values() if op.attributes["space"] == "ddr"])
    users: defaultdict[int, list[Op]] = defaultdict(list)
    for op in main.walk():
        for value in op.operands:
            users[value].append(op)

    def holding(value: Hashable, buffer: Op, dci: Op | None) -> Holding:
        element, size = element_named(buffer.attributes["format"]), buffer.attributes["size"]
        fields = dci.attributes if dci else {}
        return Holding(value, element, size, tuple(fields.get("dci", ())), fields.get("fill"))

    holdings, repeats = {}, Counter[Holding]()
    for pointer, buffer in declared.items():
        if "resident" in buffer.attributes:
            uploads = [op for op in users[pointer] if op.name == CopyInOp.OPERATION_NAME]
            upload = uploads[0] if len(uploads) == 1 else None
            held_value = (upload and identify(upload.operands[0])) or buffer
            # A program with two equal copies may write to one and still read the other.
            repeats[held := holding(held_value, buffer, upload)] += 1
            holdings[buffer] = held._replace(value=(held_value, repeats[held]))
    for argument in main.blocks[0].arguments if defers else ():
        # State that the host reads, or that is uploaded twice, must be written back at once.
        *reads, write = users[argument] or [main]
        if write.name == CopyBackOp.OPERATION_NAME and write.operands[1] == argument:
            copies = [op.operands[1] for op in reads if op.name == CopyInOp.OPERATION_NAME]
            stays = all(declared.get(pointer) in holdings for pointer in copies)
            if stays and len(copies) == len(reads) <= 1 and write.operands[0] in declared:
                buffer = declared[write.operands[0]]
                new = holding((identify(argument), 1), buffer, write)
                # Padding beyond what the two copies touch may differ.
                olds = (holdings[declared[pointer]] for pointer in copies)
                holdings[write] = next((x for x in olds if x._replace(size=new.size) == new), new)
    return holdings


def _require_movable(buffers: list[Op]) -> None:
    """Moving a buffer would hide that its address is wrong."""
    buffers = sorted(buffers, key=lambda op: op.attributes["address"])
    ends = accumulate(map(_end, buffers), max, initial=0)
    starts = [op.attributes["address"] for op in buffers]
    for op, before, start, after in zip(buffers, ends, starts, [*starts[1:], None], strict=False):
        overlaps = start < before or (after is not None and after < _end(op))
        if "resident" in op.attributes and (overlaps or start % STICK_BYTES):
            raise Error(f"{op.source}: a resident buffer must have whole sticks to itself")
