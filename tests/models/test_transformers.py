"""Logits and greedy tokens at f16, against transformers in float32."""

import json
import os
from collections import OrderedDict

import numpy as np
import pytest
import torch
import transformers
from gguf_files import write_state
from pinfer_tune.plugins.huggingface.config import architecture
from safetensors.torch import load_file, save_file
from support import (
    all_outputs,
    edit_config,
    engine_for,
    pack,
    refusal,
    relative_error,
    write_tokenizer,
)

import pinfer_tune
from pinfer_tune.hooks import registry
from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.measure.source_model import SourceModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

SMALL = {
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.12,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
GRANITE_SCALES = {
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 4.0,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3}
QWEN2_MOE = EXPERTS | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 52}
GEMMA3 = {  # the tokens pass the window several times
    "head_dim": 20,
    "query_pre_attn_scalar": 11,
    "sliding_window": 11,
    "sliding_window_pattern": 2,
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
CONFIGS = {
    "llama": ("llama", {}),
    "llama, tied, wide heads": ("llama", {"tie_word_embeddings": True, "head_dim": 20}),
    "llama, biases": ("llama", {"attention_bias": True}),
    "ReluLLaMA": ("llama", {"hidden_act": "relu", "num_key_value_heads": 6}),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 64}),
    "mixtral": ("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "granite": ("granite", GRANITE_SCALES),
    "granite moe": (
        "granitemoe",
        {"num_local_experts": 7, "num_experts_per_tok": 3} | GRANITE_SCALES,
    ),
    "qwen2": ("qwen2", {}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 64}}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 40, "norm_topk_prob": True}),
    "qwen3 moe, plain softmax": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 40}),
    "olmoe": ("olmoe", EXPERTS | {"eos_token_id": 256}),
    "qwen2 moe": ("qwen2_moe", QWEN2_MOE),
    "qwen2 moe, dense layers": (
        "qwen2_moe",
        QWEN2_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen2 moe, renormalised": (
        "qwen2_moe",
        QWEN2_MOE | {"norm_topk_prob": True, "qkv_bias": False},
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3, scaled rope": ("gemma3_text", GEMMA3 | {"rope_parameters": GEMMA3_ROPE}),
    "gemma3, listed layers": (
        "gemma3_text",
        GEMMA3 | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    ),
    "opt": ("opt", {"ffn_dim": 100, "init_std": 0.12, "num_key_value_heads": None}),
}
TOKENS = np.random.default_rng(0).integers(0, 259, 40).tolist()


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def load_theirs(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def save_random(folder, kind, changes, dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL | changes)
    )
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            is_added = name.endswith("bias") or kind.startswith("gemma")  # its norms add 1
            torch.nn.init.uniform_(weight, *(-0.5, 0.5) if is_added else (0.5, 1.5))
    model.to(dtype).save_pretrained(folder, max_shard_size="150KB")
    write_tokenizer(folder)
    return load_theirs(folder)


def assert_matches(folder, theirs, root):
    expected = their_logits(theirs, TOKENS)
    for backend, record, step in (
        ("native", "tile", 1),
        ("native", "neuron", 16),
        ("reference", "tile", 7),
    ):
        engine = engine_for(pack(folder, root, "f16", record), backend)
        assert relative_error(all_outputs(engine, TOKENS, step), expected) < 3e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_of_a_small_random_model(tmp_path, name, dtype):
    theirs = save_random(tmp_path / "model", *CONFIGS[name], dtype)
    assert_matches(tmp_path / "model", theirs, tmp_path)


@pytest.mark.parametrize("name", ["qwen2 moe, dense layers", "gemma3, scaled rope"])
def test_layers_that_differ_through_one_slot_and_from_the_file_itself(tmp_path, name):
    expected = their_logits(save_random(folder := tmp_path / "model", *CONFIGS[name]), TOKENS)
    engine = engine_for(pack(folder, tmp_path), hot_neuron_threshold=0, prefetch_depth=2)
    assert relative_error(all_outputs(engine, TOKENS), expected) < 3e-3
    reader = registry.reader(str(folder))
    description = reader.describe(str(folder))
    source = SourceModel(description.architecture, reader.weights(description))
    assert relative_error(np.hstack([*source.logits([TOKENS], lambda _: None)]), expected) < 1e-5


# By architecture: a model, and the keys of its GGUF beside Llama's.
GGUFS = {
    "qwen2moe": (
        ("qwen2_moe", QWEN2_MOE),
        {
            ".expert_count": 7,
            ".expert_used_count": 3,
            ".expert_feed_forward_length": 40,
            ".expert_shared_feed_forward_length": 52,
        },
    ),
    "gemma3": (
        (
            "gemma3_text",
            {"num_hidden_layers": 7, "head_dim": 20, "query_pre_attn_scalar": 20}
            | {"sliding_window": 11, "rope_parameters": GEMMA3_ROPE},
        ),
        {
            ".attention.sliding_window": 11,
            ".rope.freq_base": 500.0,
            ".rope.freq_base_swa": 30.0,
            ".rope.scaling.type": "linear",
            ".rope.scaling.factor": 8.0,
        },
    ),
}


@pytest.mark.parametrize("kind", GGUFS)
def test_a_family_from_a_gguf(tmp_path, kind):
    theirs = save_random(folder := tmp_path / "model", *GGUFS[kind][0])
    path = write_state(tmp_path / "model.gguf", kind, folder, theirs.state_dict(), GGUFS[kind][1])
    found = all_outputs(engine_for(pack(path, tmp_path, "own")), TOKENS, 16)
    assert relative_error(found, their_logits(theirs, TOKENS)) < 3e-3


def quickly_matches(folder, root):
    """Against what transformers makes of the files as they are now."""
    found = all_outputs(engine_for(pack(folder, root)), TOKENS, 16)
    assert relative_error(found, their_logits(load_theirs(folder), TOKENS)) < 3e-3


def save_as_in_memory(folder, theirs, edit=lambda tensors: None):
    for path in folder.glob("model*"):
        path.unlink()
    tensors = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("name", ["mixtral", "granite moe", "qwen3 moe", "olmoe", "qwen2 moe"])
def test_stacked_experts(tmp_path, name):
    save_as_in_memory(tmp_path, save_random(tmp_path, *CONFIGS[name]))
    assert any("experts.gate_up_proj" in key for key in load_file(tmp_path / "model.safetensors"))
    quickly_matches(tmp_path, tmp_path / "stores")


HEADS = {
    "differs": lambda tensors: tensors["lm_head.weight"].neg_(),
    "is the same": lambda tensors: None,
    "stands alone": lambda tensors: tensors.pop("model.embed_tokens.weight"),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_tied_config_with_a_stored_head(tmp_path, head):
    theirs = save_random(tmp_path, "llama", {"tie_word_embeddings": True})
    save_as_in_memory(tmp_path, theirs, HEADS[head])
    quickly_matches(tmp_path, tmp_path / "stores")
    store = pack(tmp_path, tmp_path / "stores")
    assert store.architecture.transformer.tied_head == (head != "differs")


NULL_YARN = YARN | {"factor": None, "original_max_position_embeddings": 64}
GEMMA3_SCALING = {"rope_type": "linear", "factor": 8.0}
MANY = {"num_experts": 12, "num_experts_per_tok": 3, "eos_token_id": 256}
TOP_K, POSITIONS = "num_experts_per_tok", "max_position_embeddings"
# A model, a key that its config.json loses, and those that it gains.
EDITS = {
    "qwen3 moe, top k": ("qwen3_moe", MANY | {"moe_intermediate_size": 8}, TOP_K, {}),
    "olmoe, top k": ("olmoe", MANY, TOP_K, {}),
    "olmoe, experts": ("olmoe", {"intermediate_size": 8, "eos_token_id": 256}, "num_experts", {}),
    "mixtral, alias": ("mixtral", MANY, "num_local_experts", {"num_experts": 12}),
    "null yarn factor": ("qwen2", {}, "", {"rope_parameters": NULL_YARN}),
    "mistral, positions": ("mistral", {}, POSITIONS, {"rope_parameters": NULL_YARN}),
    "outer positions": ("llama", {"rope_parameters": LLAMA3}, "", {f"original_{POSITIONS}": 512}),
    "opt, Llama's keys": (*CONFIGS["opt"], "", {"rms_norm_eps": 0.1, "head_dim": 6}),
    "gemma3, older keys": (
        "gemma3_text",
        GEMMA3,
        "rope_parameters",
        {"rope_theta": 500, "rope_local_base_freq": 30, "rope_scaling": GEMMA3_SCALING},
    ),
    "qwen2, Llama's keys": ("qwen2", {}, "", {"attention_bias": True, "logits_scaling": 4}),
}


@pytest.mark.parametrize("name", EDITS)
def test_omitted_null_and_foreign_keys(tmp_path, name):
    kind, settings, omitted, added = EDITS[name]
    save_random(tmp_path, kind, settings | {"num_hidden_layers": 2}, torch.float16)
    config = json.loads((tmp_path / "config.json").read_text())
    if omitted:
        del config[omitted]
    (tmp_path / "config.json").write_text(json.dumps(config | added))
    quickly_matches(tmp_path, tmp_path / "stores")


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in CONFIGS.values()}))
def test_every_default_is_the_familys_own(kind):
    written_out = transformers.AutoConfig.for_model(kind).to_dict()
    assert architecture({"model_type": kind}) == architecture(written_out)


# These two come with code of their own, which differs from a known model in the FFN alone.
def test_prosparse_is_llama_with_a_raised_relu(tmp_path):
    theirs = save_random(tmp_path / "model", "llama", {}, torch.float16)
    for layer in theirs.model.layers:
        layer.mlp.act_fn = torch.nn.Threshold(0.1, 0)
    own = {"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.1}
    edit_config(tmp_path / "model", **own)
    assert_matches(tmp_path / "model", theirs, tmp_path)


def test_bamboo_is_mistral_with_a_relu_on_up_too(tmp_path):
    theirs = save_random(tmp_path / "model", "mistral", {"hidden_act": "relu"})
    for layer in theirs.model.layers:
        layer.mlp.up_proj = torch.nn.Sequential(layer.mlp.up_proj, torch.nn.ReLU())
    edit_config(tmp_path / "model", model_type="bamboo")
    assert_matches(tmp_path / "model", theirs, tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["llama, tied, wide heads", "opt"])
def test_shards_from_torch_save(tmp_path, name, zipped):
    theirs = save_random(folder := tmp_path / "model", *CONFIGS[name], torch.bfloat16)
    for path in folder.glob("model*"):
        path.unlink()
    state = {name: tensor.bfloat16() for name, tensor in theirs.state_dict().items()}
    files = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        shard = OrderedDict((name, t) for name, t in state.items() if files[name] == file)
        torch.save(shard, folder / file, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_matches(folder, theirs, tmp_path)

    os.truncate(folder / "part-1.bin", (folder / "part-1.bin").stat().st_size - 2000)
    assert "part-1.bin is truncated" in refusal("generate", folder, "Hi")


def test_logits_of_smollm2(tmp_path):
    store = pack(SMOL, tmp_path)
    text = (
        "Tides are caused by the Moon. Ein Satz auf Deutsch.\n\ndef add(a, b):\n    return a + b\n"
        * 3
    )
    tokens = store.load_tokenizer().encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)
    found, expected = (
        all_outputs(engine_for(store, context=256), tokens),
        their_logits(load_theirs(SMOL), tokens),
    )
    assert relative_error(found, expected) < 1e-3
    assert max(map(kl_divergence, expected, found)) < 1e-4
    np.testing.assert_array_equal(found.argmax(axis=1), expected.argmax(axis=1))


@pytest.mark.parametrize(("name", "memory_mib"), [(SMOL, 300), (GRANITE, 1500)])
def test_greedy_tokens_while_streaming(tmp_path, name, memory_mib):
    (tmp_path / "text").write_text(
        "A short text keeps the profile quick, and the model continues it. " * 25
    )
    setup = pinfer_tune.Setup(
        quant="f16",
        context=256,
        memory_bytes=memory_mib << 20,
        store_dir=tmp_path,
        text=tmp_path / "text",
    )
    ours, theirs = pinfer_tune.load(name, setup), load_theirs(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt, chat in (
        ("The capital of France is", False),
        ("def fibonacci(n):", False),
        ("Why is ice slippery?", True),
    ):
        if chat:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                return_tensors="pt",
                return_dict=True,
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        expected = theirs.generate(**inputs, max_new_tokens=32, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        found = list(ours.generate(prompt, max_tokens=32, chat=chat))
        assert [token.id for token in found] == expected.tolist()
        text = tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert "".join(token.text for token in found) == text
