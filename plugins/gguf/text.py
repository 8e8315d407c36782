"""A GGUF's tokenizer, stop tokens, chat template and sampling, as llama.cpp reads them."""

import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pinfer_tune.plugins.gguf.splitting import ADDING_BOS, SPLITTINGS, splitting_of
from pydantic import BaseModel, Field, NonNegativeInt
from tokenizers import AddedToken, Tokenizer

from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.sampling import Sampling, recommended_sampling
from pinfer_tune.model.stop_tokens import CODE_ENDS, ends_only_a_message, stops_by_name
from pinfer_tune.model.vocabulary import (
    Kind,
    Vocabulary,
    added_token,
    byte_level,
    character_level,
    mark_spaces,
    ranked_byte_level,
    save,
    sentence_piece,
    surround_documents,
)
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate
from pinfer_tune.system.memo import digest, file_digest, recall, remember
from pinfer_tune.system.native import lib

# A role's token has its id under the key ROLE_token_id. The format misspells "separator".
_STOP_ROLES = ("eos", "eot", "eom", *CODE_ENDS)
_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "eot": "eot_token",
    "padding": "pad_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "cls": "cls_token",
    "mask": "mask_token",
}
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_FALCON_END = 11

# llama.cpp takes these for control tokens, whatever type the file gives them.
_INFILL_MARKERS = (
    "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>",
    "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim-prefix>", "<fim-suffix>", "<fim-middle>",
    "<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>",
    "<|prefix|>", "<|suffix|>", "<|middle|>",
    "<PRE>", "<SUF>", "<MID>", "\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>",
    *(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek's
)  # fmt: skip
# And these it always shows, since they separate a turn's thinking from its answer.
_CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>")

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class _Keys(BaseModel):
    """The keys under tokenizer.ggml, apart from the ids of single tokens."""

    model: str
    pre: str = "default"
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    eos_token_ids: list[int] = []  # Ollama's key
    suppress_tokens: list[int] = []
    nfc: bool | None = Field(None, alias="normalizer.nfc")
    lowercase: bool = Field(False, alias="normalizer.lowercase")
    strip_accents: bool = Field(False, alias="normalizer.strip_accents")
    prepend_scheme: str = Field("never", alias="metaspace.prepend_scheme")

    @property
    def adds_bos(self) -> bool:
        if self.model == "gemma4":  # its first files say no, but the model needs the token
            return True
        if self.add_bos_token is None:
            return self.model == "llama" or self.pre in ADDING_BOS
        return self.add_bos_token


def _corrected(keys: _Keys, architecture: str) -> _Keys:
    """Ollama's converter misnames two tokenizers, and its runtime knows better."""
    if keys.model == "llama" and keys.pre == "gemma4" and keys.merges:
        return keys.model_copy(update={"model": "gemma4"})
    if keys.pre == "default" and architecture == "gpt-oss":
        return keys.model_copy(update={"pre": "gpt-4o"})
    return keys


def _check(keys: _Keys) -> None:
    if keys.model not in ("llama", "gpt2", "gemma4"):
        raise InputError(
            f"the tokenizer {keys.model!r} is not supported; llama, gpt2 and gemma4 are"
        )
    if keys.model == "gemma4" and not keys.merges:
        raise InputError("the tokenizer 'gemma4' lacks tokenizer.ggml.merges")
    if keys.model == "gpt2" and keys.pre not in SPLITTINGS:
        remedy = "convert the model again, or give" if keys.pre == "default" else "give"
        raise InputError(
            f"the pre-tokenizer {keys.pre!r} is not supported; {remedy} its checkpoint instead"
        )
    for name, listed in (("types", keys.token_type), ("scores", keys.scores)):
        if listed and len(listed) < len(keys.tokens):
            raise InputError(
                f"the tokenizer has {len(keys.tokens)} tokens and {len(listed)} {name}"
            )
    for name, is_set in (
        ("suppress_tokens", keys.suppress_tokens),
        ("normalizer.lowercase", keys.lowercase),
        ("normalizer.strip_accents", keys.strip_accents),
        # llama.cpp reads this key for byte-level tokenizers only.
        ("metaspace.prepend_scheme", keys.model == "gpt2" and keys.prepend_scheme != "never"),
    ):
        if is_set:
            raise InputError(f"tokenizer.ggml.{name} is not supported")


def _roles(keys: _Keys, values: dict[str, Any]) -> dict[str, int]:
    """The id of each token that has a role. One that is outside the vocabulary is ignored."""
    named = {key: value for key, value in values.items() if key.endswith("_token_id")}
    given = validate(dict[str, NonNegativeInt], named, "tokenizer")
    defaults = {}
    if keys.model == "llama":
        defaults = _SENTENCE_PIECE_IDS
    elif keys.model == "gpt2" and keys.token_type[_FALCON_END : _FALCON_END + 1] == [Kind.CONTROL]:
        # llama.cpp assumes Falcon's id, which in most other vocabularies is a comma.
        defaults = {"bos": _FALCON_END, "eos": _FALCON_END}
    return {
        key.removesuffix("_token_id"): index
        for key, index in (*defaults.items(), *given.items())
        if index < len(keys.tokens)
    }


def _kinds(keys: _Keys, named_stops: list[str]) -> list[int]:
    """The file's token types, with llama.cpp's corrections."""
    corrected = dict.fromkeys((*named_stops, *_INFILL_MARKERS), Kind.CONTROL)
    corrected |= dict.fromkeys(_CHANNEL_MARKERS, Kind.USER_DEFINED)
    if ends_only_a_message(keys.tokens):
        corrected["<|end|>"] = Kind.USER_DEFINED
    kinds = keys.token_type or [Kind.NORMAL] * len(keys.tokens)
    return [corrected.get(token, kind) for token, kind in zip(keys.tokens, kinds, strict=False)]


def _added_tokens(vocabulary: Vocabulary, keys: _Keys, model_name: str) -> list[AddedToken]:
    """No key says which tokens swallow the spaces beside them, so llama.cpp goes by names."""
    is_phi_3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    is_jina = keys.pre.startswith("jina-v2")
    return [
        added_token(
            token,
            special=kind != Kind.USER_DEFINED,
            lstrip=is_jina and token == "<mask>",
            rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True)
        if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    ]


def _tokenizer(vocabulary: Vocabulary, keys: _Keys, architecture: str) -> Tokenizer:
    if keys.model == "llama":
        tokenizer = sentence_piece(vocabulary, keys.scores or [0.0] * len(keys.tokens))
        mark_spaces(tokenizer, space_first=keys.add_space_prefix)
        return tokenizer
    if keys.model == "gemma4":
        tokenizer = character_level(vocabulary, keys.merges)
        mark_spaces(tokenizer, space_first=False)
        return tokenizer
    splitting = splitting_of(keys.pre, architecture)
    if keys.nfc is not None:
        splitting = replace(splitting, composed=keys.nfc)
    if keys.pre == "kimi-k2" and not keys.merges:  # its own tokenizer has no list of them either
        return ranked_byte_level(vocabulary, splitting)
    return byte_level(vocabulary, keys.merges, splitting)


def _chat_template(values: dict[str, Any], first: str | None) -> str | None:
    """`first` is the token that begins every document. llama.cpp begins a chat with it too."""
    template = values.get("chat_template")
    if template == "chatml":
        template = values.get("chat_template.tool_use") or _CHATML
    elif not template:
        template = values.get("chat_template.tool_use")
    if not isinstance(template, str) or "{" not in template:  # a bare name holds no message
        return None
    if first and "bos_token" not in template and first not in template:
        # Jinja drops the line break after a comment, and the template still starts a line.
        return "{{ bos_token }}{# add_bos_token #}\n" + template
    return template


def _sampling(header: dict[str, Any]) -> Sampling:
    stated = {key: header.get(f"general.sampling.{key}") for key in ("top_k", "top_p", "min_p")}
    stated["repetition_penalty"] = header.get("general.sampling.penalty_repeat")
    return recommended_sampling(stated | {"temperature": header.get("general.sampling.temp")})


def _built_once(build: Callable[[], Path], *terms: object) -> Path:
    """Building a large tokenizer takes seconds, and every precision of a model has the same."""
    sources = (
        Path(inspect.getfile(one)) for one in (_Keys, splitting_of, Vocabulary, stops_by_name)
    )
    key = "gguf tokenizer", digest(*terms), version("tokenizers"), [*map(file_digest, sources)]
    if known := recall(key):
        path, content = json.loads(known)
        if Path(path).is_file() and file_digest(Path(path)) == content:
            return Path(path)
    path = build()
    remember(key, json.dumps([str(path), file_digest(path)]))
    return path


def read_text_parts(header: dict[str, Any]) -> tuple[int, Path, TextConfig]:
    """Returns the vocabulary's size, the path of a tokenizer.json, and the text config."""
    values = {
        key.removeprefix("tokenizer.").removeprefix("ggml."): value
        for key, value in header.items()
        if key.startswith("tokenizer.")
    }
    architecture = str(header.get("general.architecture"))
    keys = _corrected(validate(_Keys, values, "tokenizer"), architecture)
    _check(keys)
    roles = _roles(keys, values)
    variables = {name: keys.tokens[roles[r]] for r, name in _VARIABLES.items() if r in roles}
    first = variables.get("bos_token") if keys.adds_bos else None
    last = variables.get("eos_token") if keys.add_eos_token else None

    named_stops = stops_by_name(set(keys.tokens), except_roles=roles)
    stops = {keys.tokens.index(token) for token in named_stops}
    stops |= {roles[role] for role in _STOP_ROLES if role in roles}
    stops |= {index for index in keys.eos_token_ids if 0 <= index < len(keys.tokens)}

    name = str(header.get("general.name", ""))

    def build() -> Path:
        vocabulary = Vocabulary(keys.tokens, _kinds(keys, named_stops))
        tokenizer = _tokenizer(vocabulary, keys, architecture)
        tokenizer.add_tokens(_added_tokens(vocabulary, keys, name))
        surround_documents(tokenizer, first, last)
        return save(tokenizer)

    path = _built_once(build, values, architecture, name)
    lib.pt_os_trim()  # or a large vocabulary leaves over 100 MiB in a process that goes on to pack
    template = _chat_template(values, first)
    return (
        len(keys.tokens),
        path,
        TextConfig(tuple(sorted(stops)), template, variables, _sampling(header)),
    )
