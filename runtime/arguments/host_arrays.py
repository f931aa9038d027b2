"""The tensors that a caller may pass: NumPy arrays, CPU torch tensors and device tensors."""

import sys
from typing import Any

import numpy as np

from npuc.dialect.dtypes import DTYPES, Array, DType, bf16, i32
from npuc.dialect.errors import NpuError

_BY_NUMPY = {
    dtype.numpy: dtype for dtype in DTYPES.values() if dtype.kind in ("float", "int", "bool")
}
_BY_NUMPY[np.dtype(np.int64)] = i32
_OVERLAP_EFFORT = 100_000  # Steps of NumPy's exact test, after which an overlap is assumed.


def is_device_tensor(value: object) -> bool:
    return isinstance(getattr(value, "dtype", None), DType) and hasattr(value, "numpy")


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value) or is_device_tensor(value)


def as_array(name: str, value: Any) -> Array:
    """The memory of a NumPy array or a torch tensor, as a plain array."""
    if isinstance(value, np.ma.MaskedArray):
        raise NpuError(f"argument {name} is a masked array, whose mask a kernel would ignore")
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.device.type != "cpu" or value.layout != torch.strided:
        raise NpuError(f"argument {name} must be a dense torch tensor on the CPU; use .cpu()")
    tensor = value.detach().resolve_neg()
    try:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(bf16.numpy))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError):
        raise NpuError(
            f"argument {name} is a {value.dtype} tensor that has no dtype here"
        ) from None


def as_weights(name: str, value: Any) -> Array:
    """A tensor of real numbers, in any type, that is to be packed."""
    if not is_tensor(value):
        raise NpuError(f"argument {name} must be an array, not {type(value).__name__}")
    array: Array = value.numpy() if is_device_tensor(value) else as_array(name, value)
    if not array.ndim or not (array.dtype.kind in "fiu" or array.dtype == bf16.numpy):
        given = f"{array.dtype}{list(array.shape)}"
        raise NpuError(f"argument {name} must hold real numbers along an axis, but is {given}")
    return array


def integer_table(value: object) -> Array | None:
    """A list of integers, or of equal lists of them, as an array that cannot be written."""
    if not isinstance(value, list | tuple):
        return None
    rows = value if value and all(isinstance(row, list | tuple) for row in value) else [value]
    items = [item for row in rows for item in row]
    whole = all(
        isinstance(n, int | np.integer) and not isinstance(n, bool) and abs(int(n)) < 2**63
        for n in items
    )
    if not whole or len({len(row) for row in rows}) > 1:
        return None
    array = np.array(value, np.int64)
    array.flags.writeable = False
    return array


def dtype_of(array: Array) -> DType | None:
    """The dtype that a kernel sees for the array: int64 is i32, and byte order is no matter."""
    dtype = array.dtype
    return _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder())


def narrowed(name: str, array: Array, dtype: DType) -> Array:
    """The array in exactly this dtype: itself, or else a copy."""
    if array.dtype == dtype.numpy:
        return array
    # A broadcast view may stand for more than any memory holds, so it stays one.
    stored = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    result = stored.astype(dtype.numpy)
    if dtype == i32 and not np.array_equal(result, stored):
        raise NpuError(
            f"argument {name} holds {stored[result != stored][0]}, which does not fit in i32"
        )
    return result if result.shape == array.shape else np.broadcast_to(result, array.shape)


def to_torch(array: Array) -> Any:
    """A copy in torch's own memory, which unlike NumPy's can be resized."""
    torch = sys.modules["torch"]
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == bf16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def note_change(tensor: Any) -> None:
    """Tells autograd that a torch tensor was written, as any operator in place does."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def check_writable(name: str, array: Array) -> None:
    if not array.flags.writeable:
        raise NpuError(f"the kernel writes into argument {name}, but that array is read-only")
    reach = array.itemsize
    axes = [(abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)]
    for stride, size in sorted(axis for axis in axes if axis[1] > 1 and array.size):
        if stride < reach:
            raise NpuError(f"the kernel writes into argument {name}, whose elements overlap")
        reach += stride * (size - 1)


def overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def same_elements(first: Array, second: Array) -> bool:
    """Whether both are the same memory, element for element."""
    layouts = [(a.ctypes.data, a.shape, a.strides, a.dtype) for a in (first, second)]
    return layouts[0] == layouts[1]
