"""Moves a step's ops into a function of their own. Equal steps share one function."""

from collections.abc import Mapping, Sequence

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
        leaves = [root] if leaves is None else leaves
        needed = [
            size for leaf in leaves for size in tensors.shape(leaf) if not isinstance(size, int)
        ]
        needed += [value for op in members for value in op.operands if is_index(value)]
        arguments = [*leaves, *dict.fromkeys(needed)]
        numbers = {value: number for number, value in enumerate(arguments)}
        key: list[object] = [tuple((hints or {}).items())]
        for leaf in leaves:
            key.append((leaf.type, *(numbers.get(size) for size in tensors.shape(leaf))))
        for op in members:
            attributes = tuple((name, op.attributes[name]) for name in op.attributes)
            operands = tuple(numbers[operand] for operand in op.operands)
            key.append((op.operation.name, op.results[0].type, attributes, operands))
            numbers[op.results[0]] = len(numbers)
        if tuple(key) not in self._known:
            self._known[tuple(key)] = self._define(root, members, arguments, hints or {})
        call = func.CallOp([root.type], self._known[tuple(key)], arguments)
        if apart:
            call.attributes[APART_ATTRIBUTE] = ir.StringAttr.get(apart)
        return tensors.sized(call.result, tensors.shape(root))

    def _define(
        self,
        root: ir.Value,
        members: Sequence[ir.OpView],
        arguments: list[ir.Value],
        hints: Mapping[str, ir.Attribute],
    ) -> str:
        name = next(
            f"step{i}" for i in range(len(self._names) + 1) if f"step{i}" not in self._names
        )
        self._names.add(name)
        with ir.InsertionPoint(self._module.body):
            signature = ([value.type for value in arguments], [root.type])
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
                inside[op.results[0]] = copy.results[0]
            func.ReturnOp([inside[root]])
        return name
