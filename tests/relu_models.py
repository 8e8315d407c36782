"""Small random ReLU models, whose gates have low rank and seldom fire, so that predictors pay."""

import json

import numpy as np
from safetensors.numpy import save_file
from support import make_checkpoint
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

HIDDEN, NEURONS, LAYERS, VOCAB = 128, 1200, 3, 320
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_MERGES = [("t", "h"), ("th", "e"), ("_", "the"), ("i", "n"), ("e", "r"), ("h", "e"), ("_", "a")]


def _gate(rng, neurons):
    """Each row has a length of about 1."""
    low_rank = rng.standard_normal((neurons, 12)) @ rng.standard_normal((12, HIDDEN)) / 12**0.5
    return (low_rank + 0.2 * rng.standard_normal((neurons, HIDDEN))) / HIDDEN**0.5


def _save_tokenizer(folder, tokens, space, *, byte_fallback):
    merges = [(left.replace("_", space), right) for left, right in _MERGES]
    ids = {t: i for i, t in enumerate(["<unk>", "<s>", "</s>", *tokens, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    first = "<s>" if byte_fallback else "</s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{first} $A", None, [(first, ids[first])]
    )
    if byte_fallback:
        steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")


def relu_llama(folder, seed=0, **overrides):
    """With a SentencePiece tokenizer. The gates lean against a direction that all tokens share."""
    rng = np.random.default_rng(seed)

    def edit(tensors):
        shared = rng.choice([-1, 1], HIDDEN) / HIDDEN**0.5
        for name, values in tensors.items():
            if "embed_tokens" in name:
                values[:] = rng.standard_normal(values.shape) + 8 * shared
            elif "gate_proj" in name:
                values[:] = _gate(rng, len(values)) - rng.uniform(0, 0.5, (len(values), 1)) * shared
            elif "down_proj" in name or "lm_head" in name:
                values *= 3

    sizes = {"hidden_size": HIDDEN, "intermediate_size": NEURONS, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    rest = {"hidden_act": "relu", "vocab_size": VOCAB, "eos_token_id": 2, "rope_theta": 500}
    make_checkpoint(folder, seed=seed, edit=edit, **sizes | heads | rest | overrides)
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *"abcdefghijklmnopqrstuvwxyz"]
    _save_tokenizer(folder, tokens, SPACE, byte_fallback=True)
    return folder


def opt(folder, seed=0, positions=256, neurons=NEURONS):
    """With GPT-2's kind of tokenizer."""
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal
    tensors = {
        "embed_tokens.weight": normal((VOCAB, HIDDEN)) / 4,
        "embed_positions.weight": normal((2 + positions, HIDDEN)) / 2,
    }
    modules = {"final_layer_norm": 1 + normal(HIDDEN) / 4}
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        for name in ("self_attn_layer_norm", "final_layer_norm"):
            modules[f"{layer}.{name}"] = 1 + normal(HIDDEN) / 4
        for name in ("q", "k", "v", "out"):
            modules[f"{layer}.self_attn.{name}_proj"] = normal((HIDDEN, HIDDEN)) / HIDDEN**0.5
        modules[f"{layer}.fc1"] = _gate(rng, neurons)
        modules[f"{layer}.fc2"] = 3 * normal((HIDDEN, neurons)) / neurons**0.5
    for name, weight in modules.items():
        bias = -rng.uniform(0, 3, neurons) if "fc1" in name else normal(len(weight)) / 8
        tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
    folder.mkdir(parents=True, exist_ok=True)
    stored = {f"model.decoder.{name}": x.astype(np.float16) for name, x in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    config = {
        "model_type": "opt",
        "hidden_size": HIDDEN,
        "ffn_dim": neurons,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "vocab_size": VOCAB,
        "max_position_embeddings": positions,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    _save_tokenizer(
        folder, alphabet, "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", byte_fallback=False
    )
    return folder
