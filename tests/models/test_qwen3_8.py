"""Qwen3.8's streams, n-gram table and indexer. test_blocks.py compares its usual settings."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from converted_models import gguf_of
from damage import flip
from gguf import GGUFReader
from pinfer_tune.plugins.huggingface.config import architecture
from random_models import FAMILIES, save_random, their_logits
from safetensors.torch import load_file, save_file
from support import (
    all_outputs,
    edit_config,
    engine_for,
    make_params,
    pack,
    relative_error,
    restore,
    snapshot_of,
)

from pinfer_tune import InputError, Setup
from pinfer_tune.deploy import prepare, profiles
from pinfer_tune.deploy.lossy import calibrated
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.hooks import registry
from pinfer_tune.measure.source_model import SourceModel
from pinfer_tune.store.conversion import Packer
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.system.progress import Reporter

from .test_blocks import CONTEXT, TOKENS, TOLERANCE, Altered, changed

KIND, SETTINGS = FAMILIES["qwen3.8"]
TABLE = "2.ngram_table"
EMBEDDING = "model.layers.2.ple.ple_embedding."
REAL = {
    "model_type": KIND,
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "eos_token_id": 248044,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The checkpoint's folder, and transformers' logits."""
    folder = tmp_path_factory.mktemp("qwen3.8") / "model"
    return folder, their_logits(save_random(folder, KIND, SETTINGS), TOKENS)


@pytest.fixture(scope="module")
def store(original):
    return pack(original[0], original[0].parent)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def opened(folder):
    reader = registry.reader(str(folder))
    description = reader.describe(str(folder))
    return description, reader.weights(description)


def source_logits(folder, passages):
    description, weights = opened(folder)
    source = SourceModel(description.architecture, weights)
    return np.hstack([*source.logits(passages, lambda _: None)])


def logits_of(store, backend="native"):
    return all_outputs(engine_for(store, backend, CONTEXT), TOKENS, 16)


VARIANTS = {
    "blocks of 3, three streams, and a SiLU gate": {
        "indexer_compress_ratio": 3,
        "indexer_budget": 39,
        "hc_count": 3,
        "output_gate_type": None,
    },
    "two tables, longer n-grams, and several stop tokens": {
        "ple_layer_ids": [1, 3],
        "ngram_size": 4,
        "ple_embed_dim": 30,
        "ple_conv_kernel_size": 2,
        "seed": 7,
        "split_ngram_parts": 12,  # whose names do not sort as their numbers do
        "make_ngram_vocab_size_divisible_by": 24,
        "eos_token_id": [171, 208],
    },
    "no table, and a tied head": {"ple_layer_ids": [], "tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings(tmp_path, name):
    theirs = save_random(folder := tmp_path / "model", *changed("qwen3.8", **VARIANTS[name]))
    expected, store = their_logits(theirs, TOKENS), pack(folder, tmp_path)
    assert relative_error(source_logits(folder, [TOKENS]), expected) < 3e-5
    for backend in ("native", "reference"):
        errors = [*map(relative_error, logits_of(store, backend), expected)]
        # Where two blocks' scores all but tie, keys in f16 may choose the other one.
        assert np.quantile(errors, 0.9) < TOLERANCE
        assert max(errors) < 0.1


def with_indexer(**changes):
    return lambda model: model.with_mixers(indexer=replace(model.mixers[1].indexer, **changes))


def with_ngrams(**changes):
    def edit(model):
        last = replace(model.layers[2], ngrams=replace(model.ngrams[2], **changes))
        return replace(model, layers=(*model.layers[:2], last))

    return edit


# As in test_blocks.py.
BREAKS = {
    **{
        f"the streams' {part} before {block}": (f"{block}_streams_{part}", value)
        for block in ("attention", "ffn")
        for part, value in (("norm", 1), ("down", 0), ("strength", 0))
    },
    "the table": ("ngram_table", 0.1),
    "the hashes": with_ngrams(multipliers=(3, 5, 7)),
    "the end of an n-gram": with_ngrams(boundary_token=0),
    "the n-grams' gate": ("ngram_key", 0),
    "the n-grams' convolution": ("ngram_convolution", 0),
    **{f"the n-grams' {p} norm": (f"ngram_{p}_norm", 1) for p in ("key", "query", "convolution")},
    "dense attention": lambda model: model.with_mixers(indexer=None),
    "one block more": with_indexer(budget=20),
    "smaller blocks": with_indexer(block=2),
    **{f"the indexer's {p} norm": (f"index_{p}_norm", 1) for p in ("query", "key")},
}


def test_the_comparison_fails_when_any_block_is_broken(original, tmp_path):
    (description, weights), errors = opened(original[0]), {}
    for index, (block, edit) in enumerate({"nothing": ("", 0), **BREAKS}.items()):
        model = edit(description.architecture) if callable(edit) else description.architecture
        altered = Altered(weights, str(index), *() if callable(edit) else edit)
        broken, packing = replace(description, architecture=model), Packing(model, "f16", "tile")
        store = ensure_store(tmp_path, broken, altered, packing, Reporter())
        errors[block] = relative_error(logits_of(store), original[1])
    assert errors.pop("nothing") < TOLERANCE
    assert {block: error for block, error in errors.items() if error < 2 * TOLERANCE} == {}


def test_the_users_own_file_keeps_passages_apart(original):
    found = source_logits(original[0], [TOKENS[50:], TOKENS])
    assert relative_error(found[60:], original[1]) < 3e-5


def test_quantised_kernels_agree_with_their_twins(original, tmp_path):
    store = pack(original[0], tmp_path, "q8_0")
    pairs = zip(logits_of(store), logits_of(store, "reference"), original[1], strict=True)
    errors = [(relative_error(a, b), relative_error(a, c)) for a, b, c in pairs]
    assert (np.median(errors, axis=0) < 0.05).all()


def test_a_table_in_fp8_with_one_scale(copy, tmp_path):
    plain, scale = load_file(copy / "model.safetensors"), torch.tensor([2.0**-7]).bfloat16()
    shards = [name for name in plain if ".shard_" in name]
    codes = {name: (plain[name] / scale.float()).to(torch.float8_e4m3fn) for name in shards}
    expected = torch.cat([codes[name].float() for name in sorted(shards)]) * scale.float()
    codes[f"{EMBEDDING}ngram_embedding.weight_scale"] = scale
    save_file(plain | codes, copy / "model.safetensors")
    edit_config(copy, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert len(shards) == 4
    np.testing.assert_array_equal(
        opened(copy)[1].read(TABLE, range(3, 230), range(8)), expected[3:230]
    )


@pytest.mark.parametrize(
    ("dropped", "changes", "message"),
    [
        ("shard_1.weight", {}, r"shard_\*.weight has shape \[64, 8\]"),
        ("", {"seed": 1}, "layer_multipliers does not hold the values that config.json implies"),
        ("", {"ngram_vocab_size_base": 30}, "ngram_heads_offsets does not hold"),
        ("", {"ple_layer_ids": [2]}, "needs several streams, and a linear attention layer"),
        ("", {"ple_layer_ids": [0]}, "a layer that the model does not have"),
        ("", {"eos_token_id": None}, "n-grams need eos_token_id"),
        ("", {"indexer_budget": 15}, "not whole blocks of 4"),
        ("", {"indexer_kv_heads": 2}, "indexer_kv_heads = 2 is not supported"),
        ("", {"indexer_compress_ratio": None}, "indexer_compress_ratio"),
        ("", {"hc_lowrank": 6}, "multiples of 8, not 32 and 6"),
    ],
)
def test_refusals(copy, dropped, changes, message):
    tensors = load_file(copy / "model.safetensors")
    tensors.pop(f"{EMBEDDING}ngram_embedding.{dropped}", None)
    save_file(tensors, copy / "model.safetensors")
    edit_config(copy, **changes)
    with pytest.raises(InputError, match=message):
        opened(copy)


def test_a_gguf_without_the_size_of_a_block_runs_only_within_the_budget(original, tmp_path):
    """The converter writes zeros there, if transformers has renamed the layers' types."""
    file = shutil.copy(gguf_of("qwen3.8"), tmp_path)
    whole = opened(file)[0].architecture
    field = GGUFReader(file, "r+").fields["qwen4exp.attention.compress_ratios"]
    for index in field.data:
        field.parts[index][:] = 0
    assert opened(file)[0].architecture.transformer.context_limit == 16
    config = json.loads((original[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert opened(file)[0].architecture == whole


def test_a_token_reads_a_page_for_each_of_its_rows_and_the_table_is_not_loaded(store):
    assert TABLE in store.manifest.tensors.keys() - store.packing.resident("router").keys()
    engine = engine_for(store, context=CONTEXT)
    before = engine.counters()
    all_outputs(engine, TOKENS, 16)
    assert (engine.counters() - before).read_bytes == len(TOKENS) * (4 + 1) * 4096  # and its own


def test_a_damaged_row_is_repaired(copy, tmp_path):
    store = pack(copy, tmp_path)
    expected, engine = logits_of(store), engine_for(store, context=CONTEXT)
    row = store.architecture.ngrams[2].rows_of((), TOKENS)[40, 1]
    flip(store.folder / "tensors.bin", store.manifest.tensors[TABLE].offset + 64 * row + 1)
    np.testing.assert_array_equal(all_outputs(engine, TOKENS, 16), expected)


def test_the_real_table_is_packed_a_few_rows_at_a_time():
    class Ones:
        def read(self, name, rows, cols):
            return np.ones((len(rows), len(cols)), np.float32)

    packing = Packing(architecture(REAL), "q4_0", "tile")
    table = packing.tensors["1.ngram_table"]
    assert (table.kind, table.rows, table.cols) == ("q8_0", 320_001_446, 160)
    slabs = Packer(packing, Ones()).tensor("1.ngram_table", table)
    next(slabs)
    tracemalloc.start()
    sizes = [len(next(slabs)) for _ in range(30)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 2**20 < sum(sizes)


def test_the_cost_of_the_real_attention_hardly_grows_past_the_budget():
    indexed = architecture(REAL).attentions[0]
    dense = replace(indexed, indexer=None)
    assert indexed.state_bytes_read(2000) == dense.state_bytes_read(2000)
    assert indexed.state_bytes_read(32767) == dense.state_bytes_read(2050) + 8192 * 128 * 2


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_snapshots_and_the_checkpoint_hold_all_the_states(store, backend):
    engine, other = engine_for(store, backend, CONTEXT, chunk_size=32), TOKENS[::-1]
    expected = all_outputs(engine, TOKENS, 16)[-1]

    def assert_goes_on(sequence):
        engine.prefill(TOKENS[sequence.position :], sequence)
        assert relative_error(engine.output(), expected) <= (0 if backend == "native" else 1e-3)

    engine.sequence.reset()
    engine.prefill(TOKENS[:106])  # within a block, and within reach of the convolution
    snapshot = snapshot_of(engine.sequence)
    all_outputs(engine, other, 16)
    for sequence in (engine.sequence, engine.new_sequence()):
        restore(sequence, snapshot)
        assert_goes_on(sequence)

    sequence, prompt = engine.new_sequence(), TOKENS[:103] + other[:15]
    sequence.keep_prefix_of(prompt)
    engine.prefill(prompt, sequence)
    assert sequence.keep_prefix_of(TOKENS) == 102
    assert_goes_on(sequence)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_indexers_keys_outlast_the_memory_that_the_kv_cache_lends(tmp_path, backend):
    wide = {"head_dim": 32, "indexer_head_dim": 64, "max_position_embeddings": 2048}
    rope = SETTINGS["rope_parameters"] | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    save_random(tmp_path / "model", KIND, SETTINGS | wide | {"rope_parameters": rope})
    store = pack(tmp_path / "model", tmp_path)
    tokens = np.random.default_rng(0).integers(0, 256, 1100).tolist()
    engines = [engine_for(store, backend, 2048, hot_neuron_threshold=share) for share in (0, 1)]
    for engine in engines:
        list(engine.read(tokens))
    assert relative_error(*(engine.output() for engine in engines)) < 1e-3


def test_look_ahead_guesses_with_the_later_layers_norm(copy, tmp_path):
    """Here each layer's FFN sees other dimensions of the streams."""
    tensors = load_file(copy / "model.safetensors")
    for layer in range(3):
        norm = tensors[f"model.layers.{layer}.mlp_hyper_connection.hc_norm.weight"].view(4, 32)
        norm[:, layer % 2 :: 2] = -0.98
    tensors["model.embed_tokens.weight"] *= 50  # so that a layer changes the streams little
    save_file(tensors, copy / "model.safetensors")
    engine, guessed, recalls = engine_for(pack(copy, tmp_path), context=CONTEXT), [], []

    def compare(layer, step):
        if layer:
            recalls.append(np.isin(engine.ffn.needed.ids, guessed.pop()).mean())
        if layer < 2:
            guessed.append(engine.ffn.layers[layer + 1].selector.guess(step).ids.copy())

    engine.ffn.after_layer = compare
    all_outputs(engine, TOKENS)
    assert np.mean(recalls) > 0.8


def test_cache_aware_routing_reads_less(store):
    exact, slack = (
        engine_for(store, context=CONTEXT, hot_neuron_threshold=0, routing_slack=(level,))
        for level in (0, 0.15)
    )
    expected = all_outputs(exact, TOKENS)
    assert 0 < relative_error(all_outputs(slack, TOKENS), expected) < 0.3
    assert 0.5 < slack.counters().misses / exact.counters().misses < 0.98


def test_a_calibrated_predictor_skips_neurons(original, tmp_path):
    texts, quiet = builtin_texts(), Reporter()
    setup = Setup(quant="f16", context=CONTEXT, store_dir=tmp_path, knobs={"record": "neuron"})
    prepared = prepare.pack(str(original[0]), setup, quiet)
    prepared = profiles.with_profile(prepared, texts, None, quiet)
    ready = calibrated(prepared, [registry.selectors()["low_bit"]], texts, quiet)["low_bit"]
    engine = open_engine(ready.spec(make_params(selector="low_bit", sparsity=(0.3,))))
    assert TOLERANCE < relative_error(all_outputs(engine, TOKENS, 16), original[1]) < 0.2
