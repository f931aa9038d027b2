"""The public names, which `npuc` hands out."""

from npuc.compiler.language.aliases import add, amax, amin, div, mul, set_vec_tile_shapes, sub
from npuc.compiler.language.creation import arange, empty, full, ones, zeros
from npuc.compiler.language.elementwise import (
    UNARY,
    astype,
    ceil,
    clip,
    floor,
    gelu,
    isinf,
    isnan,
    matmul,
    maximum,
    minimum,
    sign,
    where,
)
from npuc.compiler.language.elementwise import abs_ as abs
from npuc.compiler.language.elementwise import round_ as round
from npuc.compiler.language.layout import (
    broadcast_to,
    concatenate,
    repeat,
    reshape,
    scatter_add,
    stack,
    swapaxes,
    take,
    take_along_axis,
    transpose,
)
from npuc.compiler.language.reductions import all_ as all
from npuc.compiler.language.reductions import any_ as any
from npuc.compiler.language.reductions import argmax, cumprod, cumsum, mean, softmax, topk
from npuc.compiler.language.reductions import max_ as max
from npuc.compiler.language.reductions import min_ as min
from npuc.compiler.language.reductions import sum_ as sum
from npuc.compiler.language.tiles import assemble, loop, schedule_hint, tile_hint, view
from npuc.compiler.language.windows import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    flip,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    pad,
    sliding_window_view,
)
from npuc.device_tensors import quantize, reserve, to_device
from npuc.dialect.arguments import DYNAMIC, STATIC, Dim, Index, Tensor
from npuc.dialect.dtypes import DType, bf16, f16, f32, i8, i32, u8
from npuc.dialect.dtypes import bool_ as bool
from npuc.dialect.errors import HintWarning, NpuError
from npuc.dialect.formats import (
    bfloat8_b,
    bfp16,
    q2_k,
    q3_k,
    q4_0,
    q4_1,
    q4_k,
    q5_0,
    q5_1,
    q5_k,
    q6_k,
    q8_0,
)
from npuc.executable import Executable
from npuc.kernel import Kernel, jit
from npuc.kernel_file import load
from npuc.lowering import load_executable
from npuc.runtime.execution.simulation import Simulation
from npuc.runtime.mesh.grid import Mesh, Sharded
from npuc.runtime.options import options
from npuc.runtime.profiling.profile import Profile, profile
from npuc.runtime.storage.tensor import DeviceTensor

cos = UNARY["cos"]
erf = UNARY["erf"]
exp = UNARY["exp"]
expm1 = UNARY["expm1"]
log = UNARY["log"]
log1p = UNARY["log1p"]
rsqrt = UNARY["rsqrt"]
sigmoid = UNARY["sigmoid"]
silu = UNARY["silu"]
sin = UNARY["sin"]
sqrt = UNARY["sqrt"]
tanh = UNARY["tanh"]

__all__ = [
    "DYNAMIC",
    "STATIC",
    "DType",
    "DeviceTensor",
    "Dim",
    "Executable",
    "HintWarning",
    "Index",
    "Kernel",
    "Mesh",
    "NpuError",
    "Profile",
    "Sharded",
    "Simulation",
    "Tensor",
    "abs",
    "add",
    "all",
    "amax",
    "amin",
    "any",
    "arange",
    "argmax",
    "assemble",
    "astype",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "bf16",
    "bfloat8_b",
    "bfp16",
    "bool",
    "broadcast_to",
    "ceil",
    "clip",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cos",
    "cumprod",
    "cumsum",
    "div",
    "empty",
    "erf",
    "exp",
    "expm1",
    "f16",
    "f32",
    "flip",
    "floor",
    "full",
    "gelu",
    "i8",
    "i32",
    "isinf",
    "isnan",
    "jit",
    "load",
    "load_executable",
    "log",
    "log1p",
    "loop",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mul",
    "ones",
    "options",
    "pad",
    "profile",
    "q2_k",
    "q3_k",
    "q4_0",
    "q4_1",
    "q4_k",
    "q5_0",
    "q5_1",
    "q5_k",
    "q6_k",
    "q8_0",
    "quantize",
    "repeat",
    "reserve",
    "reshape",
    "round",
    "rsqrt",
    "scatter_add",
    "schedule_hint",
    "set_vec_tile_shapes",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sliding_window_view",
    "softmax",
    "sqrt",
    "stack",
    "sub",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tanh",
    "tile_hint",
    "to_device",
    "topk",
    "transpose",
    "u8",
    "view",
    "where",
    "zeros",
]
