"""Small tokenizers in each form that a checkpoint may have, and what the readers make of them."""

import functools
import io
import json

import sentencepiece
import tokenizers
from support import make_checkpoint

from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.hooks import registry

LINES = builtin_texts().calibration.splitlines()
PIECES = 900
AS_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


@functools.cache
def trained_sentence_piece(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        vocab_size=PIECES,
        minloglevel=2,
        **AS_LLAMA | options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def with_sentence_piece(folder, **options):
    """A checkpoint with a tokenizer.model alone, and rows for a few added tokens."""
    (make_checkpoint(folder, vocab_size=PIECES + 4, eos_token_id=2) / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    theirs = trained_sentence_piece(**options)
    (folder / "tokenizer.model").write_bytes(theirs.serialized_model_proto())
    return theirs


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def add_tokens(folder, *contents, special=True):
    """To tokenizer.json, which numbers them from 257 in a checkpoint of make_checkpoint's."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(text, special=special) for text in contents])
    tokenizer.save(str(folder / "tokenizer.json"))


def read(model):
    """The tokenizer and the text config that a store of this model gets."""
    described = registry.reader(str(model)).describe(str(model))
    return tokenizers.Tokenizer.from_file(str(described.tokenizer)), described.text
