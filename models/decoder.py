# mypy: disable-error-code="valid-type"
"""The decoder, in the DSL. One body compiles to a prompt chunk, a decode step, and a step of rows.

The residual stream is f32, and what enters a product is bf16.

A layer is nine steps: Q, K and V are one product, and keys and values enter the cache together. It
avoids functions that it can do without, such as division, so that each version of a dense model is
one configuration in every format. The weights are a frozen dataclass of device tensors, which a
kernel checks once.
"""

import math
from typing import Annotated, Any

import npuc as npu
from npuc.models.cache import PAGE, Cache
from npuc.models.config import Config
from npuc.models.experts import mixture
from npuc.models.weights import BalancedLayer, Experts, Layer, Linear, Mlp, Weights

# A decode step reads the cache in multiples of this many keys. Until the next multiple, a step
# differs from the last only in addresses and scalars, so the runtime patches its stream and plans
# nothing.
KEY_BLOCK = 256

# Each page of a sequence in order, or None where the cache is that sequence's alone.
Pages = Annotated[Any, npu.Tensor[[npu.STATIC], npu.i32] | None]
# Of each sequence in a call: its first token's position, the keys that it reads, and its pages.
Places = list[tuple[Any, Any, Any]]


@npu.jit
def prefill_chunk(
    config: Config,
    weights: Weights,
    caches: list[Cache],
    tokens: Annotated[Any, npu.Tensor[[npu.Dim("tokens")], npu.i32]],
    position: npu.Index,
    wanted: npu.Index,
    padding: npu.Index = 0,
    pages: Pages = None,
) -> Any:
    """Appends tokens. Gives the logits and the greedy choice after each of the last `wanted`.

    Those come before `padding` tokens that only fill the chunk. Their rows of the caches are never
    attended to, and later tokens overwrite them.
    """
    seen = capacity = weights.rotations.shape[0]
    for size in reversed(prompt_key_counts(capacity)):
        seen = size if position + tokens.shape[0] <= size else seen
    x = body(config, weights, caches, weights.embedding[tokens], [(position, seen, pages)], padding)
    logits, greedy = npu.empty([wanted, config.vocabulary], npu.f32), npu.empty([wanted], npu.i32)
    for row in npu.loop(wanted):  # A row at a time, the head needs only the decode step's code.
        last = x[tokens.shape[0] - padding - wanted + row][None]
        logits[row:], greedy[row:] = head(config, weights, last)
    return logits, greedy


@npu.jit
def decode_step(
    config: Config,
    weights: Weights,
    caches: list[Cache],
    token: npu.Index,
    position: npu.Index,
    pages: Pages = None,
) -> Any:
    """Appends one token. Gives the logits and the greedy choice."""
    places = [(position, keys_up_to(position), pages)]
    return head(
        config, weights, body(config, weights, caches, weights.embedding[token][None], places)
    )


@npu.jit
def decode_rows(
    config: Config,
    weights: Weights,
    caches: list[Cache],
    tokens: Any,
    positions: Any,
    pages: Any = None,
) -> Any:
    """Appends a row of tokens to each sequence. Gives the logits and the choice after every one."""
    starts, last = [positions[n] for n in range(tokens.shape[0])], tokens.shape[1] - 1
    places = [
        (start, keys_up_to(start + last), None if pages is None else pages[n])
        for n, start in enumerate(starts)
    ]
    x = weights.embedding[tokens.reshape(-1)]
    stored = npu.empty(x.shape, npu.f32)  # As in a decode step, the last product is not rounded.
    stored[:] = body(config, weights, caches, x, places)
    return head(config, weights, stored)


def keys_up_to(position: Any) -> Any:
    return (position + KEY_BLOCK) // KEY_BLOCK * KEY_BLOCK


def prompt_key_counts(capacity: int) -> list[int]:
    """A chunk attends to one of these, or to the whole cache. Its mask skips the keys past it."""
    return [KEY_BLOCK << n for n in range(capacity.bit_length()) if KEY_BLOCK << n < capacity]


def body(
    config: Config,
    weights: Weights,
    caches: list[Cache],
    x: Any,
    places: Places,
    padding: Any = None,
) -> Any:
    """The sequences have equal shares of the rows of `x`. Only a prompt has `padding`."""
    count = x.shape[0] // len(places)
    tables = [
        joined(
            [npu.view(table, [count, *table.shape[1:]], [at, 0, 0, 0, 0]) for at, _, _ in places]
        )
        for table in (weights.rotations, *weights.other_rotations)
    ]
    x = scaled(x.astype(npu.f32), config.embedding_scale)
    for layer, cache, window, rope in zip(
        weights.layers, caches, config.windows, config.ropes, strict=True
    ):
        h, rotations = (
            normed(config, x, layer.attention_norm),
            tables[config.distinct_ropes.index(rope)],
        )
        mixed = self_attention(config, layer, cache, h, rotations, places, window, padding)
        x = added(config, x, linear(mixed, layer.output), *layer.norms_after[:1])
        h = normed(config, x, layer.mlp_norm)
        x = added(config, x, feed_forward(config, layer.mlp, h), *layer.norms_after[1:])
    return x


def added(config: Config, x: Any, result: Any, norm: Any = None) -> Any:
    result = result if norm is None else normed(config, result.astype(npu.f32), norm)
    return x + scaled(result, config.residual_scale)


def head(config: Config, weights: Weights, x: Any) -> Any:
    table = weights.embedding if weights.head is None else weights.head
    logits = npu.matmul(normed(config, x, weights.norm), table.T, out_dtype=npu.f32)
    logits = capped(scaled(logits, config.logit_scale), config.logit_cap)
    return logits, npu.argmax(logits, axis=-1)


def self_attention(
    config: Config,
    layer: Layer,
    cache: Cache,
    h: Any,
    rotations: Any,
    places: Places,
    window: int | None,
    padding: Any,
) -> Any:
    count, heads, size = h.shape[0], config.heads, config.head_size
    qkv = linear(h, layer.qkv)
    q = qkv[:, : heads * size].reshape(count, 1, heads, size)
    kv = qkv[:, heads * size :].reshape(count, 2, config.kv_heads, size)
    if layer.head_norms:
        q = q * inverse_size(config, q.astype(npu.f32)) * layer.head_norms[0]
        is_key = npu.arange(2)[:, None, None] == 0
        kv = (
            kv
            * npu.where(is_key, inverse_size(config, kv.astype(npu.f32)), 1.0)
            * layer.head_norms[1]
        )
    balance = layer.balance if isinstance(layer, BalancedLayer) else None
    of_q, of_kv = ([balance.query_gain], [balance.gain, balance.offset]) if balance else ([], [])
    q = rotated(q, rotations[:, :1], config.attention_scale, *of_q)[:, 0]
    own, results = count // len(places), []
    for number, (position, seen, pages) in enumerate(places):
        q_own, kv_own, turns = (share(x, number, own, len(places)) for x in (q, kv, rotations))
        store(
            cache, rotated(kv_own, turns, 1, *of_kv).transpose(1, 2, 0, 3), position, pages, padding
        )
        k, v = (
            npu.repeat(cached(cache, i, seen, pages), heads // config.kv_heads, axis=0)
            for i in (0, 1)
        )
        scores = npu.matmul(q_own.swapaxes(0, 1), k.swapaxes(1, 2), out_dtype=npu.f32)
        key, query = npu.arange(k.shape[1]), npu.arange(own)[:, None] + position
        scores = npu.where(key <= query, capped(scores, config.score_cap), -math.inf)
        if window is not None:
            scores = npu.where(key > query - window, scores, -math.inf)
        mixed = npu.softmax(scores).astype(npu.bf16) @ v
        if balance is not None:
            mixed = (mixed * balance.mixed_gain + balance.mixed_offset).astype(npu.bf16)
        results.append(mixed.swapaxes(0, 1))
    return joined(results).reshape(count, heads * size)


def share(x: Any, number: int, rows: Any, shares: int) -> Any:
    return x if shares == 1 else x[number * rows : (number + 1) * rows]


def joined(parts: list[Any], axis: int = 0) -> Any:
    return npu.concatenate(parts, axis=axis) if len(parts) > 1 else parts[0]


def feed_forward(config: Config, mlp: Mlp | Experts, h: Any) -> Any:
    if isinstance(mlp, Experts):
        return mixture(mlp, h, config.experts_per_token, config.gates_sum_to_one)
    gate = linear(h, mlp.gate)
    gate = npu.silu(gate) if config.block.activation == "silu" else npu.gelu(gate, "tanh")
    gated = gate * linear(h, mlp.up)
    return linear(gated.astype(npu.bf16), mlp.down)


def rotated(x: Any, rotations: Any, factor: float, gain: Any = None, offset: Any = None) -> Any:
    """RoPE on [tokens, kinds, heads, d], pairing each element with its like in the other half."""
    halves, matrix = x.reshape(*x.shape[:3], 2, x.shape[3] // 2), rotations[:, :, None]
    turned = halves[..., :1, :] * matrix[..., 0, :, :] + halves[..., 1:, :] * matrix[..., 1, :, :]
    turned = turned if gain is None else turned * gain
    turned = turned if offset is None else turned + offset
    return scaled(turned, factor).astype(npu.bf16).reshape(x.shape)


def store(cache: Cache, new: Any, position: Any, pages: Any, padding: Any) -> None:
    """An i8 row gets a scale that fits its largest element.

    Going through squares needs only the functions that the norms have put in the cores already.
    """
    if cache.scales is not None:
        wide = new.astype(npu.f32)
        square = npu.max(wide * wide, axis=-1, keepdims=True) * (1 / 127**2) + 1e-30
        scales = (square * npu.rsqrt(square)).astype(npu.bf16)
        write(cache.scales, scales, position, pages, padding)
        if pages is None:  # Reading them back saves a step.
            scales = npu.view(cache.scales, square.shape, [0, 0, position, 0])
        new = npu.round(wide * npu.rsqrt(scales.astype(npu.f32) * scales.astype(npu.f32)))
    write(cache.rows, new.astype(cache.rows.dtype), position, pages, padding)


def write(pool: Any, new: Any, position: Any, pages: Any, padding: Any) -> None:
    count = new.shape[2]
    if pages is None:
        npu.assemble(new, [0, 0, position, 0], pool)
    elif padding is None:  # A row at a time, no size depends on the position.
        for n in range(count):
            at = pages[(position + n) // PAGE] * PAGE + (position + n) % PAGE
            npu.assemble(share(new.swapaxes(0, 2), n, 1, count).swapaxes(0, 2), [0, 0, at, 0], pool)
    else:
        end = position + count - padding
        for page in npu.loop(position // PAGE, (end + PAGE - 1) // PAGE):
            start, stop = max(page * PAGE, position), min((page + 1) * PAGE, end)
            part = new[:, :, start - position : stop - position]
            npu.assemble(part, [0, 0, pages[page] * PAGE + start % PAGE, 0], pool)


def cached(cache: Cache, kind: int, count: Any, pages: Any) -> Any:
    rows = read(cache.rows[kind], count, pages)
    return rows if cache.scales is None else rows * read(cache.scales[kind], count, pages)


def read(pool: Any, count: Any, pages: Any) -> Any:
    if pages is None:
        return pool[:, :count]
    (heads, rows, size), used = pool.shape, pages[: (count + PAGE - 1) // PAGE]
    picked = pool.reshape(heads, rows // PAGE, PAGE, size)[:, used]
    return picked.reshape(heads, used.shape[0] * PAGE, size)


def linear(x: Any, layer: Linear) -> Any:
    y = joined([x @ weight.T for weight in (layer.weight, *layer.more)], -1)
    return y if layer.bias is None else y + layer.bias


def normed(config: Config, x: Any, weight: Any) -> Any:
    return (x * inverse_size(config, x) * weight).astype(npu.bf16)


def inverse_size(config: Config, x: Any) -> Any:
    """Of RMSNorm. `npu.mean` would divide, and a core has no room for code that it can spare."""
    return npu.rsqrt(npu.sum(x * x, axis=-1, keepdims=True) * (1 / x.shape[-1]) + config.eps)


def capped(x: Any, cap: float | None) -> Any:
    return x if cap is None else npu.tanh(x * (1 / cap)) * cap


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor
