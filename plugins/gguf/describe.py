"""Describes a model from a GGUF's header, as llama.cpp reads it, and from a config beside it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pinfer_tune.plugins.gguf.config_file import read_config_file
from pinfer_tune.plugins.gguf.header import Gguf, read_parts
from pinfer_tune.plugins.gguf.keys import Keys, read_family, read_keys, read_settings
from pinfer_tune.plugins.gguf.paths import config_path, own_config_path, part_paths
from pinfer_tune.plugins.gguf.text import read_text_parts
from pinfer_tune.plugins.gguf.weights import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, GgufWeights

from pinfer_tune.hooks.family import GgufFormat
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.rope import Rope
from pinfer_tune.model.spec import Activation, LayerSpec, ModelSpec, Transformer, identifying
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.files import validate

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu", "swish": "silu", "swiglu": "silu", "relu": "relu", "reglu": "relu",
}  # fmt: skip
# llama.cpp ignores these keys, unless a family honours them. The converter writes a whole
# scale or a multiplier as yarn_attn_factor, so that one has no single meaning.
_IGNORED_KEYS = (
    "attention_scale", "embedding_scale", "residual_scale", "logit_scale", "rope_finetuned",
    "yarn_attn_factor",
)  # fmt: skip


def _without_ignored_keys(form: GgufFormat, keys: Keys) -> Keys:
    fields = {name: Keys.model_fields[name] for name in _IGNORED_KEYS}
    usual = {name: f.default for name, f in fields.items() if (f.alias or name) not in form.honours}
    return keys.model_copy(update=usual)


def _factors(file: Gguf, name: str, pairs: int) -> Floats | None:
    if not (tensor := file.tensors.get(name)):
        return None
    tensor.check((pairs,), "its header")
    factors: Floats = tensor.read(range(1), range(pairs))[0]
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise InputError(f"{name} holds NaN, or a factor that is not positive")
    return factors


def _rope(file: Gguf, keys: Keys) -> Rope:
    factor = keys.older_rope_factor if keys.rope_factor is None else keys.rope_factor
    turning = keys.rope_dimensions or keys.head_dim
    fields: dict[str, Any] = {
        "rope_type": "default" if keys.rope_type == "none" else keys.rope_type,
        "rope_theta": keys.rope_theta,
        "partial_rotary_factor": turning / keys.head_dim,
        "factor": factor or 1,
        "original_max_position_embeddings": keys.original_context or keys.context_length,
        "beta_fast": keys.yarn_beta_fast or 32,
        "beta_slow": keys.yarn_beta_slow or 1,
        "truncate": keys.yarn_truncate,
        "attention_factor": keys.yarn_attn_factor or None,
    }
    short, long = (_factors(file, name, turning // 2) for name in (SHORT_FACTORS, LONG_FACTORS))
    if short is not None or long is not None:  # its scale is in another key, rope_length
        fields |= {"rope_type": "longrope", "attention_factor": 1}
        fields["short_factor"] = () if short is None else short.tolist()
        fields["long_factor"] = () if long is None else long.tolist()
    elif keys.rope_type == "longrope":
        raise InputError(f"rope.scaling.type is longrope, and the file lacks {SHORT_FACTORS}")
    own = read_family(file.values)[1].rope(read_settings(file.values))
    return validate(Rope, fields | dict(own))


def _attention(file: Gguf, keys: Keys, rope: Rope) -> Attention:
    scale = keys.attention_scale or keys.head_dim**-0.5
    fields = rope.attention_fields(keys.head_dim, scale, keys.rope_length)
    frequencies = np.array(fields["frequencies"], np.float32)
    if (factors := _factors(file, ROPE_FACTORS, len(frequencies))) is not None:
        fields["frequencies"] = tuple((frequencies / factors).tolist())
    return Attention(keys.heads, keys.kv_heads or keys.heads, keys.head_dim, **fields)


def _neurons(file: Gguf, keys: Keys) -> int:
    if keys.expert_count and keys.expert_feed_forward_length:
        return keys.expert_feed_forward_length
    # Without that key, an older Qwen3-MoE gives the width of all the experts that a token uses.
    down = file.tensors.get("blk.0.ffn_down_exps.weight")
    if down and down.shape[-1] * keys.expert_used_count == keys.feed_forward_length:
        return down.shape[-1]
    if not keys.feed_forward_length:
        raise InputError("feed_forward_length is missing, or 0")
    return keys.feed_forward_length


def _as_llama(file: Gguf, keys: Keys, rope: Rope, vocab: int) -> ModelSpec:
    """Builds a model from the keys that all families share, applying every one of them."""
    form = read_family(file.values)[1]
    if keys.hidden_activation not in (None, *_ACTIVATIONS):
        raise InputError(f"the activation {keys.hidden_activation!r} is not supported in a GGUF")
    for key in ("expert_weights_norm", "norm_top_k_prob"):
        differs = getattr(keys, key) not in (None, form.renormalise)
        if keys.expert_count and differs and key not in form.settings:
            raise InputError(f"{form.architecture}.{key} = {not form.renormalise} is not supported")
    experts, layers = keys.expert_count or 1, keys.block_count - keys.nextn_predict_layers
    ffn = Ffn(_neurons(file, keys), experts, keys.expert_used_count, form.renormalise)
    transformer = Transformer(
        vocab=vocab,
        norm_eps=keys.norm_eps,
        tied_head="output.weight" not in file.tensors,
        trained_context=keys.context_length,
        context_limit=keys.window or None,
        embedding_scale=keys.embedding_scale or 1,
        residual_scale=keys.residual_scale or 1,
        logit_scale=1 / (keys.logit_scale or 1),
    )
    return ModelSpec(
        name=form.architecture,
        layers=(LayerSpec(_attention(file, keys, rope), ffn),) * layers,
        hidden=keys.embedding_length,
        activation=_ACTIVATIONS.get(keys.hidden_activation or "", form.activation),
        transformer=transformer,
        synthetic=file.values.get("pinfer_tune.synthetic") is True,  # reports/synthetic_gguf.py
    )


def adapted(file: Gguf, llama: ModelSpec, settings: dict[str, Any]) -> ModelSpec:
    """In a GGUF, the tensors alone say whether attention has biases, and some other things."""
    (family, form), layers = read_family(file.values), range(len(llama.layers))
    found = {
        setting: [f"blk.{layer}.{name}" in file.tensors for layer in layers]
        for setting, name in form.tensors.items()
    }
    model = family.adapt(llama, settings | found)
    first = model.mixers.index(model.attentions[0]) if model.attentions else 0
    return model.with_mixers(
        qkv_bias=any(f"blk.{first}.attn_{part}.bias" in file.tensors for part in ("q", "qkv")),
        out_bias=f"blk.{first}.attn_output.bias" in file.tensors,
    )


@dataclass(frozen=True)
class ParsedHeader:
    keys: Keys
    rope: Rope
    llama: ModelSpec  # before its family adapts it
    settings: dict[str, Any]  # what the family adapts it with
    config_has_yarn: bool = False


def read_header(file: Gguf, vocab: int) -> ParsedHeader:
    keys = _without_ignored_keys(read_family(file.values)[1], read_keys(file.values))
    rope = _rope(file, keys)
    return ParsedHeader(keys, rope, _as_llama(file, keys, rope, vocab), read_settings(file.values))


def with_config(file: Gguf, header: ParsedHeader, config: Path | None = None) -> ParsedHeader:
    """Adds what the file's config says, if there is one. It usually lies beside the file."""
    assert header.llama.transformer
    config = config or config_path(file.paths[0])
    try:
        if not (found := read_config_file(config, header.llama, header.rope)):
            return header
        rope = found.rope(header.rope)
        llama = found.complete(_as_llama(file, header.keys, rope, header.llama.transformer.vocab))
        settings = header.settings | found.family_settings()
        return ParsedHeader(header.keys, rope, llama, settings, found.describes_yarn(rope))
    except InputError as error:
        raise InputError(f"in the {config.name} beside it: {error}") from error


def _refuse_unclear_yarn(file: Gguf, read: ParsedHeader) -> None:
    """yarn_attn_factor is a checkpoint's attention_factor, or its attn_factor, which has no effect.

    YaRN's scale lengthens queries and keys, so a value below 1 is taken for the second.
    """
    rope, value = read.rope, read_keys(file.values).yarn_attn_factor
    if rope.rope_type != "yarn" or read.config_has_yarn or value < 1:
        return
    if math.isclose(value**2, rope.attention_scale, rel_tol=1e-3):  # both meanings agree
        return
    scaling = {"rope_type": "yarn", "factor": rope.factor, "attention_factor": round(value, 6)}
    raise InputError(
        f"{read.llama.name}.rope.scaling.yarn_attn_factor = {value:g} may be YaRN's whole scale, "
        f"or a multiplier that has no effect. Save the model's own config.json as "
        f"{own_config_path(file.paths[0])}; for the whole scale, "
        f"{json.dumps({'rope_scaling': scaling})} is enough"
    )


def _model(file: Gguf, vocab: int, config: Path | None) -> ModelSpec:
    read = with_config(file, read_header(file, vocab), config)
    _refuse_unclear_yarn(file, read)
    llama, keys = read.llama, read.keys
    if not keys.rope_finetuned:  # in a family that honours it, this switches RoPE off
        scale = keys.attention_scale or keys.head_dim**-0.5
        llama = llama.with_mixers(frequencies=(0.0,) * (keys.head_dim // 2), attention_scale=scale)
    return adapted(file, llama, read.settings)


def describe(path: Path, config: Path | None = None) -> Description:
    return describe_headers(read_parts(path), path, config)


def describe_headers(file: Gguf, called: object, config: Path | None = None) -> Description:
    try:
        read_family(file.values)
        vocab, tokenizer, text = read_text_parts(file.values)
        model = _model(file, vocab, config)
    except InputError as error:
        raise InputError(f"{called}: {error}") from error
    weights = GgufWeights(file, model)
    own = weights.own_quants(), weights.can_stay_in_place()
    return Description(str(file.paths[0]), model, tokenizer, text, *own)


def open_weights(path: Path, model: ModelSpec) -> GgufWeights:
    """If the model is just what the keys say, read literally, the files alone identify it."""
    assert model.transformer
    states = [FileState.of(part) for part in (path, *part_paths(path)) if part.is_file()]
    file = read_parts(path)
    keys = read_keys(file.values)
    llama = _as_llama(file, keys, _rope(file, keys), model.transformer.vocab)
    literal = adapted(file, llama, read_settings(file.values))
    scale = model.attentions[0].attention_scale if model.attentions else 0
    if all(math.isclose(scale, one.attention_scale, rel_tol=1e-6) for one in literal.attentions):
        literal = literal.with_mixers(attention_scale=scale)  # a header rounds it
    is_literal = identifying(literal) == identifying(model)
    return GgufWeights(file, model, is_literal=is_literal, states=states)
