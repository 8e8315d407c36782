"""Where each of the engine's tensors lies in a GGUF."""

from collections.abc import Container, Iterator
from functools import partial

from pinfer_tune.hooks.family import GgufFormat
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.latent_attention import LatentAttention
from pinfer_tune.model.layer_places import DELTA_QKV, LayerPlaces, head_places
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.places import Place, fused, stacked_experts
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.streams import LAYER_BLOCKS

_STREAM_PARTS = {
    "norm": "norm",
    "down": "down",
    "up": "up",
    "strength": "inject",
    "down_strength": "down_inject",
}
_OUTSIDE_LAYERS = {
    "norm": "output_norm.weight",
    TABLE: "per_layer_token_embd.weight",
    **{f"head_streams_{part}": f"output_hc_{part}.weight" for part in ("norm", "down", "up")},
}
# The usual names, which a family may replace. One with no ending of its own gets .weight or .bias.
_MODULES = {
    "attention_norm": "attn_norm",
    "attention_output_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "ffn_output_norm": "post_ffw_norm",
    "layer_scale": "layer_output_scale",
    # Attention
    "qkv": "attn_qkv",
    "query": "attn_q",
    "output_gate": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "index_query": "indexer.q_proj.weight",
    "index_key": "indexer.k_proj.weight",
    "index_query_norm": "indexer.q_norm.weight",
    "index_key_norm": "indexer.k_norm.weight",
    # Latent attention
    "query_down": "attn_q_a",
    "query_down_norm": "attn_q_a_norm",
    "query_up": "attn_q_b",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "key_up": "attn_k_b",
    "value_up": "attn_v_b",
    "key_value_up": "attn_kv_b",
    # Gated DeltaNet
    **dict.fromkeys(DELTA_QKV, "attn_qkv"),
    "linear_gate": "attn_gate",
    "linear_strength": "ssm_beta",
    "linear_decay": "ssm_alpha",
    "linear_qkv_gate": "attn_qkv_gate",
    "linear_strength_decay": "ssm_beta_alpha",
    "grouped_qkv_gate": "ssm_in",
    "grouped_strength_decay": "ssm_ba",
    "linear_convolution": "ssm_conv1d",
    "linear_rates": "ssm_a",
    "linear_decay_bias": "ssm_dt.bias",
    "linear_norm": "ssm_norm",
    "linear_out": "ssm_out",
    # Several streams, and n-grams
    **{f"attention_streams_{part}": f"hc_attn_{name}" for part, name in _STREAM_PARTS.items()},
    **{f"ffn_streams_{part}": f"hc_ffn_{name}" for part, name in _STREAM_PARTS.items()},
    "ngram_key": "ple_key",
    "ngram_value": "ple_value",
    "ngram_key_norm": "ple_norm_key",
    "ngram_query_norm": "ple_norm_query",
    "ngram_convolution_norm": "ple_norm_conv",
    "ngram_convolution": "ple_conv1d",
    # The FFN
    "router": "ffn_gate_inp",
    "selection_bias": "exp_probs_b.bias",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    **{f"{part}_bias": f"ffn_{part}_exps.bias" for part in ("gate", "up", "down")},
    **{f"shared_{part}": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "shared_output_gate": "ffn_gate_inp_shexp",
    "shared_norm": "ffn_norm",
    "shared_output_norm": "post_ffw_norm_1",
    "routed_output_norm": "post_ffw_norm_2",
}


def _find(form: GgufFormat, stored: Container[str], layer: int, part: str) -> str:
    """The first name that the file has, or else the one to report as missing."""
    if part in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[part]
    known = {**_MODULES, **form.modules}
    modules = known.get(part) or known[part.removesuffix("_bias")]
    names = []
    for module in (modules,) if isinstance(modules, str) else modules:
        stem, dot, ending = module.partition(".")
        ending = ending if dot else "weight" if part in known else "bias"
        names += [f"blk.{layer}.{stem}.{ending}", *[f"blk.{layer}.{stem}"] * (part in known)]
    return next((name for name in names if name in stored), names[0])


def _fuse_attention(form: GgufFormat, found: LayerPlaces, mixer: Attention, hidden: int) -> None:
    """A head's query lies beside its output gate. On request, the converter fuses Q, K and V."""
    queries, gated = mixer.qkv_rows["query"], 1 + mixer.output_gate
    shapes = {"query": (gated * queries, hidden), "query_bias": (gated * queries,)}
    found.fuse("query", ("query", "output_gate"), mixer.heads)
    found.fuse("qkv", mixer.qkv_rows, shapes=shapes)
    for ending in ("", "_bias"):
        if f"output_gate{ending}" in found:
            query, runs = found[f"query{ending}"], {"run": mixer.head_dim}
            runs |= {"stride": 2 * mixer.head_dim, "length": queries * bool(ending)}
            found.change(f"query{ending}", **runs)
            beside = {"stored": query.stored, "shape": query.shape, "first_row": mixer.head_dim}
            found.change(f"output_gate{ending}", **beside, **runs)
        for part in ("query", "key") if form.paired_rows else ():
            found.change(part + ending, paired_head=mixer.head_dim)


def _layer(
    form: GgufFormat, model: ModelSpec, layer: int, stored: Container[str]
) -> Iterator[Place]:
    """All but the matrices of the streamed experts."""
    found = LayerPlaces(model, layer, stored, partial(_find, form, stored, layer))
    ffn = model.ffns[layer]
    if isinstance(mixer := found.mixer, Attention):
        _fuse_attention(form, found, mixer, model.hidden)
    if isinstance(mixer, LatentAttention):
        found.change("key_up", shape=(mixer.heads, mixer.rank, mixer.plain_dim))
        found.change("value_up", shape=(mixer.heads, mixer.value_dim, mixer.rank))
        found.fuse_keys_and_values("key_value_up")  # in older files
    found.fuse("linear_query", DELTA_QKV)
    found.fuse("linear_qkv_gate", (*DELTA_QKV, "linear_gate"))
    found.fuse("linear_strength_decay", ("linear_strength", "linear_decay"))
    found.fuse_grouped_delta_net("grouped_qkv_gate", "grouped_strength_decay")
    for name in (f"{block}_streams" for block in LAYER_BLOCKS):
        found.fuse(f"{name}_down_strength", (f"{name}_down", f"{name}_strength"))
    for part, width in (("gate", ffn.neurons), ("up", ffn.neurons), ("down", model.hidden)):
        found.change(f"{part}_bias", shape=(ffn.experts, width))
    return (place for _, place in found.items())


def _experts(
    form: GgufFormat, model: ModelSpec, layer: int, stored: Container[str]
) -> Iterator[Place]:
    """On request, the converter fuses each expert's gate with its up."""
    ffn, shapes, prefix = model.ffns[layer], model.expert_matrices(layer), f"blk.{layer}.ffn_"
    if ffn.top_k and (gate_up := f"{prefix}gate_up_exps.weight") in stored:
        yield from stacked_experts(model, layer, gate_up, f"{prefix}down_exps.weight")
        return
    if not ffn.top_k and form.gate_in_up:
        both = {f"{layer}.0.{part}": shapes.pop(part) for part in ("gate", "up")}
        yield from fused(f"{prefix}up.weight", both)
    for part, shape in shapes.items():
        name = f"{prefix}{part}{'_exps' if ffn.top_k else ''}.weight"
        stack = (ffn.experts, *shape) if ffn.top_k else shape
        for expert in range(ffn.experts):
            yield Place(f"{layer}.{expert}.{part}", name, stack, expert * shape[0])


def places(form: GgufFormat, model: ModelSpec, stored: Container[str]) -> Iterator[Place]:
    assert model.transformer
    table = (model.transformer.vocab, model.hidden)
    yield Place("embedding", "token_embd.weight", table)
    if not model.transformer.tied_head:
        yield Place("head", "output.weight", table)
    yield from head_places(model, _OUTSIDE_LAYERS.__getitem__)
    for layer in range(len(model.layers)):
        yield from _layer(form, model, layer, stored)
        yield from _experts(form, model, layer, stored)
