"""Families with blocks beyond Llama's, against transformers, on small random models."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import transformers
from pinfer_tune.plugins.huggingface.config import architecture
from random_models import (
    FAMILIES,
    GEMMA4,
    LONG,
    YARN,
    config_of,
    randomised,
    save_random,
    their_logits,
)
from safetensors.torch import load_file, save_file
from support import all_outputs, edit_config, engine_for, pack, relative_error, write_tokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pinfer_tune.hooks import registry
from pinfer_tune.measure.source_model import SourceModel
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.system.progress import Reporter

# The windows are 11 tokens long, and their caches of 48 slots fill twice.
TOKENS = np.random.default_rng(0).integers(0, 256, 110).tolist()
CONTEXT, TOLERANCE = 128, 3e-3


def float32_logits(folder):
    reader = registry.reader(str(folder))
    description = reader.describe(str(folder))
    source = SourceModel(description.architecture, reader.weights(description))
    return np.hstack([*source.logits([TOKENS], lambda _: None)])


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_as_a_prompt_token_by_token_and_streamed(tmp_path, name):
    folder = tmp_path / "model"
    expected = their_logits(save_random(folder, *FAMILIES[name]), TOKENS)
    assert relative_error(float32_logits(folder), expected) < 3e-5

    store = pack(folder, tmp_path)
    prompt = all_outputs(engine_for(store, context=CONTEXT, chunk_size=64), TOKENS, 64)
    assert relative_error(prompt, expected) < TOLERANCE
    one_slot = engine_for(store, context=CONTEXT, hot_neuron_threshold=0, prefetch_depth=2)
    np.testing.assert_array_equal(all_outputs(one_slot, TOKENS), prompt)
    for backend, record in (("native", "neuron"), ("reference", "tile")):
        engine = engine_for(pack(folder, tmp_path, "f16", record), backend, CONTEXT)
        assert relative_error(all_outputs(engine, TOKENS, 7), expected) < TOLERANCE


def changed(name, **changes):
    kind, settings = FAMILIES[name]
    return kind, settings | changes


MSCALES = {"mscale": 0.7, "mscale_all_dim": 1.3}
VARIANTS = {
    "qwen3.5, biases and YaRN on a part of each head": changed(
        "qwen3.5",
        attention_bias=True,
        rope_parameters=YARN | {"partial_rotary_factor": 0.5},
        **LONG,
    ),
    "qwen3-next, dense layers": changed("qwen3-next", mlp_only_layers=[0], norm_topk_prob=False),
    "gpt-oss, exact YaRN": changed("gpt-oss", rope_parameters=YARN | {"truncate": False}),
    "gemma4, dense, with its own values": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": False}),
    "glm-4.5-air": changed("glm-4.5", use_qk_norm=False, n_group=2, topk_group=1),
    "deepseek-v3, whole queries": changed(
        "deepseek-v3", q_lora_rank=None, norm_topk_prob=False, rope_parameters=YARN | MSCALES
    ),
    "phi-3, short, with a window": changed(
        "phi-3",
        original_max_position_embeddings=128,
        max_position_embeddings=512,
        sliding_window=11,
    ),
}


def error_of(folder, root, theirs, quant="f16"):
    engine = engine_for(pack(folder, root, quant), context=CONTEXT)
    return relative_error(all_outputs(engine, TOKENS, 16), their_logits(theirs, TOKENS))


@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings(tmp_path, name):
    theirs = save_random(tmp_path / "model", *VARIANTS[name])
    assert error_of(tmp_path / "model", tmp_path, theirs) < TOLERANCE


def test_kimi_k2_is_deepseek_v3_under_its_own_name(tmp_path):
    theirs = save_random(tmp_path / "model", *changed("deepseek-v3", n_group=1, topk_group=1))
    edit_config(tmp_path / "model", model_type="kimi_k2", topk_method="noaux_tc")
    assert error_of(tmp_path / "model", tmp_path, theirs) < TOLERANCE


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in FAMILIES.values()}))
def test_every_default_is_the_familys_own(kind):
    needed = {"hidden_size_per_layer_input": 0} if kind == "gemma4_text" else {}
    written_out = json.loads(
        transformers.AutoConfig.for_model(kind, **needed).to_json_string(False)
    )
    assert architecture({"model_type": kind} | needed) == architecture(written_out)


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "head_dim": 8}
WRAPPERS = {
    "qwen3_5": FAMILIES["qwen3.5"],
    "qwen3_5_moe": FAMILIES["qwen3.5-moe"],
    "gemma4": FAMILIES["gemma4"],
    "gemma3": ("gemma3_text", {"head_dim": 8, "sliding_window": 11}),
    "mistral3": FAMILIES["ministral-3"],
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_inside_a_multimodal_one(tmp_path, kind):
    text = config_of(*WRAPPERS[kind]).to_dict() | {"pad_token_id": 258}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(TOWER))
    theirs = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    theirs.save_pretrained(folder := tmp_path / "model")
    write_tokenizer(folder)
    assert any("vis" in name for name in load_file(folder / "model.safetensors"))
    assert relative_error(float32_logits(folder), their_logits(theirs, TOKENS)) < 3e-5


def test_gpt_oss_keeps_the_mxfp4_of_its_own_checkpoint(tmp_path):
    theirs = save_random(folder := tmp_path / "model", *FAMILIES["gpt-oss"])
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = (experts, outputs, inputs // 32)
        codes = torch.randint(0, 256, (*grid, 16), dtype=torch.uint8)
        exponents = torch.randint(118, 122, grid, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
        values = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
        theirs.get_parameter(name).data = values
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    assert error_of(folder, tmp_path, theirs) < TOLERANCE
    store = pack(folder, tmp_path, "own")
    assert {(one.quant, one.down_quant) for one in store.packing.layouts} == {("mxfp4", "mxfp4")}
    assert error_of(folder, tmp_path, theirs, "own") < 0.1  # the rest is q8_0, as the inputs are


def test_deepseek_v3_in_block_scaled_fp8(tmp_path):
    save_random(folder := tmp_path / "model", *FAMILIES["deepseek-v3"])
    plain, quantised = load_file(folder / "model.safetensors"), {}
    for name in [name for name in plain if re.search(r"_proj(_with_mqa)?\.weight", name)]:
        rows, cols = plain[name].shape
        scales = 2.0 ** torch.randint(-9, -6, (-(-rows // 16), -(-cols // 16)))
        each = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[:rows, :cols]
        codes = (plain[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        quantised |= {name: codes, f"{name}_scale_inv": scales}
        plain[name] = codes.float() * each
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    save_file(plain | quantised, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 16]}
    edit_config(folder, quantization_config=settings)
    assert error_of(folder, tmp_path, theirs) < TOLERANCE


def with_mixers(**changes):
    def edit(mixer):
        return replace(mixer, **{k: v for k, v in changes.items() if hasattr(mixer, k)})

    return lambda model: model.with_layers("mixer", map(edit, model.mixers))


def with_routers(**changes):
    return lambda model: model.with_layers(
        "ffn", (replace(ffn, **changes) if ffn.top_k else ffn for ffn in model.ffns)
    )


# For each block: a change to the description, or a tensor and a value that switches it off.
BREAKS = {
    "qwen3.5-moe": {
        "the order of value heads": with_mixers(tiled_heads=True),
        "DeltaNet's gate": with_mixers(sigmoid_gate=True),
        "the convolution": ("linear_convolution", 0.25),
        "the decay": ("linear_rates", 0),
        "the decay's bias": ("linear_decay_bias", 0),
        "the strength": ("linear_strength", 0),
        "DeltaNet's norm": ("linear_norm", 1),
        "attention's gate": with_mixers(output_gate=False),
        "partial RoPE": with_mixers(frequencies=(1, 0.3, 0.1, 0.03) * 2),
        "the shared expert's gate": with_routers(shared_output_gate=False),
    },
    "gpt-oss": {
        "a window one token longer": with_mixers(window=12),
        "sinks": with_mixers(sinks=False),
        "the clamps": lambda model: replace(
            model.with_ffns(expert_biases=False), activation="silu"
        ),
        **{f"the {p} bias": (f"{p}_bias", 0) for p in ("router", "gate", "up", "down")},
    },
    "gemma4": {
        "the values' norm": with_mixers(value_norm=False),
        "the logit cap": lambda model: model.with_transformer(logit_cap=0),
        "the layer's scale": ("layer_scale", 1),
        "the experts' scales": ("expert_scales", 1),
        "the router's norm": ("router_norm", 32**-0.5),
        **{f"the {p} norm": (f"{p}_norm", 1) for p in ("shared", "shared_output", "routed_output")},
    },
    "deepseek-v3": {
        "the sigmoid": with_routers(sigmoid_router=False, groups=1, chosen_groups=1),
        "the selection bias": ("selection_bias", 0),
        "groups": with_routers(groups=1, chosen_groups=1),
        "the routed scale": with_routers(routed_scale=1),
        "the latent norm": ("latent_norm", 1),
        "the queries' norm": ("query_down_norm", 1),
        "the latent keys": ("key_up", 0),
        "the rotary key": with_mixers(frequencies=(0,) * 4),
    },
    "phi-3": {
        "long frequencies": with_mixers(long_frequencies=()),
        "the rotary scale": with_mixers(rotary_scale=1),
    },
    "smollm3": {"layers without RoPE": lambda m: m.with_layers("mixer", m.mixers[:1] * 5)},
    "ministral-3": {"growing queries": with_mixers(query_growth=0)},
}


@dataclass
class Altered:
    weights: object
    identity: str
    part: str = ""
    value: float = 0

    def read(self, name, rows, cols):
        values = self.weights.read(name, rows, cols)
        return np.full_like(values, self.value) if name.endswith(f".{self.part}") else values


@pytest.mark.parametrize("name", BREAKS)
def test_the_comparison_fails_when_any_block_is_broken(tmp_path, name):
    expected = their_logits(save_random(folder := tmp_path / "model", *FAMILIES[name]), TOKENS)
    reader, errors = registry.reader(str(folder)), {}
    description = reader.describe(str(folder))
    for index, (block, edit) in enumerate({"nothing": ("", 0), **BREAKS[name]}.items()):
        model = edit(description.architecture) if callable(edit) else description.architecture
        weights = Altered(reader.weights(description), str(index), *() if callable(edit) else edit)
        broken, packing = replace(description, architecture=model), Packing(model, "f16", "tile")
        engine = engine_for(
            ensure_store(tmp_path, broken, weights, packing, Reporter()), context=128
        )
        errors[block] = relative_error(all_outputs(engine, TOKENS, 16), expected)
    assert errors.pop("nothing") < TOLERANCE
    assert {block: error for block, error in errors.items() if error < 2 * TOLERANCE} == {}
