"""Python functions that stand in for the C++ kernels of a design.

A stand-in gets a NumPy view of each memref, to change in place, and a number for each scalar.
"""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.generic.tree import Type
from npuc.dialect.target import WORD
from npuc.simulator.cores.modules import function_type, stand_in_offsets
from npuc.simulator.engine import state
from npuc.simulator.image import Image
from npuc.simulator.native.records import I64

StandIn = Callable[..., Any]
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)


def numpy_type(type_: Type) -> np.dtype[Any]:
    letter = "f" if type_.is_float else "u" if type_.element.startswith("u") else "i"
    name = ml_dtypes.bfloat16 if type_.element == "bf16" else f"{letter}{type_.element_bytes}"
    result: np.dtype[Any] = np.dtype(name)
    return result


def _at(address: int, type_: Type, count: int) -> Array:
    raw = (ctypes.c_uint8 * (count * type_.element_bytes)).from_address(address)
    return np.frombuffer(memoryview(raw), numpy_type(type_))


class StandIns:
    def __init__(self, functions: Mapping[str, StandIn]) -> None:
        self._functions = dict(functions)
        self.names = frozenset(functions)
        self._callback = _CALLBACK(self._called) if functions else None
        self._image: Image
        self._failure: tuple[str, BaseException]

    def attach(self, image: Image) -> int:
        """The address that this image's cores are to call."""
        self._image = image
        return (self._callback and ctypes.cast(self._callback, ctypes.c_void_p).value) or 0

    def raise_failure(self) -> NoReturn:
        name, error = self._failure
        if not isinstance(error, Exception):
            raise error
        raise NpuError(f"the stand-in for {name} raised {error!r}") from error

    def _called(self, core: int, identity: int, area: int) -> int:
        function = self._image.program.functions[identity]
        name = function.attributes["sym_name"]
        try:
            self._call(state.Core(core), self._functions[name], *function_type(function), area)
        except BaseException as error:  # It cannot pass through native code.
            self._failure = name, error
            self._image.machine.fault = state.Fault.STAND_IN_FAILED
        return 0

    def _call(
        self,
        core: state.Core,
        body: StandIn,
        parameters: list[Type],
        results: list[Type],
        area: int,
    ) -> None:
        places = [area + offset for offset in stand_in_offsets([*parameters, *results])]
        arguments: list[Any] = []
        views = []
        for type_, place in zip(parameters, places, strict=False):
            if type_.kind == "memref":
                view = self._view(core, type_, I64(place))
                views.append((I64(place)[0], view, view.copy()))
                arguments.append(view)
            else:
                values = _at(place, type_, type_.count)
                arguments.append(
                    values.reshape(type_.sizes).copy() if type_.shape else values.item()
                )
        returned = body(*arguments)
        for offset, view, before in views:
            self._note_writes(core, offset, view, before)
        outputs = returned if len(results) > 1 else [returned] * len(results)
        for type_, place, value in zip(results, places[len(parameters) :], outputs, strict=False):
            _at(place, type_, type_.count)[:] = np.ravel(value)

    @staticmethod
    def _view(core: state.Core, type_: Type, parts: I64) -> Array:
        address, low, high = parts[0], parts[1], parts[2]
        shape = [parts[3 + axis] for axis in range(len(type_.shape))]
        count = int(np.prod(shape))
        if type_.strides is not None and type_.strides != (1,):
            raise ValueError(f"a stand-in cannot take {type_}")
        if address < low or address + count * type_.element_bytes > high:
            raise ValueError(f"its {type_} reaches outside the buffer")
        return _at(core.memory.address + address, type_, count).reshape(shape)

    def _note_writes(self, core: state.Core, offset: int, view: Array, before: Array) -> None:
        """Nobody sees what a stand-in reads, and only the words that changed count as written."""
        changed = np.flatnonzero(
            view.reshape(-1).view(np.uint8) != before.reshape(-1).view(np.uint8)
        )
        if not changed.size:
            return
        arena, below = self._image.arena, state.VIEW_BELOW
        shadow = arena.view(core.written.address - below // state.GRANULE, state.VIEW_BYTES)
        words = (offset + below + changed) // WORD
        np.bitwise_or.at(shadow, words // 8, (1 << words % 8).astype(np.uint8))
        stamps = arena.view(core.stamps.at(-below // state.GRANULE).address, 2**30).view(np.uint32)
        addresses = offset + changed
        stamps[(addresses + below) // state.GRANULE + state.GRANULE_WRITES] = core.stamp | 1
        stamps[addresses // state.PAGE + state.PAGE_TOUCHES + below // state.GRANULE] = core.stamp
        stamps[addresses // WORD + state.WORD_WRITES + below // state.GRANULE] = core.stamp
