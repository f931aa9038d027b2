"""The element types of tensors."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


@dataclass(frozen=True, repr=False)
class DType:
    """An element type: its name in the language, in MLIR and in NumPy."""

    name: str
    mlir: str
    numpy: np.dtype[Any]
    kind: Literal["float", "int", "bool", "block"]

    @property
    def size(self) -> int:
        """Bytes in device memory."""
        return self.numpy.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        """Lets NumPy take this object wherever it takes a dtype."""
        return self.numpy

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)


bf16 = DType("bf16", "bf16", np.dtype(ml_dtypes.bfloat16), "float")
f16 = DType("f16", "f16", np.dtype(np.float16), "float")
f32 = DType("f32", "f32", np.dtype(np.float32), "float")
i8 = DType("i8", "i8", np.dtype(np.int8), "int")
u8 = DType("u8", "ui8", np.dtype(np.uint8), "int")
i32 = DType("i32", "i32", np.dtype(np.int32), "int")
bool_ = DType("bool", "i1", np.dtype(np.bool_), "bool")

DTYPES = {dtype.name: dtype for dtype in (bf16, f16, f32, i8, u8, i32, bool_)}


def widest(dtype: DType) -> DType:
    """The type in which values of this one are summed."""
    return f32 if dtype.kind == "float" else i32
