"""`torch.compile(model, backend="npuc")`."""

import copy
import gc
import weakref

import pytest

import npuc as npu

torch = pytest.importorskip("torch")

import torch_blocks as blocks  # noqa: E402

from npuc.torch import FallbackWarning, report  # noqa: E402
from npuc.torch.weights import WEIGHTS  # noqa: E402

F = torch.nn.functional


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="npuc", fullgraph=True, dynamic=dynamic, options=options)


@pytest.mark.parametrize(
    ("block", "dtype", "target"),
    [
        (blocks.MLP, torch.float32, "npu2"),
        (blocks.GatedMLP, torch.bfloat16, "npu1"),
        (blocks.Attention, torch.bfloat16, "npu2"),
        (blocks.RotaryAttention, torch.bfloat16, "npu2"),
    ],
)
@torch.no_grad()
def test_a_block_runs_wholly_on_the_array_with_a_dynamic_batch(block, dtype, target):
    model = block().eval().to(dtype)
    exact, run = copy.deepcopy(model).double(), compiled(model, dynamic=True, target=target)
    with report() as split, npu.profile() as counts:
        for shape in [(3, 7), (2, 19)]:
            x = torch.randn(*shape, blocks.WIDTH, dtype=dtype) / 2
            result, expected = run(x), exact(x.double())
            assert result.dtype is dtype
            # What the block adds to its input is judged, and eager's own rounding is the measure.
            allowed = max(1.5 * (model(x) - expected).norm(), 3e-5 * (expected - x).norm())
            assert (result - expected).norm() < allowed < 0.03 * (expected - x).norm()
    assert (len(split.graphs), len(split.kernels), split.in_torch) == (1, 1, [])
    assert (counts.compilations, counts.dispatches) == (1, 2)
    assert counts.macs > 0 and split.uploaded_bytes > 0


@pytest.mark.parametrize("block", [blocks.Attention, blocks.RotaryAttention])
@torch.no_grad()
def test_attention_reaches_the_compiler_with_its_heads_unflattened(block, monkeypatch):
    texts = []

    def tensor_ir(kernel, *args):
        texts.append(kernel.ir(*args))

    monkeypatch.setattr(npu.Kernel, "compile", tensor_ir)
    monkeypatch.setattr(npu.Kernel, "__call__", npu.Kernel.reference)
    compiled(block().eval())(torch.randn(2, 5, blocks.WIDTH))
    products = [line for line in texts[0].splitlines() if "npu.matmul" in line]
    assert sum("tensor<2x4x5x5xf32>" in line for line in products) == 2


def layouts(x, y, ids):
    return (
        x.t().contiguous() + 1,
        x[1:, None, ::2] * 2,
        x[-1] + x[:, -2].sum(),
        x[None, :, None].squeeze() + 1,
        x[:, :1].expand(2, -1, 3) + 1,
        x.repeat(2, 1, 2),
        torch.cat([x, y[:, :2]], 1),
        torch.stack(x.split([2, 2, 2], 1)),
        x[ids] + x.index_select(0, ids.abs()) + F.embedding(ids.abs(), y),
        x.triu(1) + y.tril(-1),
        F.pad(x, (1, 2, 0, 1), value=3),
        x.slice_scatter(y[:, :2], 1, 1, 5, 2),
        x.flatten()[: x.shape[0] * 2] + torch.arange(x.shape[0] * 2),
    )


def arithmetic(x, y, ids):
    return (
        torch.add(x, y, alpha=2) - torch.sub(x, y, alpha=3) / y + (1 - x) + 2 / y,
        x.abs().sqrt() + x.exp().log() + x.sin() * x.cos() + x.tanh() + y.square().rsqrt(),
        F.relu(x) + F.leaky_relu(x, 0.2) + F.relu6(x * 9) + F.hardswish(x) + x.sigmoid(),
        F.gelu(x, approximate="tanh") + x.clamp(min=-0.3) + x.maximum(y) + (x * 4).round(),
        torch.where((x > y) & ~(x >= 0.5) | (x == y), x, 0.0).masked_fill(y < 0, 7),
        torch.logical_and(x, y < 0).logical_not(),
        x.to(torch.bfloat16) * 3,
        (x * 9).to(torch.int32) + ids.int().sum(dtype=torch.int32),
        torch.zeros_like(x) + torch.full_like(y, 2.5) + torch.ones(6),
        torch.addmm(y[:, :1], x, y.T, beta=0.5, alpha=2) + x @ y.T,
    )


def reductions(x, y, ids):
    return (
        x.sum() + x.mean(0) + x.amax(0) + y.amin(0) + y.max(),
        x.var(1) + x.std(1, correction=0),
        *x.max(1),
        x.argmax(),
        *x.topk(2),
        x.softmax(0) + x.log_softmax(1),
        F.layer_norm(x, x.shape[1:]) + F.group_norm(x, 2),
        F.scaled_dot_product_attention(
            x[None, None, :2], y[None, None], x[None, None], None, 0, True
        ),
        F.scaled_dot_product_attention(x[None], y[None], x[None], x @ y.T > 0, scale=0.3),
    )


@pytest.mark.parametrize("function", [layouts, arithmetic, reductions])
def test_operators_mean_what_they_do_in_torch(function, interpreted):
    run = compiled(function, strict=True)
    with report() as split:
        for rows in (5, 7):
            args = torch.randn(rows, 6), torch.randn(rows, 6), torch.tensor([3, 0, -2])
            torch._dynamo.maybe_mark_dynamic(args[0], 0)
            torch._dynamo.maybe_mark_dynamic(args[1], 0)
            torch.testing.assert_close(run(*args), function(*args), rtol=1e-5, atol=2e-5)
    assert len(split.kernels) == 1


class Layers(torch.nn.Module):
    """In eval mode, torch runs each of these as one fused operator."""

    def __init__(self):
        super().__init__()
        encoder = torch.nn.TransformerEncoderLayer
        self.first = encoder(8, 2, 12, batch_first=True)
        self.second = encoder(8, 2, 12, activation="gelu", batch_first=True, norm_first=True)
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = torch.nn.BatchNorm1d(5)
        for tensor in (*self.parameters(), self.norm.running_mean, self.norm.running_var):
            torch.nn.init.uniform_(tensor, 0.1 if tensor.ndim == 1 else -0.5, 0.5)

    def forward(self, x, future, padding):
        x = self.second(self.first(self.norm(x), future), src_key_padding_mask=padding)
        return *self.attention(x, x, x), self.attention(x, x, x, need_weights=False)[0]


@torch.inference_mode()
def test_the_layers_of_torch_nn(interpreted):
    model, future = Layers().eval(), torch.ones(5, 5, dtype=torch.bool).triu(1)
    args = torch.randn(2, 5, 8), future, future[[2, 4]]
    torch.testing.assert_close(compiled(model, strict=True)(*args), model(*args))


def mixed(x, counts):
    sums = torch.logcumsumexp(x.T * 2, 0).T.reshape(-1)
    return sums + 1, counts * 2**31, x.double().sin(), x.div(0.3, rounding_mode="floor")


def test_what_stays_in_torch_is_reported_with_its_reason(interpreted):
    args = torch.randn(4, 6), torch.tensor([1, 2])
    with pytest.warns(FallbackWarning, match="aten.logcumsumexp"), report() as split:
        torch.testing.assert_close(compiled(mixed)(*args), mixed(*args))
    reasons = {each.operator: each.reason for each in reversed(split.in_torch)}
    assert reasons["aten.logcumsumexp.default"] == "npuc has no such operator"
    assert "int64" in reasons["aten.mul.Tensor"] and "float64" in reasons["aten.sin.default"]
    assert "rounds" in reasons["aten.div.Tensor_mode"]
    assert split.in_torch[0].place == f"{__file__}:{mixed.__code__.co_firstlineno + 1}"
    assert (
        len(split.kernels) == 1
        and "too small" in str(split)
        and "aten.logcumsumexp.default at" in str(split)
    )


def test_a_mask_for_torch_is_not_worth_a_kernel(interpreted):
    with pytest.warns(FallbackWarning, match="not worth a load"), report() as split:
        assert compiled(lambda ids: (ids > 1).cummax(0)[1])(torch.arange(4)).tolist() == [
            0,
            1,
            2,
            3,
        ]
    assert split.kernels == []


def test_strict_refuses_a_graph_that_would_partly_stay_in_torch(interpreted):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"aten\.logcumsumexp"):
        compiled(lambda x: x.logcumsumexp(0), strict=True)(torch.randn(4))


def test_a_part_that_does_not_compile_stays_in_torch(monkeypatch):
    def refuse(*args):
        raise npu.NpuError("too large")

    monkeypatch.setattr(npu.Kernel, "compile", refuse)
    with pytest.warns(FallbackWarning, match="does not compile: too large"):
        assert compiled(lambda x: x + 1)(torch.zeros(2)).tolist() == [1, 1]


def test_results_have_torchs_strides_and_writes_reach_the_inputs(interpreted):
    def update(x, total):
        total += x.sum(0)
        return x.T * 2

    x, total = torch.randn(4, 6), torch.zeros(6)
    torch.testing.assert_close(compiled(update)(x, total), x.T * 2, check_stride=True)
    torch.testing.assert_close(total, x.sum(0))


@torch.no_grad()
def test_weights_are_sent_once_and_again_when_they_change(interpreted):
    model, x = torch.nn.Linear(16, 8, bias=False), torch.randn(3, 16)
    run = compiled(model)

    def sent():
        with report() as split:
            torch.testing.assert_close(run(x), model(x))
        return split.uploaded_bytes

    size = sent()
    assert size >= 16 * 8 * 4 and sent() == 0
    model.weight.mul_(2)
    assert (sent(), sent()) == (size, 0)
    model.weight.data[3, 5] = 9  # torch's version counter misses this.
    assert (sent(), sent()) == (size, 0)
    old = weakref.ref(WEIGHTS.on_device(model.weight, False))
    model.weight = torch.nn.Parameter(torch.randn(8, 16))
    assert sent() == size
    torch.compiler.reset()
    gc.collect()
    assert old() is None


def test_a_model_runs_outside_no_grad_but_gives_no_gradients(interpreted):
    model, x = torch.nn.Linear(16, 8), torch.randn(3, 16)
    result = compiled(model, trust_versions=True)(x)
    torch.testing.assert_close(result, model(x))
    with pytest.raises(npu.NpuError, match="for inference"):
        result.sum().backward()


def test_an_unknown_option_is_named():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="unknown option 'speed'"):
        compiled(lambda x: x + 1, speed=3)(torch.zeros(2))


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        pair = {"up": (64, 96), "down": (96, 64)}
        self.layers = torch.nn.ModuleList(
            torch.nn.ModuleDict({name: torch.nn.Linear(*sizes) for name, sizes in pair.items()})
            for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer["down"](layer["up"](x))
        return x


def test_a_profile_names_the_models_lines_and_modules():
    with torch.no_grad(), npu.profile(run=False) as profile:
        compiled(Stack().bfloat16())(torch.ones(8, 64, dtype=torch.bfloat16))
    places = {(line.location.file, line.location.module) for line in profile.timing.lines}
    assert places == {(__file__, "layers.*.up"), (__file__, "layers.*.down")}
    assert " in layers.*.up" in profile.timing.table()
