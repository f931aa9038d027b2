"""Keeps a model's parameters and buffers on the device, and sends one again when it changes."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.weak import WeakIdKeyDictionary

import npuc as npu
from npuc.dialect.locks import Lock
from npuc.runtime.arguments import host_arrays
from npuc.torch import reports
from npuc.torch.values import kernel_dtype


class Weights:
    """A device copy of each tensor, which lives as long as the tensor does."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()
        self._lock = Lock()

    def reserve(self, tensors: Sequence[Any]) -> None:
        """Makes room for those that are not on the device yet, and no more."""
        new = [tensor for tensor in tensors if tensor not in self._copies]
        npu.reserve((tuple(tensor.shape), kernel_dtype(tensor.dtype)) for tensor in new)

    def on_device(self, tensor: Any, trust_versions: bool) -> npu.DeviceTensor:
        """torch counts a tensor's versions, but misses writes through `.data` and NumPy.

        So unless `trust_versions` says that there are none, the bytes are read for a checksum.
        """
        version = None if tensor.is_inference() else tensor._version
        state = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version)
        checksum = None if trust_versions and version is not None else _checksum(tensor)
        with self._lock:
            known = self._copies.get(tensor)
            if known is not None and known[0] == state and checksum in (None, known[1]):
                copy: npu.DeviceTensor = known[2]
                return copy
            copy = npu.to_device(tensor)
            self._copies[tensor] = state, checksum, copy
        reports.record_upload(copy.nbytes)
        return copy


def _checksum(tensor: Any) -> int:
    array = host_arrays.as_array("weight", tensor)
    return zlib.crc32(array.ravel(order="K").view(np.uint8).data)


WEIGHTS = Weights()  # One for the process, since the graphs of one model share its weights.
