"""Runs the samples of torch's own operator tests through the backend, against eager torch."""

import random
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import npuc as npu
from npuc.torch import report

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "i32": torch.int32, "bool": torch.bool}
# Of a result, and of the mean size of the results: what a few roundings of each type add up to.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9}
BATCH = 24  # Samples in one graph.

# The differences that docs/guide/torch.md lists: for each operator, a pattern of its faults.
KNOWN = {
    "topk": r"(bf16|i32) \w+: result 1 ",  # Of equal elements, npuc gives the first.
    "_softmax_backward_data": r"f32 \w+: result 0 has -?0\.00",  # Its sum cancels.
    "nn.functional.hinge_embedding_loss": r"bf16 \w+: result 0 has -0\.(134|671)",  # So does this.
    "signal.windows.blackman": r"f32 \w+: result 0 has -?[\d.]+e-08, not -?[\d.]+e-08",  # And this.
    **dict.fromkeys(("masked.softmax", "masked.softmin"), r".* has 0\.0, not nan;"),
}


@dataclass
class Outcome:
    """`place` is "npu" if all that computes ran there, or "partly", "torch" or "nowhere"."""

    name: str
    samples: int = 0
    on_npu: int = 0
    in_torch: int = 0
    faults: list[str] = field(default_factory=list)

    @property
    def place(self):
        if self.on_npu:
            return "partly" if self.in_torch else "npu"
        return "torch" if self.in_torch else "nowhere"


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}


def judge(name, dtype, dynamic, most=None, seed=0, interpreted=False):
    """At most `most` of an operator's samples, and in the static run its inputs that must fail."""
    op, outcome = operators()[name], Outcome(name)
    if DTYPES[dtype] not in op.supported_dtypes("cpu") or "empty" in name:
        return outcome
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if interpreted:
            stack.enter_context(mock.patch.object(npu.Kernel, "__call__", npu.Kernel.reference))
            stack.enter_context(mock.patch.object(npu.Kernel, "compile", npu.Kernel.ir))
        torch.manual_seed(seed)
        samples = _drawn(list(op.sample_inputs("cpu", DTYPES[dtype])), most, seed)
        samples = [each for each in map(_arguments, samples) if _is_repeatable(op, each)]
        for start in range(0, len(samples), BATCH):
            _run(op, samples[start : start + BATCH], dynamic, outcome)
        if dtype == "f32" and not dynamic and op.error_inputs_func and outcome.on_npu:
            for each in _drawn(list(op.error_inputs("cpu")), most, seed):
                _run_error(op, _arguments(each.sample_input), outcome)
    return outcome


def _drawn(items, most, seed):
    return items if most is None or len(items) <= most else random.Random(seed).sample(items, most)


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _fresh(samples):
    """Copies with the same strides, since an operator may write into its arguments."""
    return tree_map_only(torch.Tensor, _copy, samples)


def _copy(x):
    if x.layout != torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _apply(op, samples):
    return [op(*args, **kwargs) for args, kwargs in samples]


def _is_repeatable(op, sample):
    """Whether eager torch takes it, and draws no random numbers for it."""
    try:
        with mock.patch.object(torch, "manual_seed"), mock.patch(_SEEDING):
            state = torch.get_rng_state()
            _apply(op.op, _fresh([sample]))
            return torch.equal(state, torch.get_rng_state()) and "seed" not in _source(op)
    except Exception:
        return False


_SEEDING = "torch.testing._utils.freeze_rng_state"


def _source(op):
    return " ".join(getattr(getattr(op.op, "__code__", None), "co_names", ()))


def _compiled(op, samples, dynamic, backend):
    torch.compiler.reset()
    return torch.compile(_apply, backend=backend, dynamic=dynamic)(op.op, _fresh(samples))


def _fault(op, samples, dynamic, backend):
    try:
        got = _compiled(op, samples, dynamic, backend)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0][:300]}"
    return _difference(got, _apply(op.op, _fresh(samples)), lambda: _widened(op, samples))


def _run(op, samples, dynamic, outcome):
    with report() as split:
        fault = _fault(op, samples, dynamic, "npuc")
    if fault and len(samples) > 1:
        for sample in samples:
            _run(op, [sample], dynamic, outcome)
        return
    outcome.samples += len(samples)
    outcome.on_npu += len(split.kernels)
    outcome.in_torch += len(split.in_torch)
    if fault and not _fault(op, samples, dynamic, "aot_eager"):  # Otherwise it is torch's own.
        outcome.faults.append(f"{fault}; given {_described(samples[0])}")


def _run_error(op, sample, outcome):
    def fails(run):
        try:
            run()
        except Exception:
            return True
        return False

    outcome.samples += 1
    if fails(lambda: _compiled(op, [sample], False, "npuc")):
        return
    if fails(lambda: _compiled(op, [sample], False, "aot_eager")):
        outcome.faults.append(f"no error; given {_described(sample)}")


def _described(sample):
    shown = tree_map_only(torch.Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", sample)
    return str(shown)[:300]


def _widened(op, samples):
    """Eager torch's results in f32. It rounds a bf16 after each operator, where npuc need not."""
    wide = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, samples)
    try:
        return tree_leaves(_apply(op.op, _fresh(wide)))
    except Exception:
        return None


def _difference(got, expected, widened):
    got, expected = tree_leaves(got), tree_leaves(expected)
    if len(got) != len(expected):
        return f"{len(got)} results, not {len(expected)}"
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            ours, theirs = (torch.tensor(x) if isinstance(x, float) else x for x in (ours, theirs))
            if not isinstance(theirs, torch.Tensor):
                if ours != theirs:
                    return f"{ours}, not {theirs}"
                continue
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        ours, theirs = ours.to_dense(), theirs.to_dense()
        right = _close(ours, theirs)
        if not right.all() and (wide := widened()) and wide[position].shape == ours.shape:
            right |= _close(ours, wide[position].to_dense())
        if not right.all():
            return f"result {position} has {ours[~right][0].item()}, not {theirs[~right][0].item()}"
    return None


def _close(ours, theirs):
    if not (ours.is_floating_point() or ours.is_complex()):
        return ours == theirs
    tolerance, wide = (
        TOLERANCES.get(ours.dtype, 2e-5),
        torch.complex128 if ours.is_complex() else float,
    )
    ours, theirs = ours.to(wide), theirs.to(wide)
    usual = theirs[theirs.isfinite()].abs().median().nan_to_num()
    return torch.isclose(ours, theirs, tolerance, tolerance * float(usual), equal_nan=True)
