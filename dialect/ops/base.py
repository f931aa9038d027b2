# mypy: disable-error-code="call-arg, misc, name-defined"
"""What the ops of the `npu` dialect share: operand access and the frame of their verifiers."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops import mixed_types
from npuc.dialect.records import Invalid, expect
from npuc.dialect.types import BufferType, Npu, dtype_of, static_shape

Tensor: TypeAlias = ext.Operand[ir.RankedTensorType]
Buffer: TypeAlias = ext.Operand[BufferType]
Index: TypeAlias = ext.Operand[ir.IndexType]
TensorResult: TypeAlias = ext.Result[ir.RankedTensorType]


class NpuOp(Npu.Operation):
    """An op with a verifier in `check`.

    It has at most one variadic operand and one variadic result, which come last and so need no
    `operandSegmentSizes`. Those declared `Any` may mix types, which plain IRDL forbids.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "name" not in keywords:
            return
        operands, _, results, _ = ext.partition_fields(cls._fields)
        cls._mixed = {
            kind: len(fields) - 1
            for kind, fields in (("operands", operands), ("results", results))
            if fields and mixed_types.is_mixed(fields[-1])
        }
        cls._fields = mixed_types.split_fields(cls._fields)

    @classmethod
    def _generate_operand_properties(cls, operands: list[Any]) -> None:
        cls._generate_accessors(operands, "operands")

    @classmethod
    def _generate_result_properties(cls, results: list[Any]) -> None:
        cls._generate_accessors(results, "results")

    @classmethod
    def _generate_accessors(cls, fields: list[Any], kind: str) -> None:
        for position, field in enumerate(fields):
            if field.variadicity == ext.Variadicity.single:
                getter = property(lambda op, at=position: getattr(op, kind)[at])
            else:
                getter = property(lambda op, at=position: list(getattr(op, kind))[at:])
            if not hasattr(cls, field.name):
                setattr(cls, field.name, getter)

    def check(self) -> None:
        """Raise `Invalid` if a rule that the field declarations cannot state is broken."""

    def verify_invariants(self) -> bool:
        """MLIR calls this before it checks the declared fields."""
        for kind, leading in self._mixed.items():
            if not mixed_types.mark_runs(self, kind, leading):
                return self._reject(f"has {kind} of more than {mixed_types.MAX_TYPE_RUNS} types")
        return True

    def verify_region_invariants(self) -> bool:
        """MLIR calls this once the declared fields, and the ops in any regions, are valid."""
        for kind in self._mixed:
            mixed_types.unmark_runs(self, kind)
        try:
            for value in (*self.operands, *self.results):
                _check_type(value.type)
            self._check_sizes()
            self.check()
        except Invalid as error:
            return self._reject(str(error))
        return True

    def _reject(self, reason: str) -> bool:
        self.location.emit_error(f"'{self.OPERATION_NAME}' op {reason}")
        return False

    def _check_sizes(self) -> None:
        """Only ops that give a tensor or a buffer have sizes."""


class ShapedOp(NpuOp):
    """An op that gives a tensor or a buffer. Its last operands are the result's dynamic sizes."""

    @property
    def sizes(self) -> Sequence[ir.Value]:
        return list(self.operands)[self._first_size :]

    @property
    def inputs(self) -> list[ir.Value]:
        """The operands that come before the sizes."""
        return list(self.operands)[: self._first_size]

    @property
    def _first_size(self) -> int:
        return len(self.operands) - static_shape(self.results[0].type).count(None)

    def input_count(self) -> int | None:
        """How many operands come before the sizes, or None if that is free."""
        return 1

    def _check_sizes(self) -> None:
        dynamic = static_shape(self.results[0].type).count(None)
        count = self.input_count()
        if count is not None:
            expect(
                len(self.operands) == count + dynamic,
                f"needs {count} operands and then {dynamic} dynamic sizes, "
                f"but has {len(self.operands)} operands in all",
            )
        expect(
            self._first_size >= 0 and all(is_index(size) for size in self.sizes),
            f"must end in an index for each of its {dynamic} dynamic sizes",
        )


class UnaryOp(ShapedOp):
    """An op from one tensor to another."""

    source: Tensor
    sizes: Sequence[Index]
    output: TensorResult


def expect_inside(op: ir.OpView, *parents: str) -> None:
    parent = op.operation.parent
    expect(parent is not None and parent.name in parents, f"must be in an {' or '.join(parents)}")


def body_of(op: ir.OpView) -> list[ir.OpView]:
    """The ops in the one block of an op's one region."""
    blocks = op.regions[0].blocks
    expect(len(blocks) == 1, "needs one block")
    return list(blocks[0].operations)


def expect_only(op: ir.OpView, kinds: Any, description: str) -> None:
    expect(all(isinstance(inner, kinds) for inner in body_of(op)), f"holds only {description}")


def is_index(value: ir.Value) -> bool:
    return isinstance(value.type, ir.IndexType)


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _check_type(type_: ir.Type) -> None:
    if not isinstance(type_, BufferType | ir.RankedTensorType):
        return
    try:
        dtype_of(type_)
    except KeyError:
        raise Invalid(f"has the type {type_}, whose elements the language lacks") from None
