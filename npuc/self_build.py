"""Builds every tile function with aiecc and Peano, which needs no NPU, and compares the sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from npuc.dialect.aie import configuration_text
from npuc.dialect.aie.size import PROGRAM_ROOM
from npuc.dialect.configurations import set_skeleton
from npuc.dialect.context import new_context
from npuc.dialect.errors import NpuError
from npuc.dialect.isa import members
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import STANDARD
from npuc.dialect.target import Target
from npuc.passes.core import footprint
from npuc.passes.core.library import emit_functions
from npuc.passes.lower_to_aie import lower_configuration
from npuc.runtime.device import Configuration
from npuc.runtime.toolchain import ProgramTooLarge, StackTooSmall, Toolchain, build_xclbin


class Built(NamedTuple):
    name: str
    report: str
    failed: bool = False


def configuration_of(functions: Sequence[str], target: Target) -> Configuration:
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        skeleton = replace(STANDARD, stack_bytes=footprint.stack_bytes(functions, target))
        set_skeleton(module.operation, skeleton)
        with ir.InsertionPoint(module.body):
            emit_functions(functions, target, skeleton.memory_bytes)
        lower_configuration(module.operation, functions, target)
        return Configuration(
            target, configuration_text(module.operation), tuple(functions), skeleton
        )


def build_all(names: Sequence[str], target: Target, toolchain: Toolchain) -> Iterator[Built]:
    """As many as fit a core are built together. A build that fails is halved to find the cause."""
    group: list[str] = []
    for name in names:
        is_twice = any(set(members(name)) & set(members(other)) for other in group)
        if group and (is_twice or footprint.program_bytes([*group, name], target) > PROGRAM_ROOM):
            yield from _build(group, target, toolchain)
            group = []
        group.append(name)
    yield from _build(group, target, toolchain)


def _build(names: list[str], target: Target, toolchain: Toolchain) -> Iterator[Built]:
    try:
        size = build_xclbin(configuration_of(names, target), toolchain).cores[0]
    except (ProgramTooLarge, StackTooSmall) as error:  # It compiled, and a kernel would be rebuilt.
        size = error.size
    except NpuError as error:
        if len(names) == 1:
            yield Built(names[0], str(error), failed=True)
            return
        for half in (names[: len(names) // 2], names[len(names) // 2 :]):
            yield from _build(half, target, toolchain)
        return
    for name in names:
        real, estimated = size.function_bytes.get(name), footprint.own_bytes(name, target)
        yield Built(name, f"{real} bytes, estimated {estimated}" if real else "inlined")
    whole = footprint.footprint(names, target)
    yield Built(
        "these with the sequencer",
        f"{size.program_bytes} bytes, estimated {whole.program_bytes}; "
        f"stack {size.stack_bytes}, estimated {whole.stack_bytes}",
    )
