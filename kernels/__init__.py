"""The kernel library, written in the DSL."""

from npuc.kernels.attend import attention, beam_attention
from npuc.kernels.grouped_matmul import grouped_matmul
from npuc.kernels.kv_cache import append_kv, rope
from npuc.kernels.linear import matmul
from npuc.kernels.lm_head import LMHead
from npuc.kernels.rows import rms_norm, softmax

__all__ = [
    "LMHead",
    "append_kv",
    "attention",
    "beam_attention",
    "grouped_matmul",
    "matmul",
    "rms_norm",
    "rope",
    "softmax",
]
