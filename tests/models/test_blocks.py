"""Families with blocks beyond Llama's, against transformers, on small random models."""

import numpy as np
import pytest
from random_models import FAMILIES, save_random, their_logits
from support import all_outputs, engine_for, pack, relative_error

from pinfer_tune.hooks import registry
from pinfer_tune.measure.source_model import SourceModel

# The windows are 11 tokens long, and their caches of 48 slots fill twice.
TOKENS = np.random.default_rng(0).integers(0, 256, 110).tolist()
CONTEXT, TOLERANCE = 128, 3e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_as_a_prompt_token_by_token_and_streamed(tmp_path, name):
    folder = tmp_path / "model"
    expected = their_logits(save_random(folder, *FAMILIES[name]), TOKENS)
    reader = registry.reader(str(folder))
    description = reader.describe(str(folder))
    source = SourceModel(description.architecture, reader.weights(description))
    assert relative_error(np.hstack([*source.logits([TOKENS], lambda _: None)]), expected) < 3e-5

    store = pack(folder, tmp_path)
    prompt = all_outputs(engine_for(store, context=CONTEXT, chunk_size=64), TOKENS, 64)
    assert relative_error(prompt, expected) < TOLERANCE
    one_slot = engine_for(store, context=CONTEXT, hot_neuron_threshold=0, prefetch_depth=2)
    np.testing.assert_array_equal(all_outputs(one_slot, TOKENS), prompt)
    for backend, record in (("native", "neuron"), ("reference", "tile")):
        engine = engine_for(pack(folder, tmp_path, "f16", record), backend, CONTEXT)
        assert relative_error(all_outputs(engine, TOKENS, 7), expected) < TOLERANCE
