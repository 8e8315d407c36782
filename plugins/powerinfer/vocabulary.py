"""A tokenizer.json as one of PowerInfer's two tokenizers: SentencePiece's BPE, or GPT-2's."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
from pinfer_tune.plugins.powerinfer.container import Value

from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.vocabulary import SPACE, Kind
from pinfer_tune.store.store import Store
from pinfer_tune.system.errors import InputError

_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}

Json = dict[str, Any]


@dataclass(frozen=True)
class Vocabulary:
    values: dict[str, Value]  # for the header
    opening: str  # what our engine puts before a prompt, and PowerInfer's `main` does not


def _refusal(reason: str) -> InputError:
    return InputError(f"PowerInfer would read this model's text wrongly: {reason}")


def _steps(step: Json | None) -> list[Json]:
    """The steps of a normaliser or a pre-tokenizer, as a flat list."""
    if step and step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [found for one in inner for found in _steps(one)]
    return [step] if step else []


def _marks_spaces(step: Json) -> bool:
    return step in (
        {"type": "Prepend", "prepend": SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ) or (step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"])


def _splits_as_gpt2(step: Json) -> bool:
    return bool(step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"])


def _check(model: Json, steps: list[Json]) -> None:
    if model["type"] != "BPE":
        raise _refusal(f"it has no {model['type']} tokenizer")
    for option in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _refusal(f"its tokenizers have no {option}")
    allowed = _marks_spaces if model["byte_fallback"] else _splits_as_gpt2
    if other := next((step for step in steps if not allowed(step)), None):
        raise _refusal(f"its tokenizers have no step like this one's {other['type']}")
    if not steps:
        raise _refusal("its tokenizers mark spaces, and this one does not")
    if model["byte_fallback"] and not model["vocab"].keys() >= _BYTES:
        raise _refusal("its SentencePiece tokenizer needs a token for every byte")


def _tokens_and_kinds(content: Json, size: int) -> tuple[list[str], list[Kind]]:
    """A token for each row of the embedding, which may have spare ones."""
    model = content["model"]
    bytes_ = _BYTES if model["byte_fallback"] else ()
    by_id = {i: (t, Kind.BYTE if t in bytes_ else Kind.NORMAL) for t, i in model["vocab"].items()}
    for added in content["added_tokens"]:
        if added["special"]:
            kind = Kind.UNKNOWN if added["content"] == model["unk_token"] else Kind.CONTROL
            by_id[added["id"]] = added["content"], kind
        else:
            by_id.setdefault(added["id"], (added["content"], Kind.USER_DEFINED))
    listed = [by_id.get(index, (f"<spare row {index}>", Kind.UNUSED)) for index in range(size)]
    tokens = [token for token, _ in listed]
    if len(set(tokens)) < size or not all(token and "\0" not in token for token in tokens):
        raise _refusal("a token is empty, repeats another, or holds a NUL character")
    return tokens, [kind for _, kind in listed]


def _scores(tokens: list[str], merges: list[list[str]]) -> Value:
    """SentencePiece first joins the pair that makes the best token, so an early merge is best."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)


def _first_tokens(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """The tokens that the tokenizer puts before every document."""
    if tokenizer.encode("a").special_tokens_mask[-1:] == [1]:
        raise _refusal("it puts no token after a text, and this model does")
    first: list[int] = tokenizer.encode("").ids
    return first


def _stop_token(tokenizer: tokenizers.Tokenizer, text: TextConfig) -> int:
    """PowerInfer has one stop token. The tokenizer's is preferred, as a fine-tune updates it."""
    if not text.stop_tokens:
        raise _refusal("the model names no token to stop at, so it would choose one itself")
    own: int | None = tokenizer.token_to_id(text.special_tokens.get("eos_token", ""))
    return text.stop_tokens[0] if own is None else own


def vocabulary(store: Store) -> Vocabulary:
    assert store.architecture.transformer
    # Through the library, which fills in defaults and brings older spellings up to date.
    tokenizer = tokenizers.Tokenizer.from_file(str(store.tokenizer))
    tokenizer.no_padding()
    content = json.loads(tokenizer.to_str())
    model = content["model"]
    steps = _steps(content["normalizer"]) + _steps(content["pre_tokenizer"])
    _check(model, steps)
    tokens, kinds = _tokens_and_kinds(content, store.architecture.transformer.vocab)
    first, stop = _first_tokens(tokenizer), _stop_token(tokenizer, store.manifest.text)
    values: dict[str, Value] = {
        "tokens": tokens,
        "token_type": np.array(kinds, np.int32),
        "bos_token_id": np.uint32([*first, stop][0]),
        "eos_token_id": np.uint32(stop),
    }
    if Kind.UNKNOWN in kinds:
        values["unknown_token_id"] = np.uint32(kinds.index(Kind.UNKNOWN))
    if model["byte_fallback"]:
        if len(first) != 1:
            raise _refusal(f"it begins every text with one token, and this model with {len(first)}")
        values |= {"model": "llama", "scores": _scores(tokens, model["merges"])}
        schemes = {step.get("prepend_scheme", "never") for step in steps}
        prepends = schemes != {"never"} or any(step["type"] == "Prepend" for step in steps)
        opening = " " if prepends else ""
    else:
        values |= {"model": "gpt2", "merges": [" ".join(pair) for pair in model["merges"]]}
        opening = "".join(tokens[index] for index in first)
    return Vocabulary({f"tokenizer.ggml.{key}": value for key, value in values.items()}, opening)
