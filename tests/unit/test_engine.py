"""Whole small models: no knob changes the answer, and each changes what happens."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rounding import TIGHT, kernel_error
from support import all_outputs, engine_for, make_checkpoint, pack, relative_error

from pinfer_tune import InputError, RunError

TOKENS = np.random.default_rng(0).integers(0, 259, 21).tolist()
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "relu": ("llama", {"hidden_act": "relu"}),
    "mixtral": ("mixtral", {}),
    "windows": ("gemma3_text", {}),
    "dense, routed and shared": ("qwen2_moe", {}),
    "granite": (
        "granitemoe",
        {"embedding_multiplier": 3, "residual_multiplier": 0.4, "logits_scaling": 2},
    ),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")

    @functools.cache
    def store(model, quant="f16", record="tile"):
        kind, config = MODELS[model]
        return pack(make_checkpoint(root / model, kind, **config), root, quant, record)

    return store


KNOBS = st.fixed_dictionaries(
    {
        "cache_size": st.integers(0, 400_000),  # from one slot to several layers
        "hot_neuron_threshold": st.floats(0, 1),
        "prefetch_depth": st.integers(0, 8),
        "prefetch_quota": st.sampled_from([0, 20_000]),
        "cache_policy": st.sampled_from(["lru", "decay", "window"]),
        "io_depth": st.integers(1, 8),
        "threads": st.integers(1, 3),
        "chunk_size": st.integers(1, 24),
    }
)
CASES = (st.sampled_from(list(MODELS)), st.sampled_from(["f16", "q8_0", "q4_0"]), KNOBS)


@settings(max_examples=80)
@given(*CASES, st.integers(1, 6))
def test_with_tiles_any_knobs_give_the_same_bits(stores, isa, model, quant, knobs, tiles):
    store = stores(model, quant)
    engine = engine_for(store, cluster_size=32 * tiles, **knobs)
    found = all_outputs(engine, TOKENS, step=knobs["chunk_size"])
    plain = engine_for(store, selector=store.architecture.selectors[0], threads=1)
    np.testing.assert_array_equal(found, all_outputs(plain, TOKENS))


@settings(max_examples=120)
@given(*CASES, st.sampled_from(["tile", "neuron"]), st.integers(1, 160), st.booleans())
def test_with_any_knobs_each_layer_computes_the_formula(
    stores, isa, model, quant, knobs, record, size, sparse
):
    store = stores(model, quant, record)
    size = size if record == "neuron" else 32 * (1 + size % 6)
    selector = store.architecture.selectors[-1 if sparse else 0]
    engine = engine_for(store, cluster_size=size, selector=selector, **knobs)
    layouts, errors = store.packing.layouts, []
    records = np.fromfile(store.folder / "records.bin", np.uint8)
    by_layer = np.split(records, np.cumsum([layout.layer_bytes for layout in layouts]))
    for layer, layout in zip(engine.ffn.layers, layouts, strict=True):
        layer.task.activations = np.zeros((engine.chunk_size, layout.neurons), np.float32)

    def compare(layer, step):
        # Without its mask, the formula also shows any neuron that was wrongly left out.
        task = replace(engine.ffn.layers[layer].task, mask=None)
        errors.append(kernel_error(layouts[layer], by_layer[layer], task))
        task.activations[:] = 0

    engine.ffn.after_layer = compare
    engine.prefill(TOKENS[:5])
    for token in TOKENS[5:9]:
        engine.decode(token)
    assert len(errors) >= 15
    assert max(errors) < TIGHT


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("record", ["tile", "neuron"])
def test_native_and_numpy_give_the_same_logits(stores, isa, model, record):
    store = stores(model, "f16", record)
    streamed = {"hot_neuron_threshold": 0.3, "prefetch_depth": 1, "cache_size": 40_000}
    expected = all_outputs(engine_for(store, "reference", **streamed), TOKENS, step=8)
    assert relative_error(all_outputs(engine_for(store), TOKENS), expected) < 1e-3


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_quantised_host_operations_follow_numpy(stores, isa, quant):
    engines = [engine_for(stores("llama", quant), backend) for backend in ("native", "reference")]
    assert relative_error(*(all_outputs(engine, TOKENS, step=5) for engine in engines)) < 4e-2


def test_a_retuned_engine_does_what_a_new_one_does(stores):
    store, sizes = stores("mixtral", "q4_0"), {"hot_neuron_threshold": 0, "cache_size": 150_000}
    wanted = {"prefetch_depth": 2, "prefetch_quota": 9000, "cache_policy": "window"}
    wanted |= {
        "cache_window_size": 3,
        "io_depth": 1,
        "threads": 1,
        "chunk_size": 4,
        "merge_size": 0,
    }
    new = engine_for(store, **sizes, **wanted)
    retuned = engine_for(store, **sizes, threads=3, cache_policy="lru")
    retuned.retune(new.ffn.params)
    for step in (1, 24):
        np.testing.assert_array_equal(*(all_outputs(one, TOKENS, step) for one in (new, retuned)))
        assert new.counters() == retuned.counters()
    for change in ({"threads": 4}, {"cache_size": 1}, {"io_depth": 9}):
        with pytest.raises(ValueError, match="need a new engine"):
            retuned.retune(new.ffn.params.model_copy(update=change))


@pytest.mark.parametrize("policy", ["decay", "window"])
def test_a_new_policy_keeps_the_cache_and_counts_earlier_uses(stores, policy):
    store, knobs = stores("mixtral"), {"hot_neuron_threshold": 0, "cluster_size": 160}
    knobs |= {"cache_size": 700_000, "cache_window_size": 8, "cache_policy": policy}
    steady, changed = engine_for(store, **knobs), engine_for(store, **knobs)
    for token in TOKENS:
        changed.retune(changed.ffn.params.model_copy(update={"cache_policy": "lru"}))
        changed.retune(changed.ffn.params)
        steady.decode(token)
        changed.decode(token)
    assert changed.counters() == steady.counters()
    assert 0 < steady.counters().hit_rate < 0.9


def test_a_run_repeats_exactly_however_its_reads_are_timed(stores):
    store, knobs = stores("relu", "q4_0", "neuron"), {"cluster_size": 3, "cache_size": 300_000}
    engines = [
        engine_for(
            store,
            hot_neuron_threshold=0.2,
            prefetch_depth=1,
            io_depth=depth,
            threads=threads,
            **knobs,
        )
        for depth, threads in ((1, 1), (16, 3))
    ]
    np.testing.assert_array_equal(*(all_outputs(engine, TOKENS) for engine in engines))
    assert engines[0].counters() == engines[1].counters()


def test_each_knob_changes_what_happens(stores):
    def counters(**knobs):
        base = {"cluster_size": 160, "cache_size": 600_000, "hot_neuron_threshold": 0}
        engine = engine_for(stores("mixtral"), **base | knobs)
        all_outputs(engine, TOKENS)
        return engine.counters()

    base = counters()
    assert (base.pinned_hits, base.prefetches) == (0, 0)
    assert counters(cache_size=2_000_000).misses <= 3 * 5 < base.misses  # each expert once
    assert counters(cluster_size=32).misses > 3 * base.misses
    assert (
        0
        < counters(hot_neuron_threshold=0.5).pinned_hits
        < counters(hot_neuron_threshold=1).pinned_hits
    )
    assert counters(hot_neuron_threshold=1).reads == 0
    near, far = counters(prefetch_depth=1), counters(prefetch_depth=2)
    assert near.prefetch_hits > 0
    assert near.misses < base.misses
    assert (far.prefetches, far.prefetch_hits) != (near.prefetches, near.prefetch_hits)


def test_gate_first_does_not_read_neurons_that_stay_silent(stores):
    def misses(selector):
        engine = engine_for(
            stores("relu", "f16", "neuron"),
            cluster_size=1,
            hot_neuron_threshold=0,
            selector=selector,
        )
        engine.prefill(TOKENS[:1])
        return engine.counters().misses

    assert misses("dense") == 3 * 150
    assert 0.4 < misses("gate_first") / misses("dense") < 0.6


def test_prefill_reads_each_cluster_once_a_chunk_even_through_one_slot(stores):
    engine = engine_for(stores("llama"), hot_neuron_threshold=0, chunk_size=8)
    engine.prefill(TOKENS[:16])
    assert engine.counters().misses == 2 * 3 * 5


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_store_that_is_cut_while_running_stops_the_engine_without_its_model(tmp_path, backend):
    store = pack(make_checkpoint(tmp_path / "model"), tmp_path)
    (tmp_path / "model" / "model.safetensors").unlink()
    engine = engine_for(store, backend, hot_neuron_threshold=0)
    (store.folder / "records.bin").write_bytes(b"")
    with pytest.raises(RunError, match=r"cannot read .*records\.bin"):
        engine.prefill(TOKENS)


def test_tokens_past_the_context_or_the_vocabulary_are_refused(stores):
    engine = engine_for(stores("llama"), context=20)
    with pytest.raises(InputError, match="context of 20"):
        engine.prefill(TOKENS)
    with pytest.raises(InputError, match="vocabulary"):
        engine.prefill([259])
