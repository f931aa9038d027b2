"""How fast the NPUs are: the timing model's parameters, and a profile for each kind of machine.

Names such as `ddr-05` are rows of benchmarks/published/hardware-results.csv, which gives their
sources. Figures marked *fitted* come from `benchmarks/fit_timing.py`. The core's are those of the
AIE-ML architecture manual (AM020) and of the listings in Peano's tests.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from npuc.dialect.errors import NpuError
from npuc.dialect.target import NPU1, NPU2, Target

SLOWEST_CLOCK = 0.8e9  # Hertz, in the lowest power mode. It bounds a dispatch for the watchdog.
DESCRIPTOR_CYCLES = 8  # For a DMA channel to go from one descriptor to the next. Assumed.

# DDR is read and written in whole lines, in bursts that end at a multiple of DDR_BURST_BYTES.
# Successive bursts go to the memory's channels in turn, and one channel gives only a part of the
# bandwidth, so a stride that always meets the same one is slow (ddr-08 to -11, -14, -15).
DDR_LINE_BYTES = 64
DDR_BURST_BYTES = 256
DDR_CHANNELS = 4
DDR_CHANNEL_SHARE = 0.28
FLUSH_BANDWIDTH = 92e9  # Bytes a second that the host flushes from its caches (dispatch-10).

# About what the firmware takes to set up a wave, and each column of it. The search ranks tilings
# by these. The timing model does not read them: it counts the commands.
WAVE_CYCLES, COLUMN_CYCLES = 6000, 3500


class Product(NamedTuple):
    """What mlir-aie makes of a `vector.contract`. A shared operand is prepared only once."""

    steps: int  # Vector instructions, one after the other on the accumulator.
    left_moves: int = 0
    right_moves: int = 0
    in_block_floats: bool = False  # After the moves, each operand is widened and rounded to BFP16.


@dataclass(frozen=True)
class Generation:
    """What all NPUs of one target have in common."""

    target: Target
    memory_port_bits: int  # Of each load and store unit.
    accumulator_bits: int  # The least that a value takes of the accumulators.
    registers: tuple[int, int, int]  # Scalars with pointers, vectors of 256 bits, accumulators.
    accumulate_cycles: int  # From one sum of floats to the next on the same accumulator.
    lanes_multiplied: int  # In one cycle, of bf16 taken lane by lane.
    products: Mapping[tuple[int, int, int, int], Product]  # By operand bits, M, K and N.
    stream_bytes: int  # In one cycle.
    write_seconds: float  # For the firmware to run one command of the instruction stream,
    word_seconds: float  # each further word of a block write,
    patch_seconds: float  # and an address patch.
    configuration_seconds: float
    read_latency_seconds: float = 1.3e-6  # Before a shim task's first word (stream-01, -02).
    write_latency_seconds: float = 0.17e-6  # (stream-03, -04)
    # Bytes a cycle that one column writes to DDR, or reads, if the two take turns at its port.
    column_port_bytes: tuple[float, float] | None = None

    def peak_macs(self, variant: str) -> int:
        """Of a core in one cycle, for "i8", for "bfp16", or else for exact products of bf16."""
        return max(
            m * k * n // product.steps
            for (bits, m, k, n), product in self.products.items()
            if k == 8
            and (bits == 8, product.in_block_floats) == (variant == "i8", variant == "bfp16")
        )


NPU1_GENERATION = Generation(
    NPU1,
    memory_port_bits=256,
    accumulator_bits=512,
    registers=(38, 24, 18),
    accumulate_cycles=4,
    lanes_multiplied=16,
    products={(16, 4, 8, 4): Product(1), (8, 4, 8, 8): Product(1), (16, 4, 2, 8): Product(1)},
    stream_bytes=4,  # stream-02, -04, -05
    write_seconds=100e-9,  # dispatch-07
    word_seconds=14.6e-9,  # dispatch-07
    patch_seconds=2.3e-6,  # What is left of dispatch-08.
    configuration_seconds=3.4e-3,  # reconfigure-01
)
NPU2_GENERATION = Generation(
    NPU2,
    memory_port_bits=512,
    accumulator_bits=2048,
    registers=(38, 24, 5),
    accumulate_cycles=3,
    lanes_multiplied=32,
    products={
        # Exact bf16 is eight lane-by-lane products of shuffled and broadcast operands.
        (16, 8, 8, 4): Product(8, 18, 8),
        (16, 4, 8, 4): Product(8, 18, 8),
        (16, 8, 8, 8): Product(1, 0, 2, in_block_floats=True),
        (16, 4, 8, 8): Product(1, 1, 2, in_block_floats=True),
        (8, 8, 8, 8): Product(1),
        (16, 8, 2, 8): Product(1),
    },
    stream_bytes=8,  # stream-06
    write_seconds=64e-9,  # dispatch-09
    word_seconds=9.3e-9,  # npu1's, scaled like the write.
    patch_seconds=64e-9,  # Taken to be one write.
    configuration_seconds=4.9e-3,  # reconfigure-02
    column_port_bytes=(6.05, 15.6),  # The most that a column is known to do: ddr-22, ddr-21.
)


@dataclass(frozen=True)
class Machine:
    """One kind of computer: its NPU's clock, its path to DDR, and its driver's round trip."""

    name: str
    generation: Generation
    clock_hertz: float
    ddr_bandwidth: float  # Bytes a second in one direction,
    ddr_combined_bandwidth: float  # and in both together.
    dispatch_seconds: float

    @property
    def target(self) -> Target:
        return self.generation.target


MACHINES = {
    machine.name: machine
    for machine in (
        # Strix Halo: clock-05, ddr-05, ddr-07. Round trips are through XRT: dispatch-03 on npu2,
        # and dispatch-05 on npu1.
        Machine("strix", NPU2_GENERATION, 1.8e9, 57e9, 76e9, 94e-6),
        # Strix Point, where a write takes the place of a read: ddr-16, ddr-25.
        Machine("strix-point", NPU2_GENERATION, 1.8e9, 53.2e9, 53.4e9, 94e-6),
        # Krackan Point with DDR5-5600: clock-04. Both bandwidths are fitted; ddr-02 says about 50.
        Machine("krackan", NPU2_GENERATION, 1.8e9, 52.9e9, 73.4e9, 94e-6),
        # Krackan Point with LPDDR5X-7500: ddr-13, for both bandwidths.
        Machine("krackan-lpddr5x", NPU2_GENERATION, 1.8e9, 98e9, 98e9, 94e-6),
        # Phoenix moves 16 bytes a cycle each way (ddr-01, ddr-03): in a laptop at clock-01, and in
        # a desktop (Ryzen 7 8700G) at clock-02.
        Machine("phoenix", NPU1_GENERATION, 1.0e9, 16e9, 32e9, 108e-6),
        Machine("phoenix-desktop", NPU1_GENERATION, 1.8e9, 28.8e9, 57.6e9, 108e-6),
    )
}
# The first of each target.
DEFAULT_MACHINES = {each.target.name: name for name, each in reversed(MACHINES.items())}


def machine_named(machine: Machine | str) -> Machine:
    """One of `MACHINES`, or the caller's own if its figures make sense."""
    if not isinstance(machine, Machine):
        if not isinstance(machine, str) or machine not in MACHINES:
            raise NpuError(f"unknown machine {machine!r}; the machines are {', '.join(MACHINES)}")
        return MACHINES[machine]
    rates = (machine.clock_hertz, machine.ddr_bandwidth, machine.ddr_combined_bandwidth)
    if not all(1e7 <= rate <= 1e13 for rate in rates) or not 0 <= machine.dispatch_seconds <= 1:
        raise NpuError(f"the clock, a bandwidth or the dispatch time of {machine.name} is absurd")
    return machine


@cache
def machine_like(architecture: str) -> Machine:
    """The usual machine with this kind of core. A target with no profile is planned as for that."""
    usual = (MACHINES[name] for name in DEFAULT_MACHINES.values())
    return next(machine for machine in usual if machine.target.architecture == architecture)


def machine_for(target: Target, machine: Machine | str | None = None) -> Machine:
    """The profile given or named, or else the target's default."""
    if machine is None and target.name not in DEFAULT_MACHINES:
        raise NpuError(f"the timing model has no machine with an {target.name}")
    found = machine_named(DEFAULT_MACHINES[target.name] if machine is None else machine)
    if found.target != target:
        raise NpuError(
            f"{found.name} has an {found.target.name}, but the design is for {target.name}"
        )
    return found
