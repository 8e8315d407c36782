"""What tokenizer_config.json and its older companions say, merged as transformers 5 merges them."""

from dataclasses import dataclass
from typing import Any

from pinfer_tune.plugins.huggingface.config import family_of
from pinfer_tune.plugins.huggingface.source import Source
from pydantic import BaseModel, NonNegativeInt, model_validator
from tokenizers import AddedToken

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, validate

_STANDARD_NAMES = (
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token",
)  # fmt: skip

_END = "<|endoftext|>"
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT_2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_QWEN_TOKENS = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
_CLASS_TOKENS = {
    "LlamaTokenizer": _LLAMA_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS,
    "GemmaTokenizer": {
        f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")
    },
    "GPT2Tokenizer": _GPT_2_TOKENS,
    "GPTNeoXTokenizer": _GPT_2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
}


class Token(BaseModel):
    """A token that is found whole in the text. A file may give only its content."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_content(cls, given: object) -> object:
        return {"content": given} if isinstance(given, str) else given

    def added(self, **changes: bool) -> AddedToken:
        return AddedToken(**self.model_dump(exclude_none=True) | changes)


class Options(BaseModel):
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool | None = None
    fast_tokenizer_files: list[str] | None = None
    added_tokens_decoder: dict[NonNegativeInt, Token] | None = None
    additional_special_tokens: list[Token] | None = None
    extra_special_tokens: list[Token] | dict[str, Token] | None = None


@dataclass(frozen=True)
class Settings:
    options: Options
    tokenizer_class: str  # without "Fast"
    numbered: dict[int, Token]  # the added tokens, by their ids
    named: dict[str, Token | None]  # such as eos_token; None where a file says that there is none
    unnamed: list[Token]  # the other special tokens

    @property
    def class_tokens(self) -> dict[str, str]:
        """The special tokens that the class assumes, where no file names them."""
        return _CLASS_TOKENS.get(self.tokenizer_class, {})

    @property
    def prepend_scheme(self) -> str | None:
        """Where a Llama's class puts a space before text. Other classes leave that to the file."""
        if self.tokenizer_class not in ("LlamaTokenizer", "CodeLlamaTokenizer"):
            return None
        if self.options.add_prefix_space is False:
            return "never"
        is_legacy = self.options.legacy and self.tokenizer_class == "LlamaTokenizer"
        return "always" if is_legacy else "first"

    @property
    def byte_level_prefix(self) -> bool | None:
        """Whether a byte-level class puts a space before text. None leaves that to the file."""
        if self.tokenizer_class in _BYTE_LEVEL_CLASSES:
            return bool(self.options.add_prefix_space)
        return None


def optional_json(source: Source, name: str) -> dict[str, Any]:
    path = source.find(name)
    return read_json(path) if path else {}


def _named_tokens(given: dict[str, Any], options: Options, where: str) -> dict[str, Token | None]:
    listed = {
        name: value
        for name, value in given.items()
        if name in _STANDARD_NAMES or (name.endswith("_token") and _is_token(value))
    }
    named = validate(dict[str, Token | None], listed, where)
    if isinstance(options.extra_special_tokens, dict):
        named |= options.extra_special_tokens
    # The first Llama checkpoints have empty strings in place of the usual tokens.
    return {name: token for name, token in named.items() if token is None or token.content}


def _is_token(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _older_added_tokens(source: Source) -> dict[int, Token]:
    where = f"{source.name}: added_tokens.json"
    ids = validate(dict[str, NonNegativeInt], optional_json(source, "added_tokens.json"), where)
    return {index: Token(content=content) for content, index in ids.items()}


def read_settings(source: Source, config: dict[str, Any]) -> Settings:
    given = optional_json(source, "tokenizer_config.json")
    where = f"{source.name}: tokenizer_config.json"
    numbered = validate(Options, given, where).added_tokens_decoder
    if numbered is None:  # that key took the place of two files, which are read only without it
        given |= optional_json(source, "special_tokens_map.json")
        where += " or special_tokens_map.json"
        numbered = _older_added_tokens(source)
    options = validate(Options, given, where)
    for name in ("split_special_tokens", "fast_tokenizer_files"):
        if getattr(options, name):
            raise InputError(f"{source.name}: {name} in tokenizer_config.json is not supported")

    family = family_of(config)
    declared = options.tokenizer_class or config.get("tokenizer_class")
    uses_declared = declared and not family.tokenizer_class_is_fixed
    chosen = declared if uses_declared else family.tokenizer_class
    extra = options.extra_special_tokens if isinstance(options.extra_special_tokens, list) else []
    return Settings(
        options=options,
        tokenizer_class=str(chosen).removesuffix("Fast"),
        numbered=numbered,
        named=_named_tokens(given, options, where),
        unnamed=extra or options.additional_special_tokens or [],
    )
