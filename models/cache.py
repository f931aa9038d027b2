"""The keys and values that a model keeps on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import npuc as npu
from npuc.models.config import Config

CACHE_FORMATS = {"bf16": npu.bf16, "int8": npu.i8}


@dataclass(frozen=True)
class Rows:
    """[KV heads, positions, head size]. In i8, each row has a scale of its own."""

    data: npu.Tensor
    scales: npu.Tensor | None


@dataclass(frozen=True)
class Cache:
    """One layer's. Attention also reads rows past the context, and weights them with 0.

    So every row must be finite at all times.
    """

    keys: Rows
    values: Rows

    def clear_from(self, position: int) -> None:
        for tensor in self._tensors():
            contents = tensor.numpy()
            contents[:, position:] = 0
            tensor.assign(contents)

    def _tensors(self) -> Iterator[npu.DeviceTensor]:
        for rows in (self.keys, self.values):
            yield from (rows.data,) if rows.scales is None else (rows.data, rows.scales)


def empty_caches(config: Config, positions: int, format: str) -> list[Cache]:
    dtype, shape = CACHE_FORMATS[format], (config.kv_heads, positions)

    def rows() -> Rows:
        data = npu.to_device(np.zeros((*shape, config.head_size), dtype))
        scaled = dtype == npu.i8
        return Rows(data, npu.to_device(np.zeros((*shape, 1), np.float32)) if scaled else None)

    return [Cache(rows(), rows()) for _ in range(config.layers)]
