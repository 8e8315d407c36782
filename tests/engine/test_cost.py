"""The replay against the engine, the cost model on made-up rates, and the dry run."""

import json
import random
from dataclasses import asdict, replace

import numpy as np
import pytest
from support import cli, cli_json, make_checkpoint, make_params, refusal

from pinfer_tune import InputError, Setup
from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.predictor import Predictor
from pinfer_tune.cost.rates import Compute, Drag, Rates, Storage
from pinfer_tune.cost.replay import replay
from pinfer_tune.cost.typical import dense_trace, typical
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.profiles import with_trace
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.profile import Profile
from pinfer_tune.measure.bandwidth import READ_SIZES
from pinfer_tune.measure.probe import process_footprint
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import LayerSpec, ModelSpec
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.coordinates import Point
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import GIB, MIB
from pinfer_tune.targets.engine.build import build_target
from pinfer_tune.targets.engine.dry_run import dry_run
from pinfer_tune.targets.engine.seeds import screen

CASES = {
    "experts": ({"kind": "mixtral"}, {}),
    "dense layers among routed ones": ({"kind": "qwen2_moe", "mlp_only_layers": [0, 3]}, {}),
    "neurons in frequency order": ({"hidden_act": "relu"}, {"selector": "gate_first"}),
    "a predictor in some layers": (
        {"hidden_act": "relu"},
        {"selector": "low_bit", "sparsity": "0.7,0,0.5,0.8,0.6"},
    ),
}
TOKENS = 40
PARTLY_HOT = {"hot_neuron_threshold": 0.5}  # which needs a profile


@pytest.mark.parametrize("case", CASES)
def test_replayed_counts_equal_the_engines(tmp_path, case):
    shape, knobs = CASES[case]
    model = make_checkpoint(tmp_path, num_hidden_layers=5, **shape)
    deployed = deployment(str(model), Setup(quant="f16", knobs=knobs | PARTLY_HOT), Reporter())
    prepared, choose = with_trace(deployed.prepared, deployed.spec.params), random.Random(0).choice
    store, fitter = prepared.store, prepared.fitter()
    trace = Profile(prepared.trace or prepared.profile).trace(store).first(TOKENS)
    for _ in range(30):
        knobs = {
            "cluster_size": choose([1, 3, 5]) * store.layout.record_neurons,
            "cache_size": choose([0, 100_000, 400_000]),
            "hot_neuron_threshold": choose([0, 0.3, 0.7]),
            "prefetch_depth": choose([0, 1, 2, 3]),
            "prefetch_quota": choose([0, 50_000]),
            "cache_policy": choose(["lru", "decay", "window"]),
            "merge_size": choose([0, 1 << 18]),
        }
        params = deployed.spec.params.model_copy(update=knobs)
        engine = open_engine(prepared.spec(params), full_context=True)
        list(engine.read(prepared.evaluation()[1][:TOKENS], "decode"))
        size = params.cluster_size
        work = replay(trace, fitter.memory.clustering(size), fitter.ranking(size), params)
        assert work.counters() == engine.ffn.residency.counters()
        assert work.counters().read_bytes > 0


def test_a_trace_that_points_outside_the_model_never_reaches_c(tmp_path):
    model = make_checkpoint(tmp_path / "model", "mixtral")
    prepared = deployment(str(model), Setup(knobs=PARTLY_HOT), Reporter()).prepared
    good = Profile(prepared.profile).trace(prepared.store)
    for bad in (replace(good, ids=good.ids + 1), replace(good, spans=good.spans + 9)):
        Profile(tmp_path / "bad.npz").write("", [np.zeros(0)], bad, [])
        with pytest.raises(InputError, match="damaged"):
            Profile(tmp_path / "bad.npz").trace(prepared.store)


MOE = Packing(
    ModelSpec("moe", (LayerSpec(None, Ffn(512, 32, 8)),) * 8, 1024, "silu"), "q8_0", "tile"
)
DENSE = Packing(ModelSpec("dense", (LayerSpec(None, Ffn(4096)),) * 8, 1024, "silu"), "q8_0", "tile")


def token_s(packing, disk_bytes_per_s, drag_s=0.0, **knobs):
    """With compute at 10 GB/s and 100 G multiply-adds a second, on a disk without latency."""
    storage = Storage([[disk_bytes_per_s] * 3] * len(READ_SIZES), Drag(0, drag_s))
    rates = Rates(Compute(0, 1e-11, 1e-10, 1e-10), storage)
    params = make_params(**{"cluster_size": 512, "selector": packing.model.selectors[0]} | knobs)
    counts, trace = typical(packing)
    ranking = Ranking(Clustering(packing.layouts, params.cluster_size), counts)
    predictor = Predictor(CostModel(packing, params.selector, rates), trace)
    return predictor.token_seconds(params, ranking).mean()


def test_in_memory_a_token_costs_its_operations_and_bytes():
    expected = 1e-11 * 8 * 3 * 1024 * 4096 + 1e-10 * DENSE.record_bytes
    assert token_s(DENSE, 1e9) == pytest.approx(expected, rel=0.02)


def test_on_a_slow_disk_a_token_costs_its_reads():
    found = token_s(DENSE, 1e8, hot_neuron_threshold=0.5, cache_size=8 * MIB, io_depth=1)
    assert found == pytest.approx(DENSE.record_bytes / 2 / 1e8, rel=0.2)


def test_look_ahead_gains_less_where_reads_drag_on_compute():
    def gain(drag_s):
        streamed = {"hot_neuron_threshold": 0, "cache_size": 250 * MIB, "cache_policy": "decay"}
        without, ahead = (token_s(MOE, 3e9, drag_s, prefetch_depth=d, **streamed) for d in (0, 1))
        return without / ahead

    assert gain(0) > 1.1 > gain(1e-9)


def test_the_trace_settles_on_a_cache_that_really_reads_less(streaming):
    """The engine's own counters are the judge, on the traced text."""
    knobs = {"hot_neuron_threshold": 0, "prefetch_depth": 0, "cache_size": 5 * MIB}
    setup = Setup(quant="f16", max_kl=0, context=256, knobs=knobs)
    target = build_target(str(streaming[0]), setup, Objective(), Reporter())
    found, prepared = screen(target.variants, seconds=60), target.variants.prepared

    def read_bytes(params):
        engine, text = open_engine(prepared.spec(params)), prepared.evaluation()[1][:256]
        counted = [engine.ffn.residency.counters().read_bytes for _ in engine.read(text, "decode")]
        return counted[-1] - counted[63]

    best = read_bytes(target.suggest(Point(found.improved)))
    assert found.missing == pytest.approx(best / read_bytes(target.default))
    assert best < read_bytes(target.default.model_copy(update={"cache_policy": "lru"}))


def test_a_chunk_needs_what_any_of_its_tokens_does():
    trace = typical(MOE)[1].first(10)
    chunks = trace.chunked(4)
    assert set(chunks.units(2, 3)) == {*trace.units(8, 3), *trace.units(9, 3)}
    assert dense_trace(DENSE).first(8).chunked(4).sharing == 4


def test_a_dry_run_needs_no_weights_writes_nothing_and_plans_as_a_real_run(streaming, tmp_path):
    model, *setup = streaming
    headers = tmp_path / "headers"
    headers.mkdir()
    for path in model.glob("*.json"):
        (headers / path.name).write_bytes(path.read_bytes())
    args = ("run", headers, *setup, "--dry-run", "--store-dir", "stores")
    plan, printed = cli_json(*args, cwd=tmp_path), cli(*args, cwd=tmp_path).stdout
    assert list(tmp_path.iterdir()) == [headers]
    for line in ("KV cache", "disk needed", "packing (modelled)", "tokens/s (modelled)"):
        assert line in printed

    bench = cli_json("bench", *streaming, "--tokens", 9, "--store-dir", tmp_path / "stores")
    assert bench["peak_rss_bytes"] <= plan["memory_bytes"]
    asked = Setup(quant="f16", context=128, memory_bytes=plan["memory_bytes"])
    real = deployment(str(model), asked, Reporter())
    assert plan["memory"] == asdict(real.prepared.fitter().plan(real.spec.params))
    packed = sum(path.stat().st_size for path in tmp_path.glob("stores/*/*.bin"))
    assert plan["disk_needed_bytes"] == packed
    assert min(plan["tokens_per_s"], plan["packing_s"], plan["profiling_s"]) > 0

    short = cli("run", headers, *setup, "--memory", "9M", "--dry-run", "--json", check=False)
    least = plan["least_memory_bytes"]
    assert (short.returncode, json.loads(short.stdout)["least_memory_bytes"]) == (2, least)
    assert f"the minimum is {least // MIB} MiB" in short.stderr
    deployment(str(model), replace(asked, memory_bytes=least), Reporter())
    with pytest.raises(InputError, match="too small"):
        deployment(str(model), replace(asked, memory_bytes=least - MIB), Reporter())


def test_a_config_alone_is_planned_in_the_least_memory_and_cannot_run(tmp_path):
    layers, hidden, vocab = 61, 7168, 163_840
    config = {"model_type": "mixtral", "num_hidden_layers": layers, "hidden_size": hidden}
    config |= {"num_attention_heads": 56, "num_key_value_heads": 8, "vocab_size": vocab}
    config |= {"num_local_experts": 384, "num_experts_per_tok": 8, "intermediate_size": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = dry_run(str(tmp_path), Setup(memory_bytes=4 * GIB), Objective(), Reporter())

    matrices = hidden * (vocab + layers * 2 * (hidden + 8 * 128)) * 34 / 32  # at q8_0
    routers, kv_cache = 2 * layers * 384 * hidden, 2 * layers * 2 * 8 * 128 * plan.context
    assert 0 < plan.least_memory_bytes - (matrices + routers + kv_cache) < 400 * MIB
    assert plan.memory.total_bytes <= plan.memory_bytes == plan.least_memory_bytes
    assert f"the minimum is {plan.least_memory_bytes // MIB} MiB" in plan.refusal
    assert plan.memory.process_bytes > process_footprint(None)[0] + 50 * MIB
    assert "estimated from the vocabulary's size" in plan.notes[0]
    assert "has no tokenizer.json" in refusal("generate", tmp_path, "Hello")
