"""A sequence owns its state, and a step says whether it reads a prompt or decodes."""

import numpy as np
import pytest
from support import all_outputs, engine_for, make_checkpoint, pack, restore, snapshot_of

from pinfer_tune import InputError

FIRST, SECOND = np.random.default_rng(0).integers(0, 259, (2, 19)).tolist()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("windows")
    return pack(make_checkpoint(root / "model", "gemma3_text"), root)


@pytest.fixture(params=["native", "reference"])
def engine(request, store):
    return engine_for(store, request.param, context=30)


def decoded(engine, tokens, sequence=None):
    found = []
    for token in tokens:
        engine.decode(token, sequence)
        found.append(engine.output().copy())
    return np.array(found)


def test_sequences_that_take_turns_do_not_disturb_each_other(engine):
    expected = [all_outputs(engine, text) for text in (FIRST, SECOND)]
    sequences = [engine.new_sequence(), engine.new_sequence()]
    for place in range(len(FIRST)):
        for text, sequence, own in zip((FIRST, SECOND), sequences, expected, strict=True):
            np.testing.assert_array_equal(decoded(engine, [text[place]], sequence)[0], own[place])


@pytest.mark.parametrize("length", [0, 5, 8, 11])
def test_a_snapshot_outlives_its_sequence_being_overwritten(engine, length):
    expected = all_outputs(engine, FIRST)[length:]
    all_outputs(engine, FIRST[:length])
    if not length:
        engine.sequence.reset()
    snapshot = snapshot_of(engine.sequence)
    all_outputs(engine, SECOND)
    for sequence in (engine.sequence, engine.new_sequence(), engine.sequence):
        restore(sequence, snapshot)
        assert sequence.position == length
        np.testing.assert_array_equal(decoded(engine, FIRST[length:], sequence), expected)


def test_attention_keeps_the_part_of_a_text_that_another_shares(engine):
    text = FIRST[:7] + SECOND[7:]
    expected = all_outputs(engine, text)[7:]
    all_outputs(engine, FIRST)
    assert engine.sequence.keep_prefix_of(text) == 7
    np.testing.assert_array_equal(decoded(engine, text[7:]), expected)


def test_each_sequence_has_the_whole_context(engine):
    engine.prefill(FIRST)
    engine.prefill(FIRST, engine.new_sequence())
    with pytest.raises(InputError, match="38 tokens do not fit the context of 30"):
        engine.prefill(FIRST)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_prompt_read_one_token_at_a_time_is_not_taken_for_decoding(tmp_path, backend):
    store = pack(
        make_checkpoint(tmp_path, "mixtral", num_local_experts=12, num_experts_per_tok=4), tmp_path
    )
    knobs = {"hot_neuron_threshold": 0, "prefetch_depth": 1, "cache_size": 400_000, "chunk_size": 1}
    exact, slack = (engine_for(store, backend, routing_slack=(s,), **knobs) for s in (0, 5))
    expected = all_outputs(exact, FIRST)[-1]
    slack.prefill(FIRST)
    np.testing.assert_array_equal(slack.output(), expected)
    assert slack.counters().prefetches == 0 < exact.counters().prefetches
    assert not np.array_equal(all_outputs(slack, FIRST)[-1], expected)
