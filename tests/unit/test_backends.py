"""One layer on the native and reference backends, against the formula in double precision."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rounding import TIGHT, kernel_error
from support import relative_error

from pinfer_tune.hooks import registry
from pinfer_tune.measure.checking import Case
from pinfer_tune.measure.pruning import break_even
from pinfer_tune.model.pruned import Pruned
from pinfer_tune.model.records import Neurons
from pinfer_tune.plugin import SLOTS, Layout


def run(case, backend, cluster_size, threads=2, seed=0):
    return case.run(registry.backend(backend), cluster_size, threads, seed)


@st.composite
def layouts(draw, records=("tile", "neuron")):
    record = draw(st.sampled_from(records))
    return Layout(
        quant=draw(st.sampled_from(["f16", "q8_0", "q4_0", *["mxfp4"] * (record == "tile")])),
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
def test_native_computes_the_formula_on_its_dequantised_inputs(
    isa, layout, tokens, density, records, threads, seed
):
    case = Case(layout, tokens, density, seed=seed)
    found = run(case, "native", records * layout.record_neurons, threads, seed)
    assert found.outputs.any() == (density != 0)
    assert kernel_error(layout, case.records, found) < TIGHT


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(
    ("up", "down"), [("q4_k", None), ("q5_k", None), ("q6_k", None), ("q4_k", "q6_k")]
)
def test_k_quant_kernels_compute_the_formula_on_their_dequantised_inputs(isa, up, down, tokens):
    case = Case(Layout(up, "tile", "silu", True, 512, 2, 256, down, 256), tokens)
    assert kernel_error(case.layout, case.records, run(case, "native", 256)) < TIGHT


@given(layouts(), st.integers(1, 3), st.sampled_from([None, 0.5]))
def test_the_reference_computes_the_formula_on_unrounded_inputs(layout, tokens, density):
    case = Case(layout, tokens, density)
    found = run(case, "reference", layout.expert_neurons)
    outputs, activations = case.expected(found)
    used = found.scales.repeat(layout.expert_neurons, axis=1) != 0
    assert relative_error(found.outputs, outputs) < TIGHT
    assert relative_error(found.activations, activations * used) < TIGHT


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
    found = run(case, "native", 32 * tiles, threads, seed)
    np.testing.assert_array_equal(found.outputs, run(case, "native", 32, threads=1).outputs)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("record", ["tile", "neuron"])
@pytest.mark.parametrize("threshold", [0, 0.3])
def test_a_backend_computes_the_documented_formula(backend, record, threshold):
    layout = Layout("f16", record, "silu", True, 50, 2, 64)
    weights = np.random.default_rng(0).standard_normal((3, 128, 50)).astype(np.float16) / 8
    case, (gate, up, down) = Case(layout, 3, 0.7, threshold), weights.astype(float)
    vars(case)["records"] = layout.pack(Neurons(*weights.astype(np.float32))).ravel()
    task = run(case, backend, 32)
    a = (g := task.inputs @ gate.T) / (1 + np.exp(-g))
    a *= (abs(a) > threshold) * task.mask * (task.inputs @ up.T) * task.scales.repeat(64, axis=1)
    assert relative_error(task.outputs, a @ down) < 1e-5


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
    task = case.task()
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
