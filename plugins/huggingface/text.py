"""A checkpoint's tokenizer, stop tokens and chat template."""

from pathlib import Path
from typing import Any

from pinfer_tune.plugins.huggingface.source import Source
from pydantic import BaseModel, NonNegativeInt

from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json, read_text, validate
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.vocabulary import Kind, Splitting, Vocabulary, byte_level, sentence_piece

_SENTENCE_PIECE = "tokenizer.model"


class _Stops(BaseModel):
    eos_token_id: int | list[int] | None = None


class _Added(BaseModel):
    content: str
    special: bool = False


class _Settings(BaseModel):
    add_bos_token: bool = True
    added_tokens_decoder: dict[NonNegativeInt, _Added] = {}


def _optional_json(source: Source, name: str) -> dict[str, Any]:
    path = source.find(name)
    return read_json(path) if path else {}


def declared_text(source: Source) -> dict[str, Any]:
    """The stop tokens, template and special tokens that three files state outright.

    Tuned configs hold a digest of this, so it must never change for the same files.
    """
    config = read_json(source.config())
    generation = _optional_json(source, "generation_config.json")
    stops = validate(_Stops, config | generation, source.name).eos_token_id
    tokenizer = _optional_json(source, "tokenizer_config.json")

    template = tokenizer.get("chat_template")
    if path := source.find("chat_template.jinja"):
        template = read_text(path)
    elif isinstance(template, list):  # several, by name
        named = {one.get("name"): one.get("template") for one in template if isinstance(one, dict)}
        template = named.get("default")

    special = {}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = tokenizer.get(name)
        if text := token.get("content") if isinstance(token, dict) else token:
            special[name] = str(text)
    return {
        "stop_tokens": (stops,) if isinstance(stops, int) else tuple(stops or ()),
        "chat_template": template if isinstance(template, str) else None,
        "special_tokens": special,
    }


def text_config(source: Source, config: dict[str, Any]) -> TextConfig:
    return TextConfig(**declared_text(source))


def tokenizer_files(source: Source, kind: str) -> list[Path]:
    """Those that the tokenizer comes from."""
    if path := source.find("tokenizer.json") or source.find(_SENTENCE_PIECE):
        return [path]
    if kind == "opt":  # these two do not say how words are split, and OPT's way is known
        return [source.file("vocab.json"), source.file("merges.txt")]
    raise InputError(f"{source.name} has no tokenizer.json or {_SENTENCE_PIECE}")


def _vocabulary(
    source: Source, text: TextConfig, own: list[tuple[str, int]], bos: str
) -> Vocabulary:
    """The model's own tokens and their kinds, with those that the other files add."""
    settings = validate(_Settings, _optional_json(source, "tokenizer_config.json"), source.name)
    older = validate(dict[str, int], _optional_json(source, "added_tokens.json"), source.name)
    added = {index: _Added(content=token) for token, index in older.items()}
    for index, token in sorted((added | settings.added_tokens_decoder).items()):
        if index > len(own):
            raise InputError(f"{source.name} adds the token {index}, but none before it")
        if index == len(own):
            own.append((token.content, Kind.CONTROL if token.special else Kind.USER_DEFINED))
    bos = text.special_tokens.get("bos_token", bos)
    tokens, special = [token for token, _ in own], {bos, *text.special_tokens.values()}
    kinds = [Kind.CONTROL if t in special and kind != Kind.UNKNOWN else kind for t, kind in own]
    begins = settings.add_bos_token and bos in tokens
    return Vocabulary(tokens, kinds, tokens.index(bos) if begins else None)


def _from_sentence_piece(source: Source, text: TextConfig, path: Path) -> Path:
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError as error:
        raise InputError(
            f"{source.name} has only a {_SENTENCE_PIECE}; install pinfer-tune's "
            "sentencepiece extra to read it"
        ) from error
    try:
        model = ModelProto.FromString(path.read_bytes())
    except Exception as error:  # protobuf's own
        raise InputError(f"{path} is not a SentencePiece model") from error
    trainer, normaliser = model.trainer_spec, model.normalizer_spec
    for found, what in (
        (not model.pieces, "is not a SentencePiece model"),
        (trainer.model_type != trainer.BPE, "is not a BPE model"),
        (normaliser.precompiled_charsmap, f"normalises text by {normaliser.name}"),
        (normaliser.remove_extra_whitespaces, "removes extra spaces"),
    ):
        if found:
            raise InputError(f"{path} {what}, which is not supported; add a tokenizer.json")
    vocabulary = _vocabulary(source, text, [(p.piece, p.type) for p in model.pieces], "<s>")
    scores = [piece.score for piece in model.pieces]
    return sentence_piece(vocabulary, scores, space_first=normaliser.add_dummy_prefix)


def tokenizer_json(source: Source, kind: str, text: TextConfig) -> Path:
    path, *others = tokenizer_files(source, kind)
    if path.name == _SENTENCE_PIECE:
        return _from_sentence_piece(source, text, path)
    if not others:
        return path
    ids = validate(dict[str, int], read_json(path), path)
    if sorted(ids.values()) != list(range(len(ids))):
        raise InputError(f"{path} does not number its tokens from 0")
    own: list[tuple[str, int]] = [(t, Kind.NORMAL) for t in sorted(ids, key=ids.__getitem__)]
    lines = read_text(others[0]).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return byte_level(_vocabulary(source, text, own, "</s>"), merges, Splitting())
