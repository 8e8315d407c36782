import numpy as np
import pytest
from pinfer_tune.plugins.synthetic import WORKLOAD, SyntheticWeights
from support import engine_for, make_checkpoint, make_params, pack

from pinfer_tune import InputError
from pinfer_tune.deploy.profiler import make_profile, save_held_out
from pinfer_tune.deploy.texts import Texts
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.profile import Profile
from pinfer_tune.plugin import Layout
from pinfer_tune.system.progress import Reporter

TEXTS = Texts("All work and no play makes a dull day. " * 14, "Something else entirely.")


def profile_of(store, path, texts=TEXTS, **knobs):
    params = make_params(selector=store.architecture.selectors[-1], **knobs)
    make_profile(EngineSpec(store.folder, None, "native", 100, params), texts, path, Reporter())
    return Profile(path)


def needs(store, layer, units):
    """How often decoding the calibration text needs each unit."""
    engine, counts = engine_for(store, context=100), np.zeros(units, int)

    def count(index, _):
        counts[engine.ffn.needed.ids] += index == layer

    engine.ffn.after_layer = count
    list(engine.read(store.load_tokenizer().encode(TEXTS.calibration), "decode"))
    return counts


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    root = tmp_path_factory.mktemp("moe")
    store = pack(make_checkpoint(root / "model", "mixtral"), root)
    return store, profile_of(store, root / "profile.npz")


def test_the_trace_is_what_decoding_selects_and_guesses(moe):
    store, profile = moe
    trace, engine = profile.trace(store), engine_for(store, context=100)
    tokens, seen = profile.evaluation()[256:], []

    def compare(layer, step):
        token = len(seen) // 3
        seen.append(layer)
        assert trace.units(token, layer).tolist() == engine.ffn.needed.ids.tolist()
        for ahead in range(1, 3 - layer):
            guessed = engine.ffn.layers[layer + ahead].selector.guess(step)
            assert trace.units(token, layer, ahead).tolist() == guessed.ids.tolist()

    engine.ffn.after_layer = compare
    list(engine.read(tokens, "decode"))
    assert len(seen) == 3 * len(trace.spans) == 3 * len(tokens)


def test_under_silu_half_of_each_routed_expert_fires(moe):
    store, profile = moe
    routes = needs(store, layer=1, units=5)
    np.testing.assert_array_equal(profile.counts(store)[1].sum(axis=1), routes * 75)


def test_a_large_model_is_counted_by_its_routes_on_fewer_tokens(moe, tmp_path, monkeypatch):
    monkeypatch.setattr("pinfer_tune.deploy.profiler._COUNTED_BYTES", 1)
    store = moe[0]
    counts = profile_of(store, tmp_path / "profile.npz").counts(store)[1]
    assert (counts == counts[:, :1]).all()
    assert counts[:, 0].sum() == 256 * 2
    routes = needs(store, layer=1, units=5)
    assert counts[:, 0] / 512 == pytest.approx(routes / routes.sum(), abs=0.05)


def test_held_out_tokens_come_without_running_the_model(moe, tmp_path, monkeypatch):
    monkeypatch.delattr("pinfer_tune.deploy.profiler.open_engine")
    store, held_out = moe[0], Profile(tmp_path / "held-out.npz")
    spec = EngineSpec(store.folder, None, "native", 100, make_params())
    save_held_out(spec, Texts("Other words.", TEXTS.calibration), held_out.path)
    assert held_out.evaluation() == store.load_tokenizer().encode(TEXTS.calibration)
    assert (held_out.has_counts(), moe[1].has_counts()) == (False, True)
    assert not np.any(held_out.counts(store))


def test_a_neurons_contribution_includes_its_down_column(tmp_path):
    def mute(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"][:, 7] = 0

    store = pack(make_checkpoint(tmp_path / "model", edit=mute), tmp_path)
    counts = profile_of(store, tmp_path / "profile.npz").counts(store)
    assert np.flatnonzero(counts[1][0] == 0).tolist() == [7]


def test_under_relu_the_counts_are_the_positive_gates(tmp_path):
    store = pack(make_checkpoint(tmp_path / "model", hidden_act="relu"), tmp_path, record="neuron")
    profile = profile_of(store, tmp_path / "profile.npz")
    fired = needs(store, layer=2, units=150)
    assert np.abs(profile.counts(store)[2][0] - fired).sum() <= 1  # a gate may round across 0


def test_a_model_that_does_not_fit_gives_the_same_profile(moe, tmp_path):
    store, profile = moe
    streamed = profile_of(store, tmp_path / "profile.npz", hot_neuron_threshold=0, chunk_size=7)
    np.testing.assert_array_equal(streamed.counts(store), profile.counts(store))
    assert streamed.evaluation() == profile.evaluation()


def test_the_model_continues_a_short_text(moe):
    store, profile = moe
    given, evaluation = store.load_tokenizer().encode(TEXTS.evaluation), profile.evaluation()
    assert evaluation[: len(given)] == given
    assert len(evaluation) == 512
    assert len(set(evaluation[len(given) :])) > 50


def test_a_profile_of_other_weights_is_refused(moe, tmp_path):
    other = pack(make_checkpoint(tmp_path / "model", "mixtral", seed=1), tmp_path)
    with pytest.raises(InputError, match="other weights"):
        moe[1].counts(other)


def test_the_hot_set_is_the_fewest_clusters_that_cover_the_threshold():
    clustering = Clustering((Layout("f16", "neuron", "relu", True, 32, 1, 5),) * 2, cluster_size=2)
    ranking = Ranking(clustering, np.array([[[1, 1, 5, 5, 0]], [[0, 0, 2, 1, 5]]], np.uint32))
    hot = {t: sorted(ranking.order[: ranking.hot(t)]) for t in (0, 0.5, 0.51, 0.9999, 1)}
    assert hot == {0: [], 0.5: [1], 0.51: [1, 5], 0.9999: [0, 1, 4, 5], 1: [0, 1, 2, 3, 4, 5]}
    assert [ranking.hot(ranking.threshold(count)) for count in range(7)] == [0, 1, 2, 3, 4, 4, 6]


@pytest.mark.parametrize("layer", [0, len(WORKLOAD.layers) - 1])
def test_the_built_in_workload_has_a_relu_models_density_and_skew(layer):
    weights, hidden = SyntheticWeights(WORKLOAD), WORKLOAD.hidden
    inputs = weights.read("inputs", range(256), range(layer * hidden, (layer + 1) * hidden))
    fired = (
        inputs @ weights.read(f"{layer}.0.gate", range(WORKLOAD.main_ffn.neurons), range(hidden)).T
        > 0
    )
    counts = np.sort(fired.sum(axis=0))[::-1]
    assert 0.02 <= fired.mean() <= 0.07
    assert 0.68 <= counts[: len(counts) // 5].sum() / counts.sum() <= 0.94
    for size, least, most in ((4, 0.06, 0.18), (16, 0.13, 0.40), (64, 0.24, 0.68)):
        assert least <= fired.reshape(256, -1, size).any(axis=2).mean() <= most
