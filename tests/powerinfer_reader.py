"""Reads and runs PowerInfer's files from the facts of their format, with none of the product."""

import io
import math
import struct

import gguf
import numpy as np

_NUMBERS = {4: "I", 5: "i", 6: "f", 10: "Q"}
_PLAIN = {0: "<f4", 1: "<f2", 18: "<i4"}


def read(data):
    """The keys, each tensor's values, and each tensor's type id and size."""
    file = io.BytesIO(data)

    def take(code):
        return struct.unpack(f"<{code}", file.read(struct.calcsize(f"<{code}")))[0]

    def value(kind):
        if kind == 9:
            inner, count = take("I"), take("Q")
            return [value(inner) for _ in range(count)]
        return file.read(take("Q")).decode() if kind == 8 else take(_NUMBERS[kind])

    assert (take("4s"), take("I")) == (b"PWRI", 3)
    tensor_count, key_count = take("Q"), take("Q")
    keys = {value(8): value(take("I")) for _ in range(key_count)}
    listed = [
        (value(8), [take("Q") for _ in range(take("I"))][::-1], take("I"), take("Q"))
        for _ in range(tensor_count)
    ]
    start, tensors, stored = file.tell() + -file.tell() % 32, {}, {}
    for name, shape, kind, offset in listed:
        assert offset % 32 == 0
        if kind in _PLAIN:
            raw = values = np.frombuffer(data, _PLAIN[kind], math.prod(shape), start + offset)
        else:
            size = math.prod(shape) // 32 * gguf.GGML_QUANT_SIZES[kind][1]
            raw = np.frombuffer(data, np.uint8, size, start + offset)
            values = gguf.dequantize(raw, gguf.GGMLQuantizationType(kind))
        tensors[name], stored[name] = values.reshape(shape), (kind, raw.nbytes)
    return keys, tensors, stored


def run(keys, tensors, tokens):
    """The logits, and for each layer, which neurons each token computed."""
    kind, count, masks = keys["general.architecture"], len(tokens), []
    heads, kv_heads = (keys[f"{kind}.attention.head_count{end}"] for end in ("", "_kv"))

    def linear(name, x):
        weight = tensors[f"{name}.weight"].astype(np.float32)
        return x @ weight.T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        if kind == "opt":
            x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
            return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]
        eps = keys[f"{kind}.attention.layer_norm_rms_epsilon"]
        return x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * tensors[f"{name}.weight"]

    def rope(x):
        """Neighbouring values are one complex number."""
        if kind == "opt":
            return x
        pairs, places = x.shape[2] // 2, np.arange(count) / keys[f"{kind}.rope.scaling.factor"]
        angles = np.outer(places, keys[f"{kind}.rope.freq_base"] ** -(np.arange(pairs) / pairs))
        return (x.astype(float).view(complex) * np.exp(1j * angles)[:, None]).view(float)

    x = tensors["token_embd.weight"][tokens].astype(np.float32)
    if kind == "opt":
        x += tensors["position_embd.weight"][2 : 2 + count]
    for block in (f"blk.{layer}" for layer in range(keys[f"{kind}.block_count"])):
        h = norm(f"{block}.attn_norm", x)
        q, k, v = (
            linear(f"{block}.attn_{name}", h).reshape(count, n, -1).repeat(heads // n, axis=1)
            for name, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        scores = np.einsum("ahd,bhd->hab", rope(q), rope(k)) / q.shape[2] ** 0.5
        shares = np.tril(np.exp(scores))
        mixed = np.einsum("hab,bhd->ahd", shares / shares.sum(2, keepdims=True), v)
        x += linear(f"{block}.attn_output", mixed.reshape(count, -1))

        predicted = linear(f"{block}.fc2", linear(f"{block}.fc1", x).clip(0))
        masks.append(predicted >= keys["powerinfer.sparse_threshold"])
        h = norm(f"{block}.ffn_norm", x)
        a = linear(f"{block}.ffn_up", h)
        a = a if kind == "llama" else a.clip(0)
        a = a if kind == "opt" else a * linear(f"{block}.ffn_gate", h).clip(0)
        x += (a * masks[-1]) @ tensors[f"{block}.ffn_down_t.weight"].astype(np.float32)
        x += tensors.get(f"{block}.ffn_down_t.bias", 0)
    head = "token_embd" if kind == "opt" else "output"
    return linear(head, norm("output_norm", x)), np.array(masks)
