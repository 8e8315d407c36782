"""A checkpoint's tokenizer.model, as SentencePiece's own library reads it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pinfer_tune.plugins.huggingface.tokenizer_settings import Settings
from tokenizers import Tokenizer

from pinfer_tune.model.vocabulary import (
    Kind,
    Vocabulary,
    added_token,
    keep_whole,
    mark_spaces,
    mark_spaces_by_scheme,
    sentence_piece,
)
from pinfer_tune.system.errors import InputError


def _parse(path: Path) -> Any:
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError as error:
        raise InputError(
            f"{path.parent} has only a {path.name}; install pinfer-tune's "
            "sentencepiece extra to read it"
        ) from error
    with suppress(Exception):  # protobuf's own
        if (model := ModelProto.FromString(path.read_bytes())).pieces:
            return model
    raise InputError(f"{path} is not a SentencePiece model")


def _merges_into_unused(vocabulary: Vocabulary) -> bool:
    """SentencePiece makes such pieces and then takes them apart, which no list of merges can do."""
    normal = set(vocabulary.of_kind(Kind.NORMAL))
    return any(
        piece[:cut] in normal and piece[cut:] in normal
        for piece in vocabulary.of_kind(Kind.UNUSED)
        for cut in range(1, len(piece))
    )


def _check(model: Any, vocabulary: Vocabulary, path: Path) -> None:
    trainer, normaliser = model.trainer_spec, model.normalizer_spec
    for found, what in (
        (trainer.model_type != trainer.BPE, "is not a BPE model (model_type)"),
        (normaliser.precompiled_charsmap, f"normalises text by {normaliser.name}"),
        (normaliser.remove_extra_whitespaces, "sets remove_extra_whitespaces"),
        (not normaliser.escape_whitespaces, "turns off escape_whitespaces"),
        (trainer.treat_whitespace_as_suffix, "sets treat_whitespace_as_suffix"),
        (model.denormalizer_spec.precompiled_charsmap, "has a denormalizer_spec"),
        (_merges_into_unused(vocabulary), "restricts its vocabulary with UNUSED pieces"),
    ):
        if found:
            raise InputError(f"{path} {what}, which is not supported; add a tokenizer.json")


def _renamed(pieces: list[str], settings: Settings) -> list[str]:
    """A fine-tune may give a spare piece a new text, such as its marker for the end of a turn."""
    own = set(pieces)
    names = {i: token.content for i, token in settings.numbered.items() if token.content not in own}
    return [names.get(index, piece) for index, piece in enumerate(pieces)]


def read_sentence_piece(path: Path, settings: Settings) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the special tokens that the file itself names."""
    model = _parse(path)
    tokens = _renamed([piece.piece for piece in model.pieces], settings)
    vocabulary = Vocabulary(tokens, [piece.type for piece in model.pieces])
    _check(model, vocabulary, path)
    tokenizer = sentence_piece(vocabulary, [piece.score for piece in model.pieces])

    if not model.normalizer_spec.add_dummy_prefix:
        mark_spaces(tokenizer, space_first=False)
    elif scheme := settings.prepend_scheme:
        mark_spaces_by_scheme(tokenizer, scheme)
    elif settings.options.legacy is False:
        mark_spaces_by_scheme(tokenizer, "first")
    else:
        mark_spaces(tokenizer, space_first=True)

    controls = vocabulary.of_kind(Kind.UNKNOWN, Kind.CONTROL)
    tokenizer.add_tokens([added_token(token, special=True) for token in controls])
    added = {token.content for token in settings.numbered.values()}
    if whole := [piece for piece in vocabulary.of_kind(Kind.USER_DEFINED) if piece not in added]:
        keep_whole(tokenizer, whole)

    trainer = model.trainer_spec
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return tokenizer, {name: tokens[i] for name, i in ids.items() if 0 <= i < len(tokens)}
