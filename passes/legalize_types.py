"""Writes each tile operation as calls of functions that the cores have.

In a core every value is f32 or i32. A narrower type is a promise about the value, kept by rounding
only where a cast or a store demands it. The array multiplies only bf16 and i8 matrices, so a wider
operand is cut into bf16 parts whose products are summed.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import DType, bf16, bool_, f16, f32, i8, i32, u8
from npuc.dialect.isa import BLOCK, COPY, EXPAND, EXPANDED_GEMV, TRANSPOSE, WIDEST
from npuc.dialect.mlir import ir
from npuc.dialect.routine import NO_LOOP, Node, Routine, through_casts
from npuc.dialect.routine_ir import read_routine, rewrite_routines, routine_ops
from npuc.dialect.target import Target
from npuc.passes.base import Pass, is_fast, target_of
from npuc.passes.core.library import arrange_function, elementwise_function
from npuc.passes.roughness import ends_narrow, is_generated, rough_nodes, sums_roughly

PARTS = ("high", "middle", "low")
MIRRORED = {"gt": "lt", "ge": "le"}
MASKS = {"binary.le_i32": "mask_le", "binary.lt_i32": "mask_lt"}
SELECTIONS = ("neg", "abs", "maximum", "minimum", "where")  # They give an operand's magnitude.
OVERFLOWING = ("add", "sub", "mul", "neg", "abs", "floordiv", "shift_left")


class LegalizeTypes(Pass):
    """Build f16, f32 products, casts and functions from what the target's vector unit has."""

    name = "npu-legalize-types"

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        routines = [read_routine(op) for op in routine_ops(module)]
        fast = is_fast(module)
        narrow = {name for r in routines if ends_narrow(r) for name in (r.name, *r.split)}
        rough_sums = {name for r in routines if sums_roughly(r, fast) for name in r.split}
        shared = _Formats.of(routines)

        def legal(routine: Routine) -> list[Routine]:
            rough = rough_nodes(routine, fast, routine.name in rough_sums)
            return [
                _Legalizer(
                    routine, target, fast, rough if routine.name in narrow else None, shared
                ).run()
            ]

        rewrite_routines(module, legal)


class _Formats(NamedTuple):
    """Where one format needs `expand`, all that can use it do, since that takes the least room.

    The one that most products read may keep its own `gemv`.
    """

    expanded: set[DType]
    commonest: DType | None

    @staticmethod
    def of(routines: Sequence[Routine]) -> "_Formats":
        types = Counter(node.dtype for routine in routines for node in routine.of_kind("load"))
        formats = [
            t for t, _ in types.most_common() if isinstance(t, BlockFormat) and t.scale == "f16"
        ]
        if all(each.is_simple for each in formats):
            return _Formats(set(), None)
        return _Formats(set(formats), formats[0] if formats[0].is_simple else None)


def _kind(dtype: DType) -> str:
    return "f32" if dtype.kind == "float" else "i32"


def _storage(dtype: DType, family: str) -> str:
    as_bytes = dtype == bool_ or (dtype == u8 and family == "store")
    return COPY if dtype.size == 4 else f"{family}.{'i8' if as_bytes else dtype.name}"


class _Legalizer:
    def __init__(
        self,
        routine: Routine,
        target: Target,
        fast: bool,
        rough: set[Node] | None,
        formats: _Formats,
    ) -> None:
        """Only a routine that ends in bf16 has `rough` nodes."""
        self._routine, self._target, self._fast = routine, target, fast
        self._expanded, self._commonest = formats
        self._exact: dict[Node, frozenset[DType]] = {}  # The narrow types that hold a value.
        self._inexact: set[Node] = set()  # Values that a rough function had a part in.
        self._panels: dict[tuple[Node, str], Node] = {}
        self._ends_narrow, self._rough = rough is not None, rough or set()

    def run(self) -> Routine:
        if any(node.functions for node in self._routine.nodes):
            return self._routine
        return self._routine.rewritten(
            lambda old, node: getattr(self, f"_{node.op}", _same)(old, node)
        )

    def _holds(self, node: Node, dtype: DType) -> bool:
        return dtype == f32 or dtype in self._exact.get(node, ())

    def _call(self, fn: str, kind: str, dtype: DType, *operands: Node, rough: bool = False) -> Node:
        function = elementwise_function(fn, kind, rough)
        return Node("map", dtype, operands[0].frame, operands, functions=(function,))

    def _load(self, old: Node, node: Node) -> Node:
        if isinstance(node.dtype, BlockFormat):
            exact = [bf16] if node.dtype.scale == "exponent" else []
            function = EXPAND if node.dtype in self._expanded else f"unpack.{node.dtype.name}"
            node = replace(node, functions=(function,))
            self._exact[node] = frozenset(exact)
            return node
        node = replace(
            node, functions=(_storage(node.dtype, "load"), "splat.word", *self._turn(old))
        )
        self._exact[node] = frozenset([node.dtype])
        return node

    def _turn(self, transfer: Node) -> tuple[str, ...]:
        """What transposes a tile, if the lanes may follow another axis than its memory does."""
        loops = self._routine.loops

        def last(node: Node) -> int:
            long = (
                n
                for n in node.axes[::-1]
                if n != NO_LOOP and (loops[n].size, loops[n].argument) != (1, None)
            )
            return next(long, NO_LOOP)

        own, rows, role = last(transfer), transfer.frame[0], transfer.frame[1]
        lanes = [
            n for n in self._routine.stores[-1].axes if n != NO_LOOP and role in loops[n].roles
        ]
        lanes = lanes or [n for n, loop in enumerate(loops) if role in loop.roles]
        lanes = [n for n in lanes if loops[n].size > 1 or loops[n].argument is not None][-1:]
        turned = own != NO_LOOP and rows in loops[own].roles and transfer.loops & set(lanes) - {own}
        return (TRANSPOSE,) if turned else ()

    def _constant(self, old: Node, node: Node) -> Node:
        with np.errstate(over="ignore"):
            value = np.float32(node.value)
            self._exact[node] = frozenset(t for t in (bf16, f16) if value.astype(t.numpy) == value)
        return node

    def _iota(self, old: Node, node: Node) -> Node:
        return replace(node, functions=("iota.lanes", "iota.rows"))

    def _map(self, old: Node, node: Node) -> Node:
        fn, operands = node.fn, node.operands
        kind, rough = _kind(old.operands[-1].dtype), old in self._rough
        if fn == "rank":
            result = self._call(fn, "f32", node.dtype, *operands)
            self._exact[result] = frozenset([node.dtype])
            return result
        if fn in MIRRORED:
            fn, operands = MIRRORED[fn], operands[::-1]
        elif fn == "not" and old.dtype != bool_:
            fn = "invert"
        elif fn == "mul" and rough and _is_sigmoid_of(*operands[::-1]):
            fn, operands = "silu", operands[:1]  # It can work in place, with no second tile.
        elif fn == "rescale":
            rough = operands[1] in self._inexact
            fn = "short_mul" if rough and self._fast else "mul"
        elif (
            fn == "mul"
            and kind == "f32"
            and self._fast
            and self._ends_narrow
            and not is_generated(old)
        ):
            fn, rough = "short_mul", True
        elif fn == "mul" and kind == "f32" and (cheaper := self._times_bf16(old, node)):
            return cheaper
        elif fn == "mul":  # A lone product of bf16 type rounds as the interpreter's does.
            rough = rough and (node.dtype != bf16 or not self._inexact.isdisjoint(operands))
        elif fn == "exp" and rough and self._only_from(old, node) == "binary.sub_f32":
            fn, operands = "weight" if self._weighs(old) else "exp_sub", operands[0].operands
        elif fn == "where" and self._only_from(old, node) in MASKS and _is_masked(operands[2]):
            fn, operands = MASKS[operands[0].functions[0]], (*operands[0].operands, operands[1])
        result = replace(self._call(fn, kind, node.dtype, *operands, rough=rough), frame=node.frame)
        if result.functions[0].endswith("rough") or not self._inexact.isdisjoint(operands):
            self._inexact.add(result)
        if node.fn in SELECTIONS:
            values = node.operands[node.fn == "where" :]
            self._exact[result] = frozenset(
                t for t in (bf16, f16) if all(self._holds(v, t) for v in values)
            )
        if node.dtype in (i8, u8):
            wider = any(_exceeds(operand, node.dtype) for operand in old.operands)
            if fn in OVERFLOWING or wider or (fn, node.dtype) == ("invert", u8):
                return self._call(f"wrap_{node.dtype.name}", "i32", node.dtype, result)
        return result

    def _weighs(self, exp: Node) -> bool:
        """Whether it gives an online softmax's weights. At fast precision, any softmax's `exp`
        does.

        That includes the decays, whose errors add up over a row.
        """
        is_factor = any(user.op == "contract" for user in self._routine.users(exp))
        return through_casts(exp.operands[0]).operands[1].fn == "peak" and (is_factor or self._fast)

    def _times_bf16(self, old: Node, node: Node) -> Node | None:
        """A factor that bf16 holds has no bits for the cheaper products to lose.

        The rough one may still round twice, but not by a power of two.
        """
        a, b = sorted(node.operands, key=lambda operand: self._holds(operand, bf16))
        scales = b.op == "constant" and abs(math.frexp(b.value)[0]) == 0.5
        harmless = scales or (self._ends_narrow and not is_generated(old))
        if not self._holds(b, bf16) or not (harmless or self._holds(a, bf16)):
            return None
        fn = "mul_bf16" if self._holds(a, bf16) else "mul_rough"
        result = replace(self._call(fn, "f32", node.dtype, a, b), frame=node.frame)
        if not self._inexact.isdisjoint(node.operands):
            self._inexact.add(result)
        return result

    def _only_from(self, old: Node, node: Node) -> str | None:
        """The function that gives a node's first operand, if nothing else needs that."""
        alone = self._routine.users(old.operands[0]) == (old,) and node.operands[0].op == "map"
        return node.operands[0].functions[0] if alone else None

    def _cast(self, old: Node, node: Node) -> Node:
        (value,), source, to = node.operands, old.operands[0].dtype, node.dtype
        source = f32 if source.kind == "block" else source
        if source.kind == "float":
            value = self._rounded(value, source)
        if to == bool_ and source != bool_:
            return self._call("ne", _kind(source), to, value, Node("constant", source, node.frame))
        if to.kind == "float":
            return self._rounded(self._as_float(value, source), to)
        if source.kind != "float":
            wraps = to.size == 1 and source not in (to, bool_)
            return self._call(f"wrap_{to.name}", "i32", to, value) if wraps else value
        value = self._call("f32_to_i32", "f32", to, value)
        limits = np.iinfo(to.numpy)
        for fn, limit in (("maximum", limits.min), ("minimum", limits.max)) if to != i32 else ():
            bound = Node("constant", i32, node.frame, value=float(limit))
            value = self._call(fn, "i32", to, value, bound)
        return value

    def _as_float(self, value: Node, source: DType) -> Node:
        if source.kind in ("float", "block"):
            return value
        result = self._call("byte_to_f32" if source.size == 1 else "i32_to_f32", "i32", f32, value)
        self._exact[result] = frozenset((bf16, f16) if source.size == 1 else ())
        return result

    def _rounded(self, value: Node, dtype: DType) -> Node:
        if self._holds(value, dtype):
            return value
        result = self._call(f"round_{dtype.name}", "f32", dtype, value)
        self._exact[result] = frozenset([dtype])
        return result

    def _reduce(self, old: Node, node: Node) -> Node:
        variant = f"{node.fn}_{_kind(node.dtype)}"
        across = (f"across.{variant}",) if node.summed == 1 else ()
        result = replace(node, functions=(f"binary.{variant}", *across))
        if node.fn in SELECTIONS:
            self._exact[result] = self._exact.get(node.operands[0], frozenset())
        return result

    def _cumulate(self, old: Node, node: Node) -> Node:
        return replace(node, functions=(elementwise_function(node.fn, _kind(node.dtype)),))

    def _window(self, old: Node, node: Node) -> Node:
        variant = f"{node.fn}_{_kind(node.dtype)}"
        if node.operands[1:]:
            exact = all(operand.dtype == bf16 for operand in node.operands)
            spread = "lanes" if node.operands[1].frame == "dn" else "scalar"
            variant = f"{spread}_{'bf16' if exact else 'f32'}"
        result = replace(node, functions=(f"window.{variant}",))
        if node.fn in SELECTIONS:
            self._exact[result] = self._exact.get(node.operands[0], frozenset())
        return result

    def _gather(self, old: Node, node: Node) -> Node:
        return replace(node, functions=("gather.word",))

    def _scatter(self, old: Node, node: Node) -> Node:
        return replace(node, functions=(f"scatter.{node.fn}_{_kind(node.dtype)}",))

    def _select(self, old: Node, node: Node) -> Node:
        return replace(node, functions=("select.top", "iota.lanes"))

    def _store(self, old: Node, node: Node) -> Node:
        value, turn = _unrounded(node.operands[0], node.dtype), self._turn(old)
        if value.op == "load" and value.dtype == node.dtype and self._routine.sequential == NO_LOOP:
            if TRANSPOSE not in value.functions:  # A copy, bit for bit.
                return replace(node, operands=(replace(value, functions=()),))
            if node.dtype.size == 2:  # So is this.
                value = replace(value, functions=("load.half", *value.functions[1:]))
                return replace(node, operands=(value,), functions=("store.half",))
        return replace(node, operands=(value,), functions=(_storage(node.dtype, "store"), *turn))

    def _contract(self, old: Node, node: Node) -> Node:
        types = [operand.dtype for operand in old.operands]
        operands = list(node.operands)
        gemv = self._gemv(old)
        # With few rows in every call, the functions for many are left out of the program.
        few = all(loop.argument is None for loop in self._routine.loops_with(node.frame[0]))
        only_gemv = bool(gemv) and few
        if self._fast and any(
            loop.size > WIDEST for loop in self._routine.loops_with(node.frame[0])
        ):
            only_gemv = False  # The fast multiplier takes eight rows for the price of one.
        if only_gemv and types[1] == self._commonest:
            gemv = (f"gemv.{types[1]}",)
        if all(dtype.kind in ("int", "bool") for dtype in types):
            kind, counts = "i8", [1, 1]
        else:
            operands = [self._as_float(v, t) for v, t in zip(operands, types, strict=True)]
            counts = [self._part_count(v, t, node) for v, t in zip(operands, types, strict=True)]
            counts[1] = 1 if only_gemv else counts[1]
            kind = "bfp16" if self._fast and counts == [1, 1] and not only_gemv else "bf16"
        decodes = kind == "bfp16" and self._takes_packed(old) and types[1] not in self._expanded
        if decodes:
            gemv, only_gemv = (f"decode.{types[1].name}",), False
        terms = terms_of(counts, [dtype.kind == "block" for dtype in types])
        functions = [*gemv] if only_gemv else [f"mma.{kind}", f"unblock.{kind}", *gemv]
        for position, operand in enumerate(operands):
            side, parts = node.side_of(position), dict.fromkeys(term[position] for term in terms)
            arrange = tuple(filter(None, [arrange_function(side, kind, self._target)]))
            rounded = list(parts) == ["round"]
            if (only_gemv or decodes) and position == 1:
                operands[position] = replace(operand, functions=())
            elif rounded and self._arrives_in_panels(operand, kind, old.operands[position]):
                direct = replace(operand, side=side, functions=arrange)
                operands[position] = self._panels.setdefault((operand, kind), direct)
            else:
                if rounded:
                    operands[position] = _unrounded(operand, bf16)
                elif counts[position] == 1:  # Parts are cut, so this one must be all there is.
                    operands[position] = self._rounded(operand, bf16)
                functions += [*arrange, *(f"panels.{part}" for part in parts)]
        return replace(
            node, operands=tuple(operands), terms=terms, functions=tuple(dict.fromkeys(functions))
        )

    def _takes_packed(self, node: Node) -> bool:
        """Whether a product sums along the blocks of a right operand that only it needs."""
        left, right = node.operands
        if not right.tiled_loops or right.frame[0] != "k":
            return False
        summed = right.tiled_loops[1] == self._routine.sequential
        return summed and len(self._routine.users(right)) == 1 and left is not right

    def _gemv(self, node: Node) -> tuple[str, ...]:
        """The function that takes the right operand packed, if the call may have few rows."""
        rows = self._routine.loops_with(node.frame[0])
        many = any(loop.argument is None and loop.size > BLOCK for loop in rows)
        dtype = node.operands[1].dtype
        if many or not self._takes_packed(node):
            return ()
        return (EXPANDED_GEMV, EXPAND) if dtype in self._expanded else (f"gemv.{dtype}",)

    def _part_count(self, value: Node, dtype: DType, product: Node) -> int:
        if dtype == bf16 or self._holds(value, bf16):
            return 1
        if dtype.kind == "block":  # Rounding a weight is no worse than rounding the result.
            return 1 if product.dtype == bf16 or self._fast else 2
        return 2 if dtype == f16 or self._holds(value, f16) else len(PARTS)

    def _arrives_in_panels(self, operand: Node, kind: str, original: Node) -> bool:
        """The memtile can lay out an operand that goes straight from its slot into products."""
        routine = self._routine
        if operand.op != "load" or operand.dtype != (i8 if kind == "i8" else bf16):
            return False
        needed = {
            number
            for number, loop in enumerate(routine.loops)
            if set(loop.roles) & set(operand.frame)
            and (loop.argument is not None or loop.size != 1)
        }
        return kind == "i8" or (original in routine.varying and needed <= operand.loops)


def _same(old: Node, node: Node) -> Node:
    return node


def _exceeds(value: Node, dtype: DType) -> bool:
    limits = np.iinfo(dtype.numpy)
    fits = value.op == "constant" and limits.min <= value.value <= limits.max
    return value.dtype not in (dtype, bool_) and not fits


def _is_masked(value: Node) -> bool:
    return value.op == "constant" and value.value == -np.inf


def _is_sigmoid_of(sigmoid: Node, value: Node) -> bool:
    return sigmoid.functions == ("unary.sigmoid_rough",) and sigmoid.operands == (value,)


def _unrounded(value: Node, dtype: DType) -> Node:
    """Skips a narrowing that the user of the value is about to do itself."""
    narrowing = f"unary.{'wrap' if dtype.kind == 'int' else 'round'}_{dtype.name}"
    return value.operands[0] if dtype != f32 and value.functions == (narrowing,) else value


def terms_of(counts: Sequence[int], packed: Sequence[bool]) -> tuple[tuple[str, str], ...]:
    """The pairs of parts whose products matter in f32, the smallest first.

    Only the two high parts may meet as they are: an infinity times a part that is 0 would be NaN.
    Block formats, which hold no infinity, give that up for cheaper parts.
    """
    pairs = [(i, j) for i, j in product(*map(range, counts)) if 0 < i + j < len(PARTS)]
    pairs.sort(reverse=True)
    if any(packed) or not pairs:
        left, right = (
            ("round",) if count == 1 else ("head", "tail") if is_packed else PARTS
            for count, is_packed in zip(counts, packed, strict=True)
        )
        return tuple((left[i], right[j]) for i, j in [*pairs, (0, 0)])
    names = ("finite", *PARTS[1:])
    return (*((names[i], names[j]) for i, j in pairs), ("high", "high"))
