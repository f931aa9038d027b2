"""The choice that a merged tile function makes in each turn of its innermost loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from npuc.dialect.mlir import ir, scf
from npuc.passes.core.lanes import Ints, Lanes
from npuc.passes.core.memory import Index

_Variant = TypeVar("_Variant")
LaneFunction = Callable[..., Lanes]  # Its operands are `Ints`: the bits as they were loaded.


@dataclass(frozen=True)
class Variants(Generic[_Variant]):
    choices: Sequence[_Variant]
    which: Index

    def switch(self, results: list[ir.Type]) -> ir.Operation:
        """It has a region for each choice, in their order: the default is the first."""
        cases = {"cases": ir.DenseI64ArrayAttr.get(list(range(1, len(self.choices))))}
        return ir.Operation.create(
            "scf.index_switch", results, [self.which.value], cases, regions=len(self.choices)
        )


def each_of(variant: _Variant | Variants[_Variant]) -> Iterator[_Variant]:
    """The body of the Python `for` runs once for each choice, and emits its case."""
    if not isinstance(variant, Variants):
        yield variant
        return
    for region, choice in zip(variant.switch([]).regions, variant.choices, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            yield choice
            scf.yield_([])


def one_function(variant: LaneFunction | Variants[LaneFunction]) -> LaneFunction:
    if not isinstance(variant, Variants):
        return variant

    def chosen(*operands: Ints) -> Lanes:
        switch = variant.switch([operands[0].words.type])
        for region, function in zip(switch.regions, variant.choices, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                scf.yield_([function(*operands).words])
        return Ints(operands[0].code, switch.result)

    return chosen
