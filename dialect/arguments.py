"""How a kernel's parameters are annotated, and what stands for an argument while it compiles."""

import enum
import operator
import sys
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Optional

import numpy as np

from npuc.dialect.dtypes import DTYPES, DType, f32, i32
from npuc.dialect.errors import NpuError

MAX_RANK = 8
_BY_NAME = DTYPES | {dtype.numpy.name: dtype for dtype in DTYPES.values()}


@dataclass(frozen=True, repr=False)
class Dim:
    """A size known only at the call. Dims of one name must agree within a call."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or self.name == UNNAMED:
            raise NpuError(f"a Dim needs a name, as in Dim('B'), not {self.name!r}")

    def _no_arithmetic(self, other: object) -> NoReturn:
        raise NpuError(
            f"the Dim {self} takes no arithmetic; give the other size a Dim of its own, and assert "
            "their relation in the kernel"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _no_arithmetic
    __floordiv__ = __truediv__ = _no_arithmetic

    def __repr__(self) -> str:
        return self.name


class Axis(enum.Enum):
    """A size in an annotation that has no name."""

    DYNAMIC = "known only at the call"
    STATIC = "compiled for as the argument has it"

    def __repr__(self) -> str:
        return self.name


DYNAMIC, STATIC = Axis.DYNAMIC, Axis.STATIC
UNNAMED = "?"
# On an argument of a kernel in IR: its name, and those of its dynamic sizes.
NAME_ATTRIBUTE, DIMS_ATTRIBUTE = "npu.name", "npu.dims"

PlaceholderShape = tuple[int | str, ...]
"""For each axis its static size, the name of its `Dim`, or `UNNAMED` for `DYNAMIC`."""


@dataclass(frozen=True, repr=False)
class TensorSpec:
    """The value of `Tensor[[dims], dtype]`. Without a dtype it takes any."""

    dims: tuple[int | Dim | Axis | EllipsisType, ...]
    dtype: DType | None = None

    @staticmethod
    def checked(dims: object, dtype: object = None) -> "TensorSpec":
        if not isinstance(dims, list | tuple):
            raise NpuError(f"write a tensor's type as Tensor[[dims], dtype]; {dims!r} is no list")
        sizes = tuple(_checked_dim(dim) for dim in dims)
        if sizes.count(...) > 1:
            raise NpuError("a tensor's type may have only one '...'")
        return TensorSpec(sizes, None if dtype is None else as_dtype(dtype))

    def fit(self, shape: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The shape with its dynamic axes named, or None if its rank or a static size differs."""
        dims = self.dims
        if ... in dims:
            at = dims.index(...)
            dims = (*dims[:at], *[STATIC] * (len(shape) - len(dims) + 1), *dims[at + 1 :])
        if len(dims) != len(shape):
            return None
        fitted = []
        for dim, size in zip(dims, shape, strict=True):
            if isinstance(dim, int) and isinstance(size, int) and dim != size:
                return None
            fitted.append(
                size if dim is STATIC else UNNAMED if dim is DYNAMIC else getattr(dim, "name", dim)
            )
        return tuple(fitted)

    def __or__(self, other: object) -> Any:
        return Optional[self] if other is None else NotImplemented  # noqa: UP045

    __ror__ = __or__

    def __repr__(self) -> str:
        dims = ", ".join("..." if dim is ... else repr(dim) for dim in self.dims)
        return f"{self.dtype or 'tensor'}[{dims}]"


class _Tensor:
    """Annotates a tensor: `Tensor[[B, 576], bf16]`, or `Tensor[[B, ...]]` for any dtype."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """PyPTO's `Tensor([dims], dtype)`. With no dims it would stand for any shape there."""
        dims = args[0] if 0 < len(args) <= 2 and not kwargs else None
        if not isinstance(dims, list | tuple) or not dims:
            raise NpuError(
                "Tensor only annotates, as Tensor[[dims], dtype], or Tensor[[...], dtype] for any "
                "shape; pass kernels NumPy arrays"
            )
        return TensorSpec.checked(*args)

    def __class_getitem__(cls, item: object) -> TensorSpec:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], list | tuple):
            return TensorSpec.checked(*item)
        if isinstance(item, list):
            return TensorSpec.checked(item)
        raise NpuError("write a tensor's type as Tensor[[dims], dtype], with the dims in a list")


class _Index:
    """Annotates an integer that is given at each call, without recompiling."""


if TYPE_CHECKING:  # A type checker cannot follow a kernel's values, which exist only symbolically.
    Tensor = Any
    Index = Any
else:
    Tensor, Index = _Tensor, _Index
    Tensor.__name__ = Tensor.__qualname__ = "Tensor"
    Index.__name__ = Index.__qualname__ = "Index"


class TensorPlaceholder(NamedTuple):
    """A tensor argument of a specialised kernel. `name` is its path, as in `layers[3].gate`."""

    name: str
    dtype: DType
    shape: PlaceholderShape

    def __str__(self) -> str:
        return describe_tensor(self.dtype, self.shape)


class IndexPlaceholder(NamedTuple):
    """An `Index` argument of a specialised kernel."""

    name: str


class ResultPlaceholder(NamedTuple):
    """A tensor that a kernel returns, by its position among the function's results."""

    position: int


def describe_tensor(dtype: object, shape: tuple[object, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def as_dtype(value: object) -> DType:
    """The DType that a user means by one of ours, NumPy's, torch's or Python's, or by its name."""
    dtype = _BY_NAME.get(value) if isinstance(value, str) else find_dtype(value)
    if dtype is None:
        name = getattr(value, "__name__", value)
        raise NpuError(f"{name!r} is not a dtype of the language, which has {', '.join(DTYPES)}")
    return dtype


def find_dtype(value: object) -> DType | None:
    if isinstance(value, DType):
        return value
    if value is float or value is int:
        return f32 if value is float else i32
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.")
    elif isinstance(value, np.dtype | type):
        try:
            name = np.dtype(value).name
        except TypeError:  # An abstract type, such as np.floating.
            return None
    else:
        return None
    return next((dtype for dtype in DTYPES.values() if dtype.numpy.name == name), None)


def _checked_dim(dim: Any) -> int | Dim | Axis | EllipsisType:
    if isinstance(dim, Dim | Axis | EllipsisType):
        return dim
    if isinstance(dim, int | np.integer) and not isinstance(dim, bool) and dim >= 0:
        return operator.index(dim)
    raise NpuError(
        f"a size in a tensor's type is an int from 0 up, a Dim, DYNAMIC, STATIC or '...', "
        f"not {dim!r}"
    )
