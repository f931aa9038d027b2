# mypy: disable-error-code="valid-type"
"""The head of a language model: logits from packed weights, on one device or a mesh of them."""

import math
import os
from typing import Annotated, Any

import numpy as np

import npuc as npu
from npuc.dialect.blocks import TILE
from npuc.dialect.formats import weight_format

ACTIVATIONS = ("bf16", "bfloat8_b")

_HIDDEN = npu.Dim("hidden")
Rows = Annotated[Any, npu.Tensor[[npu.DYNAMIC, _HIDDEN]]]
Pieces = Annotated[Any, npu.Tensor[[npu.DYNAMIC, npu.DYNAMIC, _HIDDEN]]]
Logits = Annotated[Any, npu.Tensor[[npu.DYNAMIC, npu.DYNAMIC], npu.f32]]


class LMHead:
    """`x @ weight.T` in f32, for a `weight` [vocabulary, hidden] that is packed in `format`.

    A mesh with one row or column shards the vocabulary over all its devices. On any other, the rows
    shard the vocabulary and the columns the hidden axis. A device's share is split into `pieces` of
    `piece_columns`, at most `max_columns`. Packed shards are kept in `cache_dir`, or by default in
    npuc's cache. `activations` is the format that x is rounded to, on the device.

    All pieces run in one dispatch. With `cache_dir=False` nothing is kept.
    """

    def __init__(
        self,
        weight: Any,
        format: str = "bf16",
        mesh: npu.Mesh | None = None,
        max_columns: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        prefetch: bool = True,
        activations: str = "bf16",
    ) -> None:
        shape = getattr(weight, "shape", ())
        if len(shape) != 2 or 0 in shape:
            given = list(shape) or type(weight).__name__
            raise npu.NpuError(f"a head's weight is a matrix [vocabulary, hidden], not {given}")
        if not isinstance(mesh, npu.Mesh | None):
            raise npu.NpuError(f"mesh must be an npu.Mesh or None, not {mesh!r}")
        if not isinstance(activations, str) or activations not in ACTIVATIONS:
            raise npu.NpuError(f"activations is 'bf16' or 'bfloat8_b', not {activations!r}")
        if prefetch not in (False, True):
            raise npu.NpuError(f"prefetch is True or False, not {prefetch!r}")
        self.vocabulary, self.hidden = map(int, shape)
        self.format, self.activations, self.prefetch = weight_format(format), activations, prefetch
        self.mesh = mesh = mesh or npu.Mesh.single()
        self._sums = min(mesh.shape) > 1
        shards = mesh.rows if self._sums else mesh.size
        self.pieces, self.piece_columns = _split(-(-self.vocabulary // shards), max_columns)

        # Shards of the hidden axis hold whole blocks, so the mesh changes no weight.
        multiples = {0: self.pieces * self.piece_columns, 1: TILE}
        parts = mesh.shard(weight, rows=0, columns=int(self._sums), multiples=multiples)
        self._weights = mesh.run(self._packed, parts, True if cache_dir is None else cache_dir)

    def __call__(self, x: Any) -> Any:
        """The logits [..., vocabulary] of x [..., hidden]."""
        with npu.options(prefetch=self.prefetch):
            logits = self._joined(self._logits(self._spread(x)))
        return logits[:, : self.vocabulary].reshape(*x.shape[:-1], self.vocabulary)

    def argmax(self, x: Any) -> Any:
        """The first index [...] of the largest logit.

        Each device returns one value and one token for each row, though the logits pass through its
        DDR, and the host picks among those. On a 2-D mesh this follows the sum. Padding never wins.
        """
        mesh, rows = self.mesh, self._spread(x)
        window = mesh.run(self._first_token, mesh.positions), self.vocabulary
        with npu.options(prefetch=self.prefetch):
            if self._sums:
                best = mesh.run(best_token, self._logits(rows), *window)
            else:
                best = mesh.run(shard_argmax, rows, self._weights, *window, self.activations)
        values, tokens = map(self._joined, best)
        winners = np.asarray(values).argmax(axis=1)
        return tokens[np.arange(len(winners)), winners].reshape(tuple(x.shape[:-1]))

    def save(self, folder: str | os.PathLike[str], x: Any) -> None:
        """Writes the design that gives a device's logits for x, as `Executable.save` does."""
        rows = self._spread(x)

        def save_first(position: tuple[int, int], *arguments: Any) -> None:
            if position == (0, 0):
                shard_logits.compile(*arguments, prefetch=self.prefetch).save(folder, *arguments)

        self.mesh.run(save_first, self.mesh.positions, rows, self._weights, self.activations)

    def _packed(self, shard: Any, cache: str | os.PathLike[str] | bool) -> npu.DeviceTensor:
        pieces = shard.reshape(self.pieces, self.piece_columns, -1)
        return npu.quantize(pieces, self.format, cache=cache)

    def _first_token(self, position: tuple[int, int]) -> int:
        row, column = position
        shard = row if self._sums else row * self.mesh.columns + column
        return shard * self.pieces * self.piece_columns

    def _spread(self, x: Any) -> npu.Sharded:
        shape = getattr(x, "shape", ())
        if tuple(shape[-1:]) != (self.hidden,):
            given = list(shape) or type(x).__name__
            raise npu.NpuError(f"x must be a tensor [..., {self.hidden}], not {given}")
        parts = self.mesh.shard(x, columns=-1 if self._sums else None, multiples={-1: TILE})
        rows: npu.Sharded = self.mesh.run(lambda part: part.reshape(-1, part.shape[-1]), parts)
        return rows

    def _logits(self, rows: npu.Sharded) -> npu.Sharded:
        logits: npu.Sharded = self.mesh.run(shard_logits, rows, self._weights, self.activations)
        return self.mesh.sum(logits, over="columns") if self._sums else logits

    def _joined(self, by_shard: npu.Sharded) -> Any:
        return self.mesh.join(by_shard, rows=1, columns=None if self._sums else 1)


def _split(columns: int, most: int | None) -> tuple[int, int]:
    """The number and the width of equal pieces. They hold whole micro-tiles if they can."""
    if most is None:
        most = columns + TILE
    elif not isinstance(most, int | np.integer) or isinstance(most, bool) or most < 1:
        raise npu.NpuError(f"max_columns must be a positive integer or None, not {most!r}")
    unit = TILE if most >= TILE else 1
    units = -(-columns // unit)
    pieces = -(-units // (int(most) // unit))
    return pieces, -(-units // pieces) * unit


@npu.jit
def shard_logits(x: Rows, pieces: Pieces, activations: str) -> Any:
    """One device's logits, with those of its pieces side by side."""
    x = x.astype(npu.bf16)
    x = round_to_bfloat8_b(x) if activations == "bfloat8_b" else x
    count, width, _ = pieces.shape
    logits = npu.empty([x.shape[0], count * width], npu.f32)
    for piece in npu.loop(count, name="pieces"):
        product = npu.matmul(x, pieces[piece].T, out_dtype=npu.f32)
        npu.assemble(product, [0, piece * width], logits)
    return logits


@npu.jit
def best_token(logits: Logits, first: npu.Index, vocabulary: npu.Index) -> Any:
    """Each row's largest logit and its token, where column 0 is the token `first`.

    Padding counts as -inf. It also comes after every token, so it loses even a tie.
    """
    real = npu.arange(logits.shape[1]) < vocabulary - first
    values, columns = npu.topk(npu.where(real, logits, -math.inf), 1)
    return values, columns + first


@npu.jit
def shard_argmax(
    x: Rows, pieces: Pieces, first: npu.Index, vocabulary: npu.Index, activations: str
) -> Any:
    """Both in one dispatch, so that the logits never reach the host."""
    return best_token(shard_logits(x, pieces, activations), first, vocabulary)


def round_to_bfloat8_b(x: Any) -> Any:
    """The values that `npu.quantize` would make of bf16 rows of whole blocks."""
    blocks = x.reshape(x.shape[0], -1, npu.bfloat8_b.block).astype(npu.f32)
    peak = npu.clip(npu.max(npu.abs(blocks), axis=-1, keepdims=True), 2.0**-118, 2.0**127)
    # The next bf16 after the peak lies half a step above it.
    step = 2 * ((peak * (1 + 0.75 / 128)).astype(npu.bf16).astype(npu.f32) - peak)
    codes = npu.clip(npu.round(blocks / step), -127, 127)
    return (codes * step).astype(npu.bf16).reshape(x.shape)
