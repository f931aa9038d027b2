"""Prints commands as an `aie.runtime_sequence`, from which mlir-aie makes the encoder's bytes."""

from collections.abc import Sequence

import numpy as np

from npuc.dialect.aie import configuration_text, device_of, ops, parse_design, registers
from npuc.dialect.mlir import ir, memref
from npuc.dialect.target import SHIM_ROW, WORD, Target
from npuc.runtime.stream.commands import (
    Command,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
    WriteMemory,
)
from npuc.runtime.stream.descriptors import fields_of
from npuc.runtime.stream.encoder import encode

SEQUENCE_NAME = "run"

# `aiex.npu.writebd` has no defaults, and npuc uses neither packets nor padding.
_FIXED_FIELDS = {
    "valid_bd": 1,
    **dict.fromkeys(("enable_packet", "out_of_order_id", "packet_id", "packet_type"), 0),
    **dict.fromkeys(("d2_size", "iteration_current"), 0),
    **{f"d{axis}_zero_{side}": 0 for axis in range(3) for side in ("before", "after")},
}


def with_sequence(
    configuration: str, commands: Sequence[Command], buffer_sizes: Sequence[int], target: Target
) -> str:
    """The configuration's text with a sequence whose arguments have these sizes, in bytes."""
    encode(commands, target)  # mlir-aie cuts most fields to size in silence; this refuses them.
    module = parse_design(configuration)
    with module.context, ir.Location.unknown():
        device = device_of(module.operation)
        builder = _SequenceBuilder(device, buffer_sizes, target)
        with ir.InsertionPoint(builder.body):
            for command in commands:
                builder.add(command)
        return configuration_text(device)


class _SequenceBuilder:
    """Adds a sequence to a device. Equal constants and equal blocks of data are shared."""

    def __init__(self, device: ir.Operation, buffer_sizes: Sequence[int], target: Target) -> None:
        self._target = target
        self._attributes: dict[int, ir.Attribute] = {}
        self._constants: dict[int, ir.Value] = {}
        self._data: dict[bytes, ir.Value] = {}
        name = {"sym_name": ir.StringAttr.get(SEQUENCE_NAME)}
        with ops.inside(device):
            self._sequence = ir.Operation.create("aie.runtime_sequence", attributes=name, regions=1)
        byte = ir.IntegerType.get_signless(8)
        arguments = [ir.MemRefType.get([size], byte) for size in buffer_sizes]
        self.body = self._sequence.regions[0].blocks.append(*arguments)

    def add(self, command: Command) -> None:
        match command:
            case WriteDescriptor(column, row, descriptor):
                fields = _FIXED_FIELDS | fields_of(command, self._target)._asdict()
                place = {"column": column, "row": row, "bd_id": descriptor}
                self._op("writebd", [], self._integers(**fields, **place))
            case PatchAddress(column, descriptor, buffer, offset):
                address = registers.descriptor_address(column, SHIM_ROW, descriptor) + WORD
                attributes = self._integers(arg_idx=buffer) | {"addr": _unsigned(address)}
                self._op("address_patch", [self._constant(offset)], attributes)
            case PushTask(column, row, direction, channel, descriptor, runs, token):
                queue = self._integers(column=column, row=row, direction=direction, channel=channel)
                operands = [self._constant(runs - 1), self._constant(descriptor)]
                self._op("push_queue", operands, queue | {"issue_token": ir.BoolAttr.get(token)})
            case WriteMemory(column, row, address, data):
                attributes = self._integers(column=column, row=row) | {
                    "address": _unsigned(address)
                }
                self._op("blockwrite", [self._block(data)], attributes)
            case Sync(column, direction, channel):
                numbers = (column, SHIM_ROW, direction, channel, 1, 1)
                self._op("sync", [self._constant(number) for number in numbers], {})

    def _op(self, name: str, operands: list[ir.Value], attributes: dict[str, ir.Attribute]) -> None:
        ir.Operation.create(f"aiex.npu.{name}", [], operands, attributes)

    def _integers(self, **values: int) -> dict[str, ir.Attribute]:
        for value in values.values():
            if value not in self._attributes:
                self._attributes[value] = ops.i32(_signed(value))
        return {name: self._attributes[value] for name, value in values.items()}

    def _constant(self, value: int) -> ir.Value:
        if value not in self._constants:
            self._constants[value] = ops.constant(_signed(value))
        return self._constants[value]

    def _block(self, data: bytes) -> ir.Value:
        if data not in self._data:
            name = f"data_{len(self._data)}"
            words = np.frombuffer(data, np.int32)
            kind = ir.MemRefType.get([len(words)], ir.IntegerType.get_signless(32))
            memref.GlobalOp(
                name,
                kind,
                sym_visibility="private",
                initial_value=ir.DenseElementsAttr.get(words),
                constant=True,
                ip=ir.InsertionPoint(self._sequence),
            )
            self._data[data] = memref.get_global(kind, name)
        return self._data[data]


def _signed(word: int) -> int:
    return int(word) - 2**32 if word >= 2**31 else int(word)


def _unsigned(word: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_unsigned(32), word)
