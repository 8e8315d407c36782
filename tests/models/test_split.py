"""Real models, split between the native backend and each accelerator, against the reference."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from rounding import expected_activations, expected_outputs
from support import all_outputs, engine_for, need, pack, relative_error

from pinfer_tune.cost.typical import dense_trace
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.profile import Profile
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import SLOTS, Task
from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.store.store import RECORDS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "Tides are caused by the Moon. Ein Satz auf Deutsch.\n\ndef add(a, b):\n    return a + b\n"
TOLERANCE = {"f16": 1e-3, "q8_0": 2e-2, "q4_0": 2e-2}  # of a layer, over the text
MOST_KL = {"f16": 1e-5, "q8_0": 2e-2, "q4_0": 1e-2}  # SmolLM2 at q8_0 has 0.008 to 0.013
CASES = [(SMOL, "f16"), (SMOL, "q8_0"), (GRANITE, "f16"), (GRANITE, "q4_0")]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0].split('/')[1]}-{case[1]}")
def store(request, tmp_path_factory):
    name, quant = request.param
    store = pack(name, tmp_path_factory.mktemp("store"), quant)
    yield store
    (store.folder / RECORDS).unlink()


@pytest.fixture(scope="module")
def reference_logits(store):
    """Computed once for both accelerators, since the reference backend is slow."""
    tokens = store.load_tokenizer().encode(TEXT)
    reference = engine_for(store, "reference", cluster_size=store.layout.expert_neurons)
    return all_outputs(reference, tokens, len(tokens))


def layer_records(store, layer):
    size = store.layout.layer_bytes
    return np.fromfile(store.folder / RECORDS, np.uint8, size, offset=layer * size)


def by_the_reference(layout, records, task):
    """The layer's outputs for the task's own inputs and routes."""
    tokens = task.tokens
    again = Task(task.inputs, task.scales, np.zeros(task.outputs.shape), records, tokens=tokens)
    firsts = np.flatnonzero(task.scales[:tokens].any(axis=0)) * layout.expert_neurons
    clusters = [[SLOTS, layout.bytes_of(first), first, layout.expert_neurons] for first in firsts]
    registry.backend("reference").open(layout, tokens, 1).submit(again, np.array(clusters))
    return again.outputs[:tokens]


def with_rounding(layout, records, task):
    """The same in double precision, but for the rounding of each product's inputs to 8 bits."""
    outputs, expert = np.zeros((task.tokens, layout.hidden)), replace(layout, experts=1)
    for index in np.flatnonzero(task.scales[: task.tokens].any(axis=0)):
        weights = expert.unpack(records[index * expert.layer_bytes :][: expert.layer_bytes])
        own = replace(task, scales=task.scales[:, index : index + 1])
        outputs += expected_outputs(
            expert, weights, own, expected_activations(expert, weights, own)
        )
    return outputs


def split_engine(store, accelerator, folder):
    """A random quarter of the clusters is the accelerator's alone, and a quarter is on storage."""
    model, profile = store.architecture, Profile(folder / "profile.npz")
    counts = np.random.default_rng(0).integers(
        900, 1000, (len(model.layers), model.main_ffn.experts, model.main_ffn.neurons), np.uint32
    )
    profile.write(store.manifest.weights, counts, dense_trace(store.packing), [0])
    size = registry.accelerator(accelerator).neuron_bytes(store.layout) * counts.size
    knobs = {"hot_neuron_threshold": 0.75, "cache_size": 8 << 20, "cluster_size": 128}
    return engine_for(
        store, profile=profile.path, accelerator=accelerator, vram_size=int(size / 4), **knobs
    )


@pytest.fixture(scope="module")
def longer_text_kl(store):
    """An engine's. On a few tokens, any change in the last bits moves that mean by a quarter."""
    tokens = store.load_tokenizer().encode(builtin_texts().evaluation)[:384]

    @cache
    def expected():
        reference = engine_for(store, "reference", cluster_size=store.layout.expert_neurons)
        return all_outputs(reference, tokens, 64)

    return lambda one: np.mean([*map(kl_divergence, expected(), all_outputs(one, tokens, 64))])


@pytest.mark.parametrize("accelerator", ["opencl", "onnx"])
def test_a_split_model_agrees_with_the_reference(
    store, reference_logits, longer_text_kl, accelerator, tmp_path
):
    reason = registry.installed(accelerator).unavailable()
    need(not reason, reason)
    tokens, calls = store.load_tokenizer().encode(TEXT), []
    engine, quant = split_engine(store, accelerator, tmp_path), store.layout.quant

    def compare(layer, step):
        task, count = engine.ffn.layers[layer].task, len(step.tokens)
        records = layer_records(store, layer)
        exact = by_the_reference(store.layout, records, task)
        calls.append(np.stack([task.outputs[:count], exact]))
        # One input far above its 31 neighbours leaves few of the 8 bits for them. So a single
        # call may pass the tolerance, but only by as much as that rounding accounts for.
        if (error := relative_error(*calls[-1])) > TOLERANCE[quant]:
            assert error < 1.1 * relative_error(with_rounding(store.layout, records, task), exact)

    engine.ffn.after_layer = compare
    engine.prefill(tokens[:-2])
    for token in tokens[-2:]:
        engine.decode(token)
    totals, layers = engine.ffn.scheduler.totals, len(store.architecture.layers)
    of_layer = max(relative_error(*np.hstack(calls[layer::layers])) for layer in range(layers))
    of_call = max(relative_error(*call) for call in calls)
    print(f"largest error of a layer: {of_layer:.3g} over the text, {of_call:.3g} in one call")
    assert len(calls) == 3 * layers
    assert of_layer <= TOLERANCE[quant]
    assert 0.15 < totals.device_neurons / totals.neurons < 0.35

    engine.ffn.after_layer = None
    found, expected = all_outputs(engine, tokens, len(tokens)), reference_logits
    divergence = np.mean(list(map(kl_divergence, expected, found)))
    print(f"logits' error: {relative_error(found, expected):.2g}, mean KL: {divergence:.2g}")
    assert divergence < MOST_KL[quant]
    if quant == "f16":
        assert relative_error(found, expected) < TOLERANCE[quant]
    if quant == "q8_0":  # that KL is the cost of native's 8-bit inputs, and not of the split
        split, alone = longer_text_kl(engine), longer_text_kl(engine_for(store))
        print(f"mean KL on a longer text: {split:.2g}, and {alone:.2g} without the split")
        assert split < 1.25 * alone


def test_a_whole_token_with_a_cache_of_one_slot_agrees_with_the_reference(store, reference_logits):
    reason = registry.installed("opencl").unavailable()
    need(not reason, reason)
    tokens, neurons = store.load_tokenizer().encode(TEXT), store.layout.expert_neurons
    slot = store.layout.bytes_of(neurons)
    knobs = {"accelerator": "opencl", "offload": "token", "adaptive_split": False}
    engine = engine_for(store, cluster_size=neurons, vram_size=slot, vram_cache_size=slot, **knobs)
    engine.prefill(tokens[:-2])
    found = [engine.output(index).copy() for index in range(len(tokens) - 2)]
    for token in tokens[-2:]:
        engine.decode(token)
        found.append(engine.output().copy())
    assert np.mean([*map(kl_divergence, reference_logits, found)]) < MOST_KL[store.layout.quant]
    totals = engine.ffn.activity.totals
    assert 0 < totals.device_neurons < totals.neurons
