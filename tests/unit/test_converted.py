"""Each family's GGUF, as llama.cpp's converter wrote it: its logits, its states and its router."""

import numpy as np
import pytest
from converted_models import CONTEXT, NAMES, TOKENS, gguf_of, logits_of
from support import all_outputs, engine_for, pack, relative_error, restore, snapshot_of

from pinfer_tune.engine.generation import continuation
from pinfer_tune.engine.sampler import Sampler
from pinfer_tune.model.sampling import GREEDY

ROUTERS = ["qwen3.5-moe", "gpt-oss", "gemma4", "minimax-m2", "deepseek-v3"]
CANNOT_REWIND = ["qwen3.5-moe", "gpt-oss"]
OTHER = np.random.default_rng(1).integers(0, 256, 70).tolist()


@pytest.fixture(scope="module")
def store_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    return lambda name, quant="own": pack(gguf_of(name), root, quant)


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_llama_cpps_and_the_same_in_any_steps(store_of, name):
    engine = engine_for(store_of(name), context=CONTEXT, chunk_size=64)
    found = all_outputs(engine, TOKENS, 64)
    assert relative_error(found, logits_of(name)) < 2e-3
    np.testing.assert_array_equal(all_outputs(engine, TOKENS), found)
    alone = engine_for(store_of(name), context=CONTEXT, threads=1)
    np.testing.assert_array_equal(all_outputs(alone, TOKENS, 5), found)


@pytest.mark.parametrize("name", NAMES)
def test_sequences_in_one_step_get_the_logits_of_each_alone(store_of, name):
    knobs = {"hot_neuron_threshold": 0, "cache_size": 60_000, "prefetch_depth": 1}
    engine, texts = (
        engine_for(store_of(name), context=CONTEXT, **knobs),
        (TOKENS, OTHER, TOKENS[::-1]),
    )
    expected = [all_outputs(engine, text, 16) for text in texts]
    starts, sequences = (3, 50, 33), [engine.new_sequence() for _ in texts]
    for sequence, text, start in zip(sequences, texts, starts, strict=True):
        engine.prefill(text[:start], sequence)
    buffer = np.zeros((2, -(-expected[0].shape[1] // 8) * 8), np.float32)
    for step in range(12):
        places = [start + step for start in starts]
        engine.decode_together(
            {s: t[at] for s, t, at in zip(sequences, texts, places, strict=True)}
        )
        for found, own, at in zip(engine.all_logits(buffer), expected, places, strict=True):
            np.testing.assert_array_equal(found, own[at])


@pytest.mark.parametrize("name", [*CANNOT_REWIND, "qwen3.8", "deepseek-v3", "smollm3"])
@pytest.mark.parametrize("shared", [5, 44, 58, 60])
def test_a_copy_of_a_prefix_goes_on_as_a_new_sequence_does(store_of, name, shared):
    engine, prompt = engine_for(store_of(name), context=CONTEXT), TOKENS[:shared] + OTHER[:9]
    expected = all_outputs(engine, prompt, 16)[-1]
    source, copy = engine.new_sequence(), engine.new_sequence()
    source.keep_prefix_of(TOKENS[:60])
    engine.prefill(TOKENS[:60], source)
    reusable = source.history.reusable(prompt, engine.store.architecture, CONTEXT)
    copy.copy_prefix(source, prompt)
    assert (copy.position, source.position) == (reusable, 60)
    assert reusable >= 44 or shared == 5
    engine.prefill(prompt[reusable:], copy)
    np.testing.assert_array_equal(engine.output(), expected)


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "gemma4", "deepseek-v3"])
def test_quantised_kernels_agree_with_their_twins(store_of, name):
    native, twin = (
        all_outputs(engine_for(store_of(name, "q8_0"), backend, CONTEXT), TOKENS, 16)
        for backend in ("native", "reference")
    )
    errors = [relative_error(*pair) for pair in zip(native, twin, strict=True)]
    assert 0 < np.median(errors) < 0.05  # rounded inputs send a few tokens to other experts


@pytest.mark.parametrize("name", ROUTERS)
def test_look_ahead_guesses_most_of_the_experts_that_are_used(store_of, name):
    knobs = {"hot_neuron_threshold": 0, "cache_size": 60_000, "prefetch_depth": 1}
    engine = engine_for(store_of(name), context=CONTEXT, **knobs)
    routed = [i for i, ffn in enumerate(engine.store.architecture.ffns) if i and ffn.top_k]
    guessed, recalls = {}, []

    def compare(layer, step):
        if layer in routed:
            recalls.append(np.isin(engine.ffn.needed.ids, guessed[layer]).mean())
        if layer + 1 in routed:
            guessed[layer + 1] = engine.ffn.layers[layer + 1].selector.guess(step).ids.copy()

    engine.ffn.after_layer = compare
    all_outputs(engine, TOKENS)
    assert np.mean(recalls) > 0.1 + engine.store.architecture.main_ffn.active_share


@pytest.mark.parametrize("name", ROUTERS)
def test_cache_aware_routing_reads_less_and_agrees_with_its_twin(store_of, name):
    layers = len(store_of(name).architecture.layers)
    knobs = {"context": CONTEXT, "hot_neuron_threshold": 0}
    exact = engine_for(store_of(name), **knobs)
    native, twin = (
        engine_for(store_of(name), backend, routing_slack=(0.15,) * layers, **knobs)
        for backend in ("native", "reference")
    )
    expected, found, of_twin = (all_outputs(one, TOKENS) for one in (exact, native, twin))
    assert 0.5 < native.counters().misses / exact.counters().misses < 0.98
    assert relative_error(found, of_twin) < 2e-3 < relative_error(found, expected)


def test_a_windowed_layer_keeps_only_its_window(store_of):
    model = store_of("gpt-oss").architecture
    windowed, full = model.mixers
    assert windowed.state_bytes(100_000) == windowed.state_bytes(32) == full.state_bytes(32)
    states = engine_for(store_of("gpt-oss"), context=CONTEXT).sequence.states
    assert [state.nbytes for state in states.layers] == [8192, 32768]
    assert model.state_bytes(CONTEXT) == 2 * 8192 + 32768  # with the window's checkpoint


def test_latent_attention_caches_one_short_vector_for_all_heads(store_of):
    states = engine_for(store_of("deepseek-v3"), context=CONTEXT).sequence.states
    assert {state.nbytes for state in states.layers} == {CONTEXT * (16 + 8) * 2}


@pytest.fixture(params=[(n, b) for n in CANNOT_REWIND for b in ("native", "reference")], ids=str)
def engine(request, store_of):
    name, backend = request.param
    return engine_for(store_of(name), backend, CONTEXT, chunk_size=16)


def answer(engine, prompt, length=1):
    """How much of the prompt was not read again. The logits must be a new sequence's."""
    kept = engine.sequence.keep_prefix_of(prompt[:-1])
    tokens = continuation(engine, prompt, Sampler(GREEDY), length, reuse=True)
    next(tokens)
    found = engine.output().copy()
    list(tokens)
    engine.prefill(prompt, engine.new_sequence())
    assert relative_error(found, engine.output()) < 1e-3
    return kept


def test_the_next_turn_goes_on_from_near_the_end_of_the_last_prompt(engine):
    """As when a template leaves out the model's thinking, and the tokens that open it."""
    assert answer(engine, TOKENS, 60) == 0
    second = TOKENS[:-4] + OTHER[:20]
    assert answer(engine, second, 50) == len(TOKENS) - 17
    assert answer(engine, second, 50) == len(second) - 17  # the same request again


def test_questions_about_one_document_read_it_twice_at_most(engine):
    kept = [answer(engine, TOKENS + OTHER[i : i + 25], 40) for i in range(4)]
    assert kept == [0, 0, len(TOKENS) - 16, len(TOKENS) - 16]


def test_any_series_of_prompts_gives_the_logits_of_each_alone(engine):
    rng, prompt = np.random.default_rng(2), TOKENS
    for _ in range(12):
        fresh = rng.integers(0, 256, rng.integers(1, 30)).tolist()
        prompt = (prompt[: max(len(prompt) - int(rng.choice([0, 3, 20, 45])), 0)] + fresh)[:100]
        answer(engine, prompt, int(rng.choice([1, 25])))


def test_a_prompt_that_was_restored_half_read_still_gets_its_checkpoint(engine):
    engine.sequence.keep_prefix_of(TOKENS[:-1])
    engine.prefill(TOKENS[:20])
    assert engine.sequence.history.is_continued_by(TOKENS)
    restore(engine.sequence, snapshot_of(engine.sequence))
    assert answer(engine, TOKENS, 60) == 20
    assert answer(engine, TOKENS[:-4] + OTHER[:20]) == len(TOKENS) - 17


def test_a_snapshot_restores_a_state_that_cannot_rewind(engine):
    engine.prefill(TOKENS)
    snapshot = snapshot_of(engine.sequence)
    engine.decode(7)
    expected = engine.output().copy()
    engine.prefill(OTHER[:60])
    for sequence in (engine.sequence, engine.new_sequence()):
        restore(sequence, snapshot)
        engine.decode(7, sequence)
        np.testing.assert_array_equal(engine.output(), expected)


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_a_step_that_fails_leaves_no_half_updated_state(engine, steps):
    """The third step is the one that saves the checkpoint."""
    remaining = iter(range(steps - 1))

    def interrupt(layer, step):
        if layer == 0 and next(remaining, None) is None:
            raise KeyboardInterrupt

    engine.ffn.after_layer = interrupt
    with pytest.raises(KeyboardInterrupt):
        answer(engine, TOKENS)
    engine.ffn.after_layer = None
    answer(engine, TOKENS)
