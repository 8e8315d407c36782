"""OPT: LayerNorm, learnt positions, biases throughout, and an FFN without a gate."""

from dataclasses import replace

from pinfer_tune.plugin import Family, InputError, ModelSpec, Settings

_DEFAULTS = {
    "vocab_size": 50272,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "relu",
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "word_embed_proj_dim": None,
}


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    if (width := settings["word_embed_proj_dim"]) not in (None, model.hidden):
        raise InputError(f"word_embed_proj_dim = {width} is not supported")
    no_rotation = (0.0,) * len(model.attentions[0].frequencies)
    model = model.with_mixers(frequencies=no_rotation, qkv_bias=True, out_bias=True)
    model = model.with_transformer(norm_eps=1e-5, layer_norm=True, learned_positions=True)
    return replace(model, gated=False, biased=True)


FAMILIES = [
    Family(
        "opt",
        _DEFAULTS,
        _adapt,
        renamed={"intermediate_size": "ffn_dim", "hidden_act": "activation_function"},
        only={
            "do_layer_norm_before": True,
            "enable_bias": True,
            "layer_norm_elementwise_affine": True,
            "_remove_final_layer_norm": False,
        },
        modules={
            "norm": "final_layer_norm",
            "attention_norm": "self_attn_layer_norm",
            "ffn_norm": "final_layer_norm",
            "out": "self_attn.out_proj",
            "gate": "fc1",  # for its bias
            "up": "fc1",
            "down": "fc2",
        },
        first_position=2,
        tokenizer_class="GPT2Tokenizer",
    )
]
