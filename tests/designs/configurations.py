"""Configurations and streams that tests share."""

from functools import cache

from npuc import self_build
from npuc.dialect.target import Direction, Target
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

configuration_of = cache(self_build.configuration_of)


def every_field(target: Target) -> list[Command]:
    """Commands that put a small and the largest value in every field. They are not meant to run."""
    last = target.columns - 1
    small = (Dimension(4, 1), Dimension(5, 9), Dimension(6, 1000))
    locks = LockUse(2, 16), LockUse(3, 8)

    def largest(stride: int) -> tuple[Dimension, ...]:
        return (Dimension(1023, stride),) * 3

    return [
        WriteMemory(2, 1, 128, bytes(range(200, 208))),
        WriteMemory(0, 1, 128, bytes(range(200, 208))),
        WriteMemory(last, 1, 2**19 - 4, b"\xff" * 4),
        WriteDescriptor(0, 1, 0, 1),
        WriteDescriptor(1, 1, 25, 100, 77, small, Dimension(3, 500), 26, *locks),
        WriteDescriptor(1, 1, 2, 8, 5, small[1:2], None, 0, None, LockUse(0, 1)),
        WriteDescriptor(
            last, 1, 47, 2**17 - 1, 2**17 - 1, largest(2**17), Dimension(64, 2**17), 47,
            LockUse(63, 63), LockUse(63, 63),
        ),
        WriteDescriptor(0, 0, 0, 1),
        WriteDescriptor(1, 0, 3, 100, 0, small[:2], Dimension(3, 500), 4, *locks),
        WriteDescriptor(
            last, 0, 15, 2**32 - 1, 0, largest(2**20), Dimension(64, 2**20), 15,
            LockUse(15, 63), LockUse(15, 63),
        ),
        PatchAddress(1, 3, 1, 8),
        PatchAddress(last, 15, 4, 2**32 - 4),
        PushTask(1, 1, Direction.MM2S, 3, 25, 7),
        PushTask(last, 1, Direction.S2MM, 5, 47, 256),
        PushTask(0, 0, Direction.MM2S, 1, 0, 1, True),
        PushTask(last, 0, Direction.S2MM, 0, 15, 256, True),
        Sync(0, Direction.MM2S, 1),
        Sync(last, Direction.S2MM, 0),
    ]  # fmt: skip
