"""Describes a model to PowerInfer, and refuses what it would compute wrongly."""

import math

import numpy as np
from pinfer_tune.plugins.powerinfer.container import Value
from pinfer_tune.plugins.powerinfer.gpu_index import GROUP

from pinfer_tune.model.attention import Attention
from pinfer_tune.model.spec import ModelSpec, Transformer
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up

OPT_POSITIONS, OPT_FIRST_POSITION = 2048, 2
_FEWEST_NEURONS = 1001  # with fewer, a kernel for attention heads runs, which misreads predictors


def refusal(reason: str) -> InputError:
    return InputError(f"PowerInfer would compute this model wrongly: {reason}")


def padded_neurons(model: ModelSpec) -> int:
    """The width that PowerInfer's solver and kernels need. Zero neurons change no result."""
    return round_up(max(model.main_ffn.neurons, _FEWEST_NEURONS), GROUP)


def check_ffn(model: ModelSpec) -> None:
    if model.main_ffn.top_k:
        raise refusal("it has no router for a mixture of experts")
    if len(set(model.layers)) > 1 or model.mixers != model.attentions:
        raise refusal("all of its layers must have one shape, with ordinary attention")
    if not model.rectified:
        raise refusal(f"it applies ReLU whatever the model's activation, here {model.activation}")


def _rope(attention: Attention) -> tuple[float, float]:
    """The base and the linear factor that give the model's frequencies."""
    found, pairs = np.array(attention.frequencies), len(attention.frequencies)
    if (found > 0).all():
        base = (found[0] / found[-1]) ** (pairs / max(pairs - 1, 1))
        if np.allclose(found, found[0] * base ** -(np.arange(pairs) / pairs), rtol=1e-5, atol=0):
            return base, 1 / found[0]
    raise refusal("only plain and linear RoPE scaling can be written in its format")


def _reasons_to_refuse(model: ModelSpec, shape: Transformer, context: int) -> dict[str, bool]:
    attention, hidden = model.attentions[0], model.hidden
    is_usual_scale = math.isclose(attention.attention_scale, attention.head_dim**-0.5)
    kept = ("heads", "kv_heads", "head_dim", "attention_scale", "window", "qkv_bias", "out_bias")
    plain = Attention(
        frequencies=(attention.frequencies + (0.0,) * attention.head_dim)[
            : attention.head_dim // 2
        ],
        qk_norm=attention.qk_norm,
        **{name: getattr(attention, name) for name in kept},
    )
    scales = (shape.embedding_scale, shape.residual_scale, shape.logit_scale)
    faults = {
        f"its heads must add up to the hidden size, and {attention.heads} of {attention.head_dim} "
        f"are not {model.hidden}": attention.heads * attention.head_dim != model.hidden,
        f"its kernels need a hidden size that is a multiple of 8, not {hidden}": hidden % 8 != 0,
        "it has only plain attention, with RoPE on whole heads": attention != plain,
        "it cannot cap the logits": shape.logit_cap != 0,
        "it has no sliding window": attention.window is not None,
        "it has no norm on a block's output": model.layers[0].output_norms,
        "it has no shared expert": model.main_ffn.shared_neurons > 0,
        "it has no norm on queries and keys": attention.qk_norm is not None,
        "it cannot scale the embedding, the residual or the logits": scales != (1, 1, 1),
        "it scales attention by the head size alone": not is_usual_scale,
    }
    of_opt = (attention.qkv_bias, attention.out_bias, shape.layer_norm, shape.learned_positions)
    if model.gated:
        return faults | {
            "its Llama has no biases, LayerNorm or learnt positions": any((*of_opt, model.biased))
        }
    return faults | {
        "without a gate, it takes only an OPT": not all((*of_opt, model.biased)),
        "its OPT uses the embedding as the head, and this one has its own": not shape.tied_head,
        f"its OPT has {OPT_POSITIONS} positions, fewer than the context": context > OPT_POSITIONS,
    }


def describe(model: ModelSpec, context: int) -> dict[str, Value]:
    """Returns all of the header's keys except the tokenizer's."""
    check_ffn(model)
    shape, attention = model.transformer, model.attentions[0]
    assert shape
    own: dict[str, Value] = {}
    if model.gated:
        base, factor = _rope(attention)
        own["attention.layer_norm_rms_epsilon"] = np.float32(shape.norm_eps)
        own["rope.freq_base"], own["rope.scaling.factor"] = np.float32(base), np.float32(factor)
    for reason, found in _reasons_to_refuse(model, shape, context).items():
        if found:
            raise refusal(reason)
    sizes = {
        # It has no sliding window, and warns of a context that is longer than this.
        "context_length": min(shape.trained_context, shape.context_limit or shape.trained_context),
        "embedding_length": model.hidden,
        "feed_forward_length": padded_neurons(model),
        "block_count": len(model.layers),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
    }
    own |= {key: np.uint32(size) for key, size in sizes.items()}
    name = "opt" if not model.gated else "bamboo" if model.activation == "drelu" else "llama"
    return {
        "general.architecture": name,
        **{f"{name}.{key}": value for key, value in own.items()},
        "powerinfer.sparse_threshold": np.float32(0),  # each predictor holds its own threshold
    }
