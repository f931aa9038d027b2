"""Designs of ours with the instruction streams that the real aiecc made of them.

A golden does not depend on today's planner: its commands are read back from its own sequence.
With aiecc on PATH, `python tests/designs/goldens.py NAME FOLDER/aie.mlir` records another.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from npuc.dialect.aie import configuration_text, device_of, ops, parse_design, registers
from npuc.dialect.aie.verify.design import integer, size_in_bytes
from npuc.dialect.mlir import ir
from npuc.dialect.target import MEMTILE_ROW, Direction
from npuc.runtime.installed.tools import find_aiecc
from npuc.runtime.stream.commands import (
    Command,
    Dimension,
    LockUse,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
    WriteMemory,
)
from npuc.runtime.toolchain.acceptance import real_outputs

FOLDER = Path(__file__).parent / "golden"
NAMES = sorted(path.name.removesuffix(".mlir.gz") for path in FOLDER.glob("*.mlir.gz"))


def record(name: str, design: str) -> None:
    words = np.frombuffer(real_outputs(design, find_aiecc())[1], np.uint32)
    (FOLDER / f"{name}.mlir.gz").write_bytes(gzip.compress(design.encode(), mtime=0))
    lines = (" ".join(f"{word:08x}" for word in words[n : n + 8]) for n in range(0, len(words), 8))
    (FOLDER / f"{name}.insts.txt").write_text("\n".join(lines) + "\n")


def load(name: str) -> tuple[str, bytes]:
    words = [int(word, 16) for word in (FOLDER / f"{name}.insts.txt").read_text().split()]
    design = gzip.decompress((FOLDER / f"{name}.mlir.gz").read_bytes()).decode()
    return design, np.array(words, np.uint32).tobytes()


def take_apart(design: str) -> tuple[str, list[Command], list[int]]:
    """The configuration, the commands and the sizes of the buffers."""
    module = parse_design(design)
    contents = ops.children(device_of(module.operation))
    blocks = [op for op in contents if op.name == "memref.global"]
    data = {ops.symbol(op): np.array(op.attributes["initial_value"]).tobytes() for op in blocks}
    (sequence,) = (op for op in contents if op.name == "aie.runtime_sequence")
    commands = [_command(op, data) for op in ops.children(sequence) if op.name.startswith("aiex.")]
    sizes = [size_in_bytes(value.type) for value in sequence.regions[0].blocks[0].arguments]
    for op in (sequence, *blocks):
        op.erase()
    return configuration_text(module.operation), commands, sizes


def _command(op: ir.Operation, data: dict[str, bytes]) -> Command:
    fields = {name: integer(op, name) for name in op.attributes}
    values = [(ops.constant_value(value) or 0) % 2**32 for value in op.operands]
    place = fields.get("column"), fields.get("row")
    match op.name.removeprefix("aiex.npu."):
        case "writebd":
            return _descriptor(fields)
        case "address_patch":
            column, offset = divmod(fields["addr"], 1 << registers.COLUMN_SHIFT)
            number = (offset - registers.DESCRIPTOR_BASE[0]) // registers.DESCRIPTOR_BYTES
            return PatchAddress(column, number, fields["arg_idx"], values[0])
        case "push_queue":
            channel = Direction(fields["direction"]), fields["channel"]
            return PushTask(*place, *channel, values[1], values[0] + 1, bool(fields["issue_token"]))
        case "blockwrite":
            name = ops.symbol(ops.producer(op.operands[0]), "name")
            return WriteMemory(*place, fields["address"], data[name])
        case _:
            return Sync(values[0], Direction(values[2]), values[3])


def _descriptor(f: dict[str, int]) -> WriteDescriptor:
    memtile = f["row"] == MEMTILE_ROW
    own_memory, own_locks = (registers.OWN_MEMORY, registers.OWN_LOCKS) if memtile else (0, 0)
    sizes = [size for size in (f["d0_size"], f["d1_size"]) if size] + [0]
    return WriteDescriptor(
        f["column"],
        f["row"],
        f["bd_id"],
        f["buffer_length"] % 2**32,
        f["buffer_offset"] - own_memory,
        tuple(Dimension(size, f[f"d{axis}_stride"] + 1) for axis, size in enumerate(sizes)),
        Dimension(f["iteration_size"] + 1, f["iteration_stride"] + 1),
        f["next_bd"] if f["use_next_bd"] else None,
        LockUse(f["lock_acq_id"] - own_locks, -f["lock_acq_val"]) if f["lock_acq_enable"] else None,
        LockUse(f["lock_rel_id"] - own_locks, f["lock_rel_val"]) if f["lock_rel_val"] else None,
    )


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]).read_text())
