# mypy: disable-error-code="valid-type"
"""The grouped product of a mixture of experts: each run of rows meets its own expert's matrix."""

from typing import Annotated, Any

import npuc as npu

LIST_TYPES = ("counts", "cumulative", "pairs")
LAYOUTS = ("EDI", "EID")

Rows = Annotated[Any, npu.Tensor[[npu.DYNAMIC, npu.DYNAMIC]]]
Experts = Annotated[Any, npu.Tensor[[npu.DYNAMIC, npu.DYNAMIC, npu.DYNAMIC]]]
GroupList = Annotated[Any, npu.Tensor[[npu.DYNAMIC, ...], npu.i32]]


@npu.jit
def grouped_matmul(
    x: Rows,
    w: Experts,
    group_list: GroupList,
    list_type: str = "counts",
    layout: str = "EDI",
) -> npu.Tensor:
    """Multiplies each group of the rows of `x` [rows, D] by one expert's matrix, giving [rows, I].

    `w` is [E, D, I], or [E, I, D] with `layout="EID"`. `group_list` gives each expert's number of
    rows ("counts"), the running sum of those ("cumulative"), or [n, 2] of (expert, count)
    ("pairs"). Rows past the last group give zeros, and an expert without rows is not read.

    The list is data, so a new one compiles nothing. Another kernel may compute it and call this.

    Such a list ends a dispatch, since the host turns it into transfers. For `w` in a block format,
    "EID" is the fast layout.
    """
    assert layout in LAYOUTS, f"the layout is 'EDI' or 'EID', not {layout!r}"
    matrices = w if layout == "EDI" else npu.swapaxes(w, 1, 2)
    experts, depth, width = matrices.shape
    rows = x.shape[0]
    assert x.shape[1] == depth, (
        f"x has {x.shape[1]} columns, but the {layout} weights {w.shape} have D = {depth}"
    )
    _check_shape(group_list, list_type, experts)

    out = npu.empty([rows, width], (x[:0] @ matrices[:0]).dtype)
    start = 0
    for group in npu.loop(group_list.shape[0], name="groups"):
        expert, count = _group(group_list, list_type, group, start)
        assert 0 <= expert < experts, (
            f"group {group} names expert {expert}, which is out of range for {experts} experts"
        )
        assert start + count <= rows, (
            f"the counts sum past the {rows} rows of x: group {group} ends at row {start + count}"
        )
        out[start : start + count] = x[start : start + count] @ matrices[expert]
        start += count
    out[start:rows] = 0
    return out


def _check_shape(group_list: npu.Tensor, list_type: str, experts: npu.Index) -> None:
    assert list_type in LIST_TYPES, (
        f"the list_type is 'counts', 'cumulative' or 'pairs', not {list_type!r}"
    )
    shape = group_list.shape
    if list_type == "pairs":
        assert shape[1:] == (2,), f"a group list of pairs has the shape [n, 2], not {shape}"
    else:
        assert len(shape) == 1, f"a {list_type} group list has one axis, not the shape {shape}"
        assert shape[0] == experts, (
            f"the group list has the wrong length: {shape[0]} entries for {experts} experts"
        )


def _group(
    group_list: npu.Tensor, list_type: str, group: npu.Index, start: npu.Index
) -> tuple[npu.Index, npu.Index]:
    """The expert of a group that starts at row `start`, and its number of rows."""
    if list_type == "cumulative":
        end = int(group_list[group])
        assert end >= start, (
            f"the cumulative group list falls from {start} to {end} at entry {group}"
        )
        return group, end - start
    if list_type == "pairs":
        expert, count = int(group_list[group, 0]), int(group_list[group, 1])
    else:
        expert, count = group, int(group_list[group])
    assert count >= 0, f"group {group} has the negative count {count}"
    return expert, count
