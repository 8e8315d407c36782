"""What identifies a model's weights, which tuned configs hold, and the files that it rests on."""

import pytest
from gguf_files import convert, with_keys
from relu_models import opt
from support import edit_config, make_checkpoint

from pinfer_tune.hooks import registry

YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}
WHOLE_SCALE = {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.9}


def with_head(change):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + change

    return lambda folder: make_checkpoint(folder, tie_word_embeddings=True, edit=edit)


def checkpoint(kind="llama", **config):
    def make(folder):
        edit_config(make_checkpoint(folder, kind), **config)
        return folder

    return make


def granite_without_its_multiplier(folder):
    path = checkpoint(model_type="granite")(folder) / "config.json"
    path.write_text(path.read_text().replace("attention_multiplier", "unused"))
    return folder


def file(keys, architecture="llama", **config):
    def make(folder):
        model = make_checkpoint(folder, **config)
        return convert(model, edit=with_keys(keys), architecture=architecture)

    return make


# Each with its identity in release 0.1.
READ_RIGHTLY = {
    "llama": (checkpoint(), "1e4c78d085df9beb"),
    "mistral": (checkpoint(model_type="mistral"), "0746dee2d8403b1b"),
    "mixtral": (checkpoint("mixtral"), "fa0d521eeeb106d0"),
    "granite": (granite_without_its_multiplier, "d145a24fbe487026"),
    "granite moe": (checkpoint("granitemoe"), "b3a8878f231a012c"),
    "opt": (opt, "edcb97072578683b"),
    "a head equal to the embedding": (with_head(0), "8a2e30a2baf6a6e7"),
    "gguf": (file({}), "fbd50a3843019c7e"),
    "granite gguf": (file({".logit_scale": 4.0}, "granite"), "fbd50a3843019c7e"),
    "gguf with YaRN's whole scale": (
        file(YARN | {".rope.scaling.yarn_attn_factor": 0.9}, rope_scaling=WHOLE_SCALE),
        "fbd50a3843019c7e",
    ),
}
MISREAD = {
    "a head of its own": (with_head(1), "8a2e30a2baf6a6e7"),
    "yarn_attn_factor": (file(YARN | {".rope.scaling.yarn_attn_factor": 0.9}), "fbd50a3843019c7e"),
    "logit_scale": (file({".logit_scale": 4.0}), "fbd50a3843019c7e"),
    "no rope": (file({".rope.scaling.finetuned": False}, "granite"), "fbd50a3843019c7e"),
    "relu": (file({}, hidden_act="relu"), "fbd50a3843019c7e"),
}


def identity(model):
    """A file's name stands in for its digest, since the libraries that write it may change."""
    reader = registry.reader(str(model))
    with pytest.MonkeyPatch.context() as patch:
        for plugin in ("gguf", "huggingface"):
            patch.setattr(f"pinfer_tune.plugins.{plugin}.weights.file_digest", lambda p: p.name)
        return reader.weights(reader.describe(str(model))).identity


def local_files(model):
    return [path.name for path in registry.reader(str(model)).local_files(str(model))]


@pytest.mark.parametrize("name", READ_RIGHTLY)
def test_a_model_keeps_its_identity_so_that_its_tuned_configs_open(tmp_path, name):
    make, released = READ_RIGHTLY[name]
    assert identity(make(tmp_path)) == released


@pytest.mark.parametrize("name", MISREAD)
def test_a_model_that_was_misread_does_not_get_its_old_store(tmp_path, name):
    make, released = MISREAD[name]
    assert identity(make(tmp_path)) != released


def test_local_files_are_listed_only_while_all_the_weights_are_here(tmp_path):
    assert local_files("builtin") == local_files(tmp_path / "gone.gguf") == []
    assert local_files(tmp_path / "gone") == []

    sharded = make_checkpoint(tmp_path / "sharded", shards=2)
    assert local_files(sharded) == sorted(path.name for path in sharded.iterdir())
    (sharded / "model-1.safetensors").unlink()
    assert local_files(sharded) == []

    last = convert(make_checkpoint(tmp_path / "split"), split_max_tensors=20)
    assert local_files(last) == ["model-00001-of-00002.gguf", last.name, "config.json"]
    last.with_name("model-00001-of-00002.gguf").unlink()
    assert local_files(last) == []
