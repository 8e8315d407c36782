"""A checkpoint's tokenizer, with all that its other files add to it or change."""

from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.plugins.huggingface.sentence_piece import read_sentence_piece
from pinfer_tune.plugins.huggingface.tiktoken_file import read_tiktoken
from pinfer_tune.plugins.huggingface.tokenizer_settings import Settings, Token
from tokenizers import Tokenizer, pre_tokenizers

from pinfer_tune.model.tokenizer import read_tokenizer_json
from pinfer_tune.model.vocabulary import (
    GPT_2,
    Kind,
    Splitting,
    Vocabulary,
    byte_level,
    mark_spaces_by_scheme,
    save,
    surround_documents,
)
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, read_text, validate

WHOLE_TOKENIZER, SENTENCE_PIECE, TIKTOKEN = "tokenizer.json", "tokenizer.model", "tiktoken.model"

_OPT_TOKENS = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>"}


@dataclass(frozen=True)
class CheckpointTokenizer:
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by the names that a chat template knows them by
    source: Path
    source_parts: object  # None unless the source is a tokenizer.json

    def file(self) -> Path:
        """The checkpoint's own tokenizer.json, unless its other files changed something."""
        return (
            self.source
            if _changeable_parts(self.tokenizer) == self.source_parts
            else save(self.tokenizer)
        )


def _changeable_parts(tokenizer: Tokenizer) -> object:
    """The parts of a tokenizer that other files can change, without its large vocabulary."""
    steps = (
        tokenizer.normalizer,
        tokenizer.pre_tokenizer,
        tokenizer.post_processor,
        tokenizer.decoder,
    )
    added = {i: token.__getstate__() for i, token in tokenizer.get_added_tokens_decoder().items()}
    return [step.__getstate__() for step in steps if step is not None], added


def _read_opt(vocabulary: Path, merges: Path) -> Tokenizer:
    ids = validate(dict[str, int], read_json(vocabulary), vocabulary)
    if sorted(ids.values()) != list(range(len(ids))):
        raise InputError(f"{vocabulary} does not number its tokens from 0")
    listed = Vocabulary(sorted(ids, key=ids.__getitem__), [Kind.NORMAL] * len(ids))
    lines = read_text(merges).split("\n")
    pairs = [line for line in lines if line and not line.startswith("#version")]
    return byte_level(listed, pairs, Splitting((GPT_2,)))


def _set_byte_level_prefix(tokenizer: Tokenizer, settings: Settings) -> None:
    whole = tokenizer.pre_tokenizer
    for step in whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]:
        if isinstance(step, pre_tokenizers.ByteLevel) and settings.byte_level_prefix is not None:
            step.add_prefix_space = settings.byte_level_prefix


def _named_tokens(
    tokenizer: Tokenizer, settings: Settings, assumed: dict[str, str]
) -> dict[str, Token]:
    """A special token that no file names is taken from `assumed`, if the vocabulary has it."""
    numbered = {token.content for token in settings.numbered.values()}
    usual: dict[str, Token | None] = {
        name: Token(content=content)
        for name, content in assumed.items()
        if content in numbered or tokenizer.token_to_id(content) is not None
    }
    return {name: token for name, token in (usual | settings.named).items() if token}


def _added_contents(tokenizer: Tokenizer) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _add_numbered(tokenizer: Tokenizer, settings: Settings, special: set[str], path: Path) -> None:
    """added_tokens_decoder overrules tokenizer.json, and added_tokens.json only adds to it."""
    is_older = settings.options.added_tokens_decoder is None
    kept = _added_contents(tokenizer) if is_older else set()
    tokens = []
    for _, token in sorted(settings.numbered.items()):
        changes = {"special": True} if token.content in special else {}
        if path.name == SENTENCE_PIECE:  # or it would be found only after a space
            changes["normalized"] = False
        if token.content not in kept:
            tokens.append(token.added(**changes))
    tokenizer.add_tokens(tokens)
    if path.name == WHOLE_TOKENIZER:
        return
    for index, token in settings.numbered.items():
        if (found := tokenizer.token_to_id(token.content)) != index:
            raise InputError(
                f"{path.parent} adds the token {token.content!r} as {index}, "
                f"but its place in the vocabulary is {found}"
            )


def _add_special(tokenizer: Tokenizer, tokens: list[Token], vocab: int) -> None:
    """A new token stays plain text if the model has no row left for it."""
    added, size, chosen = _added_contents(tokenizer), tokenizer.get_vocab_size(), []
    for token in tokens:
        is_new = tokenizer.token_to_id(token.content) is None
        if token.content not in added and (not is_new or size < vocab):
            added.add(token.content)
            size += is_new
            chosen.append(token.added(special=True))
    tokenizer.add_tokens(chosen)


def _surround(tokenizer: Tokenizer, settings: Settings, special: dict[str, str]) -> None:
    """The Llamas and OPT were trained with a BOS token, so it is added unless a file says no."""
    known = {name: t for name, t in special.items() if tokenizer.token_to_id(t) is not None}
    first = None if settings.options.add_bos_token is False else known.get("bos_token")
    last = known.get("eos_token") if settings.options.add_eos_token else None
    surround_documents(tokenizer, first, last)


def _lacks_gemmas_bos(tokenizer: Tokenizer, settings: Settings) -> bool:
    """A tokenizer.json of Gemma 4's may leave it to the chat template, but all text needs it."""
    return (
        settings.tokenizer_class == "GemmaTokenizer"
        and tokenizer.token_to_id("<bos>") is not None
        and not tokenizer.num_special_tokens_to_add(is_pair=False)
    )


def read_tokenizer(files: list[Path], settings: Settings, vocab: int) -> CheckpointTokenizer:
    """`vocab` is the number of tokens that the model has rows for."""
    path, source_parts = files[0], None
    if path.name == WHOLE_TOKENIZER:
        tokenizer, assumed = read_tokenizer_json(path), settings.class_tokens
        source_parts = _changeable_parts(tokenizer)
        # Some byte-level models name Llama's class too, and its rules are not for them.
        if settings.prepend_scheme and getattr(tokenizer.model, "byte_fallback", False):
            mark_spaces_by_scheme(tokenizer, settings.prepend_scheme)
    elif path.name == SENTENCE_PIECE:
        tokenizer, assumed = read_sentence_piece(path, settings)
    elif path.name == TIKTOKEN:
        tokenizer, assumed = read_tiktoken(path, settings, vocab)
    else:
        tokenizer, assumed = _read_opt(*files), _OPT_TOKENS
    _set_byte_level_prefix(tokenizer, settings)

    named = _named_tokens(tokenizer, settings, assumed)
    special = [*named.values(), *settings.unnamed]
    _add_numbered(tokenizer, settings, {token.content for token in special}, path)
    _add_special(tokenizer, special, vocab)
    variables = {name: token.content for name, token in named.items()}
    # A tokenizer.json says for itself how a document begins and ends, and Kimi adds nothing.
    if path.name not in (WHOLE_TOKENIZER, TIKTOKEN):
        _surround(tokenizer, settings, variables)
    elif _lacks_gemmas_bos(tokenizer, settings):
        surround_documents(tokenizer, "<bos>", None)
    return CheckpointTokenizer(tokenizer, variables, path, source_parts)
