"""Random ops that compute. Each takes the graph and a value, and gives a new value."""

import math
import operator
from collections.abc import Callable

import numpy as np

from random_programs import estimates
from random_programs.estimates import FLOATS, FORMATS, INTEGERS, Estimate, Floats, pointwise
from random_programs.graph import Graph, Shape, Value, need

_erf = np.vectorize(math.erf, otypes=[float])

UNARY: dict[str, Callable[[Floats], Floats]] = {
    "$exp({})": np.exp,
    "$tanh({})": np.tanh,
    "$sin({})": np.sin,
    "$cos({})": np.cos,
    "$sigmoid({})": lambda x: 1 / (1 + np.exp(-x)),
    "$silu({})": lambda x: x / (1 + np.exp(-x)),
    "$gelu({})": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    '$gelu({}, approximate="tanh")': lambda x: (
        x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    ),
    "$round({})": np.round,
    "{} ** 2": np.square,
    "$clip({}, -0.5, 1.25)": lambda x: np.clip(x, -0.5, 1.25),
}
OF_POSITIVE: dict[str, Callable[[Floats], Floats]] = {
    "$log({})": np.log,
    "$sqrt({})": np.sqrt,
    "$rsqrt({})": lambda x: x**-0.5,
    "{} ** 1.5": lambda x: x**1.5,
    "2.0 / {}": lambda x: 2 / x,
}
BINARY: dict[str, Callable[[Floats, Floats], Floats]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "$maximum({}, {})": np.maximum,
    "$minimum({}, {})": np.minimum,
}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
EQUALITIES = {"==": operator.eq, "!=": operator.ne}
MASKS = (
    "{k} <= {q} + {shift}",
    "{k} < {shift}",
    "({k} <= {q} + {shift}) & ({k} > {q} + {shift} - {width})",
    "({k} >= {q}) & ({k} < {shift})",
)


def promoted(*operands: Value) -> str:
    """As in torch: floats outrank integers, and within a kind a tensor of rank 0 has no say."""
    floats = [x for x in operands if x.dtype in FLOATS]
    deciding = [x for x in floats or operands if x.rank] or floats or operands
    types = {x.dtype for x in deciding}
    return types.pop() if len(types) == 1 else "f32" if floats else "i32"


def function_error(graph: Graph) -> float:
    rough = graph.mixes_types or graph.float == "bf16"
    return estimates.ROUGH_ERROR if rough else estimates.FUNCTION_ERROR


def broadcast(*shapes: Shape) -> Shape | None:
    rank = max(map(len, shapes))
    columns = [
        set(sizes) - {1}
        for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)
    ]
    if any(len(column) > 1 for column in columns):
        return None
    return tuple(column.pop() if column else 1 for column in columns)


def apply(
    graph: Graph, form: str, function: Callable[..., Floats], dtype: str, *xs: Value
) -> Value:
    shape = broadcast(*(x.shape for x in xs))
    need(shape is not None)

    def estimate(*operands: Estimate) -> Estimate:
        result = pointwise(function, *operands)
        if dtype in FLOATS:
            aligning = estimates.alignment_error(*operands) if " + " in form or " - " in form else 0
            result = result.loosened(function_error(graph), aligning)
        return result.stored(dtype)

    return graph.emit(form.format(*(x.name for x in xs)), shape or (), dtype, estimate, *xs)


def partner(graph: Graph, x: Value, dtypes: tuple[str, ...]) -> Value:
    """An earlier value or a new argument that broadcasts with `x`."""
    choose = graph.random
    earlier = [
        y for y in graph.values if y.dtype in dtypes and broadcast(x.shape, y.shape) is not None
    ]
    if earlier and choose.random() < 0.5:
        return choose.choice(earlier)
    shape = [1 if choose.random() < 0.25 else graph.size() if s == 1 else s for s in x.shape]
    dropped = choose.randrange(x.rank) if x.rank and choose.random() < 0.3 else 0
    return graph.input(tuple(shape[dropped:]), choose.choice(dtypes))


def like(graph: Graph, x: Value) -> tuple[str, ...]:
    """Types to combine with that of `x`."""
    if x.dtype not in FLOATS:
        return INTEGERS if graph.random.random() < 0.8 else (graph.float_type(),)
    return (graph.float_type(),) if graph.random.random() < 0.95 else INTEGERS


def unary(graph: Graph, x: Value) -> Value:
    need(x.dtype in FLOATS)
    form, function = graph.random.choice(list(UNARY.items()))

    def estimate(operand: Estimate) -> Estimate:
        curvature = 2 * operand.error**2 + 2.0**-24  # Not all are monotonic, or zero exactly.
        return (
            pointwise(function, operand).loosened(function_error(graph), curvature).stored(x.dtype)
        )

    return graph.emit(form.format(x.name), x.shape, x.dtype, estimate, x)


def positive(graph: Graph, x: Value) -> Value:
    need(x.dtype in FLOATS)
    return apply(graph, "$abs({}) + 0.5", lambda v: np.abs(v) + 0.5, x.dtype, x)


def of_positive(graph: Graph, x: Value) -> Value:
    form, function = graph.random.choice(list(OF_POSITIVE.items()))
    return apply(graph, form, function, x.dtype, positive(graph, x))


def divide(graph: Graph, x: Value) -> Value:
    need(x.dtype in FLOATS)
    y = positive(graph, partner(graph, x, (graph.float_type(),)))
    return apply(graph, "{} / {}", operator.truediv, promoted(x, y), x, y)


def with_scalar(graph: Graph, x: Value) -> Value:
    need(x.dtype != "bool")
    form, function = graph.random.choice(list(BINARY.items()))
    scalar = graph.random.choice([-3, 2, 7, 0.3, -1.75])
    dtype = "f32" if x.dtype in INTEGERS and isinstance(scalar, float) else x.dtype
    need(dtype == x.dtype or graph.mixes_types or graph.float == "f32")
    held = float(np.float32(scalar))
    if graph.random.random() < 0.5:
        return apply(graph, form.format("{}", scalar), lambda v: function(v, held), dtype, x)
    return apply(graph, form.format(scalar, "{}"), lambda v: function(held, v), dtype, x)


def negate(graph: Graph, x: Value) -> Value:
    if x.dtype == "bool":
        return apply(graph, "~{}", lambda v: 1 - v, "bool", x)
    return apply(graph, "-{}", operator.neg, x.dtype, x)


def binary(graph: Graph, x: Value) -> Value:
    if x.dtype == "bool":
        form, logic = graph.random.choice([("{} & {}", np.minimum), ("{} | {}", np.maximum)])
        return apply(graph, form, logic, "bool", x, partner(graph, x, ("bool",)))
    form, function = graph.random.choice(list(BINARY.items()))
    operands = [x, partner(graph, x, like(graph, x))]
    graph.random.shuffle(operands)
    return apply(graph, form, function, promoted(*operands), *operands)


def compare(graph: Graph, x: Value) -> Value:
    need(x.dtype != "bool")
    y = partner(graph, x, (x.dtype,))
    exact = not any(e.error.any() for e in x.estimates + y.estimates)
    sign, function = graph.random.choice(list((ORDERS | EQUALITIES if exact else ORDERS).items()))
    return apply(graph, f"{{}} {sign} {{}}", function, "bool", x, y)


def where(graph: Graph, x: Value) -> Value:
    condition = x if x.dtype == "bool" else compare(graph, x)
    a = partner(graph, x, (graph.float_type(),)) if x.dtype == "bool" else x
    b = partner(graph, x, (a.dtype,))
    return apply(graph, "$where({}, {}, {})", _select, a.dtype, condition, a, b)


def _select(condition: Floats, a: Floats, b: Floats) -> Floats:
    return np.where(condition > 0.5, a, b)


def cast(graph: Graph, x: Value) -> Value:
    dtype = graph.random.choice([graph.float_type(), graph.float_type(), *INTEGERS])
    code = f"{x.name}.astype(${dtype})"
    return graph.emit(code, x.shape, dtype, lambda e: estimates.cast(e, x.dtype, dtype), x)


def add_positions(graph: Graph, x: Value) -> Value:
    need(x.rank and x.dtype != "bool" and not graph.is_tiled(x.shape[-1]))
    size = x.shape[-1]

    def count(operand: Estimate, first: Estimate) -> Estimate:
        return Estimate.exact(np.arange(operand.value.shape[-1]) + first.value)

    start = graph.index(lambda sample: 9)
    positions = graph.emit(f"$arange({size}) + {start.name}", [size], "i32", count, x, start)
    return apply(graph, "{} + {}", operator.add, promoted(x, positions), x, positions)


def reduce(graph: Graph, x: Value) -> Value:
    need(x.rank and x.dtype != "bool")
    is_float = x.dtype in FLOATS
    kind = graph.random.choice(["sum", "sum", "max", "min", "argmax", *["mean"] * is_float])
    axis, keep = graph.random.randrange(x.rank), graph.random.random() < 0.6
    dtype = "i32" if kind == "argmax" or (kind == "sum" and not is_float) else x.dtype

    def estimate(e: Estimate) -> Estimate:
        if kind == "argmax":
            index = estimates.ranking(e, axis, 1)[1]
            return index if keep else index.moved(lambda v: v.squeeze(axis))
        if kind in ("max", "min"):
            return pointwise(lambda v: getattr(np, kind)(v, axis, keepdims=keep), e)
        result = estimates.total(e, axis, keep, exact=not is_float)
        if kind == "mean":
            result = result.moved(lambda v: v / e.value.shape[axis]).loosened(function_error(graph))
        return result.stored(dtype)

    shape = (*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :])
    return graph.emit(f"${kind}({x.name}, axis={axis}, keepdims={keep})", shape, dtype, estimate, x)


def topk(graph: Graph, x: Value) -> Value:
    need(x.rank and x.dtype != "bool" and not graph.is_tiled(x.shape[-1]))
    k = min(graph.random.randint(1, 3), *(e.value.shape[-1] for e in x.estimates))
    part = graph.random.randrange(2)
    code, dtype = f"$topk({x.name}, {k})[{part}]", (x.dtype, "i32")[part]
    return graph.emit(
        code, (*x.shape[:-1], k), dtype, lambda e: estimates.ranking(e, -1, k)[part], x
    )


def _weights(graph: Graph, e: Estimate, axis: int, dtype: str, keep: object = True) -> Estimate:
    """A product may round a softmax's weights, and their sum, before they are normalised."""
    error = 4 * function_error(graph) + 3 * estimates.ROUNDOFF[dtype]
    return estimates.softmax(e, axis, np.asarray(keep)).loosened(error).stored(dtype)


def softmax(graph: Graph, x: Value) -> Value:
    need(x.rank and x.dtype in FLOATS)
    axis = graph.random.choice([-1, graph.random.randrange(x.rank)])
    code = f"$softmax({x.name}, axis={axis})"
    return graph.emit(code, x.shape, x.dtype, lambda e: _weights(graph, e, axis, x.dtype), x)


def masked_softmax(graph: Graph, x: Value) -> Value:
    """Under a mask that moves with an `Index`. A row with no key left gives zeros."""
    need(x.rank >= 2 and x.dtype in FLOATS and not any(map(graph.is_tiled, x.shape[-2:])))
    shift = graph.index(lambda sample: sample.shape(x.shape)[-1])
    form, width = graph.random.choice(MASKS), graph.random.choice([1, 5, 40, 70])
    keys, queries = f"$arange({x.shape[-1]})[None, :]", f"$arange({x.shape[-2]})[:, None]"
    mask = form.format(k=keys, q=queries, shift=shift.name, width=width)

    def estimate(e: Estimate, by: Estimate) -> Estimate:
        q, k = np.indices(e.value.shape[-2:])
        keep = eval(form.format(k="k", q="q", shift=int(by.value), width=width), {"k": k, "q": q})
        need((np.where(keep, e.value, 0) < np.inf).all())  # Such a row is NaN, and not zeros.
        return _weights(graph, e, -1, x.dtype, keep).moved(np.nan_to_num)

    code = f"$softmax($where({mask}, {x.name}, -1e999))"
    return graph.emit(code, x.shape, x.dtype, estimate, x, shift)


def multiply(graph: Graph, a: Value, b: Value, transposed: bool = False) -> Value:
    depth, columns = b.shape[-2:][:: -1 if transposed else 1]
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    need(batch is not None and depth == a.shape[-1])
    exact = a.dtype == b.dtype == "i8"
    dtype = "i32" if exact else promoted(a, b)
    right = b.name if not transposed else f"$swapaxes({b.name}, -1, -2)"
    code = f"{a.name} @ {right}"
    if not exact and graph.mixes_types and graph.random.random() < 0.4:
        dtype = graph.float_type()
        code = f"$matmul({a.name}, {right}, out_dtype=${dtype})"

    def estimate(x: Estimate, y: Estimate) -> Estimate:
        y = y.moved(lambda v: v.swapaxes(-1, -2)) if transposed else y
        if b.dtype in FORMATS:  # Its values are rounded to 16 bits, or for a bf16 result to that.
            y = y.loosened(estimates.ROUNDOFF["bf16"] if dtype == "bf16" else 2.0**-15)
        if graph.kind == "fast" and not exact:
            x, y = estimates.in_fast_product(x, -1), estimates.in_fast_product(y, -2)
        return estimates.product(x, y, exact).stored(dtype)

    return graph.emit(code, (*(batch or ()), a.shape[-2], columns), dtype, estimate, a, b)


def matmul(graph: Graph, x: Value) -> Value:
    need(x.rank >= 2 and x.dtype in (*FLOATS, "i8"))
    choose = graph.random
    dtype = "i8" if choose.random() < 0.1 else x.dtype
    if graph.kind == "formats" and x.dtype in FLOATS:
        dtype = choose.choice(list(FORMATS))
    batch = (
        [1 if choose.random() < 0.3 else s for s in x.shape[:-2]] if choose.random() < 0.6 else []
    )
    form = choose.choice(["right", "right", "transposed", "transposed", "left", "earlier"])
    if form == "left":
        return multiply(graph, graph.input((*batch, graph.size(), x.shape[-2]), x.dtype), x)
    if form == "earlier":
        y = choose.choice([y for y in graph.values if y.rank >= 2 and y.dtype == x.dtype])
        return multiply(graph, x, y, y.shape[-1] == x.shape[-1])
    sizes = (x.shape[-1], graph.size())[:: -1 if form == "transposed" else 1]
    return multiply(graph, x, graph.input((*batch, *sizes), dtype), form == "transposed")


def unpack(graph: Graph, x: Value) -> Value:
    """One of the two uses of a tensor in a block format."""
    dtype = graph.float_type()
    if x.rank >= 2 and graph.random.random() < 0.6:
        transposed = graph.random.random() < 0.7
        rows = graph.input((graph.size(), x.shape[-1 if transposed else -2]), dtype)
        return multiply(graph, rows, x, transposed)
    code = f"{x.name}.astype(${dtype})"
    return graph.emit(code, x.shape, dtype, lambda e: estimates.cast(e, "f32", dtype), x)


def normalise(graph: Graph, x: Value) -> Value:
    """A value that is used again after a reduction of it."""
    need(x.dtype in FLOATS)
    return apply(graph, "{} - {}", operator.sub, x.dtype, x, _floating(reduce(graph, x), x.dtype))


def _floating(x: Value, dtype: str) -> Value:
    need(x.dtype == dtype)
    return x
