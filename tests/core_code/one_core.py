"""A design of one core that holds every tile function, for calling them one at a time.

A dispatch sends the core's whole memory, whose first words name a function and its parameters,
and receives it back after the call.
"""

from functools import cache

import numpy as np
from ml_dtypes import bfloat16

from npuc.dialect.aie import ops
from npuc.dialect.aie.ops import Channel, LockAction, Transfer
from npuc.dialect.aie.text import configuration_text
from npuc.dialect.context import new_context
from npuc.dialect.dtypes import Array
from npuc.dialect.isa import COUNTS, WIDEST, family_of, members, parameters_of, widened
from npuc.dialect.mlir import arith, ir, memref, scf
from npuc.dialect.skeleton import STANDARD
from npuc.dialect.target import FIRST_CORE_ROW, SHIM_ROW, TARGETS, WORD, Direction, Target
from npuc.passes.core.library import emit_functions, tile_functions
from npuc.passes.core.sequencer import select_nearest_even
from npuc.runtime.device import Configuration
from npuc.runtime.devices import SimDevice
from npuc.runtime.stream.commands import Command, PatchAddress, PushTask, Sync, WriteDescriptor
from npuc.runtime.stream.encoder import stream_bytes

DATA = 128  # The first address that is free for operands.
_STEPS = ("dst_stride", "a_stride", "b_stride", "c_stride", "src_stride")
_INDEXED = ("gather", "scatter", "select")
_OWN_PARAMETERS = {
    "transpose": {"rows": 2, "columns": 1},
    "shift": {"src": 16390},
    "window": {"a_tap": 4},
    "expand": {
        "depth": 1,
        "src_tile": 832,
        "low": 4,
        "high": 1,
        "panels": 4,
        "factors": 2,
        "fine": 8,
    },
    **{name: {"first": 1} for name in ("gather", "scatter")},
}
_CALL = 16  # The word that holds the function's number. Its parameters follow.
STAGED = ("binary.short_mul_rough", "binary.weight_rough", "unary.gelu_rough")


def function_names(target: Target) -> tuple[str, ...]:
    """Every plain function, and the wide versions of those that have code of their own."""
    names = tuple(tile_functions(target))
    own = [name for name in names if name.startswith(("mma", "arrange", "panels.round"))]
    return (
        *names,
        *(widened(name, WIDEST) for name in own),
        *(widened(n, 2) for n in own if "mma" in n),
        *(widened(name, width) for name in STAGED for width in (2, WIDEST)),
    )


@cache
def configuration(target_name: str, names: tuple[str, ...] = ()) -> Configuration:
    target = TARGETS[target_name]
    names = names or function_names(target)
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            device = ops.device(target)
        with ops.inside(device):
            emit_functions(names, target)
            _emit_core(names)
        ops.defer_symbols(device)
        return Configuration(target, configuration_text(device), names)


def _emit_core(names: tuple[str, ...]) -> None:
    shim, tile = ops.tile(0, SHIM_ROW), ops.tile(0, FIRST_CORE_ROW)
    ops.flow(shim, 0, tile, 0)
    ops.flow(tile, 0, shim, 0)
    memory = ops.buffer(tile, "memory", STANDARD.stack_bytes, STANDARD.memory_bytes)
    empty, loaded, done = (ops.lock(tile, n, value) for n, value in enumerate((1, 0, 0)))
    receive = Channel(
        Direction.S2MM, 0, [Transfer(memory, 0, STANDARD.memory_bytes, empty, loaded)]
    )
    send = Channel(Direction.MM2S, 0, [Transfer(memory, 0, STANDARD.memory_bytes, done, empty)])
    ops.core_dma(tile, [receive, send])
    with ops.core(tile, STANDARD.stack_bytes):
        for _ in scf.for_(_index(0), _index(2**30), _index(1)):
            ops.use_lock(loaded, LockAction.ACQUIRE, ops.constant(1))
            select_nearest_even(memory)
            _emit_call(memory, names)
            ops.use_lock(done, LockAction.RELEASE, ops.constant(1))
            scf.yield_([])


def _emit_call(memory: ir.Value, names: tuple[str, ...]) -> None:
    kind = ir.MemRefType.get([DATA // WORD], ir.IntegerType.get_signless(32))
    words = memref.view(kind, memory, _index(0), [])
    chosen, *arguments = (
        arith.index_cast(ir.IndexType.get(), memref.load(words, [_index(n)]))
        for n in range(_CALL, DATA // WORD)
    )
    for number, name in enumerate(names):
        branch = scf.IfOp(arith.cmpi(arith.CmpIPredicate.eq, chosen, _index(number)))
        with ir.InsertionPoint(branch.then_block):
            ops.call(name, [memory, *arguments[: len(parameters_of(name))]])
            scf.yield_([])


def _index(value: int) -> ir.Value:
    return arith.constant(ir.IndexType.get(), value)


class Bench:
    def __init__(self, loaded: Configuration, device: SimDevice) -> None:
        self.configuration, self.device = loaded, device
        self.buffers = [self.device.allocate(STANDARD.memory_bytes) for _ in range(2)]
        commands: list[Command] = []
        for n, direction in enumerate((Direction.MM2S, Direction.S2MM)):
            commands += [
                WriteDescriptor(0, SHIM_ROW, n, STANDARD.memory_bytes // WORD),
                PatchAddress(0, n, buffer=n, offset=0),
                PushTask(0, SHIM_ROW, direction, 0, n, token=direction == Direction.S2MM),
            ]
        commands.append(Sync(0, Direction.S2MM, 0))
        self.stream = stream_bytes(commands, self.configuration.target)

    def call(self, name: str, memory: Array, **parameters: int) -> Array:
        call = [self.configuration.functions.index(name)]
        call += [parameters[parameter] for parameter in parameters_of(name)]
        before = memory.copy()
        before.view(np.int32)[_CALL : _CALL + len(call)] = call
        self.buffers[0].write(0, before)
        self.device.run(self.configuration, self.stream, self.buffers)
        return self.buffers[1].read(0, STANDARD.memory_bytes)


@cache
def _bench(target: str) -> Bench:
    return Bench(configuration(target), SimDevice())


def run_function(target: str, name: str, memory: Array, **parameters: int) -> Array:
    """The core's memory after the call. Only the bytes from `DATA` on mean anything."""
    return _bench(target).call(name, memory, **parameters)


def _with_ramp(memory: Array, parameters: dict[str, int]) -> Array:
    """Small numbers, where a function takes indices."""
    words = memory.view(np.int32).copy()
    start = parameters.get("indices", parameters.get("ramp", 0)) // WORD
    words[start : start + 1024] = np.arange(1024) % (128 if "ramp" in parameters else 11)
    return words


def call_each(bench: Bench) -> None:
    """Every function and variant, on random bits and on ordinary numbers, shallow and deep."""
    random = np.random.default_rng(0)
    numbers = random.normal(0, 3, STANDARD.memory_bytes // WORD).astype(np.float32)
    numbers[::7] = np.resize([0, -0.0, np.inf, -np.inf, np.nan, 1, 1e-40, 2.5], numbers[::7].shape)
    halves = random.normal(0, 3, STANDARD.memory_bytes // 2).astype(bfloat16)
    bits = random.integers(0, 256, STANDARD.memory_bytes, np.uint8)
    for name in bench.configuration.functions:
        family = family_of(name)
        parameters = dict.fromkeys(family.fields, 512) | dict.fromkeys(_STEPS, 64)
        parameters |= {pointer: 1024 + 15360 * n for n, pointer in enumerate(family.pointers)}
        parameters |= dict.fromkeys(COUNTS, 8) | {"m": 2, "n": 2, "groups": 2, "c_stride": 1024}
        parameters |= _OWN_PARAMETERS.get(family.name, {})
        parameters |= {"b_n": 128} if name.startswith("gemv.f32") else {}
        for variant in range(len(members(name))):
            for memory, k in ((bits, 3), (numbers, 8), (halves, 12)):
                k = 4 * -(-k // 4) if family.name == "gemv" else k
                memory = _with_ramp(memory, parameters) if family.name in _INDEXED else memory
                bench.call(name, memory.view(np.uint8), **parameters | {"k": k, "variant": variant})
