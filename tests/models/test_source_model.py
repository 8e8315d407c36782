"""The float32 model that stores are judged against, itself judged by transformers."""

import numpy as np
import pytest
from support import cli_json, relative_error

from pinfer_tune.hooks import registry
from pinfer_tune.measure.source_model import SourceModel

from .test_transformers import CONFIGS, SMOL, TOKENS, save_random, their_logits


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_the_logits_of_transformers_for_each_passage(tmp_path, name):
    theirs, passages = save_random(tmp_path, *CONFIGS[name]), [TOKENS[:25], TOKENS[25:]]
    reader = registry.reader(str(tmp_path))
    description = reader.describe(str(tmp_path))
    source = SourceModel(description.architecture, reader.weights(description))
    found = np.hstack(list(source.logits(passages, lambda *_: None)))
    expected = np.vstack([their_logits(theirs, passage) for passage in passages])
    assert relative_error(found, expected) < 2e-5


def test_four_bits_cost_a_small_real_model_much():
    bench = cli_json("bench", SMOL, "--quant", "q4_0", "--context", 256, "--tokens", 4)
    assert bench["kl"] == 0
    assert 0.12 < bench["source_kl"] < 0.4
    assert 0.6 < bench["source_top1_agreement"] < 0.85
