"""The keys and values that a model keeps on the device."""

from dataclasses import dataclass

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.models.checkpoint import Shape
from npuc.models.config import Config

CACHE_FORMATS = {"bf16": npu.bf16, "int8": npu.i8}
# Positions, where several sequences share a cache. Each page costs attention its own descriptors.
PAGE = 256


@dataclass(frozen=True)
class Cache:
    """One layer's rows, as [2, KV heads, positions, head size]: the keys, and then the values.

    Attention also reads rows past the context, and weights them with 0, so all must be finite.
    """

    rows: npu.Tensor
    scales: npu.Tensor | None = None  # Of each row, if those are i8.

    def clear(self, rows: Array) -> None:
        for tensor in (self.rows,) if self.scales is None else (self.rows, self.scales):
            contents = tensor.numpy()
            contents[:, :, rows] = 0
            tensor.assign(contents)


def cache_tensors(config: Config, positions: int, format: str) -> list[tuple[Shape, npu.DType]]:
    """The shapes and types of one layer's."""
    dtype, rows = CACHE_FORMATS[format], (2, config.kv_heads, positions)
    data, scales = ((*rows, config.head_size), dtype), ((*rows, 1), npu.bf16)
    return [data, scales] if dtype == npu.i8 else [data]


def empty_cache(config: Config, positions: int, format: str) -> Cache:
    tensors = cache_tensors(config, positions, format)
    return Cache(*(npu.to_device(np.zeros(shape, dtype)) for shape, dtype in tensors))
