"""The tile functions of `dialect.isa` by name: which exist, and how each is generated."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from npuc.dialect.errors import NpuError
from npuc.dialect.formats import FORMATS
from npuc.dialect.isa import WIDE_FAMILIES, family_of, plain
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import MEMORY_BYTES
from npuc.dialect.target import Target
from npuc.dialect.vector_unit import PRODUCT_SHAPES
from npuc.passes.core import elementwise, mma, movement, products, unpacking
from npuc.passes.core.emitter import Code, Library, integer
from npuc.passes.core.memory import Index

Generator = Callable[..., None]  # It takes the family's parameters by name, each an `Index`.

_Variant = TypeVar("_Variant")
_ELEMENTWISE = {
    "unary": elementwise.UNARY,
    "binary": elementwise.BINARY,
    "ternary": elementwise.TERNARY,
}


def tile_functions(target: Target) -> dict[str, Generator]:
    """Every tile function that the target has."""

    def family(
        name: str, generator: Generator, variants: Mapping[str, _Variant]
    ) -> dict[str, Generator]:
        return {f"{name}.{key}": partial(generator, value) for key, value in variants.items()}

    types = {name: name for name in PRODUCT_SHAPES[target.name]}
    arrangements = {name: name for name in products.ARRANGEMENTS if name.split("_")[1] in types}
    return {
        **family("unary", elementwise.map_tile, elementwise.UNARY),
        **family("binary", elementwise.map_tile, elementwise.BINARY),
        **family("ternary", elementwise.map_tile, elementwise.TERNARY),
        **family("across", elementwise.across, elementwise.ACROSS),
        "fill.word": movement.fill,
        "iota.lanes": movement.iota_lanes,
        "iota.rows": movement.iota_rows,
        "splat.word": movement.splat,
        **family("load", movement.load, movement.STORAGE),
        **family("store", movement.store, movement.STORAGE),
        **family("move", movement.move, {"1": 1, "2": 2, "4": 4}),
        **family("panels", products.panels, products.PANEL_PARTS),
        **family("arrange", products.arrange, arrangements),
        **family("mma", mma.mma, types),
        **family("unblock", products.unblock, types),
        **family("unpack", unpacking.unpack, FORMATS),
        **family("gemv", unpacking.gemv, FORMATS),
    }


def emit_functions(names: Iterable[str], target: Target) -> None:
    """Emit tile functions, and once each whatever they call, at the current insertion point.

    A tile function takes the core's memory, then an `index` for each parameter of its family.
    """
    library, generators = Library(target, ir.InsertionPoint.current), tile_functions(target)
    memory = ir.MemRefType.get([MEMORY_BYTES], integer(8))
    for name in names:
        base, width = plain(name)
        if base not in generators or (width > 1 and family_of(name).name not in WIDE_FAMILIES):
            raise NpuError(f"{target.name} has no tile function {name!r}")
        parameters = family_of(name).parameters
        inputs = [memory, *(ir.IndexType.get() for _ in parameters)]
        library.define(name, inputs, [], partial(_body, generators[base], parameters, width))


def _body(
    generator: Generator, parameters: tuple[str, ...], width: int, code: Code
) -> list[ir.Value]:
    if width > 1:
        generator, code.inlines = partial(generator, width=width), True
    values = (Index(code, argument) for argument in code.arguments[1:])
    generator(**dict(zip(parameters, values, strict=True)))
    return []


def elementwise_function(fn: str, kind: str, rough: bool = False) -> str:
    """The tile function for `fn` on operands of `kind`, "f32" or "i32".

    `fn` may also be a variant that needs no kind, such as `copy`, `round_bf16` or `mul_bf16`. `not`
    is for booleans, and `invert` for the bits of integers. `rough` allows a cheaper variant.
    """
    variants = [f"{fn}_rough"] if rough and kind == "f32" else []
    for variant in (*variants, f"{fn}_{kind}", fn):
        for family, functions in _ELEMENTWISE.items():
            if variant in functions:
                return f"{family}.{variant}"
    raise NpuError(f"the cores have no function {fn!r} on {kind}")


def arrange_function(operand: str, type_: str, target: Target) -> str | None:
    """What reorders an operand ("a", "at", "b" or "bt") for `mma.<type_>`, if anything must."""
    if type_ not in PRODUCT_SHAPES[target.name]:
        raise NpuError(f"{target.name} has no {type_} product")
    variant = f"{operand}_{type_}"
    return f"arrange.{variant}" if variant in products.ARRANGEMENTS else None
