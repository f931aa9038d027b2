"""Decides which nodes of an ATen graph npuc takes, and why it leaves the others in torch."""

import operator
from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from npuc.dialect.errors import NpuError
from npuc.runtime.cache import build_identity, remembered
from npuc.torch.integer_ranges import IntegerRanges
from npuc.torch.nodes import has_floats, is_view, name_of, tensors_of, writes
from npuc.torch.translation import Translation, meaning_of
from npuc.torch.values import kernel_dtype

# With an int64 result these could leave the range of i32, in which the array computes.
_GROWING = {
    *("add", "sub", "mul", "pow", "sum", "mm", "bmm", "matmul", "addmm", "linear", "neg", "abs"),
    *("div", "floor_divide", "bitwise_left_shift", "__lshift__"),
    *("cumsum", "cumprod", "prod", "scatter_add", "index_add"),
}
_CONVERSIONS = {"_to_copy", "convert_element_type", "copy"}
# Where torch computes these, they give positions, or stay near their operands.
_MODEST = {"add", "sub", "neg", "abs", "argsort", "sort", "nonzero", "argmax", "argmin", "topk"}
_LOOK_UPS = {"embedding", "index", "index_select"}  # A large index is an error in torch too.
_LARGE = 2**30
LARGE = "npuc.large"  # In a node's `meta`, where it outlasts folding.
NOT_WORTH_IT = "indices and masks between torch's operators are not worth a load of the array"


class Support:
    """`taken` are the nodes for npuc, and `refused` has a reason for each that computes in torch.

    The rest cost nothing where they are: sizes, scalars, checks, and views that torch hands on.
    """

    def __init__(
        self, graph: Graph, verdicts: dict[str, str | None], only: Collection[Node] | None = None
    ) -> None:
        """`verdicts` keeps what has been tried. With `only`, no other nodes are judged."""
        self.taken: set[Node] = set()
        self.refused: dict[Node, str] = {}
        self._verdicts, self._ranges = verdicts, IntegerRanges(graph.find_nodes(op="placeholder"))
        # int64 values that torch computes, and i32 may not hold.
        self._large = {node for node in graph.nodes if node.meta.get(LARGE)}
        reasons = {}
        for node in (each for each in graph.nodes if only is None or each in only):
            if (
                node.op == "call_function"
                and node.target is not operator.getitem
                and tensors_of(node)
                and not writes(node)
            ):
                reasons[node] = self._objection([node, *_items(node)])
                if reasons[node] is not None and _may_be_large(node, self._large, self._ranges):
                    self._large.update([node, *_items(node)])
            elif node.op == "get_attr" and _is_large_constant(node):
                self._large.add(node)
        for node in self._large:
            node.meta[LARGE] = True
        indices: set[Node] = set()  # No float has a part in these.
        for node in graph.nodes:
            indices.update(
                [node] * (not has_floats(node) and indices.issuperset(node.all_input_nodes))
            )
        for node, reason in reversed(reasons.items()):
            group = [node, *_items(node)]
            users = {user for each in group for user in each.users} - {*group}
            if is_view(node) and not users <= self.taken:
                continue
            if reason is None and node in indices and not users.isdisjoint(self.refused):
                self.refused[node] = NOT_WORTH_IT  # A kernel would have to end here.
            elif reason is None:
                self.taken.update(group)
            elif not (is_view(node) or _is_scalar(node)):
                self.refused[node] = reason

    def _objection(self, group: list[Node]) -> str | None:
        """Whether the kernel language takes the call is found by trying it."""
        node = group[0]
        if meaning_of(node) is None:
            return "npuc has no such operator"
        try:
            for each in (*node.all_input_nodes, node):
                _check_value(each)
            _check_range(node, self._large, self._ranges)
            translation = Translation(node.all_input_nodes, group, group[1:] or group)
        except NpuError as error:
            return error.message
        if translation.key not in self._verdicts:
            key, judge = (build_identity(), translation.key), partial(_refusal, translation)
            self._verdicts[translation.key] = (
                remembered("verdict", key, judge) if translation.lasts else judge()
            )
        return self._verdicts[translation.key]


def _refusal(translation: Translation) -> str | None:
    try:
        translation.kernel({}).signature_for(translation.examples())
    except NpuError as error:
        return error.message
    return None


def _check_value(node: Node) -> None:
    for value in tree_leaves(node.meta.get("val")):
        if isinstance(value, torch.Tensor):
            kernel_dtype(value.dtype)
            if value.device.type != "cpu" or value.layout != torch.strided:
                raise NpuError("npuc takes only dense tensors on the CPU")
        elif not isinstance(value, int | torch.SymInt):
            raise NpuError("npuc takes only integers as scalars that change between calls")


def _check_range(node: Node, large: set[Node], ranges: IntegerRanges) -> None:
    name = name_of(node)
    values = node.all_input_nodes[:1] if name in _LOOK_UPS else node.all_input_nodes
    if not large.isdisjoint(values):
        raise NpuError("it takes int64 values from torch, which i32 may not hold")
    if _has(node, torch.int64) and not ranges.fits(node):
        from_float = name in _CONVERSIONS and any(map(has_floats, node.all_input_nodes))
        # These leave the range only at its very end, and then a look-up fails as it does in torch.
        is_index = name in ("neg", "abs") and all(name_of(user) in _LOOK_UPS for user in node.users)
        accumulates = name.endswith("index_put") and any(node.args[3:])
        scalars = [n for n in tree_leaves((node.args, node.kwargs)) if isinstance(n, float)]
        is_beyond = not all(abs(number) < 2**31 for number in scalars)
        if (name in _GROWING and not is_index) or from_float or accumulates or is_beyond:
            raise NpuError("the array has no int64, and this may leave the range of int32")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    for limits in map(torch.iinfo, (torch.int8, torch.uint8)):
        dtype = getattr(torch, limits.dtype)
        narrow = is_pointwise and any(_has(each, dtype) for each in node.all_input_nodes)
        if narrow and any(not limits.min <= number <= limits.max for number in _integers(node)):
            raise NpuError(f"torch has rules of its own for a scalar beyond {limits.dtype}")


def _may_be_large(node: Node, large: set[Node], ranges: IntegerRanges) -> bool:
    """Of a node that stays in torch."""
    if not _has(node, torch.int64) or ranges.fits(node):
        return False
    operands = node.all_input_nodes
    if name_of(node) in ("add", "sub") and all(map(ranges.fits, operands)):
        return True  # They were widened from i32, perhaps for this very sum.
    modest = name_of(node) in _MODEST and all(abs(number) < _LARGE for number in _integers(node))
    return not (modest or is_view(node)) or not large.isdisjoint(node.all_input_nodes)


def _is_large_constant(node: Node) -> bool:
    value = operator.attrgetter(node.target)(node.graph.owning_module)
    if not isinstance(value, torch.Tensor) or value.dtype is not torch.int64 or not value.numel():
        return False
    with unset_fake_temporarily():
        return bool(value.min() <= -_LARGE or value.max() >= _LARGE)


def _integers(node: Node) -> list[int]:
    return [each for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, int)]


def _has(node: Node, dtype: torch.dtype) -> bool:
    return any(each.dtype is dtype for each in tensors_of(node))


def _items(node: Node) -> Iterator[Node]:
    return (user for user in node.users if user.target is operator.getitem)


def _is_scalar(node: Node) -> bool:
    """torch turns a Python float that may change into an f64 tensor without axes."""
    return not any(each.ndim for n in (node, *node.all_input_nodes) for each in tensors_of(n))
