"""Small decoders against transformers, and what a model promises about its context."""

import dataclasses
import json
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file
from variants import (
    IDS,
    POSITIONS,
    SEED,
    VARIANTS,
    drawn_tensors,
    expected_logits,
    relative_error,
    write_config,
)

import npuc as npu
from npuc.models import Model
from npuc.models.decoder import KEY_BLOCK
from npuc.runtime.execution.call import FirstCall

TOLERANCE = 0.02  # Relative L2. Any two variants differ by over 0.2.
PLANNING = "npuc.runtime.execution.runner.FirstCall"
PROMPT = len(IDS) - 2


def load(folder: Path, variant: str = "untied", **settings: Any) -> Model:
    settings = {"seed": SEED, "max_seq_len": 32, "prefill_chunk": 16, **settings}
    return npu.models.load(write_config(folder, **VARIANTS[variant]), **settings)


def logits_of(model: Model) -> np.ndarray:
    """Two chunks of prompt, and then two decode steps."""
    rows = [*model.prefill(IDS[:PROMPT], all_logits=True), *map(model.decode, IDS[PROMPT:])]
    return np.stack(rows)[POSITIONS]


@pytest.fixture
def model(tmp_path: Path) -> Model:
    return load(tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_means_what_it_does_in_transformers(tmp_path: Path, variant: str) -> None:
    logits = load(tmp_path, variant).reference().prefill(IDS, all_logits=True)[POSITIONS]
    close = [v for v in VARIANTS if relative_error(logits, expected_logits(v)) < 10 * TOLERANCE]
    assert relative_error(logits, expected_logits(variant)) < TOLERANCE
    assert close == [variant]


@pytest.mark.parametrize("variant", ["untied", "biases", "mistral", "experts"])
def test_a_variant_on_the_device(tmp_path: Path, variant: str) -> None:
    assert relative_error(logits_of(load(tmp_path, variant)), expected_logits(variant)) < TOLERANCE


def test_experts_end_one_dispatch_a_layer_and_only_the_chosen_are_read(tmp_path: Path) -> None:
    changes = VARIANTS["experts"] | {"num_local_experts": 32, "intermediate_size": 256}
    model = npu.models.load(write_config(tmp_path, **changes), seed=0, max_seq_len=32)
    with npu.profile() as profile:
        model.decode(1)
    expert_bytes = 3 * 256 * 64 * 2
    assert profile.dispatches == 2 + 1
    assert profile.configurations <= 1
    assert 2 * 2 * expert_bytes < profile.ddr_bytes < 2 * 4 * expert_bytes


@pytest.mark.parametrize(("weights", "kv_cache"), [("q4_0", "bf16"), ("q8_0", "int8")])
def test_packed_weights_act_as_their_values(tmp_path: Path, weights: str, kv_cache: str) -> None:
    model = load(tmp_path, weights=weights, kv_cache=kv_cache)
    tensors = {
        name: npu.quantize(tensor, weights).numpy().astype(np.float32)
        if tensor.ndim == 2 and "embed" not in name
        else tensor
        for name, tensor in drawn_tensors(tmp_path).items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    expected = logits_of(load(tmp_path, seed=None).reference())
    # A row in int8 has 8 bits for its largest element, where bf16 has 8 for each.
    assert relative_error(logits_of(model), expected) < TOLERANCE * (2 if kv_cache == "int8" else 1)
    assert [
        len(executable.configurations) for executable in model.compile(plan=False).values()
    ] == [1, 1]


def test_a_decode_step_is_one_dispatch_of_a_patched_stream(tmp_path: Path) -> None:
    model = load(tmp_path, max_seq_len=KEY_BLOCK + 3, prefill_chunk=200)
    ids = np.random.default_rng(0).integers(70, size=KEY_BLOCK + 3)
    expected = model.reference().prefill(ids, all_logits=True)
    model.compile(plan=False)
    model.prefill(ids[:-6])
    for position in range(len(ids) - 6, len(ids)):
        with npu.profile() as profile, mock.patch(PLANNING, wraps=FirstCall) as planning:
            logits = model.decode(ids[position])
        assert planning.called == (position in (len(ids) - 6, KEY_BLOCK))
        assert (profile.dispatches, profile.compilations) == (1, 0)
        assert profile.configurations <= (position == len(ids) - 6)  # The prompt had its own.
        assert relative_error(logits, expected[position]) < TOLERANCE


def test_a_prompt_may_come_in_pieces(model: Model) -> None:
    for piece in np.split(IDS, [1, 19]):
        logits = model.prefill(piece)
    assert logits.dtype == np.float32
    assert model.context == tuple(IDS)
    assert relative_error(logits, expected_logits("untied")[-1]) < TOLERANCE


def test_generate_starts_afresh_and_takes_the_best_token(model: Model) -> None:
    model.prefill(IDS[5:])
    tokens = model.generate(IDS[:4], 5)
    assert model.context == (*IDS[:4], *tokens[:-1])
    model.reset()
    logits = [model.prefill(IDS[:4]), *map(model.decode, tokens[:-1])]
    assert tokens == [row.argmax() for row in logits]
    assert model.generate(IDS[:4], 0) == []


def test_generate_ends_with_the_end_of_text(tmp_path: Path, model: Model) -> None:
    tokens = model.generate(IDS[:4], 5)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[2]}))
    ending = load(tmp_path)
    assert ending.generate(IDS[:4], 5) == tokens[: tokens.index(tokens[2]) + 1]
    assert ending.generate(IDS[:4], 5, stop=()) == tokens


def test_sampling_follows_its_seed(model: Model) -> None:
    first, again, other = (model.generate([1], 6, temperature=2.0, seed=n) for n in (0, 0, 1))
    assert first == again != other
    assert model.generate([1], 6, temperature=2.0, top_k=1) == model.generate([1], 6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.prefill([]), "empty"),
        (lambda m: m.prefill([1] * 17 + [70]), "70 is out of range"),
        (lambda m: m.prefill([1.0]), "integer, not 1.0"),
        (lambda m: m.prefill(np.ones((1, 2), int)), r"integer, not \[1, 1\]"),
        (lambda m: m.prefill("Hello"), "list of token ids"),
        (lambda m: m.prefill([1] * 24), "max_seq_len, which is 32"),
        (lambda m: m.decode(-1), "-1 is out of range"),
        (lambda m: m.decode(True), "integer"),
        (lambda m: m.generate([], 3), "empty"),
        (lambda m: m.generate([1], -1), "max_new_tokens"),
        (lambda m: m.generate([1, 2], 32), "max_seq_len"),
        (lambda m: m.generate([1], 3, top_p=0), "top_p"),
        (lambda m: m.generate([1], 3, stop=2), "stop"),
    ],
)
def test_bad_input_leaves_the_context_as_it_was(model: Model, call: Any, words: str) -> None:
    model.prefill(IDS[:9])
    with pytest.raises(npu.NpuError, match=words):
        call(model)
    assert model.context == tuple(IDS[:9])
    assert relative_error(model.decode(IDS[9]), expected_logits("untied")[1]) < TOLERANCE


def test_a_full_context_takes_no_more(model: Model) -> None:
    assert len(model.generate([1] * 30, 3)) == 3
    with pytest.raises(npu.NpuError, match="32 tokens, so 1 more go past max_seq_len"):
        model.decode(1)


def test_a_failed_call_leaves_nothing_in_the_cache(model: Model) -> None:
    table = model.weights.embedding.numpy()
    broken = next(token for token in range(70) if token not in IDS)
    table[broken] = np.nan
    model.weights.embedding.assign(table)
    model.prefill(IDS[:9])
    with pytest.raises(npu.NpuError, match="not finite"):
        model.prefill([1, 2, broken, *[3] * 16])
    assert relative_error(model.decode(IDS[9]), expected_logits("untied")[1]) < TOLERANCE


def test_other_weights_of_the_same_shape_are_not_mistaken_for_the_last(model: Model) -> None:
    logits = model.decode(1)
    negated = npu.to_device(-model.weights.head.numpy())
    other = Model(model.config, dataclasses.replace(model.weights, head=negated), model.setup)
    np.testing.assert_array_equal(other.decode(1), -logits)
