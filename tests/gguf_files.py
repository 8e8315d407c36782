"""Turns a small checkpoint into a GGUF file, with the format's own writer."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file
from support import END, TEMPLATE

from pinfer_tune.measure.checking import random_blocks

EXPERT_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}
# Where a block has its f16 scales. The library cannot make these types, and any other bytes do.
K_SCALES = {Type.Q4_K: [0, 2], Type.Q5_K: [0, 2], Type.Q6_K: [208]}


def stored_blocks(values, kind):
    if kind.name.startswith(("IQ", "NV", "Q2_K", "Q3_K")):  # nor these
        rng = np.random.default_rng(abs(hash(float(values.flat[0]))))
        rows, cols = values.reshape(-1, values.shape[-1]).shape
        blocks = random_blocks(rng, kind.name.lower(), rows, cols, float(values.std()))
        return blocks.reshape(*values.shape[:-1], -1)
    if kind not in K_SCALES:
        return gguf.quantize(values.astype(np.float32), kind)
    shape = (*values.shape[:-1], values.shape[-1] // 256, gguf.GGML_QUANT_SIZES[kind][1])
    blocks = np.random.default_rng(abs(hash(float(values.flat[0])))).integers(
        0, 256, shape, np.uint8
    )
    for at, scale in zip(
        K_SCALES[kind], (2**-12 if kind == Type.Q4_K else 2**-14, 2**-9), strict=False
    ):
        blocks[..., at : at + 2] = np.float16([scale]).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def paired(rows, head_dim):
    """The row order of a Llama's queries and keys in a GGUF."""
    return np.arange(rows).reshape(-1, 2, head_dim // 2).transpose(0, 2, 1).ravel()


def add_header(writer, folder, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(2048)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    routed = config["model_type"] == "mixtral"
    writer.add_layer_norm_rms_eps(1e-5 if routed else 1e-6)
    if routed:
        writer.add_rope_freq_base(1e6)
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*vocabulary, "<end>", "[PAD257]", "[PAD258]"])
    writer.add_token_types([1] * END + [3, 5, 5])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)


def _fuse(writer, parts, fused, axis):
    """As the converter's --fuse-qkv and --fuse-gate-up-exps do."""
    (tensors,) = writer.tensors
    for first in [name for name in tensors if f".{parts[0]}." in name]:
        infos = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        values = np.concatenate([info.tensor for info in infos], axis)
        writer.add_tensor(first.replace(parts[0], fused), values, raw_dtype=infos[0].dtype)


def fuse(writer):
    _fuse(writer, ("attn_q", "attn_k", "attn_v"), "attn_qkv", 0)
    _fuse(writer, ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps", 1)


def with_keys(keys):
    """An edit that sets keys, or with None removes them. A leading dot is the architecture's."""

    def edit(writer):
        for key, value in keys.items():
            name = writer.arch + key if key.startswith(".") else key
            writer.kv_data[0].pop(name, None)
            if value is not None:
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))

    return edit


def convert(folder, kind_of=lambda name: Type.F16, edit=None, architecture="llama", **options):
    """Writes model.gguf beside a checkpoint, which is then given the values that the file has."""
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **options)
    add_header(writer, folder, config)
    llama, qwen = (
        gguf.get_tensor_name_map(family, config["num_hidden_layers"])
        for family in (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.QWEN3)
    )
    checkpoint, stacks = load_file(folder / "model.safetensors"), {}
    for source in checkpoint:
        name = llama.get_name(source, [".weight", ".bias"]) or qwen.get_name(source, [".weight"])
        if "experts" in source:
            _, _, layer, *_, part, _ = source.split(".")
            name = f"blk.{layer}.ffn_{EXPERT_PARTS[part]}_exps.weight"
        stacks.setdefault(name, []).append(source)
    for name, sources in stacks.items():
        values = np.stack([checkpoint[source] for source in sorted(sources)])
        kind = kind_of(name) if values.ndim > 2 and "gate_inp" not in name else Type.F32
        blocks = stored_blocks(values, kind)
        tensors |= zip(sorted(sources), gguf.dequantize(blocks, kind), strict=True)
        if (".attn_q." in name or ".attn_k." in name) and not architecture.startswith("qwen"):
            blocks = blocks[:, paired(blocks.shape[1], config["head_dim"])]
        writer.add_tensor(name, blocks if "exps" in name else blocks[0], raw_dtype=kind)
    if edit:
        edit(writer)
    path = written(writer, folder)
    save_file(tensors, folder / "model.safetensors")
    return path


def written(writer, folder):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return max(folder.glob("*.gguf"))


def write_state(path, architecture, folder, state, keys):
    """A GGUF of a torch model's tensors, under the names that the gguf library gives them."""
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    writer = gguf.GGUFWriter(path, architecture)
    add_header(writer, folder, config)
    with_keys(keys)(writer)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    for source, tensor in state.items():
        values, name = tensor.numpy(), source.removesuffix(".weight").removesuffix(".bias")
        if name == "lm_head" and config["tie_word_embeddings"]:
            continue
        if architecture.startswith("gemma") and name.endswith("norm"):
            values = values + 1
        parts = {name: values}
        if name.endswith("gate_up_proj"):
            halves = zip(("gate", "up"), np.split(values, 2, axis=1), strict=True)
            parts = {name.replace("gate_up", part): half for part, half in halves}
        for part, own in parts.items():
            ending = ".bias" if source.endswith(".bias") else ".weight"
            writer.add_tensor(names.get_name(part) + ending, np.ascontiguousarray(own))
    return written(writer, path.parent)
