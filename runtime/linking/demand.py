"""The work that launches ask for, without padding or repeated reads, and the least time for it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from npuc.dialect.blocks import TILE, BlockFormat
from npuc.dialect.evaluation.launches import Launch
from npuc.dialect.evaluation.views import Storage
from npuc.dialect.machines import Generation, Machine
from npuc.dialect.routine import NO_LOOP

_SAMPLES = 64  # Along each loop of a mask.


class Needs(NamedTuple):
    cycles: float = 0  # Of one core's multiplier.
    read: float = 0  # Bytes, as is the next.
    written: float = 0

    def seconds(self, machine: Machine) -> float:
        return max(
            self.cycles / machine.target.cores / machine.clock_hertz,
            max(self.read, self.written) / machine.ddr_bandwidth,
            (self.read + self.written) / machine.ddr_combined_bandwidth,
        )


@dataclass(eq=False)
class Demand:
    """Of launches that follow each other. Of the call's own storages, the `kept` are results."""

    launches: Sequence[Launch] = ()
    kept: Collection[Storage] | None = None  # None keeps all.
    _needs: Needs | None = None

    def needs(self, generation: Generation) -> Needs:
        if self._needs is None:
            cycles = sum(_multiplier_cycles(launch, generation) for launch in self.launches)
            self._needs = Needs(cycles, *self._bytes())
        return self._needs

    def _bytes(self) -> tuple[float, float]:
        reads: dict[Storage, dict[object, float]] = {}
        writes: dict[Storage, dict[object, float]] = {}
        made: dict[Storage, float] = {}  # Before the first read, so it need not come from DDR.
        for launch in self.launches:
            routine, reach = launch.routine, _unmasked(launch)[1]
            for node, access in zip(routine.transfers, launch.accesses, strict=True):
                root, dtype = access.storage.root, node.dtype
                if node.op == "load" and root not in made:
                    made[root] = sum(writes.get(root, {}).values())
                size = dtype.tile_bytes / TILE**2 if isinstance(dtype, BlockFormat) else dtype.size
                size *= math.prod(access.view(launch.extents).shape)
                places = (reads if node.op == "load" else writes).setdefault(root, {})
                key = access.storage, access.offset, access.strides
                places[key] = size * (reach if node in routine.varying else 1)

        def distinct(root: Storage, places: dict[object, float]) -> float:
            return min(root.size, sum(places.values()))

        results = (
            distinct(root, places)
            for root, places in writes.items()
            if self.kept is None or root in self.kept or root.buffer is not None
        )
        return sum(max(0, distinct(r, p) - made[r]) for r, p in reads.items()), sum(results)


def _multiplier_cycles(launch: Launch, generation: Generation) -> float:
    roles, cycles = [loop.roles for loop in launch.routine.loops], 0.0
    for node in launch.routine.of_kind("contract"):
        others = {*"mnkd"} - {*node.frame, *node.operands[0].frame}  # They are another product's.
        pairs = zip_longest(launch.extents, roles)
        macs = math.prod(extent for extent, role in pairs if role not in others)
        cycles += macs / generation.peak_macs(node.functions[0].partition(".")[2])
    return cycles and cycles * _unmasked(launch)[0]


def _unmasked(launch: Launch) -> tuple[float, float]:
    """The share of the iterations that masks leave, and of the sequential loop's that any needs."""
    routine = launch.routine
    loops = sorted({n for band in routine.bands for n, factor in enumerate(band.loops) if factor})
    if not loops or 0 in launch.extents:
        return 1.0, 1.0
    samples = [
        np.linspace(0, launch.extents[n] - 1, min(launch.extents[n], _SAMPLES)) for n in loops
    ]
    grid, kept = np.meshgrid(*samples, indexing="ij", sparse=True), np.array(True)
    for band in routine.bands:
        level = band.constant + sum(factor * launch.scalars[n].value for n, factor in band.scalars)
        terms = (
            band.loops[n] * at for n, at in zip(loops, grid, strict=True) if n < len(band.loops)
        )
        kept = kept & (level + sum(terms) >= 0)
    if routine.sequential == NO_LOOP or routine.sequential not in loops:
        return float(kept.mean()), 1.0
    others = tuple(axis for axis, n in enumerate(loops) if n != routine.sequential)
    return float(kept.mean()), float(kept.any(others).mean())
