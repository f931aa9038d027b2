"""The real sizes of a core's program and stack, read from what Peano built."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from npuc.dialect.aie.size import STARTUP_FRAME
from npuc.dialect.errors import NpuError
from npuc.dialect.target import PROGRAM_BYTES
from npuc.runtime.device import Configuration
from npuc.runtime.toolchain.running import ToolError

# The pinned aiecc has llc write no `.stack_sizes`, so llc is asked again, to say what it allots.
FRAME_REMARKS = "-pass-remarks-analysis=prologepilog"
LIBRARY_FRAME = 64  # Allowed for a function of the C library, whose frame llc does not see.

_ELF32_LITTLE = b"\x7fELF\x01\x01"
_LOADED, _EXECUTABLE, _SYMBOL_TABLE, _FUNCTION = 1, 1, 2, 2


@dataclass(frozen=True)
class CoreSize:
    """Measured, in bytes."""

    core: str
    program_bytes: int
    stack_bytes: int
    function_bytes: Mapping[str, int] = field(default_factory=dict, compare=False)


class ProgramTooLarge(NpuError):
    """The estimate was too low. Splitting the configuration again cures this."""

    def __init__(self, configuration: Configuration, size: CoreSize) -> None:
        self.configuration, self.size = configuration, size
        super().__init__(
            f"Peano's program for {size.core} takes {size.program_bytes} bytes, and a core has "
            f"{PROGRAM_BYTES}; its tile functions are {', '.join(configuration.functions)}"
        )


class StackTooSmall(NpuError):
    """The estimate was too low. A build with a larger stack cures this."""

    def __init__(self, configuration: Configuration, size: CoreSize) -> None:
        self.configuration, self.size = configuration, size
        super().__init__(
            f"Peano's program for {size.core} needs {size.stack_bytes} bytes of stack, and has "
            f"{configuration.stack_bytes}; its tile functions are "
            + ", ".join(configuration.functions)
        )


def program_bytes(elf: bytes) -> int:
    """Where the last segment of code ends. Program memory starts at address 0."""
    try:
        (table,) = struct.unpack_from("<I", elf, 28)
        entry_bytes, count = struct.unpack_from("<HH", elf, 42)
        segments = [struct.unpack_from("<7I", elf, table + n * entry_bytes) for n in range(count)]
    except struct.error:
        segments = []
    ends = [
        address + size
        for kind, _, _, address, _, size, flags in segments
        if kind == _LOADED and flags & _EXECUTABLE
    ]
    if not elf.startswith(_ELF32_LITTLE) or not ends:
        raise ToolError("a core's program is not a 32-bit ELF file with code in it")
    return int(max(ends))


def function_bytes(elf: bytes) -> dict[str, int]:
    """From the symbol table of what `program_bytes` has accepted."""
    table, _, _, _, _, entry_bytes, count = struct.unpack_from("<II5H", elf, 32)
    sections = [struct.unpack_from("<7I", elf, table + n * entry_bytes) for n in range(count)]
    return {
        elf[sections[names][4] + name :].partition(b"\0")[0].decode(): size
        for _, kind, _, _, start, length, names in sections
        if kind == _SYMBOL_TABLE
        for name, size, marks in struct.iter_unpack("<I4xIB3x", elf[start : start + length])
        if marks & 15 == _FUNCTION
    }


def function_bodies(llvm_ir: str) -> dict[str, str]:
    pattern = re.compile(r'^define [^@\n]*@"?([^"(]+)"?\(.*?^}', re.MULTILINE | re.DOTALL)
    return {match[1]: match[0] for match in pattern.finditer(llvm_ir)}


def stack_bytes(entry: str, llvm_ir: str, remarks: str) -> int:
    """The deepest chain of calls from `entry`, with the frames that llc's remarks give."""
    found = re.findall(r"(\d+) stack bytes in function '([^']+)'", remarks)
    frames, bodies = {name: int(size) for size, name in found}, function_bodies(llvm_ir)
    if unreported := sorted({entry, *bodies} - (frames.keys() & bodies.keys())):
        raise ToolError(f"llc gave no stack size for {', '.join(unreported)}")
    return STARTUP_FRAME + _depth(entry, bodies, frames)


def _depth(name: str, bodies: Mapping[str, str], frames: Mapping[str, int]) -> int:
    if name not in bodies:
        return 0 if name.startswith(("llvm.aie", "llvm.assume")) else LIBRARY_FRAME
    callees = set(re.findall(r'call [^@\n]*@"?([^"(]+)', bodies[name]))
    return frames[name] + max((_depth(callee, bodies, frames) for callee in callees), default=0)
