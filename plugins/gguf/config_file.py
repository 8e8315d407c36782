"""Takes what a GGUF cannot carry from the config beside it, if that is the same model's."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pinfer_tune.plugins.gguf.keys import gguf_families
from pinfer_tune.plugins.gguf.paths import SHARED_CONFIG
from pinfer_tune.plugins.huggingface.config import Config, check_values, read_config

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.family import Family
from pinfer_tune.model.rope import YARN_DETAILS, Rope
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, read_text
from pinfer_tune.system.units import MIB


@dataclass(frozen=True)
class ConfigFile:
    """A config.json that lies beside a GGUF and describes the same model."""

    family: Family
    content: dict[str, Any]
    config: Config
    stated: set[str]  # the keys that override the GGUF's header

    @property
    def _has_yarn(self) -> bool:
        return "yarn" in (self.config.scaling.get("rope_type"), self.config.scaling.get("type"))

    def describes_yarn(self, rope: Rope) -> bool:
        both_have_it = self._has_yarn and rope.rope_type == "yarn"
        return both_have_it and _same_number(self.config.rope().factor, rope.factor)

    def rope(self, in_header: Rope) -> Rope:
        """The converter drops some of YaRN's details, and all of it where its factor is null."""
        if not self._has_yarn:
            return in_header
        wanted = self.config.rope()
        if "factor" not in self.config.scaling and in_header.factor == 1:
            return wanted
        if self.describes_yarn(in_header):
            given = [key for key in YARN_DETAILS if key in self.config.scaling]
            return in_header.model_copy(update={key: getattr(wanted, key) for key in given})
        return in_header

    def complete(self, model: ModelSpec) -> ModelSpec:
        if "hidden_act" in self.stated:
            activation, threshold = self.config.activation(self.family)
            model = replace(model, activation=activation, relu_threshold=threshold)
        if "norm_topk_prob" in self.stated:
            model = model.with_ffns(renormalise=self.config.norm_topk_prob)
        if self.stated & {"sliding_window", "use_sliding_window"} and self.config.window:
            model = model.with_transformer(context_limit=self.config.window)
        return model

    def family_settings(self) -> dict[str, Any]:
        """The settings that `Family.adapt` needs, where this file states them."""
        form = gguf_families()[str(self.family.gguf_architecture)][1]
        settings = {**self.family.defaults, **self.family.stated(self.content)}
        wanted = {*form.settings.values(), *form.defaults}
        return {key: settings[key] for key in self.stated & wanted}


def _same_number(stated: Any, in_header: float) -> bool:
    """A header rounds to single precision, and a config may have its numbers in quotes."""
    try:
        return math.isclose(float(stated), in_header, rel_tol=1e-7)
    except (TypeError, ValueError, OverflowError):
        return False


def _read(path: Path) -> dict[str, Any]:
    """Returns nothing if the file belongs to some other program."""
    try:
        content = read_json(path)
    except InputError:
        if path.name != SHARED_CONFIG or _mentions_a_model(path):
            raise
        return {}
    inner = content.get("text_config")  # the converter keeps only this part of a larger model
    return inner if isinstance(inner, dict) else content


def _mentions_a_model(path: Path) -> bool:
    try:
        text = read_text(path, first_bytes=MIB)
    except InputError:
        return False
    return "model_type" in text or "hidden_act" in text


def _header_values(model: ModelSpec, rope: Rope) -> dict[str, float]:
    assert model.transformer
    return {
        "vocab_size": model.transformer.vocab,
        "hidden_size": model.hidden,
        "intermediate_size": model.main_ffn.neurons,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": model.attentions[0].heads,
        "num_key_value_heads": model.attentions[0].kv_heads,
        "head_dim": model.attentions[0].head_dim,
        "num_local_experts": model.main_ffn.experts,
        "rope_theta": rope.rope_theta,
    }


def _agrees(stated: dict[str, Any], in_header: dict[str, float]) -> bool:
    if isinstance(newer := stated.get("rope_parameters"), dict):
        stated = stated | newer
    return all(
        stated.get(key) is None or _same_number(stated[key], value)
        for key, value in in_header.items()
    )


def read_config_file(path: Path, model: ModelSpec, rope: Rope) -> ConfigFile | None:
    """None unless the file exists, and agrees with the header on every key that both have."""
    if not path.is_file() or not (content := _read(path)):
        return None
    is_shared = path.name == SHARED_CONFIG
    if is_shared and model.name != "llama" and not {"model_type", "hidden_size"} & content.keys():
        return None  # such a stub is for a ReLU Llama, and a folder may hold other models too
    found = _if_same_model(content, model, rope)
    if not found and not is_shared:
        raise InputError("its model_type, its sizes or its rope_theta are another model's")
    return found


def _if_same_model(content: dict[str, Any], model: ModelSpec, rope: Rope) -> ConfigFile | None:
    families, named = registry.families(), str(content.get("model_type"))
    types = [name for name, family in families.items() if family.gguf_architecture == model.name]
    has_sizes = {"hidden_size", "num_hidden_layers"} <= content.keys()
    # Many model types that we do not know are converted as a Llama, and only sizes can tell.
    if named not in types and "model_type" in content and (named in families or not has_sizes):
        return None
    owner, form = gguf_families()[model.name]
    family = families[named if named in types else form.config_family or owner.name]
    in_header = _header_values(model, rope)
    if {"attention.head_count_kv", "attention.key_length"} & form.settings.keys():
        del in_header["num_key_value_heads"], in_header["head_dim"]  # they mean other things here
    stated = family.stated(content)
    if not _agrees(stated, in_header):
        return None

    counted = set(stated)
    # A stub that gives no sizes, as many GGUF downloads have, does not imply the family's defaults.
    if has_sizes and named in types:
        experts = family.defaults.get("num_local_experts", 0)  # 1 where it may be dense or not
        if experts != 1 and bool(experts) != bool(model.main_ffn.top_k):
            return None
        counted |= family.defaults.keys() - {"hidden_act"}  # a header may state that one
    check_values(family, content)
    assert model.transformer
    known = {**in_header, "max_position_embeddings": model.transformer.trained_context}
    return ConfigFile(family, content, read_config(family, known | content), counted)
