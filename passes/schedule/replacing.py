"""Replaces a part by several, which may pass intermediates to each other through DDR."""

from collections.abc import Sequence

from npuc.dialect.dtypes import DType
from npuc.dialect.evaluation.launches import Access, owned_bytes, strides_along
from npuc.dialect.evaluation.views import allocate
from npuc.dialect.ops.holders import reserve
from npuc.dialect.ops.schedule import PartOp
from npuc.dialect.plan_ir import build_part
from npuc.dialect.plans import Operand, Part
from npuc.dialect.routine import Indexing
from npuc.dialect.waves import Reserved


class Memories:
    """Numbers the memories of a part's replacements: first its own, and then new ones."""

    def __init__(self, own: int) -> None:
        self._own = own
        self._sizes: list[int] = []

    def new(
        self, shape: Sequence[int], dtype: DType, indexing: Indexing, extents: tuple[int, ...]
    ) -> tuple[int, Operand]:
        """A row-major tensor, and the operand with which loops of these extents read or write
        it.
        """
        view = allocate(shape, dtype)
        strides = strides_along(view.strides, indexing, extents)
        owned = owned_bytes(Access(view.storage, 0, strides, dtype), extents)
        self._sizes.append(view.storage.size)
        return self._own + len(self._sizes) - 1, Operand(dtype, strides, owned=owned)

    def replace(self, op: PartOp, parts: Sequence[Part]) -> None:
        """Of the new memories, only those that the parts use are reserved."""
        values = dict(enumerate(op.operands))
        for part in parts:
            for number in part.memories:
                if number not in values:
                    values[number] = reserve("ddr", Reserved(self._sizes[number - self._own]))
            build_part(part, values)
        op.erase()


def numbered(op: PartOp) -> tuple[Part, Memories]:
    count = len(op.operands)
    return op.header()._replace(memories=tuple(range(count))), Memories(count)
