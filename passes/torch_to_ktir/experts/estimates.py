"""How long each form of a mixture of experts would take, from the cost model's parameters.

No op has a layout or a split yet, so these add up each form's large terms. Times are nanoseconds.
"""

from math import gcd

from ktir.cost import BURST_STICKS, MEASURED_BITS
from ktir.layout import round_up
from ktir.machine.formats import F16, F32
from ktir.passes.torch_to_ktir.experts.matrices import Matrices
from ktir.passes.torch_to_ktir.experts.network import Network
from ktir.passes.torch_to_ktir.experts.sorting import tiers_of
from ktir.target import STICK_BYTES

SORTING_OPS = 60
"""About how many device ops it takes to sort the choices."""
VECTOR_PASSES = 3
"""About how often the vector unit passes over a product, or over the indices of gathered rows."""


class Estimates:
    def __init__(self, network: Network, tokens: int, chosen: int) -> None:
        self._network, self._tokens, self._choices = network, tokens, tokens * chosen
        self._matrices, self._experts = [*network.first, network.last], network.last.experts
        self._target = network.x.builder.target
        self._rates, self._bytes = self._target.calibration, network.x.format.bits // 8

    def gathered(self) -> float:
        """Estimates `forms.gathered`, in which a single column takes a stick for each element."""
        sticks = sum(each.height + each.depth for each in self._matrices)
        return self._choices * (self._gathering(1) + self._moving(sticks * STICK_BYTES))

    def wide(self) -> float:
        width, last = round_up(self._tokens, F16.lanes), self._network.last
        total = last.height * width * self._bytes
        fits = 2 * total <= self._target.lx_bytes * self._target.cores
        adding = self._passing(total) if fits else self._copying(2 * total)
        trips = 2 * self._rates.trip_ns
        return self._experts * (self._in_place(self._tokens, [last]) + adding + trips)

    def in_blocks(self, size: int) -> float:
        (home, *spills), last = tiers_of(self._choices, self._experts, size), self._network.last
        products = home.blocks * self._in_place(size, self._matrices)
        products += sum(tier.blocks * self._gathering(tier.size) for tier in spills)
        # Each row is gathered and written as a column. Quantising it takes two more passes.
        passes = 4 if last.format.is_narrow else 2
        row = (passes * self._network.x.shape[2] + last.height) * self._bytes
        moves = self._moving(sum(tier.rows for tier in (home, *spills)) * row)
        combining = self._moving(self._choices * last.height * self._bytes)
        sorting = self._passing(self._choices * (self._experts * 4 + STICK_BYTES) * VECTOR_PASSES)
        return products + moves + combining + sorting + SORTING_OPS * self._rates.trip_ns

    def _in_place(self, width: int, apart: list[Matrices]) -> float:
        """Estimates one expert on `width` columns, where reading overlaps with multiplying.

        The matrices in `apart` meet columns that no other expert reads.
        """
        power, time = self._rates.overlap, self._activating(width)
        # Cores share the columns in whole sticks, and read the weights again for each further
        # block of their own columns.
        sticks = -(-width // F16.lanes)
        own = sticks // gcd(sticks, self._target.cores) * F16.lanes
        passes = max(own / self._rates.block_columns, 1)
        for each in self._matrices:
            columns = each.row_bytes * width * (each in apart)
            reading = self._reading(each) * passes + self._moving(columns)
            multiplying = self._multiplying(each, width)
            longer, shorter = max(reading, multiplying), min(reading, multiplying)
            time += longer * (1 + (shorter / longer) ** power) ** (1 / power)
        return time

    def _gathering(self, width: int) -> float:
        """Estimates an expert whose weights are gathered first, which overlaps with nothing."""
        rows = sum(each.height for each in self._matrices)
        products = sum(self._reading(x) + self._multiplying(x, width) for x in self._matrices)
        return products + self._activating(width) + self._moving(rows * STICK_BYTES)

    def _activating(self, width: int) -> float:
        features = sum(each.height for each in self._network.first)
        row = round_up(width, F16.lanes) * self._bytes
        return self._passing(features * row) + self._moving(self._network.last.depth * row)

    def _reading(self, matrices: Matrices) -> float:
        return self._moving(matrices.height * matrices.row_bytes)

    def _multiplying(self, matrices: Matrices, width: int) -> float:
        elements = matrices.height * matrices.depth
        if matrices.format is F32:  # a `mul` and a `sum` on the vector unit
            return self._passing(2 * elements * width * self._bytes)
        slots = elements * round_up(width, F16.lanes) * matrices.format.bits / MEASURED_BITS
        return slots / (self._rates.pt_macs_per_ns * self._target.cores)

    def _passing(self, size: int) -> float:
        return size / (self._rates.sfu_bytes_per_ns * self._target.cores)

    def _moving(self, size: int) -> float:
        """Estimates moving `size` bytes, with each core on its own part, in the longest bursts."""
        rates, cores, requests = (
            self._rates,
            self._target.cores,
            size / (BURST_STICKS * STICK_BYTES),
        )
        bus = size / rates.ddr_bytes_per_ns + requests * cores * rates.conflict_ns
        return max(bus, size / (rates.link_bytes_per_ns * cores))

    def _copying(self, size: int) -> float:
        return 2 * self._moving(size) + size * self._rates.turnaround_ns_per_byte
