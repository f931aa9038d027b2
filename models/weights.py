"""A decoder's weights on the device, packed once from a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.dialect.formats import FORMATS
from npuc.models.balance import Balance, balance_of
from npuc.models.checkpoint import EMBEDDING, HEAD, Checkpoint, Shape
from npuc.models.rotary import rotations

WEIGHT_FORMATS = ("bf16", *FORMATS)

# Told how many of the checkpoint's tensors are packed, and how many it has.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Linear:
    weight: npu.Tensor  # [outputs, inputs]
    bias: npu.Tensor | None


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


class Packer:
    """Takes a tensor at a time from the checkpoint, so that the host holds little besides.

    Matrices get the format. The embedding and the routers stay bf16, since a token reads little of
    them, and vectors are f32.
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
        shared = config.tied and self._format == "bf16"
        table = rotations(config.rope, config.head_size, positions)
        paths = [f"model.layers.{n}" for n in range(config.layers)]
        npu.reserve([*self._sizes(shared), (table.shape, npu.f32), *besides])
        return Weights(
            embedding=npu.to_device(self._joined([EMBEDDING], npu.bf16)),
            head=None if shared else self._matrix(EMBEDDING if config.tied else HEAD),
            rotations=npu.to_device(table),
            layers=tuple(self._layer(path, positions if balanced else None) for path in paths),
            norm=self._vector("model.norm.weight"),
        )

    def _sizes(self, shared: bool) -> Iterator[tuple[Shape, str | npu.DType]]:
        for name, shape in self._checkpoint.shapes.items():
            plain = name == EMBEDDING or ".router." in name
            yield shape, npu.f32 if len(shape) == 1 else npu.bf16 if plain else self._format
        if self._config.tied and not shared:
            yield self._checkpoint.shapes[EMBEDDING], self._format

    def _layer(self, path: str, balanced_for: int | None) -> Layer:
        layer = self._plain_layer(path)
        if balanced_for is None:
            return layer
        weight = self._joined([f"{path}.self_attn.{part}_proj.weight" for part in "qkv"], npu.bf16)
        bias = None if layer.qkv.bias is None else np.asarray(layer.qkv.bias)
        norm = np.asarray(layer.attention_norm)
        balance = balance_of(self._config, weight, bias, norm, balanced_for)
        return layer if balance is None else BalancedLayer(**vars(layer), balance=balance)

    def _plain_layer(self, path: str) -> Layer:
        return Layer(
            attention_norm=self._vector(f"{path}.input_layernorm.weight"),
            qkv=self._linear(*(f"{path}.self_attn.{part}_proj" for part in "qkv")),
            output=self._linear(f"{path}.self_attn.o_proj"),
            mlp_norm=self._vector(f"{path}.post_attention_layernorm.weight"),
            mlp=self._experts(f"{path}.block_sparse_moe")
            if self._config.experts
            else Mlp(*(self._linear(f"{path}.mlp.{part}_proj") for part in ("gate", "up", "down"))),
        )

    def _experts(self, path: str) -> Experts:
        return Experts(
            router=npu.to_device(self._joined([f"{path}.router.layer.weight"], npu.bf16)),
            gate_up=self._matrix(f"{path}.input_linear.weight"),
            down=self._matrix(f"{path}.output_linear.weight"),
        )

    def _linear(self, *paths: str) -> Linear:
        weight = self._matrix(*(f"{path}.weight" for path in paths))
        biases = [f"{path}.bias" for path in paths]
        has_bias = biases[0] in self._checkpoint.shapes
        return Linear(weight, self._vector(*biases) if has_bias else None)

    def _matrix(self, *names: str) -> npu.DeviceTensor:
        if self._format == "bf16":
            return npu.to_device(self._joined(list(names), npu.bf16))
        values, from_files = self._joined(list(names), None), self._checkpoint.seed is None
        try:
            return npu.quantize(values, self._format, cache=from_files)
        except npu.NpuError as error:
            raise npu.NpuError(f"{', '.join(names)}: {error.message}") from None

    def _vector(self, *names: str) -> npu.DeviceTensor:
        return npu.to_device(self._joined(list(names), npu.f32))

    def _joined(self, names: list[str], dtype: npu.DType | None) -> Array:
        """Without a `dtype`, one tensor stays as it is stored, and several become f32."""
        if dtype is None and names[1:]:
            dtype = npu.f32
        parts = [np.asarray(self._checkpoint.tensor(name), dtype) for name in names]
        self._done.update(names)
        if self._progress is not None:
            self._progress(len(self._done), len(self._checkpoint.shapes))
        return np.concatenate(parts) if parts[1:] else parts[0]
