"""A checkpoint's settings and side files, in a folder and in a partly filled hub cache."""

import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from support import END, TEMPLATE, edit_config, make_checkpoint, refusal

from pinfer_tune.hooks import registry
from pinfer_tune.system.errors import InputError

NAME, COMMIT = "someone/model", "c" * 40
BARE = ("config.json", "model.safetensors", "tokenizer.json")


def describe(model):
    return registry.reader(str(model)).describe(str(model))


def open_weights(model):
    return registry.reader(str(model)).weights(describe(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "lacks its factor"),
        ({"model_type": "opt", "_remove_final_layer_norm": True}, "_remove_final_layer_norm"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, cause):
    edit_config(make_checkpoint(tmp_path), **changes)
    with pytest.raises(InputError, match=cause):
        describe(tmp_path)


@pytest.mark.parametrize(
    "names", [["hadamard_packing.json"], ["adapter_config.json", "adapter_model.safetensors"]]
)
def test_files_that_change_the_weights_are_refused_by_name(tmp_path, names):
    for name in names:
        (make_checkpoint(tmp_path) / name).write_text("{}")
    with pytest.raises(InputError, match=names[0]):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"max_window_layers": 2}, 16),
        ({"max_window_layers": 3}, None),
        ({"max_window_layers": 0, "layer_types": ["full_attention"] * 3}, None),
        ({"max_window_layers": 0, "use_sliding_window": False}, None),
    ],
)
def test_a_window_counts_only_if_some_layer_has_it(tmp_path, changes, window):
    qwen = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16}
    edit_config(make_checkpoint(tmp_path), **qwen | changes)
    assert describe(tmp_path).architecture.transformer.context_limit == window


def test_the_weights_are_those_that_the_config_names(tmp_path):
    model, other = (make_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    shutil.copy(other / "model.safetensors", model / "tuned.safetensors")
    edit_config(model, transformers_weights="tuned.safetensors")
    assert open_weights(model).identity == open_weights(other).identity


class Hub:
    """Stands in for the hub's client, over one model's folder and a cache of its own."""

    def __init__(self, root):
        self.cache, self.model = root / "hub", make_checkpoint(root / "model")
        self.repository = self.cache / "models--someone--model"
        self.snapshot = self.repository / "snapshots" / COMMIT
        self.lists = self.downloads = True
        self.snapshot.mkdir(parents=True)
        (self.repository / "refs").mkdir()
        (self.repository / "refs" / "main").write_text(COMMIT)
        (self.model / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, 7]}))
        (self.model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
        (self.model / "chat_template.jinja").write_text(TEMPLATE)

    def names(self):
        return [path.name for path in self.model.iterdir()]

    def keep(self, *names):
        for name in names:
            shutil.copy(self.model / name, self.snapshot)

    def go_offline(self):
        self.lists = self.downloads = False

    def list_repo_files(self, name, revision):
        if not self.lists:
            raise ConnectionError("no listing")
        return self.names()

    def model_info(self, name, **options):
        raise ConnectionError("no sizes")

    def hf_hub_download(self, name, file, revision):
        if not self.downloads:
            raise ConnectionError("no route")
        if file not in self.names():
            error = OSError("not found")
            error.response = SimpleNamespace(status_code=404)
            raise error
        self.keep(file)
        return self.snapshot / file


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    return hub


def assert_is_whole(hub):
    assert describe(NAME).text == describe(hub.model).text
    assert open_weights(NAME).identity == open_weights(hub.model).identity


@pytest.mark.parametrize(
    "lost", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"]
)
def test_a_partial_cache_is_refused_while_the_hub_is_out_of_reach(hub, lost):
    hub.keep(*set(hub.names()) - {lost})
    hub.go_offline()
    with pytest.raises(InputError, match=f"cannot download {lost} of {NAME}: no route"):
        describe(NAME)


def test_the_command_refuses_a_partial_cache_offline(hub):
    hub.keep(*BARE)
    env = os.environ | {"HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "1"}
    assert "the model may need it" in refusal("generate", NAME, "Hi", "--max-tokens", 1, env=env)


def test_a_partial_cache_is_completed_when_only_the_listing_fails(hub):
    hub.keep(*BARE)
    hub.lists = False
    assert_is_whole(hub)


def test_a_complete_cache_works_offline(hub):
    hub.keep(*hub.names())
    hub.go_offline()
    assert_is_whole(hub)


@pytest.mark.parametrize(
    "witness", ["an earlier run", "hf download", "transformers", "a whole copy"]
)
def test_a_model_without_the_optional_files_works_offline_if_that_is_known(hub, witness):
    absent = ("chat_template.jinja", "generation_config.json")
    for name in absent:
        (hub.model / name).unlink()
    hub.keep(*hub.names())
    if witness == "an earlier run":
        describe(NAME)
    elif witness == "hf download":
        (hub.repository / "trees").mkdir()
        tree = {"format_version": 1, "files": {name: {} for name in hub.names()}}
        (hub.repository / "trees" / f"{COMMIT}.json").write_text(json.dumps(tree))
    elif witness == "transformers":
        (marks := hub.repository / ".no_exist" / COMMIT).mkdir(parents=True)
        for name in absent:
            (marks / name).touch()
    else:
        (hub.snapshot / ".gitattributes").touch()
    hub.go_offline()
    assert_is_whole(hub)


def test_a_head_of_its_own_is_seen_once_the_weights_are_downloaded(hub):
    edit_config(hub.model, tie_word_embeddings=True)
    hub.keep("config.json")
    reader, first = registry.reader(NAME), describe(NAME)
    assert first.architecture.transformer.tied_head
    assert reader.local_files(NAME) == []
    reader.weights(first)
    assert not describe(NAME).architecture.transformer.tied_head
    assert hub.snapshot / "model.safetensors" in reader.local_files(NAME)
