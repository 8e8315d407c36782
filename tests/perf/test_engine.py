"""A synthetic mixture of experts. CI holds its counters to those in counters.json."""

import numpy as np
import pytest
from support import engine_for, make_checkpoint, pack

from pinfer_tune import Setup
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.units import MIB

STREAMED = {"hot_neuron_threshold": 0.2, "cache_size": 8 * MIB, "prefetch_depth": 0}
RESIDENCY = {
    "pinned": {"hot_neuron_threshold": 1},
    "lru": STREAMED | {"cache_policy": "lru"},
    "prefetched": STREAMED | {"cache_policy": "decay", "prefetch_depth": 1},
}

pytestmark = pytest.mark.benchmark(group="engine (synthetic)")


def quieten(tensors):
    """Routing then follows the token, so no processor's rounding can change a counter."""
    for name, values in tensors.items():
        if "o_proj" in name or "output_linear" in name:
            values /= 1000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Four layers of 32 experts, 8 to a token."""
    return make_checkpoint(
        tmp_path_factory.mktemp("model"), "granitemoe", edit=quieten, hidden_size=512,
        intermediate_size=256, num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=4,
        head_dim=64, num_local_experts=32, num_experts_per_tok=8, tie_word_embeddings=True,
    )  # fmt: skip


@pytest.mark.parametrize("residency", RESIDENCY)
def test_decode(pinfer_benchmark, model, residency):
    knobs = RESIDENCY[residency] | {"cluster_size": 256}
    setup = Setup(quant="q4_0", context=256, memory_bytes=160 * MIB, backend="native", knobs=knobs)
    counters = pinfer_benchmark.config(model, setup, tokens=48, rounds=8)
    assert (counters["read_bytes_per_token"] > 0) == (residency != "pinned")


@pytest.mark.parametrize("residency", ["pinned", "prefetched"])
def test_prefill(benchmark, model, tmp_path, residency):
    knobs = RESIDENCY[residency] | {"cluster_size": 256, "threads": usable_cores()}
    engine = engine_for(pack(model, tmp_path, "q4_0"), **knobs)
    prompts = iter(np.random.default_rng(0).integers(0, 256, (16, 64)).tolist())

    def read():
        engine.sequence.reset()
        engine.prefill(next(prompts))
        engine.output()

    benchmark.pedantic(read, rounds=15, warmup_rounds=1)
    read_bytes = engine.counters().read_bytes
    benchmark.extra_info["pinfer_tune"] = {"counters": {"read_bytes": read_bytes}}
    assert (read_bytes > 0) == (residency != "pinned")
