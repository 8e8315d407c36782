"""Small random models of the families with blocks beyond Llama's, made by transformers."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from support import edit_config, write_tokenizer

SMALL = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,  # large enough to matter
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 256,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONG = {"max_position_embeddings": 128}
HYBRID = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
STREAMS_NGRAMS_AND_INDEXER = {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 8,
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 4,
    "eos_token_id": 208,  # which the tests' texts have, and which ends an n-gram
    "indexer_n_heads": 12,  # with few, blocks tie at a score of 0, and any of them may be chosen
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "routed_scaling_factor": 1.8,
    "scoring_func": "sigmoid",
}
LATENT = SIGMOID_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_parameters": ROPE,
}
GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 11,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.5, 3.0, 7.0],
}

# One of each family, with all that its real models have.
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | QWEN_EXPERTS),
    "qwen3-next": (
        "qwen3_next",
        HYBRID | QWEN_EXPERTS | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}},
    ),
    "qwen3.8": ("qwen4_exp_text", HYBRID | QWEN_EXPERTS | STREAMS_NGRAMS_AND_INDEXER),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 16, "intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2}
        | {"num_hidden_layers": 2, "sliding_window": 11}
        | {"rope_parameters": YARN | {"truncate": True}}  # llama.cpp always truncates
        | LONG,
    ),
    "gemma4": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "glm-4.5": (
        "glm4_moe",
        SIGMOID_EXPERTS
        | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}
        | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}},
    ),
    "minimax-m2": (
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 8, "intermediate_size": 12, "scoring_func": "sigmoid"}
        | {"num_local_experts": 6, "num_experts_per_tok": 2},
    ),
    "glm-4.7-flash": ("glm4_moe_lite", LATENT | {"first_k_dense_replace": 1}),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT
        | LONG
        | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "n_shared_experts": 2}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "phi-3": ("phi3", LONG | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "rope_parameters": ROPE}),
    "ministral": (
        "ministral",
        {"head_dim": 8, "sliding_window": 11}
        | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    ),
    "ministral-3": (
        "ministral3",
        {"head_dim": 8}
        | LONG
        | {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
        },
    ),
}


def _randomise(name, tensor, kind):
    """transformers starts norms, biases, sinks and decay rates at values that hide mistakes."""
    if name.endswith("A_log"):
        tensor.uniform_(-3, 1)
    elif name.endswith("correction_bias"):
        tensor.uniform_(-0.2, 0.2)
    elif name.endswith("gate_up_proj_bias"):
        tensor.uniform_(-9, 9)  # past gpt-oss's clamps
    elif name.endswith(("bias", "sinks")):
        tensor.uniform_(-1, 1)
    elif tensor.ndim == 1:
        adds_one = kind.startswith("qwen") and "linear_attn" not in name
        tensor.uniform_(*(-0.5, 0.5) if adds_one else (0.5, 1.5))
    else:
        tensor.normal_(0, tensor.shape[-1] ** -0.5)
    if kind == "gpt_oss" and name.endswith("down_proj"):
        tensor /= 10
    tensor.copy_(tensor.half())


def randomised(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                _randomise(name, tensor, model.config.model_type)
    return model.eval()


def config_of(kind, changes):
    return transformers.AutoConfig.for_model(kind, **SMALL | changes)


def _add_draft_head(folder, config):
    """As the real checkpoints have one: a further layer, and what joins it to the others."""
    tensors, hidden = load_file(folder / "model.safetensors"), config.hidden_size
    if config.model_type.startswith("qwen"):
        layer, ends = "mtp.layers.0.", "mtp."
        joint, norms = "fc", ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        edit_config(folder, mtp_num_hidden_layers=1)
    else:
        layer = ends = f"model.layers.{config.num_hidden_layers}."
        joint, norms = "eh_proj", ("shared_head.norm", "enorm", "hnorm")
        edit_config(folder, num_nextn_predict_layers=1)
    source = "model.layers.1."
    tensors |= {k.replace(source, layer): v.clone() for k, v in tensors.items() if source in k}
    if config.model_type == "qwen4_exp_text":
        mixer = "model.hyper_connection_mixer."
        tensors |= {k.replace("model.", ends): v.clone() for k, v in tensors.items() if mixer in k}
        for part, width in (("embedding", hidden), ("hidden", config.hc_count * hidden)):
            tensors[f"{ends}fc_{part}.weight"] = torch.ones(hidden, hidden)
            tensors[f"{ends}pre_fc_norm_{part}.weight"] = torch.ones(width)
    else:
        tensors[f"{ends}{joint}.weight"] = torch.ones(hidden, 2 * hidden)
        tensors |= {f"{ends}{norm}.weight": torch.ones(hidden) for norm in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_random(folder, kind, changes):
    """Returns the model, in float32 with values that f16 holds exactly."""
    model = randomised(transformers.AutoModelForCausalLM.from_config(config_of(kind, changes)))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    if kind.startswith(("qwen", "glm", "deepseek")):
        _add_draft_head(folder, model.config)
    return model


def their_logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].numpy()
