# mypy: disable-error-code="valid-type"
"""What a decoder does to keys before attention: rotates them, and appends them to a cache."""

from typing import Annotated, Any

import npuc as npu

BATCH, TOKENS, STATIC, DYNAMIC = npu.Dim("batch"), npu.Dim("tokens"), npu.STATIC, npu.DYNAMIC

Heads = Annotated[Any, npu.Tensor[[BATCH, STATIC, TOKENS, STATIC]]]
Table = Annotated[Any, npu.Tensor[[npu.Dim("positions"), STATIC]]]


@npu.jit
def rope(x: Heads, cos: Table, sin: Table, position: npu.Index = 0) -> Any:
    """Rotates the two halves of each head, as Hugging Face does.

    x is [batch, heads, tokens, d], and the tables are [positions, d / 2]. The first token takes the
    row `position`.
    """
    tokens, half = x.shape[2], x.shape[3] // 2
    assert x.shape[3] == 2 * cos.shape[1], (
        f"heads of {x.shape[3]} need tables of half that width, not of {cos.shape[1]}"
    )
    assert sin.shape[1] == half, f"cos is {half} wide, but sin {sin.shape[1]}"
    _check_room(position, tokens, cos.shape[0], "the tables")
    cos, sin = (npu.view(t, [tokens, half], [position, 0]).astype(npu.f32) for t in (cos, sin))
    first, second = x[..., :half], x[..., half:]
    halves = [first * cos - second * sin, second * cos + first * sin]
    return npu.concatenate([part.astype(x.dtype) for part in halves], axis=-1)


@npu.jit
def append_kv(
    cache: Annotated[Any, npu.Tensor[[DYNAMIC, STATIC, DYNAMIC, STATIC]]],
    new: Heads,
    position: npu.Index,
    kv_scale: float = 1.0,
    page_table: Annotated[Any, npu.Tensor[[BATCH, DYNAMIC], npu.i32] | None] = None,
) -> None:
    """Writes `new / kv_scale` into a cache as `attention` takes it, from the key `position` on.

    An i8 cache gets the nearest integers, saturated.
    """
    assert (new.shape[1], new.shape[3]) == (cache.shape[1], cache.shape[3]), (
        f"the cache has {cache.shape[1]} heads of {cache.shape[3]}, "
        f"but the new keys {new.shape[1]} of {new.shape[3]}"
    )
    if kv_scale != 1:
        new = new.astype(npu.f32) / kv_scale
    if cache.dtype == npu.i8 and new.dtype != npu.i8:
        new = npu.round(new.astype(npu.f32) if new.dtype in (npu.i32, npu.u8) else new)
    new, tokens, size = new.astype(cache.dtype), new.shape[2], cache.shape[2]
    if page_table is None:
        assert cache.shape[0] == new.shape[0], (
            f"the cache has a batch of {cache.shape[0]}, but the new keys of {new.shape[0]}"
        )
        _check_room(position, tokens, size, "the cache")
        npu.assemble(new, [0, 0, position, 0], cache)
        return
    _check_room(position, tokens, size * page_table.shape[1], "the pages")
    for b in npu.loop(new.shape[0], name="requests"):
        for entry in npu.loop(position // size, (position + tokens + size - 1) // size):
            page = page_table[b, entry]
            assert 0 <= page < cache.shape[0], (
                f"request {b} uses page {page}, but there are {cache.shape[0]} pages"
            )
            start, stop = max(entry * size, position), min((entry + 1) * size, position + tokens)
            part = new[b][None, :, start - position : stop - position]
            npu.assemble(part, [page, 0, start - entry * size, 0], cache)


def _check_room(position: Any, tokens: Any, capacity: Any, what: str) -> None:
    assert 0 <= position <= capacity - tokens, (
        f"{tokens} tokens from position {position} do not fit the {capacity} positions of {what}"
    )
