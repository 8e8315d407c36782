"""A long prompt goes through a layer at a time, in memory that the cache shares with it."""

import gc
from threading import Event

import numpy as np
import pytest
from support import all_outputs, engine_for, make_checkpoint, pack, relative_error

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import AbandonedError
from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.system import native
from pinfer_tune.system.process import rss_bytes
from pinfer_tune.system.units import MIB

CONTEXT, LENGTH = 1024, 700
TOKENS = np.random.default_rng(0).integers(0, 256, CONTEXT).tolist()
SHAPE = {"num_hidden_layers": 10, "num_local_experts": 16, "intermediate_size": 1024}
STREAMED = {"cluster_size": 1024, "hot_neuron_threshold": 0, "cache_size": 36 * MIB}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("long")
    return pack(make_checkpoint(root / "model", "mixtral", **SHAPE), root)


def logits_after(engine, length=LENGTH):
    engine.prefill(TOKENS[:length])
    found = [engine.output().copy()]
    for token in TOKENS[length : length + 80]:  # past the end of a span, where the cache shrinks
        engine.decode(token)
        found.append(engine.output().copy())
    return np.array(found)


def test_a_long_prompt_reads_each_expert_once(store):
    engine = engine_for(store, context=CONTEXT, **STREAMED)
    engine.prefill(TOKENS[:LENGTH])
    counters, experts_bytes = engine.counters(), store.packing.record_bytes
    assert 2 * STREAMED["cache_size"] < experts_bytes
    assert 0.8 * experts_bytes < engine.ffn.residency.counters().read_bytes < 1.05 * experts_bytes
    assert counters.prefetch_hits > counters.misses  # behind the layer before


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    "knobs",
    [
        STREAMED,
        STREAMED | {"cluster_size": 96, "cache_policy": "window", "threads": 3},
        STREAMED | {"cache_size": 0},
        {"chunk_size": 1000},
    ],
)
def test_any_chunk_and_cache_give_the_bits_of_decoding(store, knobs, kv_type):
    plain = engine_for(store, context=CONTEXT, threads=1, kv_type=kv_type)
    expected = all_outputs(plain, TOKENS[: LENGTH + 80])[LENGTH - 1 :]
    found = logits_after(engine_for(store, context=CONTEXT, kv_type=kv_type, **knobs))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_attention_over_several_spans_agrees_with_its_twin(tmp_path, kind, kv_type):
    store = pack(make_checkpoint(tmp_path / "model", kind), tmp_path)
    found, twin, exact = (
        logits_after(engine_for(store, backend, CONTEXT, kv_type=one))
        for backend, one in (("native", kv_type), ("reference", kv_type), ("reference", "f16"))
    )
    assert relative_error(found, twin) < 2e-3
    if kv_type == "q8_0":
        assert relative_error(found, twin) < relative_error(found, exact) / 2
        assert 0 < np.mean(list(map(kl_divergence, exact, found))) < 5e-3


def test_a_prompt_leaves_the_experts_of_its_last_tokens_in_every_layer(store):
    engine = engine_for(store, context=CONTEXT, **STREAMED)
    engine.prefill(TOKENS[:300] + [7] * 300)
    before = engine.counters()
    engine.decode(7)
    assert (engine.counters() - before).hit_rate == 1


def test_the_kv_cache_lends_its_memory_until_it_fills(store):
    engine = engine_for(store, context=64 * CONTEXT, **STREAMED | {"cache_size": 0})
    at_first, slot_bytes = engine.ffn.residency.slot_count, store.layout.bytes_of(1024)
    lent_bytes = min(store.architecture.state_bytes(64 * CONTEXT), store.packing.record_bytes)
    assert at_first * slot_bytes > 0.9 * lent_bytes
    engine.make_room(engine.context)
    assert engine.ffn.residency.slot_count == 1
    engine.decode(1)
    assert engine.ffn.residency.slot_count == at_first


def test_quality_is_measured_in_the_cache_of_a_full_context(store):
    params = engine_for(store, **STREAMED | {"cache_size": 0}).ffn.params
    spec = EngineSpec(store.folder, None, "native", 64 * CONTEXT, params)
    assert open_engine(spec, full_context=True).ffn.residency.slot_count == 1


def test_memory_changes_hands_without_growing(store):
    """With the collector off, so that only what is freed at once counts as given back."""
    engine = engine_for(store, context=4 * CONTEXT, **STREAMED)
    logits_after(engine)
    native.lib.pt_os_trim()
    gc.disable()
    try:
        engine.sequence.reset()
        engine.decode(1)
        sizes = [rss_bytes()]
        for _ in range(4):
            engine.prefill(TOKENS[:900])
            sizes.append(rss_bytes())
            engine.decode(1)
            sizes.append(rss_bytes())
    finally:
        gc.enable()
    assert max(sizes) - sizes[0] < MIB


class SetAfter(Event):
    def __init__(self, checks):
        super().__init__()
        self.checks = checks

    def is_set(self):
        self.checks -= 1
        return self.checks < 0


def test_an_abandoned_turn_does_not_cost_a_windowed_model_its_conversation(tmp_path):
    store = pack(make_checkpoint(tmp_path / "model", "gemma3_text", num_hidden_layers=6), tmp_path)
    engine = engine_for(store, context=CONTEXT, chunk_size=256)
    engine.prefill(TOKENS[engine.sequence.keep_prefix_of(TOKENS[:LENGTH]) : LENGTH])
    assert engine.sequence.keep_prefix_of(TOKENS) == LENGTH
    with pytest.raises(AbandonedError):
        engine.prefill(TOKENS[LENGTH:], abandoned=SetAfter(1))
    assert engine.sequence.position == LENGTH + 256


def test_an_abandoned_prompt_stops_within_a_layer_and_can_be_read_again(store):
    engine = engine_for(store, context=CONTEXT, **STREAMED)
    with pytest.raises(AbandonedError):
        engine.prefill(TOKENS[:LENGTH], abandoned=SetAfter(4))
    assert engine.sequence.position == 0
    assert engine.counters().read_bytes < 0.5 * store.packing.record_bytes
    expected = logits_after(engine_for(store, context=CONTEXT))
    np.testing.assert_array_equal(logits_after(engine), expected)
