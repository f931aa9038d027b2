"""SmolLM2 with its real weights, which these tests download, and the examples about models."""

import runpy
from pathlib import Path
from typing import Any

import pytest
from reference_logits import compare, forced, reference

import npuc as npu
from npuc.dialect.structures import leaves

EXAMPLES = Path(__file__).parents[2] / "examples"
NAME = "smollm2-135m"
DATA = reference(NAME)
CASES = {case["name"]: case for case in DATA["cases"]}


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(scope="module")
def folder() -> Path:
    try:
        return npu.models.Checkpoint(DATA["model"]).folder
    except npu.NpuError as error:
        if "download" not in error.message:
            raise
        pytest.skip(error.message)


def test_the_tokenizer_gives_the_tokens_of_transformers(folder: Path) -> None:
    tokenizer = npu.models.Tokenizer(folder)
    for case in CASES.values():
        assert tokenizer.encode(case["prompt"]) == case["prompt_ids"]
    messages = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": "Why does ice float on water?"},
    ]
    assert tokenizer.chat(messages) == CASES["chat"]["prompt_ids"]


def test_smollm2_agrees_with_transformers(folder: Path) -> None:
    model, case = npu.models.load(folder, prefill_chunk=4), CASES["short"]
    logits = forced(model, case, steps=3)
    assert compare(logits, case).holds(NAME)
    assert not compare(logits[::-1], case).holds(NAME)

    with npu.profile() as step:
        model.decode(1)
    weights = model.weights
    needed = sum(t.nbytes for t in leaves([weights.embedding, weights.layers]) if t is not None)
    assert (step.dispatches, step.compilations, step.configurations) == (1, 0, 0)
    assert needed < step.ddr_bytes < 1.1 * needed


@pytest.mark.parametrize("real", [False, True])
def test_the_mlp_example(real: bool, target: str, request: pytest.FixtureRequest) -> None:
    mlp = example("mlp")
    if real:
        request.getfixturevalue("folder")
    arguments = mlp["real_arguments"](mlp["SENTENCE"]) if real else mlp["seeded_arguments"]()
    error, profile = mlp["run"](arguments, target=target)
    assert error < 0.006
    assert profile.dispatches == 1
    assert profile.configurations <= 1  # None if the last call left it loaded.


def test_the_decoder_example(target: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert example("llama_decoder")["main"](["--check", "--target", target]) == 0
    tokens = capsys.readouterr().out.partition("[")[2].partition("]")[0].split(", ")
    assert len(set(tokens)) == 4


def test_the_decoder_example_fails_without_rope() -> None:
    decoder = example("llama_decoder")
    model, checkpoint = decoder["load"]()
    table = model.weights.rotations.numpy()
    table[:] = table[0]
    model.weights.rotations.assign(table)
    assert not decoder["run"](model, checkpoint)
