"""Operands whose summed axis is folded, or goes through a table of pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.evaluation.launches import Paged
from npuc.dialect.evaluation.views import FOLDED, View
from npuc.dialect.plans import INDEXED
from npuc.dialect.routine import NO_LOOP, Node, Routine, Term


def are_adjacent(pages: Array) -> bool:
    return bool((np.diff(pages) == 1).all())


def first_of(pages: Array) -> int:
    return int(pages[0])


def sums_along_fold(routine: Routine, load: Node, view: View) -> bool:
    if 0 in view.shape or routine.is_ordered or routine.sequential == NO_LOOP:
        return False
    return load.indexing[view.strides.index(FOLDED)] == (Term(routine.sequential, 1),)


def as_pages(view: View, variables: Sequence[Any]) -> Paged:
    axis, whole = view.strides.index(FOLDED), view.unfolded()
    count, stride = whole.shape[axis], whole.strides[axis]
    offsets = [n * stride for n in range(count)]
    if stride == INDEXED:
        variable, page = view.terms[-1]
        offsets = [int(n) * page for n in variables[variable][:count]]
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (whole.shape, whole.strides))
    pages = (View(view.storage, view.offset + at, shape, strides, view.dtype) for at in offsets)
    return Paged(tuple(pages), axis, view.shape)
