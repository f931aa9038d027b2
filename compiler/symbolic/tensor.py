"""Tensors as a kernel sees them: mutable, and sharing memory with their slices, as in NumPy.

The IR's tensors are immutable, so a `Storage` holds either a plain value or, once something writes
into a part of it, a buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npuc.compiler import limits
from npuc.compiler.symbolic.builder import Builder, Scope
from npuc.compiler.symbolic.integers import Integer, Polynomial, Shape, product
from npuc.dialect import tensors
from npuc.dialect.arguments import MAX_RANK, describe_tensor
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.structures import Opaque


@dataclass(eq=False)
class Storage:
    """The elements behind a tensor and its slices. `shape` holds the valid extents."""

    dtype: DType
    shape: Shape
    scope: Scope
    value: ir.Value | None = None
    buffer: ir.Value | None = None
    argument: int | None = None  # Its position among the function's arguments.
    written: bool = False
    read_only: str = ""  # What it is, if a write would be lost on the user.


class Window(NamedTuple):
    """A strided box in a storage. `axes` gives the storage's axis, or None, for each of ours."""

    offsets: Shape
    sizes: Shape
    steps: tuple[int, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def whole(shape: Shape) -> "Window":
        rank = len(shape)
        return Window((0,) * rank, shape, (1,) * rank, tuple(range(rank)))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.sizes[axis] for axis in self.axes)


class Access(NamedTuple):
    """A read or a write of a kernel's argument, inside these loops."""

    storage: Storage
    window: Window
    loops: tuple[Scope, ...]
    writes: bool


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Opaque):
    """`shape` is what the user sees: the whole tile, of which only `valid` holds elements."""

    storage: Storage
    window: Window
    shape: Shape
    weak: bool = False  # A run-time float, which promotes as a Python scalar does.
    integer: Polynomial | None = None  # An element of an integer tensor, as the host reads it.
    on_host: bool = False  # Whether the host can read that element without waiting for the device.

    def __post_init__(self) -> None:
        check_shape(self.shape)

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def valid(self) -> Shape:
        return self.window.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.window == Window.whole(self.storage.shape)

    def __repr__(self) -> str:
        return describe_tensor(self.dtype, self.shape)


def check_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise NpuError(f"a tensor has at most {MAX_RANK} axes, and this one has {len(shape)}")
    static = product(size for size in shape if isinstance(size, int) and size)
    if isinstance(static, int) and static > limits.MAX_ELEMENTS:
        raise NpuError(f"the shape {list(shape)} has more than {limits.MAX_ELEMENTS} elements")
    return shape


def wrap(
    b: Builder, value: ir.Value, valid: Sequence[Integer], shape: Sequence[Integer] | None = None
) -> Tensor:
    """A new tensor that holds an IR value."""
    b.tensor_count += 1
    limits.check_unrolled(0, b.tensor_count)
    storage = Storage(tensors.dtype(value), tuple(valid), b.current, value)
    return Tensor(storage, Window.whole(storage.shape), tuple(valid if shape is None else shape))


def copy(b: Builder, tensor: Tensor) -> Tensor:
    """The tensor's present contents, which later writes to it do not change."""
    return wrap(b, load(b, tensor), tensor.valid, tensor.shape)


def contents(b: Builder, tensor: Tensor) -> ir.Value:
    """What the tensor's whole storage holds now."""
    storage = tensor.storage
    for scope in b.scopes[1:]:
        scope.read.add(storage)
    if storage.argument is not None:
        b.accesses.append(Access(storage, tensor.window, tuple(b.scopes[1:]), False))
    if storage.buffer is None:
        if storage.scope not in b.scopes:
            raise NpuError("a tensor is used outside the loop in which it has a value")
        return storage.value
    if storage not in b.current.snapshots:
        b.current.snapshots[storage] = tensors.read(storage.buffer, b.sizes(storage.shape))
    return b.current.snapshots[storage]


def load(b: Builder, tensor: Tensor) -> ir.Value:
    """The tensor's valid elements, as they are now."""
    source, window = contents(b, tensor), tensor.window
    if tensor.is_whole:
        return source
    value = b.find((source, window))
    if value is None:
        value = source
        if window[:3] != Window.whole(tensor.storage.shape)[:3]:
            value = tensors.view(
                value, b.indices(window.offsets), b.sizes(window.sizes), window.steps
            )
        value = _rearrange(b, value, window.sizes, window.axes)
        b.current.values[source, window] = value
    return value


def store(b: Builder, target: Tensor, value: ir.Value) -> None:
    """Write a value of the target's dtype and valid shape."""
    storage, window = target.storage, target.window
    if storage.read_only:
        raise NpuError(
            f"cannot write into {storage.read_only}, which is a copy; write into a slice of the "
            "original, or into a .copy()"
        )
    if storage.dtype.kind == "block":
        raise NpuError(
            f"a kernel cannot write into a {storage.dtype} tensor; npu.quantize packs it"
        )
    if storage.buffer is None and storage.scope is b.current and target.is_whole:
        storage.value = value
        return
    to_buffer(b, target)
    axes = range(len(storage.shape))
    back = [window.axes.index(axis) if axis in window.axes else None for axis in axes]
    value = _rearrange(b, value, window.shape, back)
    tensors.assemble(value, storage.buffer, b.indices(window.offsets), window.steps)
    storage.written = True
    for scope in b.scopes:
        scope.snapshots.pop(storage, None)
    if storage.argument is not None:
        b.accesses.append(Access(storage, window, tuple(b.scopes[1:]), True))


def permute(tensor: Tensor, axes: Sequence[int | None]) -> Tensor:
    """The same memory with these of its axes. None adds one, and any left out has size 1."""
    window = tensor.window._replace(axes=tuple(_pick(tensor.window.axes, axes, None)))
    return Tensor(tensor.storage, window, tuple(_pick(tensor.shape, axes, 1)), tensor.weak)


def _pick(items: Sequence[Any], axes: Sequence[int | None], filler: object) -> list[Any]:
    return [filler if axis is None else items[axis] for axis in axes]


def _rearrange(b: Builder, value: ir.Value, shape: Shape, axes: Sequence[int | None]) -> ir.Value:
    """`permute`, in the IR."""
    kept = [axis for axis in axes if axis is not None]
    if kept != sorted(kept):
        dropped = [axis for axis in range(len(shape)) if axis not in kept]
        value = tensors.transpose(value, dropped + kept)
        shape, wanted = tuple(shape[axis] for axis in dropped + kept), _pick(shape, axes, 1)
    else:
        wanted = _pick(shape, axes, 1)
    return value if tuple(wanted) == shape else tensors.reshape(value, b.sizes(wanted))


def to_buffer(b: Builder, tensor: Tensor) -> None:
    """Readies a tensor for writes into its parts."""
    if tensor.storage.buffer is None:
        _move_to_buffer(b, tensor.storage)


def _move_to_buffer(b: Builder, storage: Storage) -> None:
    """A loop that was entered since the storage was made read the old value, and is stale."""
    inner = b.scopes[b.scopes.index(storage.scope) + 1 :]
    with ir.InsertionPoint(inner[0].loop) if inner else ir.InsertionPoint.current:
        storage.buffer = tensors.alloc(tensors.shape(storage.value), storage.dtype)
        tensors.assemble(storage.value, storage.buffer, [0] * len(storage.shape))
    storage.value = None
    if inner:
        inner[0].stale = True
