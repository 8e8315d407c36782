"""A GGUF's tokenizer, stop tokens and chat template."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from pinfer_tune.errors import InputError
from pinfer_tune.files import validate
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.vocabulary import Kind, Splitting, Vocabulary, byte_level, sentence_piece

# A file only names its way of splitting words, so each model's published pattern stands here.
_LEAD, _ENDINGS = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA_3 = Splitting(rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}", whole_words=True)
_QWEN = Splitting(rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}", composed=True)
_TEKKEN = Splitting(rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}", whole_words=True)
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA_3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN),
    **dict.fromkeys(("smollm", "starcoder"), Splitting(single_digits=True)),
    "gpt-2": Splitting(),
    "refact": Splitting(),  # as Granite 3.1's own tokenizer; llama.cpp would split digits first
    "olmo": Splitting(composed=True),
    "tekken": _TEKKEN,
}
# A file has one id to stop at, where a chat model may end its turn with any of these.
_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


class _Keys(BaseModel):
    """Those under tokenizer.ggml."""

    model: str
    pre: str = "default"
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    padding_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True

    def special(self) -> dict[str, int]:
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "eot_token": self.eot_token_id,
            "pad_token": self.padding_token_id,
            "unk_token": self.unknown_token_id,
        }
        return {name: i for name, i in ids.items() if i is not None and i < len(self.tokens)}


def _tokenizer(keys: _Keys, kinds: list[int]) -> Path:
    splitting, begins = _SPLITTINGS.get(keys.pre), keys.add_bos_token
    if begins is None:
        begins = keys.model == "llama" or splitting in (_LLAMA_3, _TEKKEN)
    vocabulary = Vocabulary(keys.tokens, kinds, keys.special().get("bos_token") if begins else None)
    if keys.model == "llama" and len(keys.scores) == len(keys.tokens):
        return sentence_piece(vocabulary, keys.scores, space_first=keys.add_space_prefix)
    if keys.model != "gpt2":
        raise InputError(f"the tokenizer {keys.model!r} is not supported, or lacks its scores")
    if not splitting:
        raise InputError(
            f"the pre-tokenizer {keys.pre!r} is not supported; these are: {', '.join(_SPLITTINGS)}"
        )
    return byte_level(vocabulary, keys.merges, splitting)


def read_text_parts(values: dict[str, Any]) -> tuple[int, Path, TextConfig]:
    """From the keys under `tokenizer`: the vocabulary's size, a tokenizer.json, and the rest."""
    keys = validate(_Keys, {k.removeprefix("ggml."): v for k, v in values.items()}, "tokenizer")
    kinds = keys.token_type or [Kind.NORMAL] * len(keys.tokens)
    if len(kinds) != len(keys.tokens):
        raise InputError(f"the tokenizer has {len(keys.tokens)} tokens and {len(kinds)} types")
    special, template = keys.special(), values.get("chat_template")
    stops = {special[name] for name in ("eos_token", "eot_token") if name in special}
    stops |= {i for i, t in enumerate(keys.tokens) if t in _STOPS and kinds[i] == Kind.CONTROL}
    text = TextConfig(
        tuple(sorted(stops)),
        template if isinstance(template, str) else None,
        {name: keys.tokens[index] for name, index in special.items()},
    )
    return len(keys.tokens), _tokenizer(keys, kinds), text
