"""Small seeded models of transformers, each as one kernel."""

import copy

import pytest

import npuc as npu

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from npuc.torch import report  # noqa: E402

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": 99, "max_position_embeddings": 40, "pad_token_id": 1}
PICTURE = {**SIZES, "image_size": 16, "patch_size": 8}
WHISPER = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
ARCHITECTURES = {
    "bert": TEXT,
    "roberta": TEXT,
    "llama": {**TEXT, "num_key_value_heads": 1, "use_cache": False},
    "gpt2": {**TEXT, "use_cache": False},
    "vit": PICTURE,
    "dinov2": {**PICTURE, "image_size": 24},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "patch_size": 2},
    "whisper": {**WHISPER, "decoder_layers": 0, "num_mel_bins": 8, "max_source_positions": 12},
}


def seeded(kind):
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind])
    model = transformers.AutoModel.from_config(config).eval()
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    if kind == "whisper":
        return model.encoder, {"input_features": torch.randn(1, 8, 24)}
    if "vocab_size" not in ARCHITECTURES[kind]:
        return model, {"pixel_values": torch.randn(2, 3, 16, 16)}
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    return model, {"input_ids": torch.randint(2, 99, (2, 7)), "attention_mask": mask}


def run_whole(model, inputs, **options):
    with torch.no_grad(), report() as split:
        result = torch.compile(model, backend="npuc", options={"strict": True, **options})(**inputs)
    assert len(split.kernels) == 1
    return result[0], split


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_model_is_one_kernel_with_torchs_result(kind, interpreted):
    model, inputs = seeded(kind)
    torch.testing.assert_close(
        run_whole(model, inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["bert", "resnet"])
def test_in_bf16_it_is_as_near_to_f32_as_eager_torch_is(kind):
    model, inputs = seeded(kind)
    narrow = copy.deepcopy(model).bfloat16()
    rounded = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    with npu.profile() as profile:
        got, _ = run_whole(narrow, rounded)
    exact = model(**inputs)[0]
    assert (got - exact).norm() <= 1.5 * (narrow(**rounded)[0] - exact).norm()
    assert profile.configurations <= 1
    assert all("modeling_" in line or "npuc" not in line for line in map(str, profile.timing.lines))


@pytest.mark.parametrize("options", [{"products": "bf16"}, {"weights": "q8_0"}], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "vit"])
def test_narrower_products_and_weights(kind, options, interpreted):
    model, inputs = seeded(kind)
    (got, split), exact = run_whole(model, inputs, **options), model(**inputs)[0]
    assert got.dtype == exact.dtype and 1e-5 < (got - exact).norm() / exact.norm() < 0.02
    assert split.uploaded_bytes < 0.85 * sum(x.nbytes for x in model.parameters())


def test_large_f32_products_get_one_note(interpreted):
    with pytest.warns(npu.HintWarning, match='"products": "bf16"') as notes, torch.no_grad():
        torch.compile(lambda x: (x @ x) @ x, backend="npuc")(torch.ones(400, 400))
    assert len(notes) == 1


def test_folded_work_follows_a_weight_that_changes(interpreted):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    compiled, x = torch.compile(model, backend="npuc"), torch.randn(1, 3, 5, 5)
    with torch.no_grad(), report() as split:
        for variance in (1.0, 9.0):
            model[1].running_var.data.fill_(variance)
            torch.testing.assert_close(compiled(x), model(x))
    assert not any("batch_norm" in name or "rsqrt" in name for name in split.kernels[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same_tokens(cache, interpreted):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).eval()
    ids, settings = torch.tensor([[5, 6, 7]]), {"cache_implementation": cache, "max_new_tokens": 4}
    expected = model.generate(ids, disable_compile=True, **settings)
    model.forward = torch.compile(model.forward, backend="npuc")
    with report() as split:
        assert model.generate(ids, disable_compile=True, **settings).tolist() == expected.tolist()
    assert len(split.kernels) == len(split.graphs)
    assert {each.operator for each in split.in_torch} <= {"aten.add.Tensor", "aten.arange.default"}


@pytest.mark.parametrize("trusts", [False, True])
def test_a_buffer_that_is_updated_stays_on_the_device(trusts):
    def step(cache, place, row):
        return cache.index_copy_(0, place, row).sum(0)

    compiled, (ours, theirs) = (
        torch.compile(step, backend="npuc", options={"trust_versions": trusts}),
        (torch.zeros(64, 8) for _ in "ot"),
    )
    with report() as split:
        for place in (3, 9, 3):
            given = torch.tensor([place]), torch.randn(1, 8)
            torch.testing.assert_close(compiled(ours, *given), step(theirs, *given))
            assert torch.equal(ours, theirs)
        assert split.uploaded_bytes == ours.nbytes
        ours.zero_()
        torch.testing.assert_close(compiled(ours, *given), given[1][0])
        with pytest.raises(IndexError):
            compiled(ours, torch.tensor([64]), given[1])
        torch.testing.assert_close(compiled(ours, *given), given[1][0])


def test_int64_runs_on_the_array_where_its_range_is_known(interpreted):
    def positions(x, mask):
        return x + ((mask > 0).cumsum(0) * 2 - 1 + torch.arange(x.shape[0]))

    given = torch.randn(5), torch.tensor([1, 1, 0, 1, 0])
    got = torch.compile(positions, backend="npuc", options={"strict": True})(*given)
    torch.testing.assert_close(got, positions(*given))
    large = torch.compile(lambda x, m: x + (m > 0).long() * 2**30 * 4, backend="npuc")
    with pytest.warns(UserWarning, match="int32"):
        torch.testing.assert_close(large(*given), given[0] + given[1] * 2.0**32)


def test_a_folded_int64_beyond_i32_stays_in_torch(interpreted):
    def chosen(x):
        return torch.where(torch.arange(3) * 2**40 > x.long(), x, -x)

    with pytest.warns(UserWarning, match="int64"):
        assert torch.compile(chosen, backend="npuc")(torch.ones(3)).tolist() == [-1, 1, 1]


def test_an_argument_is_written_only_after_the_kernel_has_read_it(interpreted):
    def shifted(x, y):
        result = x + torch.erfinv(torch.erfinv(y * 0.5))
        x.copy_(y)
        return result

    ours, theirs, y = torch.ones(4), torch.ones(4), torch.full((4,), 0.3)
    with pytest.warns(UserWarning, match="erfinv"):
        torch.testing.assert_close(
            torch.compile(shifted, backend="npuc")(ours, y), shifted(theirs, y)
        )
    assert torch.equal(ours, y)
