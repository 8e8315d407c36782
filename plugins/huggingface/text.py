"""A checkpoint's stop tokens, chat template and sampling, and the tokenizer that goes with them."""

from pathlib import Path
from typing import Any

from pinfer_tune.plugins.huggingface.config import family_of
from pinfer_tune.plugins.huggingface.source import Source
from pinfer_tune.plugins.huggingface.tokenizer import (
    SENTENCE_PIECE,
    TIKTOKEN,
    WHOLE_TOKENIZER,
    CheckpointTokenizer,
    read_tokenizer,
)
from pinfer_tune.plugins.huggingface.tokenizer_settings import optional_json, read_settings
from pydantic import BaseModel
from tokenizers import AddedToken, Tokenizer

from pinfer_tune.hooks.family import Family
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.sampling import Sampling, recommended_sampling
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.stop_tokens import stops_by_name
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, read_text, validate
from pinfer_tune.system.native import lib

# These keys of generation_config.json forbid or force tokens, however a request samples.
_TOKEN_RULES = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
)


class _Stops(BaseModel):
    eos_token_id: int | list[int] | None = None


class _Generation(_Stops):
    stop_strings: str | list[str] | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None


def declared_text(source: Source) -> dict[str, Any]:
    """The stop tokens, template and special tokens that three files state outright.

    Tuned configs hold a digest of this, so it must never change for the same files.
    """
    config = read_json(source.config())
    generation = optional_json(source, "generation_config.json")
    stops = validate(_Stops, config | generation, source.name).eos_token_id
    tokenizer = optional_json(source, "tokenizer_config.json")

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


def tokenizer_files(source: Source, family: Family) -> list[Path]:
    """The files that the tokenizer is built from."""
    for name in (WHOLE_TOKENIZER, SENTENCE_PIECE, TIKTOKEN):
        if path := source.find(name):
            return [path]
    if family.tokenizer_class == "GPT2Tokenizer":  # these two do not say how words are split
        return [source.file("vocab.json"), source.file("merges.txt")]
    raise InputError(f"{source.name} has no {WHOLE_TOKENIZER} or {SENTENCE_PIECE}")


def _read_generation(source: Source, file: str) -> _Generation:
    given = optional_json(source, file)
    generation = validate(_Generation, given, f"{source.name}: {file}")
    refused = [name for name in _TOKEN_RULES if given.get(name) not in (None, [], {})]
    if (generation.min_length or 0) > 1:  # it counts the prompt, which has at least one token
        refused.append("min_length")
    if generation.min_new_tokens:
        refused.append("min_new_tokens")
    if refused:
        raise InputError(f"{source.name}: {refused[0]} in {file} is not supported")
    return generation


def _sampling(source: Source) -> Sampling:
    """transformers uses none of the values in a file that turns sampling off."""
    given = optional_json(source, "generation_config.json")
    return Sampling() if given.get("do_sample") is False else recommended_sampling(given)


def _stated_stops(source: Source, part: dict[str, Any]) -> list[int]:
    given = validate(_Stops, part, source.name).eos_token_id
    return [given] if isinstance(given, int) else list(given or ())


def _stop_tokens(source: Source, config: dict[str, Any], read: CheckpointTokenizer) -> list[int]:
    # Older checkpoints keep these settings in config.json, which transformers then reads.
    file = "generation_config.json" if source.find("generation_config.json") else "config.json"
    generation, tokenizer = _read_generation(source, file), read.tokenizer
    inner = config.get("text_config")  # a multimodal model's language model
    configs = [config, inner] if isinstance(inner, dict) else [config]
    # These are not joined: config.json often keeps an id from another model's vocabulary.
    stated = (_stated_stops(source, part) for part in (generation.model_dump(), *configs))
    stops = next(filter(None, stated), [])
    by_id = tokenizer.get_added_tokens_decoder()
    if not stops and "eos_token_id" not in configs[-1]:
        usual = family_of(config).stop_token
        stops = [i for i in by_id if i == usual]  # in another vocabulary, that id is a word

    added = {token.content for token in by_id.values()}
    strings = generation.stop_strings or []
    strings = [strings] if isinstance(strings, str) else strings
    if longer := [string for string in strings if string not in added]:
        raise InputError(
            f"{source.name}: stop_strings in {file} is supported for added "
            f"tokens only, and {longer[0]!r} is not one"
        )
    own = [read.special_tokens.get(name) for name in ("eos_token", "eot_token", "eom_token")]
    ids = map(tokenizer.token_to_id, filter(None, (*own, *strings, *stops_by_name(added))))
    return list(dict.fromkeys(stops + [index for index in ids if index is not None]))


def _make_special(tokenizer: Tokenizer, stops: list[int]) -> None:
    """A marker that ends a turn is no part of the answer, even if its file calls it ordinary."""
    added = tokenizer.get_added_tokens_decoder()
    ordinary = [added[index] for index in stops if index in added and not added[index].special]
    tokenizer.add_tokens([AddedToken(**t.__getstate__() | {"special": True}) for t in ordinary])


def _chat_template(source: Source) -> str | None:
    if template := declared_text(source)["chat_template"]:
        return str(template)
    if (path := source.folder / "additional_chat_templates" / "default.jinja").is_file():
        return read_text(path)
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = optional_json(source, name).get("chat_template")
        if isinstance(template, dict):  # several, by name
            template = template.get("default")
        if template and isinstance(template, str):
            return template
    return None


def read_text_parts(
    source: Source, config: dict[str, Any], model: ModelSpec
) -> tuple[Path, TextConfig]:
    """Returns the path of a tokenizer.json, and the text config."""
    assert model.transformer
    files, settings = tokenizer_files(source, family_of(config)), read_settings(source, config)
    read = read_tokenizer(files, settings, model.transformer.vocab)
    stops = _stop_tokens(source, config, read)
    _make_special(read.tokenizer, stops)
    text = TextConfig(tuple(stops), _chat_template(source), read.special_tokens, _sampling(source))
    path = read.file()
    del read
    lib.pt_os_trim()  # or a large vocabulary leaves about 90 MiB in a process that goes on to pack
    return path, text
