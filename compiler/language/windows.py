"""Convolutions, pooling, padding and sliding windows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npuc.compiler.language import creation, layout
from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic, indexing, scalars
from npuc.compiler.symbolic.broadcasting import Extent
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import Integer
from npuc.compiler.symbolic.tensor import Tensor, check_shape, copy, load, permute, wrap
from npuc.dialect import tensors
from npuc.dialect.dtypes import DType, bool_, f32, i8
from npuc.dialect.errors import NpuError
from npuc.dialect.tensors import with_size

Widths = Sequence[tuple[Integer, Integer]]  # For each axis, before and after.
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_LARGEST_SPACING = 2**20


@Builtin
def sliding_window_view(b: Builder, x: Any, window_shape: Any, axis: Any = None) -> Tensor:
    """Every window of this shape along the axes, by default all. The window's axes come last."""
    x = _unpacked(x, "sliding_window_view")
    window = scalars.shape(b, window_shape, "the window's shape")
    given = range(x.rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    axes = [scalars.axis(each, x.rank) for each in given]
    if len(axes) != len(window):
        raise NpuError(f"the window has {len(window)} sizes, for {len(axes)} axes")
    for number, taps in zip(axes, window, strict=True):
        count = _positions(b, x.valid[number], taps, 1, 1)
        sizes = check_shape((*with_size(x.valid, number, count), taps))
        x = wrap(b, tensors.windows(load(b, x), number, b.size(count), b.size(taps)), sizes)
    result = copy(b, x)
    result.storage.read_only = "the result of sliding_window_view"
    return result


@Builtin
def flip(b: Builder, x: Any, axis: Any = None) -> Tensor:
    """The valid elements in reverse order along the axes, by default all."""
    x = _unpacked(x, "flip")
    value = load(b, x)
    for number in range(x.rank) if axis is None else scalars.axes(axis, x.rank):
        value = value if x.valid[number] in (0, 1) else tensors.flip(value, number)
    result = wrap(b, value, x.valid, x.shape)
    result.storage.read_only = "the result of flip" * (x.storage.buffer is not None)
    return result


@Builtin
def pad(
    b: Builder, x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0
) -> Tensor:
    """As `numpy.pad`, with one constant, or by `edge`, `reflect`, `symmetric` or `wrap`."""
    x = _unpacked(x, "pad")
    if not isinstance(mode, str) or mode not in PAD_MODES:
        raise NpuError(f"pad's mode is one of {', '.join(PAD_MODES)}, not {scalars.describe(mode)}")
    widths = _widths(b, pad_width, x.rank)
    if mode == "constant":
        return padded(b, x, widths, constant_values)
    for axis, (low, high) in enumerate(widths):
        if low != 0 or high != 0:
            x = _extended(b, x, axis, low, high, mode)
    return copy(b, x)


def _widths(b: Builder, given: object, rank: int) -> Widths:
    rows = list(given) if isinstance(given, list | tuple) else [given]
    rows = rows if any(isinstance(row, list | tuple) for row in rows) else [rows]
    pairs = [scalars.shape(b, row, "pad_width") for row in rows]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise NpuError(f"pad_width is a number, a pair, or a pair for each of the {rank} axes")
    return [(pair[0], pair[-1]) for pair in pairs] * (rank if len(pairs) == 1 else 1)


def padded(
    b: Builder, x: Tensor, widths: Widths, value: object = 0, steps: Sequence[int] | None = None
) -> Tensor:
    """With `steps`, the elements are spread out too."""
    steps = steps or [1] * x.rank
    if all(pair == (0, 0) for pair in widths) and max(steps, default=1) == 1:
        return wrap(b, load(b, x), x.valid)
    if not isinstance(value, int | float):
        raise NpuError(f"constant_values is one compile-time number, not {scalars.describe(value)}")
    if isinstance(value, int) and abs(value) >= 2**64:
        raise NpuError("constant_values does not fit in 64 bits")
    if x.dtype.kind == "int":
        if not math.isfinite(value):
            raise NpuError(f"cannot pad a tensor of {x.dtype} with {value}")
        arithmetic.require_fit(b, int(value), x.dtype)
    spans = [(size - 1) * step + 1 for size, step in zip(x.valid, steps, strict=True)]
    sizes = check_shape(tuple(low + n + high for (low, high), n in zip(widths, spans, strict=True)))
    offsets = b.indices([low for low, _ in widths])
    return wrap(b, tensors.pad(load(b, x), offsets, b.sizes(sizes), value, steps), sizes)


def _extended(b: Builder, x: Tensor, axis: int, low: Integer, high: Integer, mode: str) -> Tensor:
    size = x.valid[axis]
    b.require(b.lt(0, size), "cannot extend axis {}, which is empty", axis)

    def part(start: Integer, stop: Integer) -> Tensor:
        return indexing.subscript(b, x, (*[slice(None)] * axis, slice(start, stop)))

    if mode == "edge":
        ends = (part(0, 1), low), (part(size - 1, size), high)
        first, last = (layout.repeat.build(b, end, count, axis) for end, count in ends)
    else:
        skip = int(mode == "reflect")
        fits = b.le(b.maximum(low, high), size - skip)
        b.require(fits, "cannot {} an axis of size {} by {}", mode, size, (low, high))
        if mode == "wrap":
            first, last = part(size - low, size), part(0, high)
        else:
            mirrored = part(skip, skip + low), part(size - skip - high, size - skip)
            first, last = (flip.build(b, end, axis) for end in mirrored)
    whole: Tensor = layout.concatenate.build(b, [first, x, last], axis)
    return whole


def _convolution(name: str, rank: int) -> Builtin:
    def build(
        b: Builder,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        batched, weight = _batched(x, rank, name), _weights(weight, rank, groups, name)
        strides, dilations = _each(stride, rank, "stride"), _each(dilation, rank, "dilation")
        reach = [(taps - 1) * d for taps, d in zip(weight.valid[2:], dilations, strict=True)]
        if padding == "same" and max(strides) > 1:
            raise NpuError('padding="same" needs a stride of 1')
        widths: Widths
        if padding == "same":
            widths = [(b.floordiv(n, 2), n - b.floordiv(n, 2)) for n in reach]
        else:
            widths = [
                (n, n) for n in _each(0 if padding == "valid" else padding, rank, "padding", 0)
            ]
        batched = padded(b, batched, [(0, 0), (0, 0), *widths])
        return _like(b, _convolved(b, batched, weight, bias, strides, dilations, groups), x)

    build.__doc__ = (
        f"As torch's: [batch, channels, ...] by [out, channels / groups, ...], in {rank}-D."
    )
    return Builtin(build, name)


def _transposed_convolution(name: str, rank: int) -> Builtin:
    def build(
        b: Builder,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        batched, weight = _batched(x, rank, name), _weights(weight, rank, groups, name)
        strides, dilations = _each(stride, rank, "stride"), _each(dilation, rank, "dilation")
        cuts, extras = (
            _each(padding, rank, "padding", 0),
            _each(output_padding, rank, "output_padding", 0),
        )
        if any(n >= max(each) for n, *each in zip(extras, strides, dilations, strict=True)):
            raise NpuError(f"output_padding {extras} must be less than the stride or the dilation")
        inputs, outputs, *window = weight.valid
        b.require(b.eq(batched.valid[1], inputs), _CHANNELS, batched.valid[1], weight.valid, inputs)
        for size in batched.valid[2:]:
            b.require(b.lt(0, size), "{} cannot take the empty shape {}", name, batched.valid)
        lows = [(taps - 1) * d - cut for taps, d, cut in zip(window, dilations, cuts, strict=True)]
        pairs = [(low, low + extra) for low, extra in zip(lows, extras, strict=True)]
        grown = [(b.maximum(low, 0), b.maximum(high, 0)) for low, high in pairs]
        spread = padded(b, batched, [(0, 0), (0, 0), *grown], steps=[1, 1, *strides])
        ends = zip(pairs, spread.valid[2:], strict=True)
        kept = [
            slice(b.maximum(-low, 0), b.maximum(n + b.minimum(high, 0), 0))
            for (low, high), n in ends
        ]
        if grown != pairs:
            spread = indexing.subscript(b, spread, (..., *kept))
        own = b.floordiv(inputs, groups)
        turned = flip.build(b, weight, list(range(2, 2 + rank)))
        turned = layout.reshape.build(b, turned, [groups, own, outputs, *window])
        turned = layout.swapaxes.build(b, turned, 1, 2)
        turned = layout.reshape.build(b, turned, [groups * outputs, own, *window])
        return _like(b, _convolved(b, spread, turned, bias, [1] * rank, dilations, groups), x)

    build.__doc__ = f"As torch's: the weights are [channels, out / groups, ...], in {rank}-D."
    return Builtin(build, name)


conv1d, conv2d, conv3d = (_convolution(f"conv{n}d", n) for n in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    _transposed_convolution(f"conv_transpose{n}d", n) for n in (1, 2, 3)
)
_CHANNELS = "the input has {} channels, but weights of shape {} need {}"


def _convolved(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: object,
    strides: list[int],
    dilations: list[int],
    groups: int,
) -> Tensor:
    outputs, own, *window = weight.valid
    b.require(b.eq(x.valid[1], own * groups), _CHANNELS, x.valid[1], weight.valid, own * groups)
    if not isinstance(x.valid[1], int):
        x = copy(
            b, indexing.box(b, x, [0] * x.rank, _whole(with_size(x.valid, 1, own * groups)), "")
        )
    dtype = arithmetic.product_dtype(x.dtype, weight.dtype)
    counts = [
        _positions(b, *each) for each in zip(x.valid[2:], window, strides, dilations, strict=True)
    ]
    sizes = check_shape((x.valid[0], outputs, *counts))
    attributes = {"strides": strides, "dilations": dilations, "groups": groups}
    value = tensors.convolution(load(b, x), load(b, weight), b.sizes(sizes), dtype, **attributes)
    result = wrap(b, value, sizes)
    if bias is None:
        return result
    bias = scalars.tensor(bias, "the bias")
    b.require(bias.rank == 1, "the bias needs one axis, but has the shape {}", bias.valid)
    b.require(
        b.eq(bias.valid[0], outputs), "the bias {} is not for {} channels", bias.valid, outputs
    )
    keeps_type = bias.dtype.kind == dtype.kind
    per_channel = permute(bias, [0, *[None] * len(window)])
    return arithmetic.apply(b, "add", result, per_channel, dtype=dtype if keeps_type else None)


def _whole(sizes: Sequence[Integer]) -> list[Extent]:
    return [Extent(size, size) for size in sizes]


def _max_pool(name: str, rank: int) -> Builtin:
    def build(
        b: Builder,
        x: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        batched = _batched(x, rank, name)
        numbers = arithmetic.cast(b, batched, i8) if batched.dtype == bool_ else batched
        least = -math.inf if numbers.dtype.kind == "float" else np.iinfo(numbers.dtype.numpy).min
        pooling = _Pooling(b, batched, kernel_size, stride, padding, dilation, ceil_mode)
        result = pooling.of("max", padded(b, numbers, pooling.widths, least), numbers.dtype)
        return _like(b, arithmetic.cast(b, result, batched.dtype), x)

    build.__doc__ = f"The largest element of each {rank}-D window. Padding is never the largest."
    return Builtin(build, name)


def _average_pool(name: str, rank: int) -> Builtin:
    def build(
        b: Builder,
        x: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> Tensor:
        batched = _batched(x, rank, name)
        numbers = batched if batched.dtype.kind == "float" else arithmetic.cast(b, batched, f32)
        pooling = _Pooling(b, batched, kernel_size, stride, padding, 1, ceil_mode)
        total = pooling.of("sum", padded(b, numbers, pooling.widths), f32)
        if divisor_override is None:
            divisor = pooling.counted(count_include_pad)
        elif not (divisor := scalars.static_integer(divisor_override, "divisor_override")):
            raise NpuError("divisor_override must not be 0")
        if isinstance(divisor, int):
            return _like(b, arithmetic.apply(b, "mul", total, 1 / divisor, dtype=numbers.dtype), x)
        return _like(b, arithmetic.apply(b, "div", total, divisor, dtype=numbers.dtype), x)

    build.__doc__ = f"The mean of each {rank}-D window. Integers give f32."
    return Builtin(build, name)


max_pool1d, max_pool2d, max_pool3d = (_max_pool(f"max_pool{n}d", n) for n in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_average_pool(f"avg_pool{n}d", n) for n in (1, 2, 3))


class _Pooling:
    """Where the windows of a pool lie. With `ceil_mode`, a last one may reach past the padding."""

    def __init__(
        self,
        b: Builder,
        x: Tensor,
        kernel_size: object,
        stride: object,
        padding: object,
        dilation: object,
        ceil_mode: object,
    ) -> None:
        self._b, self._sizes, rank = b, x.valid[2:], x.rank - 2
        self._window = _each(kernel_size, rank, "kernel_size")
        self._strides = self._window if stride in (None, [], ()) else _each(stride, rank, "stride")
        self._pads, self._dilations = (
            _each(padding, rank, "padding", 0),
            _each(dilation, rank, "dilation"),
        )
        self._counts: list[Integer] = []
        self.widths: list[tuple[Integer, Integer]] = [(0, 0), (0, 0)]
        spacings = zip(self._window, self._strides, self._pads, self._dilations, strict=True)
        for size, (taps, step, low, gap) in zip(self._sizes, spacings, strict=True):
            if 2 * low > (reach := (taps - 1) * gap + 1):
                raise NpuError(f"the padding {low} is more than half of the window {reach}")
            count = _positions(b, size + 2 * low + (step - 1) * bool(ceil_mode), taps, step, gap)
            count = b.minimum(count, b.ceildiv(size + low, step)) if ceil_mode else count
            high = b.maximum((count - 1) * step + reach - size - low, low) if ceil_mode else low
            self._counts.append(count)
            self.widths.append((low, high))

    def of(self, kind: str, x: Tensor, dtype: DType) -> Tensor:
        sizes = (*x.valid[:2], *self._counts)
        attributes = {
            "window": self._window,
            "strides": self._strides,
            "dilations": self._dilations,
        }
        value = tensors.pool(load(self._b, x), self._b.sizes(sizes), dtype, kind=kind, **attributes)
        return wrap(self._b, value, sizes)

    def counted(self, with_padding: object) -> object:
        """How many elements each window has."""
        b = self._b
        total: Any = 1
        for axis, (low, high) in enumerate(self.widths[2:]):
            taps, first = self._window[axis], -low if with_padding else 0
            inside: Any = taps
            if high != low or (low != 0 and not with_padding):
                starts = creation.arange.build(b, self._counts[axis])
                starts = arithmetic.apply(b, "mul", starts, float(self._strides[axis]))
                ends = arithmetic.apply(b, "add", starts, taps - low)
                ends = arithmetic.apply(b, "minimum", ends, self._sizes[axis] - first)
                starts = arithmetic.apply(
                    b, "maximum", arithmetic.apply(b, "sub", starts, low), first
                )
                after = [None] * (len(self._sizes) - 1 - axis)
                inside = permute(arithmetic.apply(b, "sub", ends, starts), [0, *after])
            both = isinstance(total, int) and isinstance(inside, int)
            total = total * inside if both else arithmetic.apply(b, "mul", total, inside)
        return total


def _unpacked(x: object, name: str) -> Tensor:
    tensor = scalars.tensor(x, name)
    arithmetic.dtype_of(tensor)
    return tensor


def _batched(x: object, rank: int, name: str) -> Tensor:
    tensor = _unpacked(x, name)
    if tensor.rank not in (rank + 1, rank + 2):
        raise NpuError(
            f"{name} needs [batch, channels] or [channels], and then {rank} more "
            f"{'axes' if rank > 1 else 'axis'}, not {scalars.describe(tensor)}"
        )
    return tensor if tensor.rank == rank + 2 else permute(tensor, [None, *range(rank + 1)])


def _like(b: Builder, result: Tensor, given: Tensor) -> Tensor:
    return result if given.rank == result.rank else copy(b, permute(result, range(1, result.rank)))


def _weights(weight: object, rank: int, groups: object, name: str) -> Tensor:
    tensor, count = _unpacked(weight, name), scalars.static_integer(groups, "groups")
    static = [size for size in tensor.valid if isinstance(size, int) and size > 0]
    if tensor.rank != rank + 2 or len(static) != tensor.rank:
        raise NpuError(
            f"{name} needs weights of {rank + 2} static, positive sizes, not "
            f"{scalars.describe(tensor)}"
        )
    if count < 1 or static[0] % count:
        raise NpuError(f"{count} groups do not divide the {static[0]} channels of the weights")
    return tensor


def _each(given: object, rank: int, name: str, least: int = 1) -> list[int]:
    items = given if isinstance(given, list | tuple) else [given]
    numbers = [scalars.static_integer(item, name) for item in items]
    if len(numbers) not in (1, rank) or not all(least <= n <= _LARGEST_SPACING for n in numbers):
        raise NpuError(
            f"{name} needs a number from {least} to {_LARGEST_SPACING}, or {rank} of them, not "
            f"{numbers}"
        )
    return numbers * (rank // len(numbers))


def _positions(b: Builder, size: Integer, taps: Integer, step: int, dilation: int) -> Integer:
    reach = (taps - 1) * dilation + 1
    message = "a window that spans {} elements is larger than its padded input, of {}"
    b.require(b.le(reach, size), message, reach, size)
    return b.floordiv(size - reach, step) + 1
