"""The types that a checkpoint is packed at, where its experts are in blocks that we compute on."""

from typing import Any

from pinfer_tune.plugins.huggingface.config import text_config
from pinfer_tune.plugins.huggingface.quantised import expert_quant

from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Quant


def own_quants(config: dict[str, Any], model: ModelSpec) -> dict[str, Quant]:
    """The experts keep their type, and the rest gets q8_0, as any other checkpoint does."""
    if not (kept := expert_quant(text_config(config).get("quantization_config"))):
        return {}
    quants: dict[str, Quant] = {"embedding": "q8_0", "head": "q8_0"}
    for layer, ffn in enumerate(model.ffns):
        quants |= {f"{layer}.{part}": "q8_0" for part in model.layer_matrices(layer)}
        quants |= {f"{layer}.{part}": kept if ffn.top_k else "q8_0" for part in ("up", "down")}
    return quants
