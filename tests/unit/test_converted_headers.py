"""The converted models as other converters write them, and with their own configs beside them."""

import shutil

import gguf
import numpy as np
import pytest
from converted_models import CONTEXT, CONVERTED, NAMES, TOKENS, gguf_of, logits_of
from gguf_files import with_keys, written
from pinfer_tune.plugins.gguf.describe import adapted, describe, read_header
from pinfer_tune.plugins.gguf.header import Gguf, read_parts
from pinfer_tune.plugins.llama_cpp.fidelity import check_gguf
from support import all_outputs, engine_for, pack, relative_error

from pinfer_tune import InputError


def rewritten(folder, name, keys=None, architecture=None, renamed=None, added=()):
    source = gguf.GGUFReader(gguf_of(name))
    own = source.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture or own)
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            key = key.replace(f"{own}.", f"{writer.arch}.")
            writer.add_key_value(key, field.contents(), field.types[0])
    with_keys(keys or {})(writer)
    for tensor in source.tensors:
        stored = tensor.name
        for old, new in (renamed or {}).items():
            stored = stored.replace(old, new)
        writer.add_tensor(stored, np.array(tensor.data))
    for stored in added:
        writer.add_tensor(stored, np.ones(4, np.float32))
    return written(writer, folder)


def error_of(file, name):
    engine = engine_for(pack(file, file.parent, "own"), context=CONTEXT)
    return relative_error(all_outputs(engine, TOKENS, 16), logits_of(name))


@pytest.mark.parametrize("name", NAMES)
def test_its_own_config_beside_a_file_changes_nothing(tmp_path, name):
    file = shutil.copy(gguf_of(name), tmp_path / "model.gguf")
    shutil.copy(CONVERTED / f"{name}.json", tmp_path / "model.config.json")
    assert error_of(file, name) < 2e-3
    check_gguf(read_parts(file), CONTEXT)


OLLAMA_QWEN = {
    "keys": {
        ".block_count": 3,
        ".nextn_predict_layers": None,
        ".attention.recurrent_layers": None,
        ".full_attention_interval": None,
        ".attention.head_count_kv": [0, 2, 0],
        ".mrope_sections": [2, 1, 1],
        ".rope.mrope_interleaved": True,
        ".image_token_id": 5,
        ".vision.block_count": 1,
    },
    "renamed": {"ssm_dt.bias": "ssm_dt", "blk.3.": "mtp.layers.0."},
    "added": ["v.blk.0.attn_q.weight"],
}
OLLAMA = {
    "qwen3.5-moe": OLLAMA_QWEN | {"keys": OLLAMA_QWEN["keys"] | {".ssm.v_head_reordered": True}},
    "qwen3-next": OLLAMA_QWEN | {"architecture": "qwen35moe"},  # its value heads stay in groups
    "gemma4": {
        "renamed": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
        "added": ["model.vision_tower.std_bias"],
    },
}


@pytest.mark.parametrize("name", OLLAMA)
def test_ollamas_keys_and_names(tmp_path, name):
    assert error_of(rewritten(tmp_path, name, **OLLAMA[name]), name) < 2e-3


def test_a_config_gives_the_groups_that_an_older_file_lacks(tmp_path):
    lost = {".expert_group_count": None, ".expert_group_used_count": None}
    file = rewritten(tmp_path, "deepseek-v3", lost)
    assert error_of(file, "deepseek-v3") > 0.1
    shutil.copy(CONVERTED / "deepseek-v3.json", tmp_path / "config.json")
    assert error_of(file, "deepseek-v3") < 2e-3


def test_the_first_files_of_deepseek_v3_and_kimi_k2_get_the_settings_that_they_lack():
    def read(experts, **keys):
        keys |= {"embedding_length": 7168, "expert_count": experts}
        values = read_parts(gguf_of("deepseek-v3")).values
        values = {key: value for key, value in values.items() if "expert_group" not in key}
        file = Gguf([], values | {f"deepseek2.{key}": value for key, value in keys.items()}, {})
        header = read_header(file, 259)
        ffn = adapted(file, header.llama, header.settings).main_ffn
        return ffn.groups, ffn.chosen_groups, header.rope.beta_fast

    assert [read(256), read(384), read(128)] == [(8, 4, 32), (1, 1, 1), (1, 1, 32)]
    assert read(256, expert_group_count=1, expert_group_used_count=1) == (1, 1, 32)
    assert read(384, **{"rope.scaling.yarn_beta_fast": 32.0}) == (1, 1, 32)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("deepseek-v3", {".expert_gating_func": 1}, "expert_gating_func"),
        ("deepseek-v3", {".expert_group_count": 3}, "groups"),
        ("gemma4", {".embedding_length_per_layer_input": 256}, "E2B"),
        ("gemma4", {".attention.shared_kv_layers": 1}, "shared_kv_layers"),
        ("qwen3.5", {".ssm.state_size": 20}, "multiples of 8"),
        ("qwen3.5", {".nextn_predict_layers": 4}, "only a draft head"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name_and_left_to_llama_cpp(
    tmp_path, name, keys, cause
):
    file = rewritten(tmp_path, name, keys)
    with pytest.raises(InputError, match=cause):
        describe(file)
    check_gguf(read_parts(file), CONTEXT)
