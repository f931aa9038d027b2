"""The instructions that use the adder, as functions that are compiled once and called by all code.

Spelt out at each use, the adder would make the cores' code ten times as slow to compile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from npuc.dialect.target import AIE2
from npuc.simulator.cores import adder
from npuc.simulator.cores.adder import Factor
from npuc.simulator.cores.lanes import F32, I16, broadcast, join, pick, widen
from npuc.simulator.native.jit import CodeCache, link
from npuc.simulator.native.primitives import I32, POINTER, VOID, call_named

LANES = 16
SIDE, DEPTH = 4, 8  # Of the matrix product that all exact ones are made of.
_TOGETHER = 4  # Products in one call. Each is a long chain, so they run side by side.
_TOTAL, _FACTORS = ir.VectorType(F32, LANES), ir.VectorType(I16, 2 * LANES)


class Product(NamedTuple):
    """Pointers for total += left @ right: 4 by 4 in f32, and 4 by 8 and 8 by 4 in bf16."""

    total: Any
    left: Any
    right: Any


def add(builder: Any, x: Any, y: Any) -> Any:
    """For scalars, and for vectors of any length."""
    if not isinstance(x.type, ir.VectorType):
        lanes = (broadcast(builder, operand, LANES) for operand in (x, y))
        return builder.extract_element(add(builder, *lanes), I32(0))
    return _in_pieces(builder, "adder.add", x, [y])


def multiply_add(builder: Any, total: Any, *factors: Any) -> Any:
    """The total plus the products of pairs of bf16 vectors: one on npu2, and two on npu1."""
    return _in_pieces(builder, "adder.multiply_add", total, [widen(builder, x) for x in factors])


def add_products(builder: Any, products: Sequence[Product]) -> None:
    """No two of them have the same total."""
    while products:
        count = _TOGETHER if len(products) >= _TOGETHER else 1
        pointers = [pointer for product in products[:count] for pointer in product]
        call_named(builder, f"adder.products{count}", VOID, pointers)
        products = products[count:]


def _in_pieces(builder: Any, name: str, total: Any, others: Sequence[Any]) -> Any:
    count, pieces = total.type.count, []
    for start in range(0, count, LANES):
        lanes = [min(start + lane, count - 1) for lane in range(LANES)]
        operands = [pick(builder, operand, lanes) for operand in (total, *others)]
        pieces.append(call_named(builder, name, _TOTAL, operands))
    return pick(builder, join(builder, pieces), range(count))


def link_sums(architecture: str, cache: CodeCache | None) -> dict[str, int]:
    """The addresses of the functions that the above call."""
    functions = _functions(architecture == AIE2)

    def build() -> Any:
        module = ir.Module()
        for name, (signature, body) in functions.items():
            function = ir.Function(module, signature, name)
            function.attributes.add("nounwind")
            body(ir.IRBuilder(function.append_basic_block()), *function.args)
        return module

    return link(f"sums {architecture}", build, list(functions), {}, cache)


def _functions(at_once: bool) -> dict[str, tuple[Any, Callable[..., None]]]:
    def on_lanes(operands: int) -> Any:
        return ir.FunctionType(_TOTAL, [_TOTAL] * operands)

    return {
        "adder.add": (on_lanes(2), partial(_add, at_once)),
        "adder.multiply_add": (on_lanes(5 if at_once else 3), partial(_multiply_add, at_once)),
        **{
            f"adder.products{count}": (
                ir.FunctionType(VOID, [POINTER] * len(Product._fields) * count),
                _products_at_once if at_once else _products_in_turn,
            )
            for count in (1, _TOGETHER)
        },
    }


def _add(at_once: bool, b: Any, x: Any, y: Any) -> None:
    b.ret(adder.sum_at_once(b, [x, y]) if at_once else adder.settled(b, adder.sum_of_two(b, x, y)))


def _multiply_add(at_once: bool, b: Any, total: Any, *vectors: Any) -> None:
    if at_once:
        factors = [Factor(vector, range(LANES)) for vector in vectors]
        b.ret(adder.sum_at_once(b, [total], list(zip(factors[::2], factors[1::2], strict=True))))
    else:
        b.ret(adder.settled(b, adder.sum_of_two(b, total, b.fmul(*vectors))))


def _operands(b: Any, total: Any, left: Any, right: Any) -> tuple[Any, adder.Pairs]:
    """A product's total, and for each k the two factors of each of its elements."""
    x, y = (widen(b, b.load(at, typ=_FACTORS, align=1)) for at in (left, right))
    pairs = [
        (
            Factor(x, [lane // SIDE * DEPTH + k for lane in range(LANES)]),
            Factor(y, [k * SIDE + lane % SIDE for lane in range(LANES)]),
        )
        for k in range(DEPTH)
    ]
    return b.load(total, typ=_TOTAL, align=1), pairs


def _products_at_once(b: Any, *pointers: Any) -> None:
    if len(pointers) > len(Product._fields):
        for start in range(0, len(pointers), len(Product._fields)):
            add_products(b, [Product(*pointers[start:][: len(Product._fields)])])
    else:
        total, pairs = _operands(b, *pointers)
        b.store(adder.sum_at_once(b, [total], pairs), pointers[0], align=1)
    b.ret_void()


def _products_in_turn(b: Any, *pointers: Any) -> None:
    """mlir-aie makes each of eight MACs, in the order of k."""
    places = pointers[:: len(Product._fields)]
    loaded = [_operands(b, *product) for product in zip(*[iter(pointers)] * 3, strict=True)]
    totals = [total for total, _ in loaded]
    for k in range(DEPTH):
        products = [b.fmul(*(pick(b, *factor) for factor in pairs[k])) for _, pairs in loaded]
        totals = [adder.sum_of_two(b, *terms) for terms in zip(totals, products, strict=True)]
    for total, place in zip(totals, places, strict=True):
        b.store(adder.settled(b, total), place, align=1)
    b.ret_void()
