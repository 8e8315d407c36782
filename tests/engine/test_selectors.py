"""What the lossy knobs do in the engine, against what their calibration says."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support import all_outputs, engine_for, make_checkpoint, make_params, pack, relative_error

from pinfer_tune import Setup
from pinfer_tune.deploy import prepare, profiles
from pinfer_tune.deploy.lossy import calibrated
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.calibration import Curves
from pinfer_tune.hooks import registry
from pinfer_tune.sparsity.allocators import SparsityAllocator
from pinfer_tune.sparsity.fitting import fit_to_budget
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.system.progress import Reporter

SELECTORS = ["exact", "gate", "two_step", "low_rank", "low_bit"]
MODELS = {"silu": {}, "relu": {"hidden_act": "relu"}, "experts": {"kind": "mixtral"}}


def lean(tensors):
    """Every state gets a constant part, so that neurons differ in how often they fire."""
    embedding = tensors["model.embed_tokens.weight"]
    embedding *= 8
    embedding[:, :8] = 2


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    @cache
    def by_selector(model, **knobs):
        root, texts, quiet = tmp_path_factory.mktemp(model), builtin_texts(), Reporter()
        folder = make_checkpoint(root / "model", edit=lean, **MODELS[model])
        setup = Setup(quant="f16", context=128, store_dir=root, knobs={"record": "neuron"} | knobs)
        prepared = profiles.with_profile(
            prepare.pack(str(folder), setup, quiet), texts, None, quiet
        )
        return calibrated(prepared, [*registry.selectors().values()], texts, quiet)

    return by_selector


def spec_of(by_selector, selector, level, **knobs):
    sparsity = level if isinstance(level, tuple) else (level,)
    return by_selector[selector].spec(make_params(selector=selector, sparsity=sparsity, **knobs))


def first_layer(spec, tokens):
    """Its activations and its outputs, whose inputs no lossy knob has changed."""
    engine, seen = open_engine(spec, keep_activations=True), []
    task = engine.ffn.layers[0].task

    def keep(layer, step):
        count = len(step.tokens)
        if layer == 0:
            seen.append((task.activations[:count].copy(), task.outputs[:count].copy()))
        task.activations[:] = 0

    engine.ffn.after_layer = keep
    all_outputs(engine, tokens, step=50)
    return [np.vstack(parts) for parts in zip(*seen, strict=True)]


def held_out(by_selector):
    return by_selector["exact"].evaluation()[0][:300]


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("model", ["silu", "experts"])
def test_a_selector_skips_its_share_and_harms_less_than_chance(ready, model, selector, backend):
    by_selector = ready(model)
    (whole, expected), (kept, found) = (
        first_layer(
            replace(spec_of(by_selector, selector, level), backend=backend), held_out(by_selector)
        )
        for level in (0, 0.5)
    )
    assert np.count_nonzero(kept) / np.count_nonzero(whole) == pytest.approx(0.5, abs=0.04)
    np.testing.assert_array_equal(kept[kept != 0], whole[kept != 0])
    # Skipping half at random would give 0.71.
    assert 0.02 < relative_error(found, expected) < (0.15 if selector == "exact" else 0.4)


@pytest.mark.parametrize("order", ["original", "frequency"])
@pytest.mark.parametrize("selector", ["low_rank", "low_bit"])
def test_the_reported_recall_and_precision_are_the_engines(ready, selector, order):
    by_selector = ready("relu", order=order)
    spec, tokens = spec_of(by_selector, selector, 0.5), held_out(by_selector)
    fired = np.count_nonzero(first_layer(spec_of(by_selector, selector, 0), tokens)[0])
    found, reported = np.count_nonzero(first_layer(spec, tokens)[0]), selector_layers(spec)[0]
    assert 0.85 < reported.recall < 0.99
    assert reported.recall == pytest.approx(found / fired, abs=0.025)
    assert reported.precision == pytest.approx(found / (0.5 * 150 * len(tokens)), abs=0.025)
    assert reported.touched == pytest.approx(0.5 + reported.size_bytes / (150 * 576), abs=0.01)


@pytest.mark.parametrize("selector", ["two_step", "low_bit"])
def test_a_layer_at_full_precision_has_no_approximation(ready, selector):
    by_selector = ready("silu")

    def logits(level, **knobs):
        spec = spec_of(by_selector, selector, level, mean_stand_in=True, **knobs)
        return all_outputs(open_engine(spec), range(20))

    forced = logits(0.6, force_full_precision_layers=(0, -1))
    np.testing.assert_array_equal(forced, logits((0, 0.6, 0)))
    assert relative_error(forced, logits(0.6)) > 0.01
    np.testing.assert_array_equal(logits(0.6, force_full_precision_layers=(0, 1, 2)), logits(0))


@pytest.mark.parametrize("model", MODELS)
def test_the_stand_in_gives_back_the_mean_of_what_is_skipped(ready, model):
    by_selector = ready(model)
    whole, without, within = (
        first_layer(spec_of(by_selector, "gate", level, mean_stand_in=on), held_out(by_selector))[1]
        for level, on in ((0, False), (0.9, False), (0.9, True))
    )
    mean = whole.mean(axis=0)
    assert relative_error(within.mean(0), mean) < 0.5 * relative_error(without.mean(0), mean)


def counters(spec, tokens):
    all_outputs(engine := open_engine(spec), tokens)
    return engine.counters()


def test_a_predictor_spares_reads_looks_ahead_and_counts_against_the_budget(ready):
    by_selector = ready("relu")
    cold = {"cluster_size": 1, "hot_neuron_threshold": 0, "cache_size": 700_000}
    whole, spec = (spec_of(by_selector, "low_bit", level, **cold) for level in (0, 0.8))
    tokens, fitter = held_out(by_selector)[:60], by_selector["low_bit"].fitter()
    assert counters(spec, tokens).misses < 0.2 * counters(whole, tokens).misses
    ahead = counters(spec_of(by_selector, "low_bit", 0.8, prefetch_depth=1, **cold), tokens)
    assert ahead.prefetches > 100
    assert ahead.prefetch_precision > 0.5
    added = fitter.plan(spec.params).weights_bytes - fitter.plan(whole.params).weights_bytes
    assert added >= sum(layer.size_bytes for layer in selector_layers(spec)) > 0


def test_frequency_order_keeps_the_logits_and_touches_fewer_clusters(ready):
    specs = [
        spec_of(ready("relu", order=order), "low_bit", 0.8, cluster_size=8)
        for order in ("original", "frequency")
    ]
    tokens = held_out(ready("relu"))[:40]
    assert relative_error(*(all_outputs(open_engine(spec), tokens) for spec in specs)) < 1e-3
    original, ordered = (counters(spec, tokens).pinned_hits for spec in specs)
    assert ordered < 0.8 * original


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_routing_slack_leaves_out_uncached_experts_that_only_just_won(tmp_path, backend):
    model = make_checkpoint(tmp_path, "mixtral", num_local_experts=24, num_experts_per_tok=8)
    store = pack(model, tmp_path)

    def routed(slack, **knobs):
        """The first layer's weights for each token, and the misses."""
        cache = {"cluster_size": 160, "hot_neuron_threshold": 0, "cache_size": 3_000_000}
        engine, seen = engine_for(store, backend, routing_slack=(slack,), **cache | knobs), []
        engine.ffn.after_layer = lambda *_: seen.append(engine.ffn.layers[0].task.scales[0].copy())
        all_outputs(engine, range(60))
        return np.array(seen[::3]), engine.counters().misses

    (true, true_misses), (found, misses) = routed(0), routed(0.3)
    assert misses < 0.8 * true_misses
    np.testing.assert_array_equal(found[found > 0], true[found > 0])
    np.testing.assert_array_equal(found[:4], true[:4])
    # The lead over the eighth expert is less than that over the ninth, which the rule takes.
    leads = np.log(np.maximum(true, 1e-30) / np.sort(true)[:, -8:-7])
    assert 0.15 < (8 * true * leads)[found != true].max() < 0.3
    np.testing.assert_array_equal(np.sort(routed(10)[0])[:, -2:], np.sort(true)[:, -2:])
    np.testing.assert_array_equal(routed(0.3, force_full_precision_layers=(0,))[0], true)
    np.testing.assert_array_equal(routed(0.3, hot_neuron_threshold=1)[0], true)


def dial_of(sensitivities, exempt=()):
    levels = np.linspace(0, 0.9, 10)
    by_layer = np.tile(levels, (len(sensitivities), 1))
    curves = Curves(levels, by_layer**2, 1 - by_layer, 1 - by_layer, by_layer)
    return SparsityAllocator("exact", curves, np.array(sensitivities), exempt, least_recall=0.25)


def test_the_budget_goes_where_it_buys_most():
    # The best levels are in inverse proportion to the sensitivities.
    assert dial_of([1, 2, 6]).knobs(0.601)["sparsity"] == pytest.approx((0.6, 0.3, 0.1))
    assert dial_of([1, 2, 6], exempt=[1]).knobs(99)["sparsity"] == pytest.approx((0.7, 0, 0.7))


@pytest.mark.parametrize("misjudged", [0.1, 1, 10])
def test_measurements_correct_the_allocator(misjudged):
    def loss(knobs):
        return misjudged * sum(level**2 for level in knobs["sparsity"])

    setting = fit_to_budget(
        dial_of([1] * 30), loss, misjudged * 3, lambda _: None, try_stand_in=True
    )
    assert 0.8 <= loss(setting.knobs) / (misjudged * 3) <= 1
    assert not setting.stand_in
    assert (
        fit_to_budget(dial_of([1]), lambda _: np.inf, 1, lambda _: None, try_stand_in=False) is None
    )
