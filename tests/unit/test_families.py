"""Families and hosts come through hooks, and a model's layers may differ."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gguf_files import convert, with_keys
from pinfer_tune.plugins.huggingface.config import architecture
from pinfer_tune.plugins.llama_cpp.fidelity import check_checkpoint
from support import all_outputs, edit_config, engine_for, install_plugin, make_checkpoint, pack

from pinfer_tune import InputError
from pinfer_tune.hooks import registry
from pinfer_tune.plugin import Ffn

TOKENS = np.random.default_rng(0).integers(0, 259, 20).tolist()

PLUGIN = """
from dataclasses import replace
from pinfer_tune.engine.numpy_host import NumpyHost
from pinfer_tune.backends.reference import ReferenceBackend
from pinfer_tune.plugin import Family, GgufFormat, common_defaults, hookimpl

def adapt(model, settings):
    return model.with_mixers(window=settings["reach"])

@hookimpl
def pinfer_tune_families():
    gguf = GgufFormat("myopic", settings={"reach": "reach"}, only={"mode": 1}, paired_rows=True)
    return [Family("myopic", common_defaults() | {"reach": 3}, adapt, gguf)]

class CountingHost(NumpyHost):
    name, opened = "counting", 0

    def decoder(self, *args):
        CountingHost.opened += 1
        return super().decoder(*args)

class Counted(ReferenceBackend):
    name, capabilities = "counted", replace(ReferenceBackend.capabilities, host="counting")

@hookimpl
def pinfer_tune_hosts():
    return [CountingHost()]

@hookimpl
def pinfer_tune_backends():
    return [Counted()]
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    install_plugin(tmp_path, "third_party", PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    registry.plugins.cache_clear()
    assert not registry.failures()
    yield sys.modules.pop("third_party")
    registry.plugins.cache_clear()


def describe(model):
    return registry.reader(str(model)).describe(str(model)).architecture


def test_a_third_party_adds_a_family_for_both_formats(tmp_path, plugin):
    folder = make_checkpoint(tmp_path / "model")
    file = convert(folder, edit=with_keys({".reach": 5, ".mode": 1}), architecture="myopic")
    file = file.rename(tmp_path / "alone.gguf")
    llama = all_outputs(engine_for(pack(folder, tmp_path)), TOKENS)
    edit_config(folder, model_type="myopic", reach=5)
    found = all_outputs(engine_for(pack(folder, tmp_path)), TOKENS)
    np.testing.assert_array_equal(found[:5], llama[:5])
    assert np.abs(found[5:] - llama[5:]).max(axis=1).min() > 1e-3
    from_gguf = all_outputs(engine_for(pack(file, tmp_path)), TOKENS)
    np.testing.assert_allclose(from_gguf, found, atol=1e-3)


def test_a_key_with_one_supported_value_refuses_any_other(tmp_path, plugin):
    file = convert(make_checkpoint(tmp_path), edit=with_keys({".mode": 2}), architecture="myopic")
    with pytest.raises(InputError, match=r"myopic\.mode = 2 is not supported"):
        describe(file)


GOOGLES = {"sliding_window_pattern": 6, "query_pre_attn_scalar": 12}


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("gemma3_text", GOOGLES, None),
        ("gemma3_text", GOOGLES | {"sliding_window_pattern": 2}, "which of its layers"),
        ("gemma3_text", GOOGLES | {"query_pre_attn_scalar": 9}, "query_pre_attn_scalar"),
        ("qwen2_moe", {"mlp_only_layers": []}, None),
        ("qwen2_moe", {}, "its dense layers"),
    ],
)
def test_a_checkpoint_that_a_gguf_cannot_describe_is_not_exported(tmp_path, kind, keys, cause):
    model = make_checkpoint(tmp_path, kind, **keys)
    tuned = SimpleNamespace(model=str(model), budget=SimpleNamespace(context=64))
    with pytest.raises(InputError, match=cause) if cause else nullcontext():
        check_checkpoint(tuned, None)


def test_a_backend_names_the_host_that_runs_beside_it(tmp_path, plugin, llama):
    store = pack(llama, tmp_path)
    found, expected = (all_outputs(engine_for(store, b), TOKENS) for b in ("counted", "reference"))
    np.testing.assert_array_equal(found, expected)
    assert plugin.CountingHost.opened == 1


def test_a_token_sees_only_its_window(tmp_path):
    model = make_checkpoint(tmp_path, "gemma3_text", layer_types=["sliding_attention"] * 3)
    engine = engine_for(pack(model, tmp_path))
    first, second = (all_outputs(engine, [start, *TOKENS]) for start in (1, 2))
    reach = 3 * (6 - 1)  # each layer carries a token to the end of its window
    assert (first[: reach + 1] != second[: reach + 1]).any(axis=1).all()
    np.testing.assert_array_equal(first[reach + 1 :], second[reach + 1 :])


def test_each_layer_is_described_on_its_own(tmp_path):
    gemma = describe(make_checkpoint(tmp_path / "gemma", "gemma3_text"))
    assert [mixer.window for mixer in gemma.mixers] == [6, None, 6]
    assert gemma.transformer.context_limit is None
    qwen = describe(make_checkpoint(tmp_path / "qwen", "qwen2_moe"))
    routed = Ffn(70, 5, 2, renormalise=False, shared_neurons=45, shared_output_gate=True)
    assert qwen.ffns == (routed, Ffn(150), routed)
    with pytest.raises(InputError, match="shared expert needs a gated FFN"):
        replace(qwen, gated=False)


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": ["full_attention"]}, "types of 1 layers"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("gemma3_text", {"hidden_activation": "gelu_new"}, "gelu_new"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": {"type": "yarn"}}},
            "RoPE scaling",
        ),
        ("qwen2_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
    ],
)
def test_a_setting_that_a_family_cannot_honour_is_refused_by_name(tmp_path, kind, keys, cause):
    edit_config(make_checkpoint(tmp_path, kind), **keys)
    with pytest.raises(InputError, match=cause):
        describe(tmp_path)


LATENT_KEYS = {"kv_lora_rank": 512, "q_lora_rank": 1536, "n_routed_experts": 256, "n_group": 8}


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "deepseek_v4"} | LATENT_KEYS, "deepseek_v3"),
        ({"model_type": "glm_moe_dsa", "mlp_layer_types": []} | LATENT_KEYS, "glm4_moe_lite"),
        ({"model_type": "minimax_m3", "text_config": {"num_local_experts": 8}}, "minimax_m2"),
        ({"model_type": "phi4flash"}, "phi3"),
    ],
)
def test_a_family_that_we_lack_is_refused_by_name_with_the_nearest(tmp_path, config, nearest):
    (tmp_path / "config.json").write_text(json.dumps(config))
    cause = f"'{config['model_type']}' is not supported; the nearest is {nearest},"
    with pytest.raises(InputError, match=cause):
        describe(tmp_path)


@pytest.mark.parametrize(("kind", "nearest"), [("deepseek4", "deepseek2"), ("gemma2", "gemma3")])
def test_a_gguf_of_a_family_that_we_lack_is_refused_with_the_nearest(tmp_path, kind, nearest):
    file = convert(make_checkpoint(tmp_path), architecture=kind)
    with pytest.raises(InputError, match=f"'{kind}' is not supported; the nearest is {nearest},"):
        describe(file)


def test_a_number_with_one_supported_value_may_be_in_quotes():
    config = {"model_type": "gpt_oss"}
    assert architecture(config | {"swiglu_limit": "7.0"}) == architecture(config)
    with pytest.raises(InputError, match="swiglu_limit = 6 is not supported"):
        architecture(config | {"swiglu_limit": "6"})
