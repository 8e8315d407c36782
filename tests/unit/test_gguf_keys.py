"""Whatever in a GGUF, or in the config.json beside it, can change the result."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert, fuse, with_keys
from support import all_outputs, edit_config, engine_for, make_checkpoint, pack

from pinfer_tune.hooks import registry
from pinfer_tune.system.errors import InputError

YARN_KEYS = {
    ".rope.scaling.type": "yarn",
    ".rope.scaling.factor": 4.0,
    ".rope.scaling.original_context_length": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
PLAIN_SCALE = 12**-0.5


def describe(model):
    return registry.reader(str(model)).describe(str(model))


def identity(model):
    return registry.reader(str(model)).weights(describe(model)).identity


def logits(model, root, quant="f16"):
    return all_outputs(engine_for(pack(model, root, quant)), list(range(40, 52)), step=5)


def alone(folder, keys=(), architecture="llama", kind="llama", **config):
    """A GGUF with no config.json beside it. Its checkpoint is in `folder / "model"`."""
    model = make_checkpoint(folder / "model", kind, **config)
    file = convert(model, edit=with_keys(dict(keys)), architecture=architecture)
    return file.rename(folder / "model.gguf")


def put_beside(file, **config):
    (file.parent / "config.json").write_text(json.dumps(config))


def config_of(file):
    return json.loads((file.parent / "model" / "config.json").read_text())


# The keys of a file, and the settings of the checkpoint that computes the same.
SAME = {
    "a multiplier in yarn_attn_factor": (
        YARN_KEYS | {".rope.scaling.yarn_attn_factor": 0.8782},
        {"rope_scaling": YARN | {"attn_factor": 0.8782}},
    ),
    "attn_factor": (
        YARN_KEYS | {".rope.scaling.attn_factor": 0.5},
        {"rope_scaling": YARN | {"attention_factor": 0.5 * (1 + 0.1 * math.log(4))}},
    ),
    "yarn_truncate": (
        YARN_KEYS | {".rope.scaling.yarn_truncate": False},
        {"rope_scaling": YARN | {"truncate": False}},
    ),
    "scale_linear": (
        {".rope.scale_linear": 4.0},
        {"rope_scaling": {"type": "linear", "factor": 4}},
    ),
    "a factor of 0": ({".rope.scaling.factor": 0.0, ".rope.scale_linear": 4.0}, {}),
    "Granite's scales in a Llama": (
        {f".{key}": 4.0 for key in ("logit_scale", "embedding_scale", "residual_scale")}
        | {".attention.scale": 4.0},
        {},
    ),
    "one value for each layer": (
        {".attention.head_count_kv": [3, 3, 3], ".feed_forward_length": [150] * 3},
        {},
    ),
    "keys that change nothing": (
        {".attention.causal": True, ".rope.scaling.finetuned": False, "uploader.version": "2"},
        {},
    ),
    "keys that converters write for other families": (
        {f".ssm.{key}": 4 for key in ("conv_kernel", "state_size", "group_count", "inner_size")}
        | {".ssm.time_step_rank": 128, ".use_parallel_residual": True, ".norm_top_k_prob": True},
        {},
    ),
    "a stated ReLU": ({".hidden_activation": "relu"}, {"hidden_act": "relu"}),
}


@pytest.mark.parametrize("name", SAME)
def test_a_key_has_the_effect_that_llama_cpp_gives_it(tmp_path, name):
    keys, config = SAME[name]
    file = alone(tmp_path, keys, **config)
    expected = logits(tmp_path / "model", tmp_path)
    np.testing.assert_allclose(logits(file, tmp_path), expected, atol=2e-3)


def test_yarn_lengthens_queries_and_keys_whatever_yarn_attn_factor_says(tmp_path):
    file = alone(tmp_path, YARN_KEYS | {".rope.scaling.yarn_attn_factor": 0.8782})
    scale = describe(file).architecture.mixers[0].attention_scale
    assert scale / PLAIN_SCALE == pytest.approx(1.296, abs=1e-3)


def test_granite_keeps_its_scales_and_can_switch_rope_off(tmp_path):
    keys = {".logit_scale": 4.0, ".attention.scale": 0.25, ".rope.scaling.finetuned": False}
    model = describe(alone(tmp_path, keys, "granite")).architecture
    assert (model.transformer.logit_scale, model.mixers[0].attention_scale) == (0.25, 0.25)
    assert model.mixers[0].frequencies == (0,) * 6


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        (".attention.causal", False),
        (".attention.max_alibi_bias", 8.0),
        (".attention.rope_pattern", [True, False, True]),
        (".attention.head_count_kv", [3, 3, 1]),
        (".expert_used_count", [2, 1, 2]),
        (".expert_group_count", 5),
        (".expert_gating_func", 2),
        (".expert_weights_scale", 2.5),
        (".expert_weights_norm", False),
        (".norm_top_k_prob", False),
        (".final_logit_softcapping", 30.0),
        (".rope.dimension_count", 6),
        (".rope.scaling.type", "longrope"),
        (".rope.scaling.finetuned", False),
        (".not_invented_yet", 1),
    ],
)
def test_any_other_key_that_may_change_the_result_is_refused_by_name(tmp_path, key, value):
    file = alone(tmp_path, {key: value}, "granitemoe", "mixtral")
    with pytest.raises(InputError, match=re.escape(key.lstrip("."))):
        describe(file)


def test_parts_in_the_wrong_order_are_refused(tmp_path):
    convert(make_checkpoint(tmp_path), split_max_tensors=12)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    third.write_bytes(second.read_bytes())
    with pytest.raises(InputError, match="is not part 3 of this model"):
        describe(first)


def add_biases(tensors):
    for name in [name for name in tensors if "self_attn" in name]:
        tensors[name.replace("weight", "bias")] = tensors[name][:, 0] * 4


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0])
def test_fused_tensors_give_the_logits_of_separate_ones(tmp_path, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "edit": add_biases}
    separate, fused = (
        convert(make_checkpoint(tmp_path / name, "mixtral", **sizes), lambda name: kind, edit)
        for name, edit in (("separate", None), ("fused", fuse))
    )
    for name in (b"attn_qkv.weight", b"attn_qkv.bias", b"ffn_gate_up_exps.weight"):
        assert name in fused.read_bytes()
    np.testing.assert_array_equal(logits(fused, tmp_path, "own"), logits(separate, tmp_path, "own"))


def add_qk_norms(tensors):
    for layer, part in np.ndindex(3, 2):
        tensors[f"model.layers.{layer}.self_attn.{'qk'[part]}_norm.weight"] = np.ones(12, "f2")


BESIDE = {
    "ReLU": ({}, {"hidden_act": "relu"}),
    "FATReLU": (
        {},
        {"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.1},
    ),
    "Bamboo": ({}, {"model_type": "bamboo", "hidden_act": "relu"}),
    "a window": ({}, {"model_type": "mistral", "sliding_window": 100}),
    "Mistral's default window": ({}, {"model_type": "mistral"}),
    "a null YaRN factor": ({}, {"rope_scaling": YARN | {"factor": None}}),
    "YaRN's whole scale": (
        YARN_KEYS | {".rope.scaling.yarn_attn_factor": 0.75},
        {"rope_scaling": YARN | {"attention_factor": 0.75}},
    ),
    "YaRN's mscale": (YARN_KEYS, {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 0.5}}),
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_config_beside_the_file_supplies_what_it_cannot_carry(tmp_path, name):
    keys, config = BESIDE[name]
    model = make_checkpoint(tmp_path, max_position_embeddings=2048, rms_norm_eps=2**-20)
    file = convert(model, edit=with_keys(keys | {".attention.layer_norm_rms_epsilon": 2**-20}))
    edit_config(model, **config)
    expected = replace(describe(model).architecture, name="llama")
    assert describe(file).architecture == expected


def test_a_qwen3_moe_takes_its_routers_softmax_from_the_config(tmp_path):
    keys = {".attention.layer_norm_rms_epsilon": 1e-6}
    file = alone(tmp_path, keys, "qwen3moe", "mixtral", edit=add_qk_norms)
    assert describe(file).architecture.main_ffn.renormalise
    put_beside(file, **config_of(file) | {"model_type": "qwen3_moe"})  # by default it is false
    assert not describe(file).architecture.main_ffn.renormalise


def test_only_a_config_that_describes_the_file_counts(tmp_path):
    file = alone(tmp_path)
    plain, name, relu = describe(file), identity(file), config_of(file) | {"hidden_act": "relu"}
    for other in (
        config_of(file),
        relu | {"num_hidden_layers": 4},
        relu | {"rope_theta": 5e5},
        relu | {"model_type": "qwen2"},
        relu | {"model_type": "mixtral", "num_local_experts": None},
        {"model_type": "mistral"},
        {"theme": "dark"},
    ):
        put_beside(file, **other)
        assert (describe(file), identity(file)) == (plain, name), other
    (tmp_path / "config.json").write_text("// not JSON, and not about a model")
    assert describe(file) == plain

    quoted = relu | {"hidden_size": "76"}
    for own in (relu, quoted, {"hidden_act": "relu"}, {"model_type": "llava", "text_config": relu}):
        put_beside(file, **own)
        assert describe(file).architecture == replace(plain.architecture, activation="relu")
        assert identity(file) != name


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"hidden_act": "gelu"}', "the activation 'gelu' is not supported"),
        ('{"is_causal": false}', "is_causal = False is not supported"),
        ('{"hidden_act": "relu",}', "config.json is not valid JSON"),
    ],
)
def test_a_config_beside_the_file_that_cannot_be_honoured_is_refused(tmp_path, text, cause):
    file = alone(tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        describe(file)


def test_a_yarn_attn_factor_with_two_meanings_is_refused_until_a_config_settles_it(tmp_path):
    def scale(file):
        return describe(file).architecture.mixers[0].attention_scale / PLAIN_SCALE

    file = alone(tmp_path, YARN_KEYS | {".rope.scaling.yarn_attn_factor": 1.0}, "qwen2")
    with pytest.raises(InputError, match=r"yarn_attn_factor = 1 .*model\.config\.json") as refused:
        describe(file)
    (tmp_path / "model.config.json").write_text(re.search(r"\{.*\}", str(refused.value))[0])
    assert scale(file) == pytest.approx(1)
    multiplier = {"rope_scaling": YARN | {"attn_factor": 1.0}}
    (tmp_path / "model.config.json").write_text(json.dumps(multiplier))
    assert scale(file) == pytest.approx(1.296, abs=1e-3)

    usual = alone(tmp_path / "usual", YARN_KEYS | {".rope.scaling.yarn_attn_factor": 1.1386})
    assert scale(usual) == pytest.approx(1.296, abs=1e-3)


def test_a_config_for_one_file_leaves_its_neighbours_alone(tmp_path):
    llama = alone(tmp_path / "a").rename(tmp_path / "llama.v2.gguf")
    relu = alone(tmp_path / "b").rename(tmp_path / "relu.gguf")
    qwen = alone(tmp_path / "c", architecture="qwen2").rename(tmp_path / "qwen.gguf")

    def activations():
        return [describe(file).architecture.activation for file in (llama, relu, qwen)]

    (tmp_path / "relu.config.json").write_text('{"hidden_act": "relu"}')
    assert activations() == ["silu", "relu", "silu"]
    put_beside(relu, hidden_act="relu")
    assert activations() == ["relu", "relu", "silu"]
    (tmp_path / "llama.v2.config.json").write_text('{"hidden_act": "silu"}')
    assert activations() == ["silu", "relu", "silu"]

    (tmp_path / "relu.config.json").write_text('{"hidden_act": "relu", "hidden_size": 8}')
    with pytest.raises(InputError, match=r"relu\.config\.json .* another model's"):
        describe(relu)
