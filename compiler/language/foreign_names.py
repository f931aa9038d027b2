"""What to write in place of the names of NumPy and torch that the language lacks."""

FOR_FUNCTIONS = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "int8": "i8",
    "int32": "i32",
    "cat": "concatenate",
    "clamp": "clip",
    "dot": "the operator @",
    "einsum": "the operator @, with swapaxes",
    "ones_like": "ones(x.shape, x.dtype)",
    "relu": "maximum(x, 0)",
    "zeros_like": "zeros(x.shape, x.dtype)",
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
