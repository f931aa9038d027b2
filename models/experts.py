"""A mixture of experts, in the DSL: routing on the device, and then the grouped product."""

import math
from typing import Any

import npuc as npu
from npuc.kernels import grouped_matmul
from npuc.models.weights import Experts


def mixture(experts: Experts, h: Any, per_token: int, gates_sum_to_one: bool = True) -> Any:
    """Each token's best experts, weighted by a softmax over their scores, or over all.

    The host needs only `counts`, to send the chosen experts' weights, so a layer ends one dispatch.
    Tokens are sorted by expert, and put back, by products with a matrix that the device builds.
    """
    tokens, size = h.shape[0], experts.down.shape[2]
    scores = npu.matmul(h, experts.router.T, out_dtype=npu.f32)
    uses = npu.where(_rank(scores) < per_token, 1, 0)
    # In bf16 the softmax shares its code with attention's. Near 0, that rounds the scores least.
    gaps = (scores - npu.max(scores, axis=-1, keepdims=True)).astype(npu.bf16)
    if gates_sum_to_one:
        gates = npu.softmax(npu.where(uses == 1, gaps, -math.inf))
    else:
        gates = npu.where(uses == 1, npu.softmax(gaps), 0.0)

    counts = npu.sum(uses, axis=0)
    place = _sum_before(counts[:, None])[:, 0] + _sum_before(uses)
    rows = npu.arange(tokens * per_token)[:, None]
    blend = npu.max(npu.where(place[:, None] == rows, gates[:, None], 0.0), axis=-1)

    sorted_h = npu.where(blend.T > 0, 1.0, 0.0).astype(npu.bf16) @ h
    both = grouped_matmul(sorted_h, experts.gate_up, counts, layout="EID")
    gated = npu.silu(both[:, :size]) * both[:, size:]
    outputs = grouped_matmul(gated, experts.down, counts, layout="EID")
    return blend @ outputs


def _rank(scores: Any) -> Any:
    """How many of its row's scores beat each one. A tie goes to the lower index."""
    own, other, index = scores[:, :, None], scores[:, None], npu.arange(scores.shape[1])
    beaten = npu.where(other == own, index < index[:, None], other > own)
    return npu.sum(npu.where(beaten, 1, 0), axis=-1)


def _sum_before(x: Any) -> Any:
    """For each row, the sum of the rows above it."""
    index = npu.arange(x.shape[0])
    return npu.sum(npu.where((index < index[:, None])[:, :, None], x, 0), axis=1)
