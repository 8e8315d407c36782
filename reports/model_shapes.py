"""The shapes of real models, as their config.json gives them, less the keys that change no size.

Vision towers are left out. Nothing here is a weight.
"""

from typing import Any

Config = dict[str, Any]


def layer_types(usual: str, period: int, layers: int) -> list[str]:
    """The last layer of each period has full attention."""
    return [usual if (layer + 1) % period else "full_attention" for layer in range(layers)]


def _decoder(model_type: str, layers: int, hidden: int, heads: int, kv_heads: int) -> Config:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": False,
    }


def _multimodal(text: Config, model_type: str | None = None) -> Config:
    return {
        "model_type": model_type or text["model_type"].removesuffix("_text"),
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }


# fmt: off
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
        "weight_block_size": [128, 128]}
_QWEN_HYBRID = {
    "full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "max_position_embeddings": 262_144,
}


def _qwen3_5(decoder: Config, value_heads: int, **others: Any) -> Config:
    return _multimodal(decoder | _QWEN_HYBRID | others | {
        "layer_types": layer_types("linear_attention", 4, decoder["num_hidden_layers"]),
        "linear_num_value_heads": value_heads, "vocab_size": 248_320, "eos_token_id": 248_044,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
            "mrope_interleaved": True, "mrope_section": [11, 11, 10],
        },
    })


def _qwen_experts(experts: int, top_k: int, neurons: int) -> Config:
    return {"num_experts": experts, "num_experts_per_tok": top_k,
            "moe_intermediate_size": neurons, "shared_expert_intermediate_size": neurons}


def _gpt_oss(layers: int, experts: int) -> Config:
    return _decoder("gpt_oss", layers, 2880, 64, 8) | {
        "layer_types": layer_types("sliding_attention", 2, layers), "sliding_window": 128,
        "head_dim": 64, "attention_bias": True, "hidden_act": "silu", "swiglu_limit": 7.0,
        "intermediate_size": 2880, "num_local_experts": experts, "num_experts_per_tok": 4,
        "vocab_size": 201_088, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
                         "original_max_position_embeddings": 4096, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
            "lm_head",
        ]},
    }


def _biased_router(experts: int, top_k: int, neurons: int, scale: float) -> Config:
    return {
        "n_routed_experts": experts, "num_experts_per_tok": top_k, "n_shared_experts": 1,
        "moe_intermediate_size": neurons, "routed_scaling_factor": scale, "norm_topk_prob": True,
        "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "hidden_act": "silu",
    }


def _deepseek_yarn(factor: float, beta_fast: float) -> Config:
    return {"type": "yarn", "factor": factor, "beta_fast": beta_fast, "beta_slow": 1, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}


_GLM_4_5 = {
    "head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5, "rope_theta": 1_000_000,
    "rope_scaling": None, "rms_norm_eps": 1e-5, "vocab_size": 151_552,
    "max_position_embeddings": 131_072, "num_nextn_predict_layers": 1,
}
_DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"], "intermediate_size": 18_432, "rms_norm_eps": 1e-6,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1,
    "quantization_config": _FP8,
}

CONFIGS: dict[str, Config] = {
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 48, 2048, 32, 4) | {
        "head_dim": 128, "intermediate_size": 6144, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000, "vocab_size": 151_936, "max_position_embeddings": 40_960,
    },
    "Qwen3.6-35B-A3B": _qwen3_5(
        _decoder("qwen3_5_moe_text", 40, 2048, 16, 2), 32, **_qwen_experts(256, 8, 512),
        attn_output_gate=True, mtp_num_hidden_layers=1,
    ),
    "Qwen3.5-397B-A17B": _qwen3_5(
        _decoder("qwen3_5_moe_text", 60, 4096, 32, 2), 64, **_qwen_experts(512, 10, 1024),
        attn_output_gate=True, mtp_num_hidden_layers=1, mlp_only_layers=[],
    ),
    "Qwen3.5-27B": _qwen3_5(
        _decoder("qwen3_5_text", 64, 5120, 24, 4), 48, intermediate_size=17_408,
        attn_output_gate=True, mtp_num_hidden_layers=1, mlp_only_layers=[],
    ),
    "Qwen3-Next-80B-A3B": _decoder("qwen3_next", 48, 2048, 16, 2) | _QWEN_HYBRID | {
        **_qwen_experts(512, 10, 512), "linear_num_value_heads": 32, "norm_topk_prob": True,
        "partial_rotary_factor": 0.25, "rope_theta": 10_000_000, "vocab_size": 151_936,
        "decoder_sparse_step": 1, "mlp_only_layers": [],
    },
    "Qwen3.8-Flash-Next": _qwen3_5(
        _decoder("qwen4_exp_text", 48, 2560, 24, 2), 48, **_qwen_experts(512, 10, 640),
        hc_count=4, hc_lowrank=320, output_gate_type="sigmoid", indexer_budget=2048,
        indexer_compress_ratio=4, indexer_head_dim=128, indexer_n_heads=4, indexer_kv_heads=1,
        ngram_size=3, ngram_vocab_size_base=20_000_000, heads_per_ngram=8, split_ngram_parts=128,
        make_ngram_vocab_size_divisible_by=128, ple_layer_ids=[2], ple_embed_dim=2560,
        ple_conv_kernel_size=4,
    ),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "Gemma-4-26B-A4B": _multimodal(_decoder("gemma4_text", 30, 2816, 16, 8) | {
        "layer_types": layer_types("sliding_attention", 6, 30), "sliding_window": 1024,
        "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2,
        "attention_k_eq_v": True, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
        "moe_intermediate_size": 704, "intermediate_size": 2112, "use_double_wide_mlp": False,
        "hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": 30.0,
        "rms_norm_eps": 1e-6, "vocab_size": 262_144, "max_position_embeddings": 262_144,
        "tie_word_embeddings": True, "use_bidirectional_attention": "vision",
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1_000_000.0,
                               "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        },
    }),
    "GLM-4.5": _decoder("glm4_moe", 92, 5120, 96, 8) | _GLM_4_5 | {
        **_biased_router(160, 8, 1536, 2.5), "first_k_dense_replace": 3,
        "intermediate_size": 12_288, "use_qk_norm": True,
    },
    "GLM-4.5-Air": _decoder("glm4_moe", 46, 4096, 96, 8) | _GLM_4_5 | {
        **_biased_router(128, 8, 1408, 1.0), "intermediate_size": 10_944, "use_qk_norm": False,
    },
    "MiniMax-M2.5": _decoder("minimax_m2", 62, 3072, 48, 8) | {
        "head_dim": 128, "rotary_dim": 64, "use_qk_norm": True, "qk_norm_type": "per_layer",
        "intermediate_size": 1536, "num_local_experts": 256, "num_experts_per_tok": 8,
        "shared_intermediate_size": 0, "scoring_func": "sigmoid", "use_routing_bias": True,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 5_000_000, "vocab_size": 200_064,
        "max_position_embeddings": 196_608, "use_mtp": True, "num_mtp_modules": 3,
        "quantization_config": _FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": [
            "gate", "e_score_correction_bias", "lm_head",
        ]},
    },
    "GLM-4.7-Flash": _decoder("glm4_moe_lite", 47, 2048, 20, 20) | {
        **_biased_router(64, 4, 1536, 1.8), "intermediate_size": 10_240, "q_lora_rank": 768,
        "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "rope_theta": 1_000_000, "rms_norm_eps": 1e-5, "vocab_size": 154_880,
        "max_position_embeddings": 202_752, "num_nextn_predict_layers": 1,
    },
    "DeepSeek-V3": _decoder("deepseek_v3", 61, 7168, 128, 128) | _DEEPSEEK | {
        **_biased_router(256, 8, 2048, 2.5), "n_group": 8, "topk_group": 4,
        "first_k_dense_replace": 3, "rope_theta": 10_000, "rope_scaling": _deepseek_yarn(40, 32),
        "vocab_size": 129_280, "max_position_embeddings": 163_840, "num_nextn_predict_layers": 1,
    },
    "Kimi-K2": _decoder("kimi_k2", 61, 7168, 64, 64) | _DEEPSEEK | {
        **_biased_router(384, 8, 2048, 2.827), "rope_theta": 50_000.0,
        "rope_scaling": _deepseek_yarn(32, 1), "vocab_size": 163_840,
        "max_position_embeddings": 131_072, "num_nextn_predict_layers": 0,
    },
    "Phi-3-medium": _decoder("phi3", 40, 5120, 40, 10) | {
        "intermediate_size": 17_920, "hidden_act": "silu", "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0, "rope_scaling": None, "sliding_window": 2047, "vocab_size": 32_064,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    },
    "SmolLM3-3B": _decoder("smollm3", 36, 2048, 16, 4) | {
        "intermediate_size": 11_008, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0] * 9, "rope_theta": 5_000_000.0,
        "vocab_size": 128_256, "max_position_embeddings": 65_536, "tie_word_embeddings": True,
    },
    "Ministral-3-14B": _multimodal(_decoder("ministral3", 40, 5120, 32, 8) | {
        "head_dim": 128, "intermediate_size": 16_384, "hidden_act": "silu", "rms_norm_eps": 1e-5,
        "sliding_window": None, "vocab_size": 131_072, "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "yarn", "type": "yarn", "rope_theta": 1e9, "factor": 16.0,
            "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
        },
    }, "mistral3"),
}
# fmt: on


def text_config(name: str) -> Config:
    """The language model's own keys, wherever they lie."""
    return dict(CONFIGS[name].get("text_config", CONFIGS[name]))
