"""The cores' vector unit as data: shuffle modes, and the shapes of its matrix products.

The numbers are those of mlir-aie's `aievec` dialect and its lowering to LLVM.
"""

from dataclasses import dataclass

from npuc.dialect.target import AIE2, AIE2P, TARGETS

# Modes of `vshuffle`, by the bits of an element. Each gives the low vector of a two-vector result,
# and the next number gives the high one.
UNZIP_MODES = {8: 0, 16: 2, 32: 4, 64: 6, 128: 8, 256: 10}  # The even elements, then the odd.
ZIP_MODES = {256: 10, 128: 12, 64: 14, 32: 16, 16: 18, 8: 20}  # One from each vector in turn.
UNCHANGED_MODE = 22  # The first vector as it is.

# Modes that transpose a matrix within one vector, by the bits of an element, rows and columns.
TRANSPOSE_MODES = {(16, 4, 8): 29, (8, 8, 8): 35}

ASSUME = "llvm.assume"  # LLVM's own. It becomes no instruction.

# The numbers of control registers, as `set.ctrl.reg` takes them, and a mode of rounding.
ROUNDING_REGISTERS, SATURATION_REGISTERS = {AIE2: 6, AIE2P: 1}, {AIE2: 9, AIE2P: 0}
NEAREST_EVEN = 12

ELEMENTWISE_BF16 = 60  # The control word of a multiply-accumulate that works lane by lane.
BFP16_8X8_8X8T = 780  # That of a product of signed BFP16 blocks, the right one transposed.


@dataclass(frozen=True)
class ProductShape:
    """A `vector.contract` that the target has: `rows` by 8, times 8 by `columns`."""

    rows: int
    columns: int


# By architecture, then by variant. On AIE2P, bf16 operands of the largest shape round to BFP16.
_SHAPES = {
    AIE2: {"bf16": ProductShape(4, 4), "i8": ProductShape(4, 8)},
    AIE2P: {"bf16": ProductShape(8, 4), "i8": ProductShape(8, 8), "bfp16": ProductShape(8, 8)},
}
PRODUCT_SHAPES = {name: _SHAPES[target.architecture] for name, target in TARGETS.items()}
