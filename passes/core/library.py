"""The tile functions of `dialect.isa` by name: which exist, and how each is generated."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from npuc.dialect.errors import NpuError
from npuc.dialect.formats import FORMATS
from npuc.dialect.isa import (
    COUNTS,
    EXPAND,
    EXPANDED_GEMV,
    MERGED_FAMILIES,
    SHIFT,
    TRANSPOSE,
    WIDE_FAMILIES,
    WIDEST,
    family_of,
    members,
    merged,
    parameters_of,
    plain,
    widened,
)
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import STANDARD
from npuc.dialect.target import Target
from npuc.dialect.vector_unit import PRODUCT_SHAPES
from npuc.passes.core import (
    elementwise,
    expanding,
    indexed,
    mma,
    movement,
    products,
    unpacking,
    windows,
)
from npuc.passes.core.emitter import Code, Library, integer
from npuc.passes.core.memory import Index
from npuc.passes.core.variants import Variants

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
    simple = {name: each for name, each in FORMATS.items() if each.is_simple}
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
        **family("load", movement.load, movement.LOADED),
        **family("store", movement.store, movement.STORAGE),
        **family("move", movement.move, {"1": 1, "2": 2, "4": 4}),
        TRANSPOSE: movement.transpose,
        SHIFT: movement.shift,
        **family("window", windows.window, windows.FOLDS),
        "gather.word": indexed.gather,
        **family("scatter", indexed.scatter, indexed.SCATTERS),
        "select.top": indexed.select,
        **family("panels", products.panels, products.PANEL_PARTS),
        **family("arrange", products.arrange, arrangements),
        **family("mma", mma.mma, types),
        **family("unblock", products.unblock, types),
        **family("unpack", unpacking.unpack, simple),
        **family("decode", unpacking.decode, simple if "bfp16" in types else {}),
        **family("gemv", unpacking.gemv, simple),
        EXPAND: expanding.expand,
        EXPANDED_GEMV: expanding.gemv,
    }


def emit_functions(names: Iterable[str], target: Target, size: int = STANDARD.memory_bytes) -> None:
    """Emit tile functions, and once each whatever they call, at the current insertion point.

    Each takes the core's memory, of `size` bytes, then an `index` for each of its parameters.
    """
    library, generators = Library(target, ir.InsertionPoint.current), tile_functions(target)
    memory = ir.MemRefType.get([size], integer(8))
    for name in names:
        width, family = plain(name)[1], name.partition(".")[0]
        if (
            not generators.keys() >= set(members(name))
            or (width > 1 and ("+" in name or family not in WIDE_FAMILIES))
            or ("+" in name and family not in MERGED_FAMILIES)
        ):
            raise NpuError(f"{target.name} has no tile function {name!r}")
        parameters = parameters_of(name)
        inputs = [memory, *(ir.IndexType.get() for _ in parameters)]
        variants = [generators[member] for member in members(name)]
        library.define(name, inputs, [], partial(_body, variants, parameters, width))


def _body(
    variants: list[Generator], parameters: tuple[str, ...], width: int, code: Code
) -> list[ir.Value]:
    pairs = zip(parameters, code.arguments[1:], strict=True)
    values = {name: Index(code, argument, name in COUNTS) for name, argument in pairs}
    generator = variants[0]
    if isinstance(generator, partial) and (which := values.pop("variant", None)):
        choices = [each.args[0] for each in variants if isinstance(each, partial)]
        generator = partial(generator.func, Variants(choices, which))
    if width > 1:
        generator, code.inlines = partial(generator, width=width), True
    generator(**values)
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


def every_version(target: Target) -> list[str]:
    """Each tile function at each width, and merged with its neighbours where they can be."""
    names = list(tile_functions(target))
    wide = [name for name in names if family_of(name).name in WIDE_FAMILIES]
    families = ([n for n in names if family_of(n).name == family] for family in MERGED_FAMILIES)
    together = [group[n : n + 4] for group in families for n in range(0, len(group), 4)]
    return [
        *names,
        *(widened(name, width) for width in (2, WIDEST) for name in wide),
        *(merged(group) for group in together if len(group) > 1),
    ]
