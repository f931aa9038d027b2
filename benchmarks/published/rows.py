"""Which rows of hardware-results.csv are rebuilt, on which machine, and in which half.

Products and sums go to the two halves in turn, in the order of their ids. Of the transfers, those
from which a parameter is read are fitted, and the others held out.
"""

import csv
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from npuc.dialect.machines import MACHINES, Generation, Machine
from npuc.simulator.timing import DispatchTiming, TimingModel
from published.builder import Rebuilt
from published.products import Gemm, direct_gemv, gemm, staged_gemv
from published.transfers import PROBE_BYTES, add, copy, probe

STRIX, POINT, KRACKAN, FAST_KRACKAN = "strix", "strix-point", "krackan", "krackan-lpddr5x"
PHOENIX, DESKTOP = "phoenix", "phoenix-desktop"
_SECONDS = {"us": 1e-6, "ms": 1e-3}
_PER_SECOND = {"GB/s": 1e9, "GFLOP/s": 1e9, "TOPS": 1e12}


@cache
def hardware_results() -> dict[str, dict[str, str]]:
    with Path(__file__).with_name("hardware-results.csv").open(encoding="utf-8") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def _value(id: str) -> float:
    return float(hardware_results()[id]["value"])


@dataclass(frozen=True)
class Row:
    id: str
    machine: str
    build: Callable[[Generation], Rebuilt]
    work: float = 0  # Bytes or operations, where the published figure is a rate.
    sustained: bool = False  # The figure leaves the dispatch out.
    fitted: bool = False

    @property
    def family(self) -> str:
        return self.id.partition("-")[0].replace("stream", "ddr")

    @property
    def published_seconds(self) -> float:
        unit, value = hardware_results()[self.id]["unit"], _value(self.id)
        return value * _SECONDS[unit] if unit in _SECONDS else self.work / value / _PER_SECOND[unit]

    @cached_property
    def _loaded(self) -> tuple[TimingModel, bytes]:
        text, stream, kernel_cycles = self.build(MACHINES[self.machine].generation)
        return TimingModel(text, kernel_cycles), stream

    def timing(self, machine: Machine | None = None) -> DispatchTiming:
        model, stream = self._loaded
        return model.run(stream, machine or self.machine)

    def modelled_seconds(self, machine: Machine | None = None) -> float:
        timing = self.timing(machine)
        return timing.seconds - self.sustained * timing.dispatch_seconds

    def error(self, machine: Machine | None = None) -> float:
        """Of the time. It is positive where the model is slower than the hardware."""
        return self.modelled_seconds(machine) / self.published_seconds - 1


def summary(errors: Iterable[float]) -> str:
    sizes = [abs(error) for error in errors]
    return f"median {statistics.median(sizes):.0%}, worst {max(sizes):.0%}"


def _probe(
    id: str,
    machine: str,
    columns: int = 8,
    reads: int = 2,
    writes: int = 0,
    rows: tuple[int, int] | None = None,
) -> Row:
    build = partial(probe, columns=columns, reads=reads, writes=writes, rows=rows)
    return Row(id, machine, build, columns * (reads + writes) * PROBE_BYTES, sustained=True)


def _copy(id: str, machine: str, columns: int, by_cores: bool = False) -> Row:
    build = partial(copy, size=2**26, columns=columns, channels=2, by_cores=by_cores)
    return Row(id, machine, build, 2 * 2**26)


_TRANSFERS = [
    Row("stream-05", DESKTOP, partial(copy, size=2**24, columns=1, channels=1), 2**24, True),
    _probe("stream-06", STRIX, columns=1, reads=1),
    _copy("ddr-03", DESKTOP, 2),
    _probe("ddr-04", STRIX, columns=1),
    _probe("ddr-05", STRIX),
    _probe("ddr-07", STRIX, reads=1, writes=1),
    _probe("ddr-08", STRIX, rows=(256, 2**16)),
    _probe("ddr-09", STRIX, rows=(512, 2**16)),
    _probe("ddr-10", STRIX, rows=(1024, 2**16)),
    _probe("ddr-11", STRIX, rows=(256, 2**16 + 256)),
    _probe("ddr-13", FAST_KRACKAN),
    _probe("ddr-14", FAST_KRACKAN, rows=(256, 2**16)),
    _probe("ddr-15", FAST_KRACKAN, rows=(512, 2**16)),
    _probe("ddr-16", POINT),
    _copy("ddr-17", POINT, 4),
    _copy("ddr-18", POINT, 8, by_cores=True),
    _copy("ddr-19", KRACKAN, 4, by_cores=True),
    _copy("ddr-20", KRACKAN, 8, by_cores=True),
    _probe("ddr-21", FAST_KRACKAN, columns=1),
    _probe("ddr-22", FAST_KRACKAN, reads=0, writes=2),
    _probe("ddr-23", STRIX, reads=0, writes=2),
    _probe("ddr-24", FAST_KRACKAN, reads=1),
    _probe("ddr-25", POINT, reads=1, writes=1),
    _probe("ddr-26", FAST_KRACKAN, reads=1, writes=1),
    _probe("ddr-27", POINT, reads=1),
    _probe("ddr-28", POINT, reads=0, writes=2),
]
_SOURCES = (
    "stream-05 stream-06 ddr-03 ddr-05 ddr-07 ddr-08 ddr-13 ddr-16 ddr-20 ddr-21 ddr-22 ddr-25"
)


def _gemm(id: str, machine: str, spec: Gemm) -> Row:
    return Row(id, machine, partial(gemm, spec=spec), spec.operations)


# Two rows on few cores give the rates of the kernels that Peano built, and so are not modelled.
_EXACT_NPU2 = 24.6  # gemm-24
_EXACT_NPU1 = 2048**3 / 8 / (_value("gemm-28") * 1e-6 * MACHINES[PHOENIX].clock_hertz)
_BF16_NPU1 = Gemm((4224, 4032, 4224), (96, 56, 96), (2, 2), 99.8, staged_k=224)
_I16_NPU2 = Gemm((4096, 4320, 4480), (128, 72, 112), (1, 2), 307.2, staged_k=432)
_IRON = Gemm((2048,) * 3, (64,) * 3, (2, 2), _EXACT_NPU1, 0, True, True, 2, True, tasks_ahead=2)
_IRON_NPU2 = replace(_IRON, macs_per_cycle=_EXACT_NPU2, c_row_major=False)
_WHOLE_ARRAY = replace(_IRON, element_bytes=(2, 4), c_buffers=1)
_GEMMS = [
    _gemm("gemm-01", PHOENIX, Gemm((4032, 4032, 4032), (112, 112, 112), (1, 1), 212.5, 448)),
    _gemm("gemm-02", PHOENIX, Gemm((4224, 4032, 4224), (96, 112, 96), (1, 2), 192.0, 448)),
    _gemm("gemm-04", PHOENIX, _BF16_NPU1),
    _gemm("gemm-05", PHOENIX, replace(_BF16_NPU1, staged_k=56)),
    _gemm("gemm-06", KRACKAN, Gemm((4032, 4320, 4608), (144, 72, 144), (1, 1), 343.0, 432)),
    # The next row and gemm-11 do not give the memtile's k: it is taken to be like the others'.
    _gemm("gemm-07", KRACKAN, Gemm((4480, 4224, 4608), (160, 64, 144), (1, 1), 322.6, 384)),
    _gemm("gemm-08", KRACKAN, _I16_NPU2),
    _gemm("gemm-09", KRACKAN, Gemm((4224, 4224, 4608), (96, 64, 96), (1, 4), 256.0, 384)),
    _gemm("gemm-10", KRACKAN, Gemm((4032, 4224, 4608), (112, 48, 96), (2, 2), 137.2, 384)),
    _gemm(
        "gemm-11",
        KRACKAN,
        Gemm((4096, 4320, 4096), (64, 216, 64), (1, 2), _value("core_kernel-07"), 432),
    ),
    _gemm("gemm-12", KRACKAN, replace(_I16_NPU2, tasks_ahead=1)),
    _gemm("gemm-26", KRACKAN, replace(_IRON_NPU2, b_row_major=False)),
    _gemm("gemm-27", KRACKAN, replace(_IRON_NPU2, shape=(1792, 896, 1152), tile=(64, 32, 48))),
    _gemm("gemm-33", PHOENIX, replace(_IRON, shape=(256, 512, 512))),
    _gemm("gemm-34", PHOENIX, replace(_IRON, shape=(1024, 1024, 1024))),
    _gemm("gemm-36", DESKTOP, _WHOLE_ARRAY),
    _gemm("gemm-37", DESKTOP, replace(_WHOLE_ARRAY, tile=(128, 64, 32))),
    _gemm("gemm-38", DESKTOP, replace(_WHOLE_ARRAY, tile=(32, 64, 128))),
]


def _gemv(id: str, machine: str, columns: int, shape: tuple[int, int] = (8192, 2048)) -> Row:
    rows, outputs = (4, 1024) if shape[1] == 2048 else (1, 256)
    build = partial(direct_gemv, shape=shape, columns=columns, rows=rows, outputs=outputs)
    return Row(id, machine, build, 2 * (shape[0] * shape[1] + sum(shape)))


_GEMVS = [
    _gemv("gemv-01", KRACKAN, 1),
    _gemv("gemv-03", KRACKAN, 4),
    _gemv("gemv-04", KRACKAN, 8),
    _gemv("gemv-05", KRACKAN, 8, (2048, 8192)),
    _gemv("gemv-06", PHOENIX, 1),
    _gemv("gemv-08", PHOENIX, 4),
    Row("gemv-09", STRIX, partial(staged_gemv, shape=(512, 2048))),
    Row("gemv-10", STRIX, partial(staged_gemv, shape=(2048, 2048))),
    Row("gemv-11", STRIX, partial(staged_gemv, shape=(8192, 2048))),
]
_SUMS = [
    Row("elementwise-01", STRIX, partial(add, elements=2**20, columns=8)),
    Row("elementwise-03", STRIX, partial(add, elements=2**23, columns=8)),
    Row("elementwise-04", STRIX, partial(add, elements=2**22, columns=1)),
    Row("elementwise-05", STRIX, partial(add, elements=2**22, columns=2)),
]

ROWS = (
    *(replace(row, fitted=row.id in _SOURCES.split()) for row in _TRANSFERS),
    *(
        replace(row, fitted=number % 2 == 0)
        for family in (_GEMMS, _GEMVS, _SUMS)
        for number, row in enumerate(family)
    ),
)
