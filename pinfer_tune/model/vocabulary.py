"""Makes a tokenizer.json for a checkpoint that has only a list of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from pinfer_tune.errors import InputError
from pinfer_tune.files import atomic_file
from pinfer_tune.memo import cache_folder, digest

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Kind(IntEnum):
    """SentencePiece's numbers, which GGUF shares."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    tokens: Sequence[str]
    kinds: Sequence[int]
    first: int | None = None  # the token that begins every document

    def ids(self) -> dict[str, int]:
        return {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [t for t, kind in zip(self.tokens, self.kinds, strict=True) if kind in kinds]


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer cuts text into words."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False
    composed: bool = False  # text is put in Unicode's form NFC
    whole_words: bool = False  # a word in the vocabulary needs no merges


def _save(tokenizer: Tokenizer, vocabulary: Vocabulary) -> Path:
    special = vocabulary.of_kind(Kind.UNKNOWN, Kind.CONTROL)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    plain = vocabulary.of_kind(Kind.USER_DEFINED)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    if (first := vocabulary.first) is not None:
        opening = {"id": "first", "ids": [first], "tokens": [vocabulary.tokens[first]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", None, [opening])
    text = tokenizer.to_str()
    path = cache_folder() / "tokenizers" / f"{digest(text)}.json"
    if not path.is_file():
        with atomic_file(path) as file:
            file.write(text.encode())
    return path


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **options: object) -> Tokenizer:
    if lacking := next((pair for pair in merges if not {*pair, "".join(pair)} <= ids.keys()), None):
        raise InputError(f"the tokenizer merges {lacking}, which its vocabulary lacks")
    return Tokenizer(models.BPE(ids, merges, **options))


def byte_level(vocabulary: Vocabulary, merges: Sequence[str], splitting: Splitting) -> Path:
    """Each merge is two tokens with a space between them."""
    pairs = [merge.partition(" ")[::2] for merge in merges]
    tokenizer = _bpe(vocabulary.ids(), pairs, ignore_merges=splitting.whole_words)
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.composed:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return _save(tokenizer, vocabulary)


def sentence_piece(vocabulary: Vocabulary, scores: Sequence[float], *, space_first: bool) -> Path:
    """SentencePiece's BPE joins the pair that makes the best token, and of equals, the leftmost."""
    ids, normal = vocabulary.ids(), set(vocabulary.of_kind(Kind.NORMAL))
    ranked = sorted(
        (-scores[ids[token]], -cut, -len(token), token)
        for token in normal
        for cut in range(1, len(token))
        if token[:cut] in normal and token[cut:] in normal
    )
    merges = [(token[:-cut], token[-cut:]) for _, cut, _, token in ranked]
    unknown = next(iter(vocabulary.of_kind(Kind.UNKNOWN)), None)
    tokenizer = _bpe(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * space_first, normalizers.Replace(" ", _SPACE)]
    )
    joined = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*joined, decoders.Strip(" ", int(space_first), 0)])
    return _save(tokenizer, vocabulary)
