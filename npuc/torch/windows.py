"""The ATen operators that read windows, on the terms of `operators`."""

from typing import Any

import npuc as npu
from npuc.torch.axes import at

_CONVOLUTIONS = npu.conv1d, npu.conv2d, npu.conv3d
_TRANSPOSED = npu.conv_transpose1d, npu.conv_transpose2d, npu.conv_transpose3d


def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    assert x.dtype.kind == "float", "torch's convolutions of integers wrap in their own type"
    if transposed:
        extras = output_padding, groups, dilation
        return _TRANSPOSED[weight.ndim - 3](x, weight, bias, stride, padding, *extras)
    return _CONVOLUTIONS[weight.ndim - 3](x, weight, bias, stride, padding, dilation, groups)


def max_pool2d(x: Any, *settings: Any) -> Any:
    return npu.max_pool2d(x, *settings), None


def max_pool3d(x: Any, *settings: Any) -> Any:
    return npu.max_pool3d(x, *settings), None


def avg_pool2d(x: Any, *settings: Any) -> Any:
    assert x.dtype.kind == "float", "torch rounds the means of integers"
    return npu.avg_pool2d(x, *settings)


def avg_pool3d(x: Any, *settings: Any) -> Any:
    assert x.dtype.kind == "float", "torch rounds the means of integers"
    return npu.avg_pool3d(x, *settings)


def adaptive_avg_pool(x: Any, counts: list[int]) -> Any:
    x = x.astype(npu.f32)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = npu.concatenate([npu.mean(each, axis, True) for each in _spans(x, axis, count)], axis)
    return x


def adaptive_max_pool(x: Any, counts: list[int]) -> Any:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = npu.concatenate([npu.max(each, axis, True) for each in _spans(x, axis, count)], axis)
    return x, None


def _spans(x: Any, axis: int, count: int) -> list[Any]:
    size = x.shape[axis]
    assert isinstance(count, int) and 0 < count <= 32, "npuc pools adaptively to 1 to 32 places"
    ends = [(n * size // count, ((n + 1) * size + count - 1) // count) for n in range(count)]
    return [x[at(x, axis, slice(start, stop))] for start, stop in ends]


def pad(x: Any, counts: list[Any], value: Any = 0, mode: str = "constant") -> Any:
    """The counts are in pairs from the last axis back, and a negative one cuts."""
    pairs = [(counts[n], counts[n + 1]) for n in range(len(counts) - 2, -1, -2)]
    pairs = [*[(0, 0)] * (x.ndim - len(pairs)), *pairs]
    grown = npu.pad(x, [(max(low, 0), max(high, 0)) for low, high in pairs], mode, value)
    ends = zip(pairs, grown.shape, strict=True)
    return grown[tuple([slice(max(-low, 0), size + min(high, 0)) for (low, high), size in ends])]


def reflect(x: Any, counts: list[Any]) -> Any:
    return pad(x, counts, mode="reflect")


def replicate(x: Any, counts: list[Any]) -> Any:
    return pad(x, counts, mode="edge")


def unfold(x: Any, dim: int, size: Any, step: int) -> Any:
    assert x.ndim, "npuc's windows need an axis"
    windows = npu.sliding_window_view(x, size, dim)
    return windows[at(x, dim, slice(None, None, step))]
