"""Moves a step's ops into a function of their own. Equal steps share one function."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from npuc.dialect import tensors
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.base import is_index
from npuc.dialect.ops.steps import APART_ATTRIBUTE

STEP_ATTRIBUTE = "npu.step"
HINT_ATTRIBUTE = "npu.hint"
SCHEDULE_ATTRIBUTE = "npu.schedule"


def step_functions(module: ir.Module) -> list[func.FuncOp]:
    functions = [op for op in module.body.operations if isinstance(op, func.FuncOp)]
    return [op for op in functions if STEP_ATTRIBUTE in op.attributes]


def kernel_functions(module: ir.Module) -> list[func.FuncOp]:
    functions = [op for op in module.body.operations if isinstance(op, func.FuncOp)]
    return [op for op in functions if STEP_ATTRIBUTE not in op.attributes and not op.is_external]


class Outliner:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._known: dict[object, str] = {}
        self._names = {
            op.name.value for op in module.body.operations if isinstance(op, func.FuncOp)
        }

    def call(
        self,
        root: ir.Value,
        members: Sequence[ir.OpView] = (),
        leaves: Sequence[ir.Value] | None = None,
        hints: Mapping[str, ir.Attribute] | None = None,
        apart: str = "",
    ) -> ir.Value:
        """Builds a call that gives `root` from `leaves` by `members`, which are in order.

        With neither, the step is a copy. `hints` become attributes of the step, and `apart` says
        why the step ends here.
        """
        (result,) = self.call_for_all(
            [root], members, [root] if leaves is None else leaves, hints, apart
        )
        return tensors.sized(result, tensors.shape(root))

    def call_for_all(
        self,
        roots: Sequence[ir.Value],
        members: Sequence[ir.OpView],
        leaves: Sequence[ir.Value],
        hints: Mapping[str, ir.Attribute] | None,
        apart: str,
    ) -> list[ir.Value]:
        """The results have no sizes attached."""
        needed = [
            size for leaf in leaves for size in tensors.shape(leaf) if not isinstance(size, int)
        ]
        needed += [value for op in members for value in op.operands if is_index(value)]
        arguments = [*leaves, *dict.fromkeys(needed)]
        numbers = {value: number for number, value in enumerate(arguments)}
        key: list[object] = [tuple((hints or {}).items())]
        for leaf in leaves:
            key.append((leaf.type, *(numbers.get(size) for size in tensors.shape(leaf))))
        key += _structure(members, numbers)
        if tuple(key) not in self._known:
            self._known[tuple(key)] = self._define(roots, members, arguments, hints or {})
        call = func.CallOp([root.type for root in roots], self._known[tuple(key)], arguments)
        if apart:
            call.attributes[APART_ATTRIBUTE] = ir.StringAttr.get(apart)
        return list(call.results)

    def _define(
        self,
        roots: Sequence[ir.Value],
        members: Sequence[ir.OpView],
        arguments: list[ir.Value],
        hints: Mapping[str, ir.Attribute],
    ) -> str:
        name = next(
            f"step{i}" for i in range(len(self._names) + 1) if f"step{i}" not in self._names
        )
        self._names.add(name)
        with ir.InsertionPoint(self._module.body):
            signature = ([value.type for value in arguments], [root.type for root in roots])
            step = func.FuncOp(name, signature, visibility="private")
        step.attributes[STEP_ATTRIBUTE] = ir.UnitAttr.get()
        for key, hint in hints.items():
            step.attributes[key] = hint
        with ir.InsertionPoint(step.add_entry_block()):
            inside = dict(zip(arguments, step.arguments, strict=True))
            for leaf in (value for value in arguments if not is_index(value)):
                sizes = [n if isinstance(n, int) else inside[n] for n in tensors.shape(leaf)]
                inside[leaf] = tensors.sized(inside[leaf], sizes)
            for op in members:
                copy = op.operation.clone()
                for position, operand in enumerate(op.operands):
                    copy.operands[position] = inside[operand]
                inside |= zip(op.results, copy.results, strict=True)
            func.ReturnOp([inside[root] for root in roots])
        return name


def _structure(operations: Iterable[ir.OpView], numbers: dict[ir.Value, int]) -> Iterator[object]:
    """All that tells these ops from others. Their values join `numbers`."""
    for op in operations:
        attributes = tuple((name, op.attributes[name]) for name in op.attributes)
        yield op.operation.name, attributes, tuple(numbers[operand] for operand in op.operands)
        inner = [block for region in op.regions for block in region.blocks]
        for value in (*op.results, *(argument for block in inner for argument in block.arguments)):
            numbers[value] = len(numbers)
            yield value.type
        for block in inner:
            yield from _structure(block.operations, numbers)
