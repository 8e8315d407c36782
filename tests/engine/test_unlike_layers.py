"""All that is built on a model's layers, on one with a dense layer between two routed ones."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from damage import contents, flip
from support import all_outputs, engine_for, make_checkpoint, make_params, pack, relative_error

from pinfer_tune import InputError, Setup
from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.predictor import Predictor
from pinfer_tune.cost.rates import Compute, Drag, Rates, Storage
from pinfer_tune.cost.typical import typical
from pinfer_tune.deploy.hot_set import hot_neurons
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.profiles import with_profile
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.profile import Profile
from pinfer_tune.hooks import registry
from pinfer_tune.measure.source_model import SourceModel
from pinfer_tune.store.reorder import by_frequency
from pinfer_tune.store.repair import open_store
from pinfer_tune.system.progress import Reporter

TOKENS = np.random.default_rng(0).integers(0, 259, 24).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("unlike"), "qwen2_moe")


@pytest.fixture(scope="module")
def prepared(model):
    setup = Setup(quant="f16", context=128, knobs={"record": "neuron", "order": "original"})
    prepared = deployment(str(model), setup, Reporter()).prepared
    return with_profile(prepared, builtin_texts(), None, Reporter())


def test_a_profile_has_each_layers_own_shape(prepared):
    counts = Profile(prepared.profile).counts(prepared.store)
    assert [layer.shape for layer in counts] == [(5, 70), (1, 150), (5, 70)]
    tokens = counts[1].sum() // 75  # half of an expert's neurons count as firing
    assert counts[0].sum() == counts[2].sum() == tokens * 2 * 35 > 0


def test_a_trace_is_held_to_each_layers_own_units(prepared, tmp_path):
    good = Profile(prepared.profile).trace(prepared.store)
    assert good.units(3, layer=1).tolist() == good.units(3, layer=0, ahead=1).tolist() == [0]
    ids = good.ids.copy()
    ids[good.spans[3, 0, 1, 0]] = 1  # a sound expert in the routed layers alone
    Profile(tmp_path / "bad.npz").write("", [np.zeros(0)], replace(good, ids=ids), [])
    with pytest.raises(InputError, match="damaged"):
        Profile(tmp_path / "bad.npz").trace(prepared.store)


def test_the_exported_hot_set_is_padded_with_cold_neurons(prepared):
    hot = hot_neurons(prepared.store, prepared.profile, make_params(cluster_size=16))
    assert hot.shape == (3, 5, 150)
    assert hot[::2, :, :70].all()
    assert hot[1, 0].all()
    assert hot.sum() == 2 * 5 * 70 + 150


@pytest.mark.usefixtures("in_process")
def test_a_store_in_frequency_order_gives_the_same_logits_and_is_repaired(prepared):
    counts = Profile(prepared.profile).counts(prepared.store)
    ordered = by_frequency(prepared.store, counts, Reporter())
    assert all(
        (np.diff(layer.astype(int)) <= 0).all()
        for layer in Profile(prepared.profile).counts(ordered)
    )
    sound, expected = contents(ordered.folder), all_outputs(engine_for(prepared.store), TOKENS)
    for offset in (5, ordered.packing.layouts[0].layer_bytes + 5):
        flip(ordered.folder / "records.bin", offset)
    engine = engine_for(open_store(ordered.folder), hot_neuron_threshold=0, cluster_size=16)
    assert relative_error(all_outputs(engine, TOKENS), expected) < 1e-3
    assert contents(ordered.folder)["records.bin"] == sound["records.bin"]


@pytest.mark.parametrize("selector", ["gate", "low_bit"])
def test_a_lossy_selector_is_calibrated_for_each_layer(model, prepared, selector):
    exact = all_outputs(engine_for(prepared.store), TOKENS)

    def error(sparsity):
        knobs = {
            "record": "neuron",
            "order": "original",
            "selector": selector,
            "sparsity": sparsity,
        }
        spec = deployment(str(model), Setup(quant="f16", context=128, knobs=knobs), Reporter()).spec
        return relative_error(all_outputs(open_engine(spec), TOKENS), exact)

    assert 1e-3 < error("0,0.2,0") < error("0.7,0.7,0.7") < 1


def test_the_cost_model_counts_each_layers_own_bytes(model, tmp_path):
    packing = pack(model, tmp_path).packing
    counts, trace = typical(packing)
    assert trace.fits(packing.layouts)
    by_the_byte = Rates(Compute(0, 0, 1, 1), Storage([[1e9] * 3] * 5, Drag(0, 0)))
    params = make_params(selector="router")
    ranking = Ranking(Clustering(packing.layouts, params.cluster_size), counts)
    predicted = Predictor(CostModel(packing, "router", by_the_byte), trace).token_seconds(
        params, ranking
    )
    routed, dense, _ = (layout.layer_bytes for layout in packing.layouts)
    resident = sum(t.size_bytes for name, t in packing.resident("router").items() if name != "norm")
    kv_cache = 3 * 2 * 2 * 3 * 32 * 64  # layers, K and V, f16, heads, and padded size and positions
    assert predicted == pytest.approx(2 * routed * 2 / 5 + dense + resident + kv_cache, abs=1)


@pytest.mark.parametrize("wide", ["intermediate_size", "shared_expert_intermediate_size"])
def test_running_the_users_file_takes_no_more_memory_for_a_wider_ffn(tmp_path, wide):
    folder = make_checkpoint(tmp_path, "qwen2_moe", **{wide: 16384})
    reader = registry.reader(str(folder))
    description = reader.describe(str(folder))
    source = SourceModel(description.architecture, reader.weights(description))
    tracemalloc.start()
    list(source.logits([TOKENS * 4] * 4, lambda _: None))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 16384 * 16 * len(TOKENS)  # less than the activations, held once
