"""What to write in place of the names of NumPy, torch and PyPTO that the language lacks."""

import difflib
from collections.abc import Iterable

import numpy as np

# Functions of torch, beyond NumPy's, whose names are close to those of other mathematics.
_OF_TORCH = """
    asinh celu cummax cummin elu erfc erfinv glu hardsigmoid hardtanh log_sigmoid log_softmax logit
    logsigmoid mish mode rand randn relu6 renorm selu sgn softmin softplus softsign swish tanhshrink
"""

FOR_FUNCTIONS = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "int8": "i8",
    "uint8": "u8",
    "int32": "i32",
    "pow": "the operator **",
    "argmin": "argmax(-x), or argmax(~x) for integers",
    "concat": "concatenate",
    "cat": "concatenate",
    "clamp": "clip",
    "dot": "the operator @",
    "einsum": "the operator @, with swapaxes",
    "ones_like": "ones(x.shape, x.dtype)",
    "relu": "maximum(x, 0)",
    "zeros_like": "zeros(x.shape, x.dtype)",
    **{
        f"DT_{name.replace('i', 'int').replace('f', 'fp').upper()}": name
        for name in ("f16", "f32", "i8", "i32")
    },
    "DT_BF16": "bf16",
    "DT_BOOL": "bool",
    "cast": "astype",
    "cond": "a plain `if`",
    "from_torch": "the torch tensor itself",
    "frontend": "@npu.jit",
    "loop_unroll": "loop",
    "set_cube_tile_shapes": "tile_hint(matrix=(m, n))",
    "symbolic_scalar": "the integer itself",
    "unsqueeze": "an index of None",
}

# These are taken, but not by `max` and `min`: with `dim`, torch's give indices too.
SAME_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
FOR_KEYWORDS = {
    "a_trans": "a.mT",
    "b_trans": "b.mT",
    "unroll_list": "a plain loop, whose trips the compiler joins",
}

FOR_METHODS = {
    "clone": ".copy",
    "flatten": ".reshape(-1)",
    "float": ".astype(npu.f32)",
    "masked_fill": "npu.where",
    "permute": ".transpose",
    "softmax": "npu.softmax",
    "to": ".astype",
    "unsqueeze": "an index of None",
    "view": ".reshape",
}


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that was probably meant. A function of NumPy or torch is no slip."""
    if name in np.__all__ or name in _OF_TORCH.split():
        return None
    close = difflib.get_close_matches(name, [each for each in known if each[:1] != "_"], 1, 0.65)
    return next(iter(close), None)
