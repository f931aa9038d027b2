"""Keeps a model's parameters and buffers on the device, and sends one again when it changes."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

import npuc as npu
from npuc.dialect.dtypes import DType
from npuc.dialect.locks import Lock
from npuc.torch import reports
from npuc.torch.values import kernel_dtype

FORMAT = "npuc.format"  # In a node's `meta`: how the device keeps this weight.


class Weights:
    """A device copy of each tensor, which lives as long as the tensor does."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()
        self._lock = Lock()

    def reserve(self, tensors: Sequence[tuple[Any, DType | None]]) -> None:
        """Makes room for those that are not on the device yet, and no more."""
        new = [pair for pair in tensors if pair[0] not in self._copies]
        npu.reserve((tuple(x.shape), format_ or kernel_dtype(x.dtype)) for x, format_ in new)

    def on_device(
        self, tensor: Any, trust_versions: bool, format_: DType | None = None
    ) -> npu.DeviceTensor:
        state = state_of(tensor, trust_versions)
        with self._lock:
            known = self._copies.get(tensor)
            if (
                known is not None
                and known[0][:-1] == state[:-1]
                and state[-1] in (None, known[0][-1])
            ):
                copy: npu.DeviceTensor = known[1]
                return copy
            copy = npu.to_device(tensor) if format_ is None else npu.quantize(tensor, format_)
            self._copies[tensor] = state, copy
        reports.record_upload(copy.nbytes)
        return copy

    @contextmanager
    def updating(self, tensors: Sequence[Any], trust_versions: bool) -> Iterator[None]:
        """Inside, these and their copies on the device get the same writes, unless that fails."""
        with self._lock:  # torch has counted the write already.
            for tensor in tensors:
                (*layout, version, checksum), copy = self._copies.get(tensor, ((None, None), None))
                if version is not None:
                    self._copies[tensor] = (*layout, version + 1, checksum), copy
        try:
            yield
        except BaseException:
            with self._lock:
                for tensor in tensors:
                    self._copies.pop(tensor, None)
            raise
        with self._lock:
            for tensor in tensors:
                self._copies[tensor] = state_of(tensor, trust_versions), self._copies[tensor][1]


def state_of(tensor: Any, trust_versions: bool) -> tuple[object, ...]:
    """torch counts a tensor's versions, but misses writes through `.data` and NumPy.

    So unless `trust_versions` says that there are none, the last item is a checksum of the bytes.
    """
    version = None if tensor.is_inference() else tensor._version
    checksum = None if trust_versions and version is not None else _checksum(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version, checksum


def _checksum(tensor: Any) -> int:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    flat = tensor.detach().permute(order).contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


WEIGHTS = Weights()  # One for the process, since the graphs of one model share its weights.
