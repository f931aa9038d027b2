"""A decoder's weights on the device, packed once from a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

import npuc as npu
from npuc.device_tensors import from_rows
from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import Array
from npuc.dialect.formats import FORMATS
from npuc.models.balance import Balance, balance_of
from npuc.models.checkpoint import EMBEDDING, HEAD, Checkpoint, Shape, expert_names
from npuc.models.gguf_blocks import blocks_of
from npuc.models.rotary import head_order, rotations

WEIGHT_FORMATS = ("bf16", *FORMATS)
_ALL = slice(None)

# Told how many of the checkpoint's tensors are packed, and how many it has.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Linear:
    weight: npu.Tensor  # [outputs, inputs]
    bias: npu.Tensor | None
    more: tuple[npu.Tensor, ...] = ()  # Further outputs' weights, where a file's formats differ.


@dataclass(frozen=True)
class Mlp:
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    router: npu.Tensor  # [experts, hidden]
    gate_up: npu.Tensor  # [experts, 2 * mlp, hidden]
    down: npu.Tensor  # [experts, hidden, mlp]


@dataclass(frozen=True)
class Layer:
    attention_norm: npu.Tensor
    qkv: Linear  # The three projections, one above the other, so that they are one step.
    output: Linear
    mlp_norm: npu.Tensor
    mlp: Mlp | Experts
    norms_after: tuple[npu.Tensor, ...]  # Of the results of attention and of the MLP, or none.
    head_norms: tuple[
        npu.Tensor, ...
    ]  # [d] for the queries and [2, 1, d] for keys and values, or none.


@dataclass(frozen=True)
class BalancedLayer(Layer):
    balance: Balance


@dataclass(frozen=True)
class Weights:
    embedding: npu.Tensor
    head: npu.Tensor | None  # None if the embedding serves.
    rotations: npu.Tensor
    layers: tuple[Layer, ...]
    norm: npu.Tensor
    other_rotations: tuple[npu.Tensor, ...] = ()  # For each further kind of RoPE.


class Packer:
    """Takes a tensor at a time from the checkpoint, so that the host holds little besides.

    Matrices get the format. The embedding and the routers stay bf16, since a token reads little of
    them, and vectors are f32. What a file holds quantised keeps its codes and scales.
    """

    def __init__(self, checkpoint: Checkpoint, format: str, progress: Progress | None) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self._format, self._progress = format, progress
        self._done: set[str] = set()

    def pack(
        self, positions: int, besides: Iterable[tuple[Shape, npu.DType]], balanced: bool = False
    ) -> Weights:
        """Leaves room `besides`. The largest tensors go first, while memory is still free.

        Keys and values that will share a scale have to be `balanced`.
        """
        config = self._config
        stored = self._checkpoint.format_of(EMBEDDING)
        shared = config.tied and self._format == "bf16"
        tables = [rotations(rope, config.head_size, positions) for rope in config.distinct_ropes]
        npu.reserve([*self._sizes(shared), *((table.shape, npu.f32) for table in tables), *besides])
        return Weights(
            embedding=self._matrix([EMBEDDING])
            if stored
            else npu.to_device(self._joined([EMBEDDING], npu.bf16)),
            head=None if shared else self._matrix([EMBEDDING if config.tied else HEAD]),
            rotations=npu.to_device(tables[0]),
            other_rotations=tuple(map(npu.to_device, tables[1:])),
            layers=tuple(
                self._layer(n, positions if balanced else None) for n in range(config.layers)
            ),
            norm=npu.to_device(self._norm("model.norm")),
        )

    def _sizes(self, shared: bool) -> Iterator[tuple[Shape, str | npu.DType]]:
        for name, shape in self._checkpoint.shapes.items():
            plain = (name == EMBEDDING and not self._checkpoint.format_of(name)) or name.endswith(
                f".{self._config.block.router}.weight"
            )
            yield (
                shape,
                npu.f32 if len(shape) == 1 else npu.bf16 if plain else self._format_of(name),
            )
        if self._config.tied and not shared:
            yield self._checkpoint.shapes[EMBEDDING], self._format_of(EMBEDDING)

    def _format_of(self, name: str) -> str | BlockFormat:
        return self._checkpoint.format_of(name) or self._format

    def _layer(self, number: int, balanced_for: int | None) -> Layer:
        config, block, path = self._config, self._config.block, f"model.layers.{number}"
        qkv = [f"{path}.{name}" for name in block.qkv]
        rope, rows = (
            config.ropes[number],
            np.arange((config.heads + 2 * config.kv_heads) * config.head_size),
        )
        order, turned = head_order(rope, config.head_size), config.heads + config.kv_heads
        heads = rows.reshape(-1, config.head_size)
        heads[:turned] = heads[:turned, order]
        picked = slice(None) if 0 in (rope.share, 1 - rope.share) else rows
        before, after, of_heads = (
            [self._norm(f"{path}.{name}") for name in names]
            for names in (block.norms_before, block.norms_after, block.head_norms)
        )
        of_heads = [each[order] for each in of_heads]
        gains = [*of_heads[:1], *(np.stack([k, np.ones_like(k)])[:, None] for k in of_heads[1:])]
        layer = Layer(
            attention_norm=npu.to_device(before[0]),
            qkv=self._linear(qkv, picked),
            output=self._linear([f"{path}.{block.output}"]),
            mlp_norm=npu.to_device(before[1]),
            mlp=self._experts(path) if config.experts else self._mlp(path),
            norms_after=tuple(map(npu.to_device, after)),
            head_norms=tuple(map(npu.to_device, gains)),
        )
        if balanced_for is None:
            return layer
        weight = self._joined([f"{name}.weight" for name in qkv], npu.bf16)[picked]
        bias = None if layer.qkv.bias is None else np.asarray(layer.qkv.bias)
        balance = balance_of(
            replace(config, rope=rope), weight, bias, before[0], balanced_for, of_heads
        )
        return layer if balance is None else BalancedLayer(**vars(layer), balance=balance)

    def _mlp(self, path: str) -> Mlp:
        block, size = self._config.block, self._config.mlp
        names = [f"{path}.{name}" for name in block.gate_up]
        halves = [slice(None)] * 2 if names[1:] else [slice(size), slice(size, None)]
        gate, up = (self._linear([names[n]], halves[n]) for n in (0, -1))
        return Mlp(gate, up, self._linear([f"{path}.{block.down}"]))

    def _experts(self, path: str) -> Experts:
        config = self._config

        def stacked(*names: str) -> npu.DeviceTensor:
            by_expert = zip(*(expert_names(name, config) for name in names), strict=True)
            listed = [f"{path}.{name}.weight" for each in by_expert for name in each]
            return self._matrix(listed, batch=(config.experts,))

        router = self._joined([f"{path}.{config.block.router}.weight"], npu.bf16)
        return Experts(
            npu.to_device(router), stacked(*config.block.gate_up), stacked(config.block.down)
        )

    def _linear(self, paths: list[str], rows: slice | Array = _ALL) -> Linear:
        weights, first = [], 0
        for _, run in groupby((f"{path}.weight" for path in paths), self._checkpoint.format_of):
            names = list(run)
            count = sum(self._checkpoint.shapes[name][0] for name in names)
            own = rows if isinstance(rows, slice) else rows[first : first + count] - first
            weights.append(self._matrix(names, own))
            first += count
        biases = [f"{path}.bias" for path in paths]
        has_bias = biases[0] in self._checkpoint.shapes
        bias = npu.to_device(self._joined(biases, npu.f32)[rows]) if has_bias else None
        return Linear(weights[0], bias, tuple(weights[1:]))

    def _matrix(
        self, names: list[str], rows: slice | Array = _ALL, batch: Shape = ()
    ) -> npu.DeviceTensor:
        try:
            if any(map(self._checkpoint.format_of, names)):
                return self._as_stored(names, rows, batch)
            return self._from_values(names, rows, batch)
        except npu.NpuError as error:
            raise npu.NpuError(f"{', '.join(names[:3])}: {error.message}") from None

    def _from_values(self, names: list[str], rows: slice | Array, batch: Shape) -> npu.DeviceTensor:
        values = self._joined(names, npu.bf16 if self._format == "bf16" else None)[rows]
        values = values.reshape(*batch, -1, values.shape[-1])
        if self._format == "bf16":
            return npu.to_device(values)
        return npu.quantize(values, self._format, cache=self._checkpoint.seed is None)

    def _as_stored(self, names: list[str], rows: slice | Array, batch: Shape) -> npu.DeviceTensor:
        format, *others = set(map(self._checkpoint.format_of, names))
        if format is None or others:
            raise npu.NpuError("these are multiplied as one matrix, but their types differ")
        if self._format != "bf16":
            raise npu.NpuError(f"it is quantised already; leave out weights={self._format!r}")
        parts = list(map(self._checkpoint.stored_rows, names))
        data = (np.concatenate(parts) if parts[1:] else parts[0])[rows]
        data = data.reshape(*batch, -1, data.shape[-1])
        self._count(names)
        shape = (*data.shape[:-1], self._checkpoint.shapes[names[0]][-1])
        return from_rows(data, shape, format, partial(blocks_of, format))

    def _norm(self, path: str) -> Array:
        return self._joined([f"{path}.weight"], npu.f32) + np.float32(
            self._config.block.norm_offset
        )

    def _joined(self, names: list[str], dtype: npu.DType | None) -> Array:
        """Without a `dtype`, one tensor stays as it is stored, and several become f32."""
        if dtype is None and names[1:]:
            dtype = npu.f32
        parts = [np.asarray(self._checkpoint.tensor(name), dtype) for name in names]
        self._count(names)
        return np.concatenate(parts) if parts[1:] else parts[0]

    def _count(self, names: list[str]) -> None:
        self._done.update(names)
        if self._progress is not None:
            self._progress(len(self._done), len(self._checkpoint.shapes))
