"""Refuses a model that llama.cpp would run without complaint, and compute wrongly."""

import math
from contextlib import suppress
from pathlib import Path

from pinfer_tune.plugins.gguf.describe import adapted, read_header, with_config
from pinfer_tune.plugins.gguf.header import Gguf
from pinfer_tune.plugins.gguf.keys import gguf_families
from pinfer_tune.plugins.huggingface.config import architecture, family_of, read_config, text_config
from pinfer_tune.plugins.huggingface.source import local_folder
from pinfer_tune.plugins.llama_cpp import NAME

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.family import GgufFormat
from pinfer_tune.model.rope import YARN_DETAILS, Rope
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.results.tuned import Tuned
from pinfer_tune.store import catalog
from pinfer_tune.store.store import Manifest
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json

_SILU_NAMES = ("silu", "swish", "swiglu")


def _refusal(model: object, setting: str) -> InputError:
    return InputError(f"{NAME} would compute {model} wrongly, since it passes over {setting}")


def _format_of(model: ModelSpec) -> GgufFormat:
    """`model` is named by its family, or by its architecture in a GGUF."""
    family, formats = registry.families().get(model.name), gguf_families()
    kind = family.gguf_architecture if family else model.name
    return formats[kind][1] if kind in formats else GgufFormat(model.name)


def _check_architecture(name: object, model: ModelSpec, context: int) -> None:
    form = _format_of(model)
    if model.activation != form.activation:
        used = {"silu": "SiLU", "gelu": "GELU"}.get(form.activation, form.activation)
        raise _refusal(name, f"its activation ({model.activation}) and uses {used}")
    is_read = "expert_weights_norm" in form.settings
    if model.main_ffn.top_k and model.main_ffn.renormalise != form.renormalise and not is_read:
        raise _refusal(name, f"norm_topk_prob = {model.main_ffn.renormalise}")
    windows = [one.window for one in model.attentions if form.ignores_windows]
    windows.append(model.transformer.context_limit if model.transformer else None)
    if (window := min(filter(None, windows), default=context)) < context:
        raise _refusal(name, f"its sliding_window; use a --context of {window} or less")


def _check_yarn(name: object, model: ModelSpec, rope: Rope, *, has_factor: bool) -> None:
    """`has_factor` is whether the GGUF has YaRN's factor. The converter drops a null one."""
    if rope.rope_type != "yarn" or not model.transformer:
        return
    if not has_factor and rope.factor != 1:
        raise _refusal(name, "YaRN with a null factor")
    form, head_dim = _format_of(model), model.attentions[0].head_dim if model.attentions else 64
    for detail in [one for one in YARN_DETAILS if one not in form.yarn_details]:
        without = rope.model_copy(update={detail: Rope.model_fields[detail].default})
        same_scale = math.isclose(without.attention_scale, rope.attention_scale, rel_tol=1e-3)
        if not same_scale or without.frequencies(head_dim) != rope.frequencies(head_dim):
            raise _refusal(name, f"YaRN's {detail} = {getattr(rope, detail)}")


def check_gguf(file: Gguf, context: int) -> None:
    name, kind = file.paths[0], file.values.get("general.architecture")
    stated = file.values.get(f"{kind}.hidden_activation", "silu")
    uses_silu = kind in gguf_families() and gguf_families()[kind][1].activation == "silu"
    if uses_silu and stated not in _SILU_NAMES:
        raise _refusal(name, f"its activation ({stated}) and uses SiLU")
    tokens = file.values.get("tokenizer.ggml.tokens")
    try:
        header = read_header(file, len(tokens) if isinstance(tokens, list) else 0)
        adapted(file, header.llama, header.settings)
    except InputError:
        return  # llama.cpp runs many models that our engine does not
    read = with_config(file, header)
    _check_architecture(name, model := adapted(file, read.llama, read.settings), context)
    if model != adapted(file, read.llama, header.settings):
        changed = [key for key, value in read.settings.items() if value != header.settings.get(key)]
        raise _refusal(name, f"{' or '.join(changed)} in the config beside it")
    _check_yarn(name, read.llama, read.rope, has_factor=header.rope.factor != 1)


def _stored_architecture(tuned: Tuned, store_dir: Path | None) -> ModelSpec | None:
    for root in [store_dir] if store_dir else [Path(tuned.store.folder), catalog.root_of(None)]:
        with suppress(InputError):
            return Manifest.read(root / tuned.store_name).architecture
    return None


def check_checkpoint(tuned: Tuned, store_dir: Path | None) -> None:
    """By its config.json. Where a model's files are not here, its store knows most of that."""
    name, context, folder = tuned.model, tuned.budget.context, local_folder(tuned.model)
    if folder and (folder / "config.json").is_file():
        model = architecture(content := read_json(folder / "config.json"))
        config = read_config(family_of(content), text_config(content))
        _check_yarn(name, model, config.rope(), has_factor="factor" in config.scaling)
    elif stored := _stored_architecture(tuned, store_dir):
        model = stored
    else:
        return
    _check_architecture(name, model, context)
    if lost := _format_of(model).loses(model):
        raise _refusal(name, lost)
