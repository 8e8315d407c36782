"""One layer on the native backend, against the reference; and the reference against the formula."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

from pinfer_tune import registry
from pinfer_tune.measure.pruning import break_even
from pinfer_tune.model.pruned import Pruned
from pinfer_tune.model.records import Neurons
from pinfer_tune.plugin import SLOTS, Layout, Task

TOLERANCE = {"f16": 1e-3, "q8_0": 2e-2, "q4_0": 2e-2}


class Case:
    """A random layer, and a random task for it."""

    def __init__(self, layout, tokens, density=None, seed=0):
        rng = np.random.default_rng(seed)
        self.layout, self.tokens = layout, tokens
        gate, up, down = rng.standard_normal((3, layout.neurons, layout.hidden), np.float32) / 8
        self.weights = Neurons(gate if layout.gated else None, up, down)
        self.records = layout.pack(self.weights).ravel()
        self.inputs = rng.standard_normal((tokens, layout.hidden), np.float32)
        self.scales = rng.choice(np.float32([0, 0.4, 1]), (tokens, layout.experts))
        self.scales[:, 0] = 0.7
        self.mask = None if density is None else rng.random((tokens, layout.neurons)) < density

    def run(self, backend, cluster_size, threads=2, seed=0, threshold=0.0):
        """Submits the clusters in a random order and grouping, some pinned and some lent."""
        layout, rng = self.layout, np.random.default_rng(seed)
        compute = registry.backend(backend).open(layout, self.tokens, threads)
        handle, clusters = compute.pin(self.records.copy()), []
        for end in range(layout.expert_neurons, layout.neurons + 1, layout.expert_neurons):
            for first in range(end - layout.expert_neurons, end, cluster_size):
                where = rng.choice([handle, SLOTS]), layout.bytes_of(first)
                clusters.append([*where, first, min(cluster_size, end - first)])
        task = Task(self.inputs, self.scales, np.zeros(self.inputs.shape), self.records, self.mask)
        task.activations = np.zeros((self.tokens, layout.neurons), np.float32)
        task.tokens, task.threshold = self.tokens, threshold
        for batch in np.array_split(rng.permutation(clusters), rng.integers(1, 5)):
            compute.submit(task, batch)
            if rng.random() < 0.5:
                compute.wait()
        compute.wait()
        return task


@st.composite
def layouts(draw, records=("tile", "neuron")):
    record = draw(st.sampled_from(records))
    return Layout(
        quant=draw(st.sampled_from(list(TOLERANCE))),
        record=record,
        activation=draw(st.sampled_from(["silu", "relu", "gelu", "drelu"])),
        gated=draw(st.booleans()),
        hidden=draw(st.integers(24, 600)),
        experts=draw(st.integers(1, 3)),
        expert_neurons=draw(st.integers(4, 7)) * 32
        if record == "tile"
        else draw(st.integers(128, 200)),
    )


@settings(max_examples=150)
@given(
    layouts(),
    st.sampled_from([1, 2, 3, 7, 37]),
    st.sampled_from([None, 0, 0.5, 1]),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(0, 99),
)
def test_native_agrees_with_the_reference(isa, layout, tokens, density, records, threads, seed):
    case = Case(layout, tokens, density, seed)
    found = case.run("native", records * layout.record_neurons, threads, seed)
    expected = case.run("reference", layout.expert_neurons)
    assert expected.outputs.any() == (density != 0)
    assert relative_error(found.outputs, expected.outputs) <= TOLERANCE[layout.quant]
    assert relative_error(found.activations, expected.activations) <= TOLERANCE[layout.quant]


@given(
    layouts(records=["tile"]),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(1, 99),
)
def test_tiles_give_the_same_bits_in_any_order_and_on_any_threads(
    isa, layout, tokens, tiles, threads, seed
):
    case = Case(layout, tokens)
    found = case.run("native", 32 * tiles, threads, seed)
    np.testing.assert_array_equal(found.outputs, case.run("native", 32, threads=1).outputs)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("record", ["tile", "neuron"])
@pytest.mark.parametrize("threshold", [0, 0.3])
def test_a_backend_computes_the_documented_formula(backend, record, threshold):
    case = Case(Layout("f16", record, "silu", True, 50, 2, 64), tokens=3, density=0.7)
    gate, up, down = (part.astype(np.float16).astype(float) for part in vars(case.weights).values())
    a = (g := case.inputs @ gate.T) / (1 + np.exp(-g))
    a *= (abs(a) > threshold) * case.mask * (case.inputs @ up.T) * case.scales.repeat(64, axis=1)
    assert relative_error(case.run(backend, 32, threshold=threshold).outputs, a @ down) < 1e-5


@pytest.mark.parametrize(
    "cluster",
    [
        [7, 0, 0, 32],
        [SLOTS, -8, 0, 32],
        [SLOTS, 1 << 40, 0, 32],
        [SLOTS, 0, 32, 64],
        [SLOTS, 0, 128, 32],
        [SLOTS, 0, 0, 7],
    ],
    ids=["handle", "before", "after", "two experts", "no such neuron", "part of a tile"],
)
def test_native_refuses_a_cluster_that_would_lead_it_out_of_bounds(cluster):
    case = Case(Layout("q8_0", "tile", "silu", True, 64, 2, 64), tokens=1)
    task = Task(case.inputs, case.scales, np.zeros((1, 64)), case.records)
    with pytest.raises(ValueError, match="outside"):
        registry.backend("native").open(case.layout, 1, 1).submit(task, np.array([cluster]))


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("side", [1, 4])
@given(st.integers(1, 30), st.integers(1, 60), st.sampled_from([0, 0.05, 0.5, 1]))
def test_a_pruned_product_is_the_dense_one(isa, backend, side, rows, cols, density):
    rng = np.random.default_rng(0)
    kept = (rng.random((rows, cols)) < density).repeat(side, 0).repeat(side, 1)
    dense = rng.standard_normal(kept.shape).astype(np.float16).astype(np.float32) * kept
    x = rng.standard_normal(cols * side, np.float32)
    found = registry.backend(backend).pruned_product(Pruned.of(dense, side), 2)(x)
    np.testing.assert_allclose(found, dense @ x, atol=1e-4)


def test_the_break_even_is_where_the_time_falls_below_denses_for_good():
    assert break_even([0.1, 0.3, 0.5, 0.9], [1.01, 0.5, 1 / 1.5, 2]) == pytest.approx(0.7)
    assert break_even([0.1, 0.9], [0.2, 0.9]) is None
