"""What a compiled graph keeps between calls, and int64 values near the end of i32."""

import gc
import warnings

import pytest

import npuc as npu

torch = pytest.importorskip("torch")

from npuc.torch import custom_op, report  # noqa: E402


class Scale(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((64,), float(value)), requires_grad=False)

    def forward(self, x):
        return x * (self.w + 1)


def compiled(function, **options):
    return torch.compile(function, backend="npuc", options=options)


def test_a_module_at_the_address_of_a_dead_one_has_its_own_weights():
    memory = torch.zeros(64).numpy()
    for value in range(3):
        memory[:], module = value, Scale(0)
        module.w = torch.nn.Parameter(torch.from_numpy(memory), requires_grad=False)
        assert compiled(module, trust_versions=True)(torch.ones(64))[0] == value + 1
        del module
        gc.collect()


def test_modules_that_share_a_graph_send_their_weights_once():
    first, second = compiled(Scale(1)), compiled(Scale(2))
    second(first(torch.ones(64)))
    with report() as later:
        assert second(first(torch.ones(64)))[0] == 6
    assert later.uploaded_bytes == 0


LARGE = torch.tensor([2 * 10**9] * 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x > 0, 1e10),
        lambda x: torch.full_like(x, 1e10),
        lambda x: (x * 0).index_put((x * 0,), x, accumulate=True),
        lambda x: (x.int().long() + x.int().flip(0).long()).float() * 2,
        lambda x: ((y := x.int().long()) + y).float() * 2,
        lambda x: (x.int().long() + 2**29).float() * 2,
    ],
)
def test_int64_beyond_i32_is_left_to_torch(function):
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(compiled(function)(LARGE), function(LARGE))


def test_an_argument_beyond_i32_is_named_by_its_shape_and_value():
    with pytest.raises(npu.NpuError, match=r"^an int64 tensor of shape \[2\] holds 17000000000"):
        compiled(lambda x: x.float() / 1000)(torch.tensor([17 * 10**9, 5]))


def test_a_custom_op_numbers_its_results_as_in_eager_torch():
    @npu.jit
    def sparse(x):
        return None, x + 1, x + 2

    op = custom_op("state_tests::sparse", sparse, returns=2)
    with warnings.catch_warnings(action="ignore"):
        assert compiled(lambda x: op(x)[1] * 2)(torch.zeros(4)).tolist() == [4] * 4
