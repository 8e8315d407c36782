"""Benchmarks on synthetic weights. They record speeds, and pass or fail on counts alone."""

from itertools import cycle

import numpy as np
import pytest
from support import engine_for, make_checkpoint, pack

from pinfer_tune import native, registry
from pinfer_tune.cores import usable_cores
from pinfer_tune.measure.kernels import FfnLayers, Shape, ffn_layout, row_products
from pinfer_tune.model.blocks import matrix_bytes
from pinfer_tune.units import GIB, MIB

QUANTS = ["f16", "q8_0", "q4_0"]
SHAPES = {"7b": Shape(4096, 11008), "8_experts": Shape(1024, 8 * 512)}
STREAMED = {"hot_neuron_threshold": 0.2, "cache_size": 30 * MIB, "cache_policy": "decay"}
RESIDENCY = {"pinned": {}, "streamed": STREAMED, "prefetched": STREAMED | {"prefetch_depth": 1}}


@pytest.fixture(scope="module")
def memory():
    return native.allocate(np.uint8, GIB)


@pytest.mark.benchmark(group="row products (synthetic)")
@pytest.mark.parametrize("quant", QUANTS)
def test_row_products(benchmark, memory, quant):
    step = row_products(registry.backend("native"), quant, SHAPES["7b"], memory, usable_cores())
    benchmark.extra_info["bytes"] = benchmark(step)
    assert benchmark.extra_info["bytes"] == matrix_bytes(quant, 11008, 4096)


@pytest.mark.benchmark(group="FFN (synthetic)")
@pytest.mark.parametrize(("record", "density"), [("tile", 1), ("neuron", 1), ("neuron", 0.1)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("quant", QUANTS)
def test_ffn(benchmark, memory, quant, shape, record, density):
    layout = ffn_layout(quant, record, SHAPES[shape])
    layers = FfnLayers(registry.backend("native"), layout, memory, usable_cores())
    benchmark.extra_info["bytes"] = benchmark(layers.masked(layout.record_neurons, density))
    assert benchmark.extra_info["bytes"] == pytest.approx(density * layout.layer_bytes, rel=0.01)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Four layers of a mixture of 32 experts, 8 to a token."""
    root = tmp_path_factory.mktemp("engine")
    model = make_checkpoint(
        root / "model", "granitemoe", hidden_size=1024, intermediate_size=512, num_hidden_layers=4,
        num_attention_heads=16, num_key_value_heads=8, head_dim=64, num_local_experts=32,
        num_experts_per_tok=8, tie_word_embeddings=True,
    )  # fmt: skip
    return pack(model, root, "q4_0")


@pytest.mark.benchmark(group="engine (synthetic)")
@pytest.mark.parametrize("tokens", [1, 64], ids=["decode", "prefill"])
@pytest.mark.parametrize("residency", RESIDENCY)
def test_engine(benchmark, store, residency, tokens):
    engine = engine_for(
        store, context=256, cluster_size=512, threads=usable_cores(), **RESIDENCY[residency]
    )
    text = cycle(np.random.default_rng(0).integers(0, 256, 1000).tolist())

    def step():
        engine.position %= engine.context
        engine.feed([next(text) for _ in range(tokens)])
        engine.output()

    benchmark.pedantic(step, rounds=512 // tokens, warmup_rounds=128 // tokens)
    benchmark.extra_info |= vars(engine.counters())
    assert (engine.counters().read_bytes > 0) == (residency != "pinned")
