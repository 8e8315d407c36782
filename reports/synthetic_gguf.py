"""Writes a synthetic GGUF with a real model's shapes, keys and tensor names, and random weights.

The embedding has a spread of 1 and each layer adds a few tenths, so routes follow the tokens, and
real text repeats them. Sizes and costs are true. Hit rates and quality mean nothing.
"""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from model_shapes import Config, text_config
from numpy.typing import NDArray
from pinfer_tune.plugins.gguf.header import read_parts
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from pinfer_tune import InputError
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.units import format_size

Keys = dict[str, Any]
Bytes = NDArray[np.uint8]

_ALIGNMENT, _BLOCKS_AT_ONCE = 32, 1 << 16
# The spread of a matrix's outputs, for inputs with a spread of 1.
_MIXER_GAIN, _FFN_GAIN, _ROUTER_GAIN = 0.3, 0.5, 2.0
_BIAS_SPREAD = 0.02


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # with the columns last
    type: Type = Type.F32
    spread: float = 0
    mean: float | NDArray[np.float64] = 0  # only for F32

    @property
    def size_bytes(self) -> int:
        block_cols, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_cols * block_bytes


def _matrix(name: str, *shape: int, gain: float = 1, type: Type = Type.Q4_0) -> Tensor:
    return Tensor(f"{name}.weight", shape, type, gain / math.sqrt(shape[-1]))


def _norm(name: str, length: int, gain: float = 1) -> Tensor:
    return Tensor(f"{name}.weight", (length,), mean=gain)


def _with_bias(matrix: Tensor) -> Iterator[Tensor]:
    yield matrix
    yield Tensor(matrix.name.replace(".weight", ".bias"), matrix.shape[:-1], spread=_BIAS_SPREAD)


def _attention(
    hidden: int, queries: int, keys: int, *, gated: bool = False, type: Type = Type.Q4_0
) -> Iterator[Tensor]:
    yield _matrix("attn_q", queries * (1 + gated), hidden, type=type)
    yield _matrix("attn_k", keys, hidden, type=type)
    yield _matrix("attn_v", keys, hidden, type=type)
    yield _matrix("attn_output", hidden, queries, gain=_MIXER_GAIN, type=type)


def _ffn(suffix: str, *shape: int, type: Type = Type.Q4_0) -> Iterator[Tensor]:
    *experts, neurons, hidden = shape
    yield _matrix(f"ffn_gate{suffix}", *shape, type=type)
    yield _matrix(f"ffn_up{suffix}", *shape, type=type)
    yield _matrix(f"ffn_down{suffix}", *experts, hidden, neurons, gain=_FFN_GAIN, type=type)


def _router(experts: int, hidden: int) -> Tensor:
    return _matrix("ffn_gate_inp", experts, hidden, gain=_ROUTER_GAIN, type=Type.F32)


def _ends(config: Config, embedding: Type, head: Type) -> Iterator[Tensor]:
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    yield Tensor("token_embd.weight", (vocab, hidden), embedding, spread=1)
    yield _norm("output_norm", hidden)
    yield _matrix("output", vocab, hidden, type=head)


def _qwen_ends(config: Config) -> Iterator[Tensor]:
    return _ends(config, Type.Q4_0, Type.Q6_K)


def _qwen3_keys(config: Config) -> Keys:
    return {
        "feed_forward_length": config["intermediate_size"],
        "rope.freq_base": float(config["rope_theta"]),
    }


def _qwen_attention(config: Config, *, gated: bool) -> Iterator[Tensor]:
    head = config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    yield from _attention(config["hidden_size"], queries, keys, gated=gated)
    yield from (_norm("attn_q_norm", head), _norm("attn_k_norm", head))


def _qwen_experts(config: Config) -> Iterator[Tensor]:
    hidden, experts = config["hidden_size"], config["num_experts"]
    yield _router(experts, hidden)
    yield from _ffn("_exps", experts, config["moe_intermediate_size"], hidden)


def _qwen3_layer(config: Config, layer: int) -> Iterator[Tensor]:
    yield from (_norm(name, config["hidden_size"]) for name in ("attn_norm", "ffn_norm"))
    yield from _qwen_attention(config, gated=False)
    yield from _qwen_experts(config)


def _qwen3_5_keys(config: Config) -> Keys:
    rope, value_heads = config["rope_parameters"], config["linear_num_value_heads"]
    return {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * config["linear_value_head_dim"],
        "attention.recurrent_layers": [kind != "full_attention" for kind in config["layer_types"]],
        "full_attention_interval": config["full_attention_interval"],
    }


def _delta_net(config: Config) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    yield _matrix("attn_qkv", channels, hidden)
    yield _matrix("attn_gate", values, hidden)
    yield _matrix("ssm_conv1d", channels, config["linear_conv_kernel_dim"], type=Type.F32)
    yield from (_matrix(name, heads, hidden) for name in ("ssm_alpha", "ssm_beta"))
    yield Tensor("ssm_dt.bias", (heads,), mean=-2)
    yield Tensor("ssm_a", (heads,), mean=-np.geomspace(0.05, 8, heads))  # -exp(A_log)
    yield _norm("ssm_norm", config["linear_value_head_dim"])
    yield _matrix("ssm_out", hidden, values, gain=_MIXER_GAIN)


def _qwen3_5_layer(config: Config, layer: int) -> Iterator[Tensor]:
    hidden, is_full = config["hidden_size"], config["layer_types"][layer] == "full_attention"
    yield from (_norm(name, hidden) for name in ("attn_norm", "post_attention_norm"))
    yield from _qwen_attention(config, gated=True) if is_full else _delta_net(config)
    yield from _qwen_experts(config)
    yield _matrix("ffn_gate_inp_shexp", hidden, type=Type.F32)
    yield from _ffn("_shexp", config["shared_expert_intermediate_size"], hidden)


def _gpt_oss_keys(config: Config) -> Keys:
    yarn = config["rope_scaling"]
    return {
        "feed_forward_length": config["intermediate_size"],
        "attention.sliding_window": config["sliding_window"],
        "rope.freq_base": float(config["rope_theta"]),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": yarn["factor"],
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
        "rope.scaling.yarn_truncate": yarn["truncate"],
        "rope.scaling.yarn_beta_fast": yarn["beta_fast"],
        "rope.scaling.yarn_beta_slow": yarn["beta_slow"],
    }


def _gpt_oss_ends(config: Config) -> Iterator[Tensor]:
    return _ends(config, Type.Q8_0, Type.Q8_0)


def _gpt_oss_layer(config: Config, layer: int) -> Iterator[Tensor]:
    hidden, experts, head = config["hidden_size"], config["num_local_experts"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    yield from (_norm(name, hidden) for name in ("attn_norm", "post_attention_norm"))
    yield Tensor("attn_sinks.weight", (heads,), spread=1)
    for matrix in (
        *_attention(hidden, heads * head, kv_heads * head, type=Type.Q8_0),
        _router(experts, hidden),
        *_ffn("_exps", experts, config["intermediate_size"], hidden, type=Type.MXFP4),
    ):
        yield from _with_bias(matrix)


def _gemma4_keys(config: Config) -> Keys:
    windowed = [kind != "full_attention" for kind in config["layer_types"]]
    kv_heads = config["num_global_key_value_heads"], config["num_key_value_heads"]
    rope = config["rope_parameters"]
    keys = {
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count_kv": [kv_heads[one] for one in windowed],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": rope["full_attention"]["rope_theta"],
        "rope.freq_base_swa": rope["sliding_attention"]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}
    return keys


def _gemma4_ends(config: Config) -> Iterator[Tensor]:
    hidden, pairs = config["hidden_size"], config["global_head_dim"] // 2
    turned = pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
    yield Tensor("rope_freqs.weight", (pairs,), mean=np.where(np.arange(pairs) < turned, 1, 1e30))
    # The model multiplies its embedding by sqrt(hidden).
    yield _matrix("token_embd", config["vocab_size"], hidden, type=Type.Q6_K)
    # With a norm of ones, the tied head would always predict the token that it was given.
    yield Tensor("output_norm.weight", (hidden,), spread=1)


def _gemma4_layer(config: Config, layer: int) -> Iterator[Tensor]:
    hidden, is_full = config["hidden_size"], config["layer_types"][layer] == "full_attention"
    experts, neurons = config["num_experts"], config["moe_intermediate_size"]
    head = config["global_head_dim" if is_full else "head_dim"]
    kv_heads = config["num_global_key_value_heads" if is_full else "num_key_value_heads"]
    for matrix in _attention(hidden, head * config["num_attention_heads"], head * kv_heads):
        if not (is_full and matrix.name == "attn_v.weight"):  # the keys serve as values
            yield matrix
    yield from (_norm("attn_q_norm", head, head**-0.5), _norm("attn_k_norm", head))
    for name in ("attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
        yield _norm(name, hidden)
    # These two alone set how much the layer adds.
    yield from (_norm(name, hidden, 0.2) for name in ("post_attention_norm", "post_ffw_norm"))
    yield _norm("layer_output_scale", 1)
    yield from _ffn("", config["intermediate_size"], hidden)
    yield _router(experts, hidden)
    yield Tensor("ffn_gate_inp.scale", (hidden,), mean=math.sqrt(hidden))
    yield _matrix("ffn_gate_up_exps", experts, 2 * neurons, hidden)
    yield _matrix("ffn_down_exps", experts, hidden, neurons)
    yield Tensor("ffn_down_exps.scale", (experts,), mean=1)


@dataclass(frozen=True)
class Recipe:
    architecture: str
    vocabulary: str  # of those in llama.cpp's models/; it is padded to the model's size
    period: int  # of the pattern of layers
    keys: Callable[[Config], Keys]
    ends: Callable[[Config], Iterator[Tensor]]  # the tensors outside the layers
    layer: Callable[[Config, int], Iterator[Tensor]]


RECIPES = {
    "Qwen3.6-35B-A3B": Recipe("qwen35moe", "qwen35", 4, _qwen3_5_keys, _qwen_ends, _qwen3_5_layer),
    "gpt-oss-20b": Recipe("gpt-oss", "llama-bpe", 2, _gpt_oss_keys, _gpt_oss_ends, _gpt_oss_layer),
    "Gemma-4-26B-A4B": Recipe("gemma4", "gemma-4", 6, _gemma4_keys, _gemma4_ends, _gemma4_layer),
    "Qwen3-30B-A3B": Recipe("qwen3moe", "qwen2", 1, _qwen3_keys, _qwen_ends, _qwen3_layer),
}


def full_layers(model: str) -> int:
    return int(text_config(model)["num_hidden_layers"])


def _cut(model: str, layers: int) -> Config:
    if not RECIPES[model].period <= layers <= full_layers(model):
        raise InputError(f"{model} takes {RECIPES[model].period} to {full_layers(model)} layers")
    config = text_config(model)
    kept = config.get("layer_types", [])[:layers]
    return config | {"num_hidden_layers": layers, "layer_types": kept}


def tensors(model: str, layers: int) -> Iterator[Tensor]:
    recipe, config = RECIPES[model], _cut(model, layers)
    yield from recipe.ends(config)
    for layer in range(layers):
        for tensor in recipe.layer(config, layer):
            yield replace(tensor, name=f"blk.{layer}.{tensor.name}")


def _model_keys(model: str, layers: int) -> Keys:
    recipe, config = RECIPES[model], _cut(model, layers)

    def first_of(*names: str) -> Any:
        return next(config[name] for name in names if name in config)

    keys = {
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "expert_count": first_of("num_experts", "num_local_experts"),
        "expert_used_count": first_of("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": first_of("moe_intermediate_size", "intermediate_size"),
    } | recipe.keys(config)
    return {f"{recipe.architecture}.{key}": value for key, value in keys.items()}


def english() -> str:
    """A long text that needs no download: Python's own help."""
    return " ".join(re.findall(r"[A-Za-z][a-z]*[.,]?", " ".join(dict.fromkeys(topics.values()))))


def _trained_vocabulary() -> Keys:
    """Most words of that text become single tokens, as with a real vocabulary."""
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([english()], trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(trained["vocab"], key=trained["vocab"].get),
        "token_type": [int(gguf.TokenType.NORMAL)] * len(trained["vocab"]),
        "merges": [" ".join(pair) for pair in trained["merges"]],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _vocabulary_keys(model: str, llama_cpp: Path | None) -> Keys:
    if llama_cpp:
        file = read_parts(llama_cpp / "models" / f"ggml-vocab-{RECIPES[model].vocabulary}.gguf")
        keys = {key: value for key, value in file.values.items() if key.startswith("tokenizer.")}
    else:
        keys = _trained_vocabulary()
    missing = range(len(keys["tokenizer.ggml.tokens"]), text_config(model)["vocab_size"])
    keys["tokenizer.ggml.tokens"] += [f"[PAD{index}]" for index in missing]
    keys["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * len(missing)
    return keys


def _header(model: str, layers: int, llama_cpp: Path | None) -> bytes:
    keys = {
        "general.name": f"synthetic {model}, {layers} of {full_layers(model)} layers",
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "pinfer_tune.synthetic": True,
    }
    keys |= _model_keys(model, layers) | _vocabulary_keys(model, llama_cpp)
    with TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "header"), RECIPES[model].architecture)
        for key, value in keys.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor in tensors(model, layers):
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()


def _random_blocks(type: Type, count: int, scale: float, generator: np.random.Generator) -> Bytes:
    """Each block has this scale, with a random sign. MXFP4's is rounded to a power of two."""
    size = count * gguf.GGML_QUANT_SIZES[type][1]
    words = generator.bit_generator.random_raw(size // 8 + 1)
    blocks: Bytes = words.view(np.uint8)[:size].reshape(count, -1)
    if type == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(scale))
        return blocks
    if type == Type.Q8_0:  # a quantiser never gives -128
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
    scales = blocks.view(np.uint16)[:, -1 if type == Type.Q6_K else 0]
    scales[:] = scales & 0x8000 | np.float16(scale).view(np.uint16)
    return blocks


@cache
def _unit_spread(type: Type) -> float:
    blocks = _random_blocks(type, 1024, 1, np.random.default_rng(0))
    return float(gguf.dequantize(blocks, type).std())


def _pieces(tensor: Tensor, generator: np.random.Generator) -> Iterator[NDArray[Any]]:
    if tensor.type == Type.F32:
        yield generator.normal(tensor.mean, tensor.spread, tensor.shape).astype(np.float32)
        return
    count = tensor.size_bytes // gguf.GGML_QUANT_SIZES[tensor.type][1]
    scale = tensor.spread / _unit_spread(tensor.type)
    for first in range(0, count, _BLOCKS_AT_ONCE):
        yield _random_blocks(tensor.type, min(count - first, _BLOCKS_AT_ONCE), scale, generator)


def write(path: Path, model: str, layers: int, llama_cpp: Path | None = None) -> None:
    header, generator = _header(model, layers, llama_cpp), np.random.default_rng(0)
    with atomic_file(path) as file:
        file.write(header + bytes(-len(header) % _ALIGNMENT))
        for tensor in tensors(model, layers):
            for piece in _pieces(tensor, generator):
                file.write(piece.data)
            file.write(bytes(-tensor.size_bytes % _ALIGNMENT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument("out", type=Path, help="the file to write")
    parser.add_argument("--llama-cpp", type=Path, help="its source, for a real vocabulary")
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    options = parser.parse_args()
    layers = full_layers(options.model) if options.layers is None else options.layers
    try:
        write(options.out, options.model, layers, options.llama_cpp)
    except InputError as error:
        parser.error(str(error))
    print(f"Wrote {options.out}, {format_size(options.out.stat().st_size)}.")


if __name__ == "__main__":
    main()
