"""Kimi's tiktoken.model, which has a token's bytes in base64 and its id on each line."""

from base64 import b64decode
from pathlib import Path

from pinfer_tune.plugins.huggingface.tokenizer_settings import Settings
from tokenizers import Tokenizer

from pinfer_tune.model.token_bytes import BYTE_SPELLINGS
from pinfer_tune.model.vocabulary import KIMI, Kind, Vocabulary, added_token, ranked_byte_level
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_text

_KIMIS_CLASS = "TikTokenTokenizer"
_KIMIS_TOKENS = {"bos_token": "[BOS]", "eos_token": "[EOS]"}
_RESERVED = 256  # special tokens follow the file's own, whether or not they have names


def _read_tokens(path: Path) -> list[str]:
    by_id = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        try:
            if line.strip():
                encoded, index = line.split()
                by_id[int(index)] = b64decode(encoded, validate=True)
        except ValueError:
            raise InputError(f"{path}: line {number} is not a token in base64 and its id") from None
    if sorted(by_id) != list(range(len(by_id))):
        raise InputError(f"{path} does not number its tokens from 0")
    if sum(len(token) == 1 for token in set(by_id.values())) < 256:
        raise InputError(f"{path} does not have a token for every byte")
    return [by_id[index].decode("latin-1").translate(BYTE_SPELLINGS) for index in range(len(by_id))]


def read_tiktoken(path: Path, settings: Settings, vocab: int) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the special tokens that its class assumes."""
    if settings.options.tokenizer_class != _KIMIS_CLASS:
        raise InputError(
            f"{path} does not say how words are split, and that is known only for the "
            f"tokenizer_class {_KIMIS_CLASS}; add a tokenizer.json"
        )
    tokens = _read_tokens(path)
    tokenizer = ranked_byte_level(Vocabulary(tokens, [Kind.NORMAL] * len(tokens)), KIMI)
    tokenizer.add_tokens(
        [
            settings.numbered[index].added()
            if index in settings.numbered
            else added_token(f"<|reserved_token_{index}|>", special=True)
            for index in range(len(tokens), min(len(tokens) + _RESERVED, vocab))
        ]
    )
    return tokenizer, _KIMIS_TOKENS
