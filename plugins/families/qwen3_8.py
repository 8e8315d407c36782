"""Qwen3.8-Flash-Next: Qwen3.5's layers, with four streams, an n-gram table and an indexer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice
from typing import Annotated, Literal

from pinfer_tune.plugins.families.qwen2_moe import with_shared_expert
from pinfer_tune.plugins.families.qwen3_5 import (
    MIXTURE,
    MIXTURE_NAMES,
    gguf_format,
    hybrid_family,
    with_delta_net,
)
from pydantic import Field

from pinfer_tune.plugin import (
    Attention,
    Count,
    DeltaNet,
    Indexer,
    InputError,
    ModelSpec,
    Ngrams,
    Settings,
    Size,
    Streams,
    validate,
)

_DEFAULTS = MIXTURE | {
    "partial_rotary_factor": 1.0,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "output_gate_type": None,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": None,
    "indexer_head_dim": None,
    "indexer_budget": None,
    "indexer_compress_ratio": None,
    "ple_layer_ids": None,
    "ple_embed_dim": None,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "seed": 1234,
    "eos_token_id": None,
}
_GGUF_SETTINGS = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "attention.compress_ratios": "compress_ratios",
    "ple.layers": "ngram_layers",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "head_offsets",
    "ple.head_vocab_sizes": "head_vocab_sizes",
    "ple.eos_token_id": "ngram_eos_token_id",
    "ple.image_token_id": "image_token_id",  # no text has it
    "embedding_length_per_layer_input": "embedding_length_per_layer_input",
}
_LAYER_SEED_STEP = 10007


@dataclass(frozen=True)
class _Own:
    output_gate_type: Literal["sigmoid", "silu"] | None
    hc_count: Annotated[int, Field(gt=1, le=64)]
    hc_lowrank: Size
    indexer_n_heads: Count | None
    indexer_head_dim: Count | None
    indexer_budget: Size | None
    indexer_compress_ratio: Count | None
    ple_layer_ids: Annotated[list[int], Field(max_length=8)] | None  # counted from 1
    ple_embed_dim: Size | None
    ple_conv_kernel_size: Annotated[int, Field(gt=0, le=64)]
    ngram_size: Annotated[int, Field(gt=1, le=8)]
    heads_per_ngram: Annotated[int, Field(gt=0, le=64)]
    ngram_vocab_size_base: Annotated[int, Field(gt=0, le=1 << 31)]
    seed: int
    eos_token_id: int | list[int] | None
    compress_ratios: int | list[int] | None = None  # a GGUF's, with 0 for a layer without one


@dataclass(frozen=True)
class _GgufTable:
    """A GGUF holds the constants that a checkpoint's config only implies."""

    ngram_layers: Annotated[list[int], Field(max_length=1)]
    layer_multipliers: tuple[int, ...]
    head_offsets: tuple[int, ...]
    head_vocab_sizes: tuple[int, ...]
    embedding_length_per_layer_input: Size
    ngram_eos_token_id: int


def _split_mix(state: int) -> Iterator[int]:
    """The numbers of the generator SplitMix64."""
    for step in count(1):
        x = (state + step * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        yield x ^ x >> 31


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _checkpoint_tables(model: ModelSpec, own: _Own) -> dict[int, Ngrams]:
    """Each head has a prime number of rows of its own, and each multiplier is odd."""
    assert model.transformer
    heads, width = (own.ngram_size - 1) * own.heads_per_ngram, own.ple_embed_dim or model.hidden
    stops = [own.eos_token_id] if isinstance(own.eos_token_id, int) else own.eos_token_id or []
    primes, tables = _primes(own.ngram_vocab_size_base), {}
    odd_numbers = (2**63 - 1) // model.transformer.vocab // 2
    for index, layer in enumerate(sorted(set(own.ple_layer_ids or ()))):
        if not stops or width % heads:
            raise InputError(f"n-grams need eos_token_id, and a ple_embed_dim that {heads} divides")
        numbers = islice(_split_mix(own.seed + _LAYER_SEED_STEP * index), 1, own.ngram_size + 1)
        counts = tuple(islice(primes, heads))
        tables[layer - 1] = Ngrams(
            multipliers=tuple(2 * (number % odd_numbers) + 1 for number in numbers),
            first_rows=tuple(accumulate(counts[:-1], initial=0)),
            row_counts=counts,
            row_length=width // heads,
            taps=own.ple_conv_kernel_size,
            boundary_token=stops[0],
        )
    return tables


def _gguf_tables(own: _Own, settings: Settings) -> dict[int, Ngrams]:
    found, heads = validate(_GgufTable, settings), (own.ngram_size - 1) * own.heads_per_ngram
    if (len(found.layer_multipliers), len(found.head_offsets)) != (own.ngram_size, heads):
        raise InputError("ple.layer_multipliers or ple.head_offsets has the wrong length")
    table = Ngrams(
        multipliers=found.layer_multipliers,
        first_rows=found.head_offsets,
        row_counts=found.head_vocab_sizes,
        row_length=found.embedding_length_per_layer_input,
        taps=own.ple_conv_kernel_size,
        boundary_token=found.ngram_eos_token_id,
    )
    return dict.fromkeys(found.ngram_layers, table)


def _with_tables(model: ModelSpec, tables: dict[int, Ngrams]) -> ModelSpec:
    if not tables.keys() <= set(range(len(model.layers))):
        raise InputError("an n-gram table is in a layer that the model does not have")
    layers = (replace(one, ngrams=tables.get(index)) for index, one in enumerate(model.layers))
    return replace(model, layers=tuple(layers))


def _with_indexer(model: ModelSpec, own: _Own) -> ModelSpec:
    heads, head_dim, budget = own.indexer_n_heads, own.indexer_head_dim, own.indexer_budget
    if not (heads or head_dim or budget):
        return model
    if not (heads and head_dim and budget):
        raise InputError("an indexer needs a number of heads, their size, and a budget")
    ratios = own.compress_ratios or 0
    ratios = [ratios] * len(model.layers) if isinstance(ratios, int) else ratios
    pairs = zip(ratios, model.mixers, strict=False)  # a GGUF goes on to its draft layers
    blocks = {ratio for ratio, mixer in pairs if isinstance(mixer, Attention)}
    if len(blocks) > 1:
        raise InputError("attention.compress_ratios is supported only with one value for attention")
    if not (block := max(blocks, default=0) or own.indexer_compress_ratio):
        if own.compress_ratios is None:
            raise InputError("indexer_compress_ratio, or attention.compress_ratios, is missing")
        # The converter has lost the size of a block. Within the budget, any gives the same result.
        model, block = model.with_transformer(context_limit=budget), budget
    return model.with_mixers(indexer=Indexer(heads, head_dim, block, budget))


def _adapt(model: ModelSpec, settings: Settings) -> ModelSpec:
    own = validate(_Own, settings)
    model = _with_indexer(with_shared_expert(with_delta_net(model, settings), settings), own)
    is_sigmoid = own.output_gate_type == "sigmoid"
    mixers = (
        replace(mixer, sigmoid_gate=is_sigmoid) if isinstance(mixer, DeltaNet) else mixer
        for mixer in model.mixers
    )
    model = model.with_layers("mixer", mixers)
    model = model.with_transformer(streams=Streams(own.hc_count, own.hc_lowrank))
    in_gguf = settings.get("ngram_layers")
    tables = _gguf_tables(own, settings) if in_gguf else _checkpoint_tables(model, own)
    return _with_tables(model, tables)


def _lost_in_gguf(model: ModelSpec) -> str | None:
    """llama.cpp's output gate is always a sigmoid."""
    gates = (mixer.sigmoid_gate for mixer in model.mixers if isinstance(mixer, DeltaNet))
    return None if all(gates) else "its output_gate_type"


_HYBRID_GGUF = gguf_format("qwen4exp", loses=_lost_in_gguf)

FAMILIES = [
    hybrid_family(
        "qwen4_exp_text",
        _DEFAULTS,
        _adapt,
        replace(
            _HYBRID_GGUF,
            settings={**_HYBRID_GGUF.settings, **_GGUF_SETTINGS},
            defaults={
                "output_gate_type": "sigmoid",
                "indexer_compress_ratio": None,  # a config beside the file may give it
            },
        ),
        wrappers={"qwen4_exp": False},
        renamed=MIXTURE_NAMES,
        only={"indexer_kv_heads": 1},
        layer_types=("full_attention", "indexed_attention", "linear_attention"),
    )
]
