"""The ATen operators that stand for whole layers, on the terms of `operators`."""

import math
from typing import Any

import npuc as npu

_PADDING_MASK = 1  # The `mask_type` of a [batch, keys] mask. The others broadcast as they are.


def linear(x: Any, weight: Any, bias: Any) -> Any:
    """A step keeps the product in f32. A cast would make it round."""
    return x @ weight.T + bias


def mean_of(x: Any, axes: list[int]) -> Any:
    """`npu.mean` would divide, and a core has no room for code that it can do without."""
    count = math.prod([x.shape[axis] for axis in axes])
    if not isinstance(count, int) or not count:
        return npu.mean(x, axes, keepdims=True)
    return npu.sum(x, axes, keepdims=True) * (1 / count)


def layer_norm(x: Any, shape: list[Any], weight: Any, bias: Any, eps: float) -> Any:
    wide, axes = x.astype(npu.f32), list(range(-len(shape), 0))
    mean = mean_of(wide, axes)
    centred = wide - mean
    scale = npu.rsqrt(mean_of(centred * centred, axes) + eps)
    return _affine(centred * scale, weight, bias).astype(x.dtype), mean, scale


def batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    weight, bias, mean, variance = [
        None if each is None else each.astype(npu.f32).reshape([-1, *[1] * (x.ndim - 2)])
        for each in (weight, bias, mean, variance)
    ]
    return _affine((x - mean) * npu.rsqrt(variance + eps), weight, bias), None, None


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def attention(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    """Unlike the library's, torch's causal mask aligns the first query with the first key."""
    assert dropout_p == 0, "npuc has no dropout"
    k, v = [npu.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v)]
    scores = _scores(q, k, scale) if attn_mask is None else _scores(q, k, scale) + attn_mask
    if is_causal:
        visible = npu.arange(k.shape[2]) <= npu.arange(q.shape[2])[:, None]
        scores = npu.where(visible, scores, -math.inf)
    return npu.softmax(scores).astype(q.dtype) @ v, None


def _scores(q: Any, k: Any, scale: float | None = None) -> Any:
    return npu.matmul(q, k.mT, out_dtype=npu.f32) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )


def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    def projected(x: Any, part: int) -> Any:
        rows = slice(part * width, (part + 1) * width)
        x = linear(x, in_weight[rows], in_bias[rows])
        return x.reshape(x.shape[0], x.shape[1], heads, width // heads).swapaxes(1, 2)

    scores = _scores(projected(query, 0), projected(key, 1))
    if mask is not None:  # This operator hides a key wherever the mask is not zero.
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = npu.where(hidden.astype(npu.bool), -math.inf, scores)
    weights = npu.softmax(scores).astype(query.dtype)
    mixed = (weights @ projected(value, 2)).swapaxes(1, 2).reshape(query.shape)
    shown = npu.mean(weights, axis=1) if average_weights else weights
    return linear(mixed, out_weight, out_bias), shown if need_weights else None


def encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], (rest[7:9], rest[9:11])
    up, down, (mask, mask_type) = rest[11:13], rest[13:15], [*rest[15:], None, None][:2]

    def attend(x: Any) -> Any:
        arguments: list[Any] = [x, x, x, width, heads, *projections, mask, False, False, mask_type]
        return multi_head_attention(*arguments)[0]

    def feed_forward(x: Any) -> Any:
        hidden = linear(x, *up)
        return linear(npu.gelu(hidden) if use_gelu else npu.maximum(hidden, 0), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(layer_norm(x, [width], weight, bias, eps)[0])
        else:
            x = layer_norm(x + block(x), [width], weight, bias, eps)[0]
    return x
