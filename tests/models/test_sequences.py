"""Sequences over one KV cache, batches and drafts."""

import numpy as np
import pytest
from variants import SEED, SMALL, relative_error

import npuc as npu
from npuc.models import drafts
from npuc.models.cache import PAGE

CONFIG = SMALL | {"num_hidden_layers": 1, "max_position_embeddings": 1024}
LENGTH = 2 * PAGE + 22
TEXT = np.random.default_rng(0).integers(0, 70, LENGTH).tolist()


def loaded(sequences=3, config=CONFIG, **settings):
    return npu.models.load(config, seed=SEED, max_seq_len=LENGTH, sequences=sequences, **settings)


@pytest.fixture(scope="module")
def expected():
    """The logits after each token of the text, from a cache without pages."""
    return loaded(1).reference().prefill(TEXT, all_logits=True)


def test_a_batch_is_one_dispatch_and_gives_the_bits_of_each_alone(expected):
    model, lengths = loaded(), [PAGE - 1, 5, 2 * PAGE + 3]
    sequences = [model.sequence() for _ in lengths]
    for end in (2, PAGE + 9, LENGTH):  # In turns, so that no sequence's pages are adjacent.
        for sequence, length in zip(sequences, lengths, strict=True):
            if more := TEXT[len(sequence.context) : min(end, length)]:
                sequence.prefill(more)
    for step in range(3):
        at = [length + step for length in lengths]
        with npu.profile() as profile:
            together = model.decode_batch(sequences, [TEXT[n] for n in at])
        assert profile.dispatches == 1
        assert relative_error(together, expected[at]) < 0.02
    for sequence, n, row in zip(sequences, at, together, strict=True):
        sequence.truncate(n)
        np.testing.assert_array_equal(sequence.decode(TEXT[n]), row)


def test_a_shared_prefix_is_not_computed_again_and_not_overwritten(expected):
    model = loaded(2).reference()
    first, second = model.sequence(), model.sequence()
    first.prefill(TEXT[:-1])
    assert second._context.reuse(TEXT[:-9]) == 2 * PAGE
    second.truncate(PAGE + 7)
    second.prefill([1] * 60)
    assert relative_error(first.decode(TEXT[-1]), expected[-1]) < 1e-2
    second.truncate(PAGE + 7)
    assert relative_error(second.decode(TEXT[PAGE + 7]), expected[PAGE + 7]) < 1e-2


def test_a_second_turn_reads_only_its_new_tokens(monkeypatch):
    model = loaded(1).reference()
    sequence, read, engine = model.sequence(), [], model._pool.engine
    answer = sequence.generate(TEXT[:20], 4, stop=())
    prefill = engine.prefill
    monkeypatch.setattr(engine, "prefill", lambda s, n: read.append(s.tokens) or prefill(s, n))
    again = sequence.generate([*TEXT[:20], *answer, 7, 8], 3, stop=())
    assert read == [[answer[-1], 7, 8]]
    sequence.reset()
    assert model.generate([*TEXT[:20], *answer, 7, 8], 3, stop=()) == again


def test_a_full_cache_says_so_and_a_dropped_sequence_frees_it():
    model = loaded(1).reference()
    first, second = model.sequence(), model.sequence()
    first.prefill([1, 2])
    with pytest.raises(npu.NpuError, match="more `sequences`"):
        second.prefill([3])
    del first
    second.prefill([3])
    assert second.context == (3,)


def test_bad_batches_are_named_and_change_nothing():
    model = loaded().reference()
    one, full = model.sequence(), model.sequence()
    full.prefill(TEXT)
    for sequences, tokens, message in [
        ([], [], "list of this model's sequences"),
        ([loaded().sequence()], [1], "list of this model's sequences"),
        ([one, one], [1, 2], "only once"),
        ([one], [1, 2], "as many tokens"),
        ([one], [70], "out of range"),
        ([one, full], [1, 2], "past max_seq_len"),
    ]:
        with pytest.raises(npu.NpuError, match=message):
            model.decode_batch(sequences, tokens)
    assert (one.context, one._context.pages) == ((), [])
    with pytest.raises(npu.NpuError, match="length can be at most 0"):
        one.truncate(1)
    with pytest.raises(npu.NpuError, match="vocabulary has 71"):
        model.stream([1], 2, draft=loaded(config=CONFIG | {"vocab_size": 71}))


def test_an_int8_cache_has_pages_too(expected):
    sequence = loaded(kv_cache="int8").reference().sequence()
    sequence.prefill(TEXT[: PAGE + 6])
    assert relative_error(sequence.decode(TEXT[PAGE + 6]), expected[PAGE + 6]) < 0.05


@pytest.mark.parametrize("sequences", [1, 3])
def test_drafts_leave_greedy_tokens_as_they_are_in_fewer_dispatches(sequences):
    model, prompt = loaded(sequences), TEXT[: PAGE - 3]
    plain = model.generate(prompt, 10, stop=())
    with npu.profile() as profile:
        assert model.generate(prompt, 10, stop=(), draft=model.reference()) == plain
    assert profile.dispatches < 7
    assert list(model.context) == prompt + plain[:-1]
    tokens = model.stream(prompt, 10, stop=(), draft=model.reference())
    assert [next(tokens), next(tokens)] == plain[:2]
    tokens.close()
    assert list(model.context) == prompt + plain[:1]


def test_drafted_sampling_has_the_plain_distribution():
    """The third token's, against its exact probabilities. A draft is right about half the time."""
    model, prompt, runs = loaded(1).reference(), [3, 9, 3, 9], 100
    settings = {"temperature": 1.0, "top_k": 2, "stop": ()}
    sampler, paths = npu.models.Sampler(1.0, 2), {(): 1.0}
    for _ in range(3):
        longer = {}
        for path, p in paths.items():
            model.reset()
            for token, q in zip(
                *sampler.candidates(model.prefill(prompt + list(path))), strict=True
            ):
                longer[*path, int(token)] = p * q
        paths = longer
    small = model.reference()
    drawn = [tuple(model.generate(prompt, 3, seed=n, draft=small, **settings)) for n in range(runs)]
    assert set(drawn) <= set(paths)
    chi_square = sum((drawn.count(path) - runs * p) ** 2 / (runs * p) for path, p in paths.items())
    assert chi_square < 24.3  # Seven degrees of freedom pass that once in a thousand.
    assert drawn[:10] == [tuple(model.generate(prompt, 3, seed=n, **settings)) for n in range(10)]


def test_a_lookup_follows_the_longest_and_latest_repeat():
    assert drafts.looked_up([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3]) == [4, 5, 6]
    assert drafts.looked_up([2, 3, 4, 2, 3, 7, 8, 2, 3]) == [7, 8, 2]
    assert drafts.looked_up([5, 5, 5]) == [5, 5, 5]
    assert drafts.looked_up([1, 2, 3, 1]) == drafts.looked_up([1]) == []


def test_log_probabilities_are_the_models_own():
    model = loaded(1).reference()
    (choice,) = model.choices(TEXT[:5], 1, logprobs=2, temperature=3.0, seed=1)
    model.reset()
    logs = np.log((e := np.exp(model.prefill(TEXT[:5]).astype(float))) / e.sum())
    assert choice.logprob == pytest.approx(logs[choice.token])
    assert [token for token, _ in choice.likeliest] == list(np.argsort(-logs)[:2])
