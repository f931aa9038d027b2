"""The instructions of a routine: what the sequencer in every core runs.

A core's program is a library of tile functions and a small sequencer. A routine is data: the
first row slot of a wave holds a list of calls and loops, which may ask for slots. So program memory
grows with the number of distinct functions and not with the number of steps, and tile sizes are
free to change at each call.

An instruction is a run of little-endian 16-bit fields: the opcode with its requests for slots, a
field of four register numbers (4 bits each, lowest first), then the arguments. A tile function's
first arguments are pointers: the n-th is its field plus the n-th register. Register 0 is left at
zero. Registers are 32 bits wide and outlive a wave, as the work area does. A routine starts with
one field that gives its length in 64-byte vectors, that field included.

Addresses and strides are in bytes. A *work tile* holds 32-bit elements (f32, or i32 for integers
and for booleans as 0 or 1): vector `v` of row `r` has 16 lanes and lies at
`pointer + r * row + v * stride`, 64-byte aligned. A stride of 0 broadcasts. Counts are at least 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from npuc.dialect.target import VECTOR_BYTES as VECTOR_BYTES

FIELD_BYTES, REGISTER_BITS = 2, 4  # An instruction is fields, of which one names its registers.
REGISTERS = 2**REGISTER_BITS
LANES = 16
GROUP = 32  # Elements that a conversion handles at once: two vectors.
BLOCK = 8  # Products work on blocks of 8 by 8 elements.
PIECE_BYTES = BLOCK * VECTOR_BYTES  # Of a product's accumulator: 8 rows of 16 columns.
FEW_ROWS = 4  # Up to so many, even a narrow `gemv` is done sooner than `mma` is with a block.
NO_LABEL = 2**31 - 1  # Of an element that a selection is to pass over.
COPY = "unary.copy"
# Where a configuration lacks one of these, `move` serves.
TRANSPOSE, SHIFT = "transpose.word", "shift.bytes"
EXPAND, EXPANDED_GEMV, EXPAND_SCRATCH = "expand.f16", "gemv.f32", 8 * VECTOR_BYTES
SHORT_RUN = 32  # Elements. `move` is quick enough for a run of no more.


class Control(IntEnum):
    """The sequencer's own opcodes. They act on the instruction's first register.

    A 32-bit argument takes two fields, low half first, in two's complement.
    """

    PASS = 0  # Nothing but its requests.
    SET = 1  # (value: 32, per_column: 32, per_row: 32): value + per_column * c + per_row * r.
    ADD = 2  # (value: 32, per_row): adds value + per_row * r.
    # (target, value): subtracts 1; if still positive, goes to that byte of the routine. Either way
    # it adds the value to the second register.
    REPEAT = 3


# An instruction's requests are served after it, in this order. The first two are shifted left by a
# ring's number in `skeleton.Ring`. A REPEAT that does not jump acquires nothing.
RELEASE = 0b1  # Give back the slot held.
ACQUIRE = 0b1000  # Wait for the next slot, and put its address in the ring's register.
END = 0b100_0000  # Wait for the next routine.
RELEASES = ACQUIRE - RELEASE  # Those of all rings.
REQUEST_SHIFT = 8  # In an instruction's first field.
FIRST_SLOT_REGISTER = 1  # That of the first ring. The others follow.

FIRST_FUNCTION = len(Control)  # A configuration numbers its tile functions from here, in order.


@dataclass(frozen=True)
class Family:
    """Tile functions with the same parameters. A function is named `<family>.<variant>`."""

    name: str
    pointers: tuple[str, ...]
    fields: tuple[str, ...]

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.pointers + self.fields


def _family(name: str, pointers: str, fields: str) -> Family:
    return Family(name, tuple(pointers.split()), tuple(fields.split()))


_EXTENT = "rows vectors dst_row dst_stride"

FAMILIES = {
    family.name: family
    for family in (
        # Elementwise work on work tiles, row by row. `dst` may be an operand, and with a row
        # stride of 0 it then accumulates. Variants: `add_f32`, ...
        _family("unary", "dst a", f"{_EXTENT} a_row a_stride"),
        _family("binary", "dst a b", f"{_EXTENT} a_row a_stride b_row b_stride"),
        _family("ternary", "dst a b c", f"{_EXTENT} a_row a_stride b_row b_stride c_row c_stride"),
        # Reduces each of `count` adjacent vectors over its lanes, in place, into every lane.
        # Variants: add, maximum and minimum, each `_f32` and `_i32`, and `peak_f32`.
        _family("across", "dst", "count"),
        # Writes the word `low | high << 16` to `count` adjacent vectors. Variant: `word`.
        _family("fill", "dst", "count low high"),
        # Writes `count` adjacent vectors of i32 that count up from `start`, which is a number and
        # no address. Variants: `lanes` (start + 16 v + lane) and `rows` (start + v).
        _family("iota", "dst start", "count"),
        # Spreads each of `count` adjacent words over a vector. Variant: `word`.
        _family("splat", "dst src", "count"),
        # Widens rows of `groups` * 32 stored elements, `src_row` apart, into a dense work tile.
        # Variants: bf16, f16, i8 (which serves bool too), u8, and `half`, which keeps any 16 bits.
        _family("load", "dst src", "rows groups src_row"),
        # Narrows a work tile to dense rows of `groups` * 32 stored elements, to nearest even or,
        # for i8, to the low byte. Variants: bf16, f16, i8, half.
        _family("store", "dst src", "rows groups src_row src_stride"),
        # Copies single elements, for what no vector or DMA can reach: transposes, odd offsets and
        # the edges of tiles. Variants: 1, 2 and 4, the bytes of an element.
        _family("move", "dst src", "rows columns dst_row dst_column src_row src_column"),
        # Transposes `rows` by `columns` blocks of 16 by 16 words into a work tile. Variant: `word`.
        _family("transpose", "dst src", "rows columns dst_row src_row src_stride"),
        # Copies rows of vectors that start at any byte to aligned ones. Variant: `bytes`.
        _family("shift", "dst src", "rows vectors dst_row src_row"),
        # Folds into each vector of `dst` those of `a` that start 0, `a_tap`, ... bytes further on,
        # at any word. Variants: add, maximum and minimum, each `_f32` and `_i32`; and the sums of
        # products `lanes` and `scalar`, each `_bf16` and `_f32`, whose `b` has a vector or one word
        # for each tap.
        _family("window", "dst a b", "rows vectors taps dst_row a_row a_tap b_row b_stride b_tap"),
        # dst[r, c] = table[r, indices[r, c] - first] wherever that is below `count`, for columns
        # in fours. `first` is a number. Variant: `word`.
        _family(
            "gather", "dst table indices first", "rows columns count dst_row table_row indices_row"
        ),
        # Folds row i of `src` into row indices[i] - first of `dst`, or into its row numbered `rows`
        # if there is none such. Variants: add_f32, add_i32 and maximum_i32.
        _family(
            "scatter", "dst src indices first", "count rows vectors dst_row src_row src_stride"
        ),
        # For each row of i32 keys, in fours of vectors, writes the `count` largest in order, the
        # earlier of equals first. Labels lie `half` a row after their keys, and go with them.
        # `ramp` holds each key's number, and `scratch` has room for one more vector. Variant:
        # `top`.
        _family("select", "dst src ramp scratch", "rows vectors count dst_half src_half"),
        # A matrix in *panels* is cut into strips 8 elements wide, and each strip is row-major, so
        # any 8 rows of one are a block of adjacent bytes. `panels` makes bf16 panels from an f32
        # work tile of `rows` (a multiple of 8) by `groups` * 32. Variants: `round` (to nearest
        # even); `high`, `middle` and `low`, three parts that sum to the value, the last two being
        # 0 where it is not finite; and `finite`, which is `high` with 0 in those places.
        # `head` and `tail` are two cheaper parts of a finite value, good for 16 bits.
        _family("panels", "dst src", "rows groups src_row src_stride"),
        # Reorders, in place, `outer` runs of `inner` adjacent blocks for `mma`. Variants name the
        # operand and the type: `at_bf16` (a left operand stored as [k, m]), `b_bf16` (a right one
        # stored as [k, n]), `bt_bf16` (as [n, k]), and the same for i8 and bfp16. A left operand
        # stored as [m, k] is in order already. A right operand for bfp16 is also converted.
        _family("arrange", "dst", "outer inner outer_stride"),
        # c += a @ b over m blocks of rows, n pairs of blocks of columns, and k blocks. The strides
        # of `a` and `b` lead from block to block. The accumulator keeps each 8 rows by 16 columns
        # in 512 bytes, in the target's own order, at `c + 512 * i + c_stride * j` for rows 8 i and
        # columns 16 j. If n is odd, 16 more columns may be spoilt. Variants: bf16, i8, bfp16.
        _family("mma", "c a b", "m n k c_stride a_m a_k b_n b_k"),
        # Turns `count` such 512-byte pieces into 8 vectors each, one a row, in place. The
        # accumulator is then a work tile with row = 64 and stride = c_stride. Variants as for
        # `mma`.
        _family("unblock", "dst", "count"),
        # Widens `groups` * 32 rows by `depth` * 8 columns of a block format, whose micro-tiles for
        # each 32 rows lie `src_group` apart, into their transpose: a dense work tile of `depth` * 8
        # rows. Variants: the simple formats.
        _family("unpack", "dst src", "groups depth src_group"),
        # Turns the same into arranged BFP16 panels, as `mma.bfp16` takes an operand stored as
        # [n, k]. Variants: the simple formats.
        _family("decode", "dst src", "groups depth src_group"),
        # c += a @ b.T for m rows, at most 8. `a` is one row of k blocks, as `mma` takes them, `b`
        # has n * 32 rows of a block format, and `c` is a work tile with row = 64. Variants: the
        # simple formats, and `f32` for what `expand` gives.
        _family("gemv", "c a b", "m n k c_stride a_k b_n"),
        # As `unpack`, for any format with f16 scales, but `depth` counts micro-tiles, each of
        # `src_tile` bytes. The codes' planes have `low` and `high` bits, and a block so many
        # `panels`. There are 2 `factors` with a minimum, and the fine ones have `fine` bits.
        # `start` is the bf16 that is added to both planes, each raised by 128, to give a code.
        # `scratch` has EXPAND_SCRATCH bytes. Variant: `f16`.
        _family(
            "expand",
            "dst src scratch",
            "groups depth src_group src_tile low high panels factors fine start",
        ),
    )
}


# A loop that loads and stores waits out every latency, so these families also come in versions,
# `<name>.x2` and `<name>.x4`, that work on several vectors at once. A configuration has whichever
# fits, so their callers keep `vectors` and `count` 1, 2, or a multiple of WIDEST.
# The functions of products take any count. A wide `gemv` takes so many rows at once.
WIDE_FAMILIES = (
    "unary",
    "binary",
    "ternary",
    "across",
    "window",
    "panels",
    "arrange",
    "mma",
    "gemv",
)
WIDEST = 4


def widened(function: str, width: int) -> str:
    return function if width == 1 else f"{function}.x{width}"


def plain(function: str) -> tuple[str, int]:
    """The name without its width, and the width."""
    name, _, suffix = function.rpartition(".")
    return (name, int(suffix[1])) if suffix in ("x2", "x4") else (function, 1)


# Most of a small function is its loops. Where room is short, those of these families share them:
# `binary.add_f32+mul_f32` takes one more argument, which picks the variant in each turn.
MERGED_FAMILIES = ("unary", "binary", "ternary", "across", "load", "store", "move", "arrange")
COUNTS = (
    "rows",
    "columns",
    "vectors",
    "groups",
    "count",
    "depth",
    "outer",
    "inner",
    "m",
    "n",
    "k",
    "taps",
    "panels",
    "factors",
)


def merged(functions: Sequence[str]) -> str:
    """Of plain functions of one family."""
    return f"{family_of(functions[0]).name}.{'+'.join(f.partition('.')[2] for f in functions)}"


def members(function: str) -> list[str]:
    """The plain functions that a version stands for."""
    family, _, variants = plain(function)[0].partition(".")
    return [f"{family}.{variant}" for variant in variants.split("+")]


def parameters_of(function: str) -> tuple[str, ...]:
    return family_of(function).parameters + ("variant",) * ("+" in function)


def family_of(function: str) -> Family:
    return FAMILIES[function.partition(".")[0]]
