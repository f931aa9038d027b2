"""Where torch's meaning differs from NumPy's, or from what i32 can hold, torch's holds."""

import pytest

import npuc as npu

torch = pytest.importorskip("torch")

from opinfo import judge  # noqa: E402

from npuc.torch import report  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::npuc.torch.FallbackWarning")


def compiled(function, **settings):
    return torch.compile(function, backend="npuc", **settings)


def test_an_embedding_takes_no_negative_index():
    table = torch.nn.Embedding(200, 8).requires_grad_(False)
    run = compiled(lambda ids: table(ids) * 2)
    assert torch.equal(run(torch.tensor([7, 100])), table(torch.tensor([7, 100])) * 2)
    for ids in ([7, -100], [7, 200]):
        with pytest.raises(IndexError):
            run(torch.tensor(ids))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.arange(0, 5 * 10**9, 10**9) / 1e9,
        lambda x: x + (torch.arange(5) * 10**9).float(),
        lambda x: x + torch.full([5], 2**40).float(),
        lambda x: x + torch.arange(2.1, -2.9, -1.0, dtype=torch.int32),
        lambda x: (x.bfloat16() * 0.3 == 0.3).float(),
        lambda x: torch.addmm(x, x[:, None] * torch.nan, x[None], alpha=0),
        lambda x: torch.addmm(x * torch.nan, x[:, None], x[None], beta=0),
    ],
)
def test_a_result_is_eager_torchs(function, interpreted):
    x = torch.ones(5)
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_a_window_may_be_longer_than_its_history():
    def recent(history, window):
        return history[-window:].mean(0)

    history, run = torch.randn(6, 8), compiled(recent)
    for window in (2, 4, 10, 6, 0):
        torch.testing.assert_close(run(history, window), recent(history, window))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x[:, :1] + x[-1:],
        lambda x: x - x.split([1, x.shape[1] - 1], 1)[0],
        lambda x: x - x[:, :2].sum(1, keepdim=True) + x[:, :2].diff(),
    ],
)
def test_one_column_of_a_dynamic_axis_broadcasts(function):
    run = torch.compile(function, backend="npuc", dynamic=True)
    with report() as split:
        for x in (torch.randn(3, 5), torch.randn(4, 7)):
            torch.testing.assert_close(run(x), function(x))
    assert split.in_torch == []


def test_an_empty_operand_of_cat_keeps_it_on_the_array(interpreted):
    x = torch.randn(2, 3, 8)
    with report() as split:
        result = compiled(lambda x: torch.cat([torch.tensor([]), x], dim=-2) * 2)(x)
    assert torch.equal(result, x * 2) and split.in_torch == [] and len(split.kernels) == 1


def test_autograd_notices_what_a_kernel_writes():
    @npu.jit
    def double(x):
        x *= 2

    weight, saved = torch.ones(8, requires_grad=True), torch.ones(8)
    loss = (weight * saved).sum()
    double(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_behave_as_in_eager_torch_outside_no_grad(interpreted):
    layer = torch.nn.Linear(8, 8)

    def model(x):
        y = layer(x)
        return y, x * 2, (x + 1).view(2, 16), y.detach() + 1

    x = torch.randn(4, 8)
    got, expected = compiled(model)(x), model(x)
    assert [each.requires_grad for each in got] == [each.requires_grad for each in expected]
    torch.testing.assert_close(got[2].add_(1), expected[2] + 1)
    assert got[1].resize_(100).shape == (100,)


@pytest.mark.parametrize(
    ("name", "dtype", "dynamic"),
    [
        ("addmm", "f32", False),
        ("amax", "bf16", True),
        ("cat", "bool", False),
        ("clamp", "i32", False),
        ("nn.functional.embedding", "f32", False),
        ("bitwise_xor", "i32", True),
        ("softmax", "bf16", False),
        ("nn.functional.batch_norm", "bf16", False),
    ],
)
def test_a_sample_of_torchs_own_operator_tests(name, dtype, dynamic):
    outcome = judge(name, dtype, dynamic, most=3)
    assert outcome.faults == [] and outcome.on_npu


def test_the_operator_tests_notice_a_wrong_meaning(monkeypatch):
    from npuc.torch import operators

    monkeypatch.setitem(operators.MEANINGS, "aten.floor", npu.ceil)
    assert judge("floor", "f32", False, most=2, interpreted=True).faults
