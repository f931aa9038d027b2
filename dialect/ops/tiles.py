# mypy: disable-error-code="assignment, call-arg, misc, name-defined"
"""The tile level: routines of operations on two-dimensional tiles. See `routine`."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect import records
from npuc.dialect.dtypes import DType
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.formats import ELEMENT_TYPES
from npuc.dialect.isa import FAMILIES
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import NpuOp, body_of, expect_inside, expect_only
from npuc.dialect.records import Invalid, expect
from npuc.dialect.routine import NO_LOOP, Indexing, Node, Routine, Term
from npuc.dialect.types import Npu

FRAMES = ("mn", "mk", "km", "kn", "nk", "md", "dm", "dn", "kd", "dk")
FOLDS = ("add", "maximum", "minimum", "peak")
SIDES = ("", "a", "at", "b", "bt")
INDEXING = "indexing"
NODE_STRUCTURE = ("op", "dtype", "frame", "operands", INDEXING, "location")
_ARITIES = {name: function.arity for name, function in FUNCTIONS.items()}
_ARITIES |= {"peak": 2, "rescale": 2, "reciprocal": 1}  # Those of `npu-expand-softmax`.
_ARITIES |= {"copy": 1, "rank": 1}  # A rank is an integer in the order of the floats, and back.
_BY_MLIR_NAME = {dtype.mlir: dtype for dtype in ELEMENT_TYPES.values()}


class TileType(Npu.Type, name="tile"):
    """`!npu.tile<bf16, "mk">`: a tile's type in the program, and the roles of its two axes."""

    element: Any
    frame: ir.StringAttr


def indexing_attribute(indexing: Indexing, loops: int) -> ir.AffineMapAttr:
    sums = [
        sum((ir.AffineDimExpr.get(loop) * factor for loop, factor in terms), _zero())
        for terms in indexing
    ]
    return ir.AffineMapAttr.get(ir.AffineMap.get(loops, 0, sums))


def _zero() -> ir.AffineExpr:
    return ir.AffineConstantExpr.get(0)


def _terms(expression: ir.AffineExpr) -> tuple[Term, ...]:
    if isinstance(expression, ir.AffineDimExpr):
        return (Term(expression.position, 1),)
    if isinstance(expression, ir.AffineAddExpr):
        return _terms(expression.lhs) + _terms(expression.rhs)
    if isinstance(expression, ir.AffineMulExpr):
        factor = expression.rhs
        if isinstance(factor, ir.AffineConstantExpr) and factor.value > 0:
            return tuple(Term(loop, n * factor.value) for loop, n in _terms(expression.lhs))
    expect(expression == _zero(), "needs an indexing map of sums of loops, with positive factors")
    return ()


class TileOp(NpuOp):
    """`takes` names the fields of `Node` that it may have, and `needs` those that it must."""

    tiles: Sequence[ext.Operand[Any]]
    tile: ext.Result[TileType]

    arity = range(1)
    takes = ()
    needs = ()

    @property
    def dtype(self) -> DType:
        name = str(self.tile.type.element)
        expect(name in _BY_MLIR_NAME, f"has elements of type {name}, which the language lacks")
        return _BY_MLIR_NAME[name]

    def node(self, operands: tuple[Node, ...] = ()) -> Node:
        attributes = records.named(self)
        indexing = attributes.pop(INDEXING).value.results if INDEXING in attributes else ()
        return Node(
            self.OPERATION_NAME.removeprefix("npu.tile_"),
            self.dtype,
            ir.StringAttr(self.tile.type.frame).value,
            operands,
            indexing=tuple(map(_terms, indexing)),
            **records.read_fields(Node, attributes, NODE_STRUCTURE),
        )

    def check(self) -> None:
        expect_inside(self, "npu.routine")
        expect(all(isinstance(value.type, TileType) for value in self.tiles), "takes only tiles")
        counts = " or ".join(map(str, self.arity[:3]))
        expect(len(self.tiles) in self.arity, f"needs {counts} operands")
        given, known = records.named(self), (*self.needs, *self.takes)
        for name in given.keys() - known:
            raise Invalid(
                f"has the unknown attribute {name}; it takes {', '.join(known) or 'none'}"
            )
        for name in set(self.needs) - given.keys():
            raise Invalid(f"needs the attribute {name}")
        is_map = INDEXING not in given or isinstance(given[INDEXING], ir.AffineMapAttr)
        expect(is_map, "needs an affine map as its indexing")
        with self.context:
            node = self.node()
        expect(node.frame in FRAMES, f"has the unknown frame {node.frame!r}")
        expect(node.argument >= 0, "has a negative argument")
        for function in node.functions:
            expect(function.partition(".")[0] in FAMILIES, f"calls the unknown function {function}")
        self.check_node(node)

    def check_node(self, node: Node) -> None:
        """The rules of one kind of op."""


class TileLoadOp(TileOp, name="tile_load"):
    """A tile of an argument."""

    needs = (INDEXING,)
    takes = ("argument", "functions", "side")

    def check_node(self, node: Node) -> None:
        expect(node.side in SIDES, f"has the unknown side {node.side!r}")


class TileStoreOp(TileOp, name="tile_store"):
    """Writes a tile of a result."""

    arity = range(1, 2)
    needs = (INDEXING,)
    takes = ("argument", "functions")

    def check_node(self, node: Node) -> None:
        terms = [term for terms in node.indexing for term in terms]
        once = all(len(terms) < 2 for terms in node.indexing) and len(terms) == len(node.loops)
        expect(once and all(t.factor == 1 for t in terms), "must give each axis a loop of its own")


class TileConstantOp(TileOp, name="tile_constant"):
    """A constant."""

    takes = ("value",)


class TileScalarOp(TileOp, name="tile_scalar"):
    """An integer argument."""

    takes = ("argument",)


class TileIotaOp(TileOp, name="tile_iota"):
    """The indices of a loop."""

    needs = ("loop",)
    takes = ("functions",)


class TileCarryOp(TileOp, name="tile_carry"):
    """State at the start of an iteration."""

    arity = range(2)
    takes = ("value",)


class TileCastOp(TileOp, name="tile_cast"):
    """A conversion."""

    arity = range(1, 2)


class TileReduceOp(TileOp, name="tile_reduce"):
    """A reduction over the sequential loop."""

    arity = range(1, 2)
    needs = ("fn",)
    takes = ("local", "functions")

    def check_node(self, node: Node) -> None:
        expect(node.fn in FOLDS, f"folds {node.fn!r}, which is none of {', '.join(FOLDS)}")


class TileWindowOp(TileOp, name="tile_window"):
    """A fold over the taps of a load, whose indexing map adds the whole loop to another."""

    arity = range(1, 3)
    needs = ("fn",)
    takes = ("functions",)

    def check_node(self, node: Node) -> None:
        expect(node.fn in FOLDS, f"folds {node.fn!r}, which is none of {', '.join(FOLDS)}")
        load = self.tiles[0].owner
        is_load = not isinstance(load, ir.Block) and load.name == "npu.tile_load"
        with self.context:
            sums = [t for t in load.opview.node().indexing if len(t) > 1] if is_load else []
        expect(len(sums) == 1 and len(sums[0]) == 2, "needs a load with one axis of two loops")


class TileCumulateOp(TileOp, name="tile_cumulate"):
    """A running sum or product."""

    arity = range(1, 2)
    needs = ("fn",)
    takes = ("functions",)

    def check_node(self, node: Node) -> None:
        expect(
            node.fn in ("add", "mul") and node.frame == "kn", 'adds or multiplies in the frame "kn"'
        )


class TileGatherOp(TileOp, name="tile_gather"):
    """Takes indices and a table."""

    arity = range(2, 3)
    takes = ("functions",)


class TileScatterOp(TileOp, name="tile_scatter"):
    """Takes indices and rows."""

    arity = range(2, 3)
    needs = ("fn", "loop")
    takes = ("functions",)


class TileSelectOp(TileOp, name="tile_select"):
    """Takes integer keys and their labels."""

    arity = range(2, 3)
    needs = ("argument",)
    takes = ("functions",)


class TileSoftmaxOp(TileOp, name="tile_softmax"):
    """A softmax over the sequential loop."""

    arity = range(1, 2)
    takes = ("fn",)


class TileFinalOp(TileOp, name="tile_final"):
    """State after the last iteration."""

    arity = range(1, 2)
    takes = ("argument",)

    def check_node(self, node: Node) -> None:
        update = self.tiles[0].owner
        name = "" if isinstance(update, ir.Block) else update.name
        share = {"npu.tile_update": 2, "npu.tile_select": 1}.get(name)
        fits = share is not None and share * node.argument < len(update.operands)
        expect(fits, "needs a pair of an update, or an operand of a selection")


class TileMapOp(TileOp, name="tile_map"):
    """An elementwise function: `fn`, or after legalisation the one of its `functions`."""

    arity = range(1, 4)
    takes = ("fn", "functions")

    def check_node(self, node: Node) -> None:
        if node.functions:
            arity = len(FAMILIES[node.functions[0].partition(".")[0]].pointers) - 1
        else:
            expect(node.fn in _ARITIES, f"has the unknown fn {node.fn!r}")
            arity = _ARITIES[node.fn]
        expect(len(self.tiles) == arity, f"needs {arity} operands")


class TileUpdateOp(TileOp, name="tile_update"):
    """Gives each carry its next value."""

    arity = range(2, 64, 2)

    def check_node(self, node: Node) -> None:
        owners = [carry.owner for carry in self.tiles[::2]]
        carries = all(getattr(op, "name", "") == "npu.tile_carry" for op in owners)
        expect(carries, "needs pairs of a carry and its next value")


class TileContractOp(TileOp, name="tile_contract"):
    """A product."""

    arity = range(2, 3)
    takes = ("local", "terms", "functions")

    def check_node(self, node: Node) -> None:
        left, right = (set(ir.StringAttr(value.type.frame).value) for value in self.tiles)
        rows, columns = node.frame[0], node.frame[1]
        fits = rows in left and columns in right and left - {rows} == right - {columns}
        expect(fits, "needs operands that have its rows, its columns, and one axis in common")
        expect(bool(node.terms) == bool(node.functions), "needs both terms and functions, or none")


class RoutineOp(NpuOp, name="routine", traits=[ir.NoTerminatorTrait]):
    """A step as loops around tile operations."""

    sym_name: ir.StringAttr
    region: ext.Region

    def header(self) -> Routine:
        """The routine without its operations."""
        attributes = records.named(self)
        del attributes["sym_name"]
        return records.read(Routine, attributes, name=self.sym_name.value, stores=())

    def check(self) -> None:
        expect_only(self, TileOp, "tile operations")
        operations, routine = body_of(self), self.header()
        expect(any(isinstance(op, TileStoreOp) for op in operations), "needs a store")
        loops = routine.loops
        in_turn = [loop for loop in loops if loop.kind in ("sequential", "ordered")]
        expect(len(in_turn) <= 1, "can have only one sequential or ordered loop")
        for loop in loops:
            expect(min(loop.size, loop.argument or 0) >= 0, "has a negative size or argument")
            expect(set(loop.roles) <= set("mnkd"), f"has the unknown roles {loop.roles!r}")
        with self.context:
            nodes = [op.node() for op in operations]
        expect(all(0 <= n < len(loops) for node in nodes for n in node.loops), "has no such loop")
        sums = (
            any(n.accumulates or n.op in ("softmax", "carry", "cumulate") for n in nodes)
            or routine.bands
        )
        expect(not sums or routine.sequential != NO_LOOP, "needs a sequential loop")
        for band in routine.bands:
            expect(len(band.loops) == len(loops), "needs a factor for each loop in a band")
        for pair in routine.placements:
            expect(len(pair) == 2 and set(pair) <= set("mnb"), f"has the wrong placement {pair!r}")
        expect(len(routine.split) != 1, "is split into several routines, or not at all")
        expect(all(size > 0 for size in routine.hint), "needs positive sizes in its hint")
        if routine.schedule is not None:
            routine.schedule.check()
