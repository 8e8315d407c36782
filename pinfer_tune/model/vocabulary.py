"""Builds a tokenizer for a model that has only a list of tokens."""

import math
import re
import sys
from collections.abc import Collection, Sequence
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

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import cache_folder, digest

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space
_LLAMA_LONGEST_RUN = SPACE * 16  # a token of Llama's vocabulary, and of those made like it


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

    def ids(self) -> dict[str, int]:
        return {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [t for t, kind in zip(self.tokens, self.kinds, strict=True) if kind in kinds]


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer cuts text into words."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    composed: bool = False  # text is put in Unicode's form NFC
    whole_words: bool = False  # a word in the vocabulary needs no merges


GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# Kimi cuts words where their case changes, and keeps Chinese characters apart from other letters.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
KIMI = Splitting(
    (
        rf"\p{{Han}}+|(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    whole_words=True,
)


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **options: object) -> Tokenizer:
    if lacking := next((pair for pair in merges if not {*pair, "".join(pair)} <= ids.keys()), None):
        raise InputError(f"the tokenizer merges {lacking}, which its vocabulary lacks")
    return Tokenizer(models.BPE(ids, merges, **options))


def _pairs(merges: Sequence[str]) -> list[tuple[str, str]]:
    """Equal parts share one string, which saves tens of MiB in a large vocabulary."""
    parts = (merge.partition(" ") for merge in merges)
    return [(sys.intern(left), sys.intern(right)) for left, _, right in parts]


def byte_level(vocabulary: Vocabulary, merges: Sequence[str], splitting: Splitting) -> Tokenizer:
    """Each merge is two tokens with a space between them."""
    return _byte_level(vocabulary, _pairs(merges), splitting)


def ranked_byte_level(vocabulary: Vocabulary, splitting: Splitting) -> Tokenizer:
    """As tiktoken does, joins the pair that makes the token with the lowest id."""
    scores = range(0, -len(vocabulary.tokens), -1)
    return _byte_level(vocabulary, _merges_by_score(vocabulary, scores), splitting)


def _byte_level(
    vocabulary: Vocabulary, pairs: list[tuple[str, str]], splitting: Splitting
) -> Tokenizer:
    tokenizer = _bpe(vocabulary.ids(), pairs, ignore_merges=splitting.whole_words)
    # The library's last step has GPT-2's pattern built in, and exporters know it in that form.
    built_in = splitting.patterns[-1] == GPT_2
    patterns = splitting.patterns[:-1] if built_in else splitting.patterns
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns
    ]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=built_in))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.composed:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _scores_by_id(ids: dict[str, int]) -> dict[str, float]:
    """A converter that has no scores writes one for all, but tokens are numbered best first."""
    scores = {token: -float(index) for token, index in ids.items()}
    if _LLAMA_LONGEST_RUN in ids:  # there, runs of spaces have the worst score, wherever they lie
        scores |= {token: -math.inf for token in ids if not token.strip(SPACE)}
    return scores


def _merges_by_score(vocabulary: Vocabulary, scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece's BPE joins the pair that makes the best token, and of equals, the leftmost."""
    ids = vocabulary.ids()
    score_of = {token: scores[ids[token]] for token in vocabulary.of_kind(Kind.NORMAL)}
    if len(set(score_of.values())) == 1:
        score_of = _scores_by_id({token: ids[token] for token in score_of})
    ranked = sorted(
        (-score, -cut, -len(token), token)
        for token, score in score_of.items()
        for cut in range(1, len(token))
        if token[:cut] in score_of and token[cut:] in score_of
    )
    return [(token[:-cut], token[-cut:]) for _, cut, _, token in ranked]


def sentence_piece(vocabulary: Vocabulary, scores: Sequence[float]) -> Tokenizer:
    """The caller must then set how spaces are marked, with one of the functions below."""
    return _character_level(vocabulary, _merges_by_score(vocabulary, scores))


def character_level(vocabulary: Vocabulary, merges: Sequence[str]) -> Tokenizer:
    """Like `sentence_piece`, for a vocabulary that lists its merges."""
    return _character_level(vocabulary, _pairs(merges))


def _character_level(vocabulary: Vocabulary, pairs: list[tuple[str, str]]) -> Tokenizer:
    unknown = next(iter(vocabulary.of_kind(Kind.UNKNOWN)), None)
    return _bpe(vocabulary.ids(), pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)


def _unmark_spaces(*, space_first: bool) -> decoders.Decoder:
    joined = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*joined, decoders.Strip(" ", int(space_first), 0)])


def mark_spaces(tokenizer: Tokenizer, *, space_first: bool) -> None:
    """With `space_first`, each stretch of text between added tokens gains a leading space."""
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(SPACE)] if space_first else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = _unmark_spaces(space_first=space_first)


def mark_spaces_by_scheme(tokenizer: Tokenizer, prepend_scheme: str) -> None:
    """A stretch of text that lacks a leading space gains one `always`, `never`, or if `first`."""
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme, split=False)
    tokenizer.decoder = _unmark_spaces(space_first=prepend_scheme != "never")


def keep_whole(tokenizer: Tokenizer, pieces: Collection[str]) -> None:
    """Unlike added tokens, these are found after spaces are marked, so no space follows them."""
    longest_first = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    steps = [tokenizer.pre_tokenizer] if tokenizer.pre_tokenizer else []
    steps.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.model.ignore_merges = True


def added_token(content: str, *, special: bool, **options: bool) -> AddedToken:
    """A token that is found in the text as it was typed, before that is cut into words."""
    return AddedToken(content, special=special, normalized=False, **options)


def surround_documents(tokenizer: Tokenizer, first: str | None, last: str | None) -> None:
    """Makes each document begin with the token `first`, and end with `last`, where given."""
    ends = [
        {"id": name, "ids": [tokenizer.token_to_id(token)], "tokens": [token]}
        for name, token in (("first", first), ("last", last))
        if token
    ]
    if ends:
        template = f"{'first ' if first else ''}$A{' last' if last else ''}"
        tokenizer.post_processor = processors.TemplateProcessing(template, None, ends)


def save(tokenizer: Tokenizer) -> Path:
    """The file is named by its content, so one that an older release built is never reused."""
    text = tokenizer.to_str()
    path = cache_folder() / "tokenizers" / f"{digest(text)}.json"
    if not path.is_file():
        with atomic_file(path) as file:
            file.write(text.encode())
    return path
