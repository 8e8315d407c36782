"""Each gets one line and exit status 2, and leaves no part of a store."""

# ruff: noqa: F811 (tests name the imported fixture as an argument)

import os
import pickle
import re
import resource
from functools import partial

import numpy as np
import pytest
from in_this_process import refused  # noqa: F401 (a fixture)
from support import cli_json, edit_config, make_checkpoint, refusal

UP = "model.layers.1.mlp.up_proj.weight"


def configured(**changes):
    return partial(edit_config, **changes)


def edit_tensors(edit):
    return lambda folder: make_checkpoint(folder, edit=edit)


def cut(name, size):
    return lambda folder: os.truncate(folder / name, size)


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    (make_checkpoint(folder, shards=2) / "model-1.safetensors").unlink()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("tuned",)


def pickled_code(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFolder()))


def adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")


DAMAGE = {
    "asks to run posix.mkdir": pickled_code,
    "is a LoRA adapter, not a whole model; merge it": adapter,
    "(partial_rotary_factor) is not supported": configured(partial_rotary_factor=0.5),
    "do_layer_norm_before = False": configured(model_type="opt", do_layer_norm_before=False),
    "clip_qkv = 8 is not supported": configured(model_type="olmoe", clip_qkv=8),
    "the architecture 'gpt2' is not supported": configured(model_type="gpt2"),
    "the activation 'gelu'": configured(hidden_act="gelu"),
    "biases in a gated FFN": configured(mlp_bias=True),
    "RoPE scaling of type 'dynamic'": configured(rope_scaling={"type": "dynamic"}),
    "LongRoPE needs 6 short factors": configured(rope_scaling={"type": "longrope"}),
    "hidden_size: Input should be greater than 0": configured(hidden_size=-1),
    "6 heads of size 12 cannot share 4": configured(num_key_value_heads=4),
    "has shape [150, 76], but config.json implies [160, 76]": configured(intermediate_size=160),
    "does not explain: model.layers.2": configured(num_hidden_layers=2),
    "config.json is not valid JSON": cut("config.json", 40),
    "cannot read the tokenizer": cut("tokenizer.json", 40),
    "is truncated: it has 90000 of": cut("model.safetensors", 90_000),
    "is truncated, or not a safetensors file": cut("model.safetensors", 5),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text("version https://"),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "has no model-1.safetensors": lose_a_shard,
    "lacks the tensor layers.1.mlp.up_proj.weight": edit_tensors(lambda t: t.pop(UP)),
    "is I8": edit_tensors(lambda t: t.update({UP: t[UP].astype(np.int8)})),
    "1.0.up hold NaN": edit_tensors(lambda t: t[UP].put(5, np.nan)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_checkpoint(refused, tmp_path, cause):
    DAMAGE[cause](make_checkpoint(tmp_path / "model"))
    assert cause in refused("run", "model", "--store-dir", "stores")
    assert list(tmp_path.glob("stores/*")) == []
    assert not (tmp_path / "tuned").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nobody/nothing", "did not supply it"),
        ("./no/such/folder", "neither a folder"),
        ("", "neither"),
    ],
)
def test_an_unknown_model(tmp_path, name, cause):
    assert cause in refusal("run", name, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def test_an_impossible_budget_names_the_minimum_before_packing(tmp_path, llama):
    args = ("generate", llama, "Hi", "--store-dir", tmp_path, "--max-tokens", 2, "--memory")
    minimum = int(re.search(r"minimum is (\d+) MiB", refusal(*args, "10M"))[1])
    assert f"minimum is {minimum} MiB" in refusal(*args, f"{minimum - 1}M")
    assert list(tmp_path.iterdir()) == []
    assert len(cli_json(*args, f"{minimum}M")["tokens"]) == 2


def test_a_run_at_the_minimum_for_its_own_knobs_finishes(tmp_path):
    model = make_checkpoint(tmp_path / "model", hidden_size=1024, num_hidden_layers=1)
    args = ("run", model, "--set", "chunk_size=1", "--time", 1, "--out", tmp_path, "--memory")
    minimum = int(re.search(r"minimum is (\d+) MiB", refusal(*args, "10M"))[1])
    assert cli_json(*args, f"{minimum}M")["measured"]["peak_rss_bytes"] <= minimum << 20


def test_a_disk_that_fills_while_packing(tmp_path, llama):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    message = refusal("generate", llama, "Hi", "--store-dir", tmp_path, preexec_fn=limit)
    assert f"cannot write the store in {tmp_path}" in message
    listed = cli_json("cache", "--store-dir", tmp_path)
    assert (len(listed["stores"]), len(listed["unfinished"])) == (0, 1)


@pytest.mark.parametrize("content", [b"", b" \r\n\t", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_empty_text(refused, tmp_path, llama, content):
    (tmp_path / "text").write_bytes(content)
    assert "is empty" in refused("run", llama, "--text", "text")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([""], "the prompt is empty"),
        (["caf\udce9"], "not valid UTF-8"),
        (["Hi", "--temperature", -1], "temperature must be 0 or more"),
        (["Hi", "--memory", "lots"], "'lots' is not a size"),
        (["Hi", "--context", 0], "context must be from 2"),
        (["Hi", "--quant", "q3"], "'q3' is not one of"),
        (["Hi", "--backend", "nativ"], "did you mean native?"),
        (["Hi", "--set", "cluster_sise=32"], "did you mean cluster_size?"),
        (["Hi", "--set", "cluster_size=40"], "multiple of 32"),
        (["Hi", "--set", "hot_neuron_threshold=2"], "less than or equal to 1"),
        (["Hi", "--set", "prefetch_depth=0..2"], "only `run` searches a range"),
        (["Hi", "--set", "selector=router"], "does not apply to this model"),
        (["Hi", "--profile", "~nobody-at-all/tuned"], "needs a folder with one profile"),
        (["Hi", "--set", "threads"], "not KNOB=VALUE"),
    ],
)
def test_a_bad_option(refused, llama, args, cause):
    assert cause in refused("generate", llama, *args)


def test_a_prompt_that_is_too_long_is_refused_before_packing(tmp_path, llama):
    message = refusal("generate", llama, "x" * 33, "--context", 32, "--store-dir", tmp_path)
    assert "33 tokens, more than the context of 32" in message
    assert list(tmp_path.iterdir()) == []


def test_an_output_folder_that_cannot_be_written_fails_before_the_search(tmp_path, llama):
    (tmp_path / "file").touch()
    assert "cannot write" in refusal("run", llama, "--out", tmp_path / "file" / "tuned")


def test_a_context_past_a_sliding_window(tmp_path):
    model = make_checkpoint(tmp_path, "mixtral", sliding_window=64)
    assert "at most 64" in refusal("generate", model, "Hi", "--context", 65)
