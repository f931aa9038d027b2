# mypy: disable-error-code="valid-type, type-arg, misc"
"""Attention, written as plain mathematics.

The compiler groups the heads, fuses the two products around an online softmax, and skips the tiles
that the masks leave empty. A variant that you write yourself gets the same.
"""

import math
from typing import Annotated, Any, Union

import npuc as npu

BATCH, BEAMS, QUERIES = npu.Dim("batch"), npu.Dim("beams"), npu.Dim("queries")
SLOTS, KEYS = npu.Dim("KV batch or pages"), npu.Dim("keys")
STATIC, DYNAMIC = npu.STATIC, npu.DYNAMIC

Queries = Annotated[Any, npu.Tensor[[BATCH, STATIC, QUERIES, STATIC]]]
Cache = Annotated[Any, npu.Tensor[[SLOTS, STATIC, KEYS, STATIC]]]
Lengths = Annotated[Any, npu.Tensor[[BATCH], npu.i32] | None]
PageTable = Annotated[Any, npu.Tensor[[BATCH, DYNAMIC], npu.i32] | None]
# An axis that broadcasts has to be a static 1, so each way to broadcast is a type of its own.
_BIASES = (
    *(npu.Tensor[[b, STATIC, rows, DYNAMIC]] for b in (1, BATCH) for rows in (1, QUERIES)),
    *(npu.Tensor[[*heads, rows, DYNAMIC]] for heads in ([STATIC], []) for rows in (1, QUERIES)),
    npu.Tensor[[DYNAMIC]],
    None,
)
Bias = Annotated[Any, Union[_BIASES]]  # noqa: UP007  (`|` does not take a tuple.)


@npu.jit
def attention(
    q: Queries,
    k: Cache,
    v: Cache,
    causal: bool = False,
    scale: float | None = None,
    kv_scale: float = 1.0,
    lengths: Lengths = None,
    window: int | None = None,
    bias: Bias = None,
    page_table: PageTable = None,
) -> Any:
    """`softmax(q kᵀ scale + bias) v`, where k and v stand for their values times `kv_scale`.

    q is [batch, q heads, q length, d], and k and v are [batch, KV heads, KV length, d]; with a
    `page_table` of [batch, pages], they are [pages, KV heads, page size, d]. `lengths` gives each
    request's valid keys. The last query stands at the last valid key: `causal` hides the keys after
    a query, and `window` all but that many up to it. A query with no valid key gives zeros.

    q is bf16, f16 or f32, and k and v a float type or i8. `scale` is 1 / sqrt(d) by default, `bias`
    broadcasts to [batch, q heads, q length, KV length], and `window` implies `causal`. Keys past a
    length are never read. The batch and both lengths are dynamic.
    """
    _check_operands(q, q.shape[1], k, v)
    assert window is None or window > 0, f"the window must be positive, not {window}"
    factor = (q.shape[-1] ** -0.5 if scale is None else scale) * kv_scale
    capacity = k.shape[2] if page_table is None else k.shape[2] * page_table.shape[1]
    if page_table is None:
        assert k.shape[0] == q.shape[0], f"q has a batch of {q.shape[0]}, but k of {k.shape[0]}"
    if bias is not None:
        assert bias.dtype != npu.bool, "the bias is added; for a mask, give where(mask, 0, -inf)"
        bias = bias.reshape(*[1] * (4 - len(bias.shape)), *bias.shape)
        assert bias.shape[3] == capacity, f"the bias is for {bias.shape[3]} keys, not {capacity}"
    if lengths is None and page_table is None:
        return _attend(q, k, v, bias, factor, kv_scale, causal, window)

    out = npu.empty([*q.shape[:3], v.shape[3]], q.dtype)
    for b in npu.loop(q.shape[0], name="requests"):
        length = capacity if lengths is None else lengths[b]
        assert 0 <= length <= capacity, (
            f"request {b} has the length {length}, but the cache holds {capacity} keys"
        )
        if page_table is None:
            keys, values = k[b][None, :, :length], v[b][None, :, :length]
        else:
            keys, values = (_from_pages(pool, page_table, b, length) for pool in (k, v))
        own_bias = None if bias is None else bias[b % bias.shape[0]][None, :, :, :length]
        out[b] = _attend(q[b][None], keys, values, own_bias, factor, kv_scale, causal, window)[0]
    return out


@npu.jit
def beam_attention(
    q: Annotated[Any, npu.Tensor[[BATCH, BEAMS, STATIC, STATIC]]],
    prefix_k: Annotated[Any, npu.Tensor[[BATCH, STATIC, KEYS, STATIC]]],
    prefix_v: Annotated[Any, npu.Tensor[[BATCH, STATIC, KEYS, STATIC]]],
    k: Annotated[Any, npu.Tensor[[BATCH, BEAMS, STATIC, npu.Dim("own keys"), STATIC]]],
    v: Annotated[Any, npu.Tensor[[BATCH, BEAMS, STATIC, npu.Dim("own keys"), STATIC]]],
    scale: float | None = None,
    kv_scale: float = 1.0,
) -> Any:
    """One decode step of beams that share a prefix, which is read once for all of them.

    q is [batch, beams, q heads, d]. Each beam sees the prefix, [batch, KV heads, length, d], and
    then its own keys, [batch, beams, KV heads, own length, d].

    Its scores pass through DDR.
    """
    (batch, beams, heads, size), kv_heads, shared = q.shape, prefix_k.shape[1], prefix_k.shape[2]
    _check_operands(q, heads, prefix_k, prefix_v)
    group = heads // kv_heads
    q = q.reshape(batch, beams, kv_heads, group, size).swapaxes(1, 2)

    def as_rows(x: Any) -> Any:
        return x.reshape(batch, kv_heads, beams * group, x.shape[-1])

    def by_beam(x: Any) -> Any:
        return x.reshape(batch, kv_heads, beams, group, x.shape[-1])

    early = by_beam(npu.matmul(as_rows(q), prefix_k.swapaxes(-1, -2), out_dtype=npu.f32))
    late = npu.matmul(q, k.swapaxes(1, 2).swapaxes(-1, -2), out_dtype=npu.f32)
    factor = (size**-0.5 if scale is None else scale) * kv_scale
    weights = npu.softmax(npu.concatenate([early, late], axis=-1) * factor).astype(q.dtype)
    out = by_beam(npu.matmul(as_rows(weights[..., :shared]), prefix_v, out_dtype=npu.f32))
    out = out + npu.matmul(weights[..., shared:], v.swapaxes(1, 2), out_dtype=npu.f32)
    return (out * kv_scale).astype(q.dtype).swapaxes(1, 2).reshape(batch, beams, heads, -1)


def _check_operands(q: Any, heads: int, k: Any, v: Any) -> None:
    assert q.dtype in (npu.bf16, npu.f16, npu.f32), f"q must be bf16, f16 or f32, not {q.dtype}"
    assert k.shape[1] == v.shape[1], f"k has {k.shape[1]} heads, but v has {v.shape[1]}"
    assert k.shape[1] > 0 and heads % k.shape[1] == 0, (
        f"the {heads} query heads are no multiple of the {k.shape[1]} KV heads"
    )


def _attend(
    q: Any, k: Any, v: Any, bias: Any, factor: float, kv_scale: float, causal: bool, window: Any
) -> Any:
    group, queries, keys = q.shape[1] // k.shape[1], q.shape[2], k.shape[2]
    k, v = npu.repeat(k, group, axis=1), npu.repeat(v, group, axis=1)
    scores = npu.matmul(q, k.swapaxes(-1, -2), out_dtype=npu.f32) * factor
    if bias is not None:
        scores = scores + bias
    key, query = npu.arange(keys), npu.arange(queries)[:, None] + (keys - queries)
    if causal or window is not None:
        scores = npu.where(key <= query, scores, -math.inf)
    if window is not None:
        scores = npu.where(key > query - window, scores, -math.inf)
    out = npu.matmul(npu.softmax(scores).astype(q.dtype), v, out_dtype=npu.f32)
    return (out if kv_scale == 1 else out * kv_scale).astype(q.dtype)


def _from_pages(pool: Any, page_table: Any, request: Any, length: Any) -> Any:
    """A request's valid keys or values, from its pages."""
    count, heads, page_size, size = pool.shape
    pages = page_table[request, : -(-length // max(page_size, 1))]
    for number in npu.loop(pages.shape[0], name="pages"):
        page = pages[number]
        assert 0 <= page < count, f"request {request} uses page {page}, but there are {count} pages"
    joined = npu.swapaxes(pool[pages], 0, 1).reshape(heads, pages.shape[0] * page_size, size)
    return npu.view(joined, [heads, length, size], [0, 0, 0])[None]
