"""Small models and tokenizers for the tests of chats."""

import json

from support import END, make_checkpoint, write_tokenizer
from tokenizers import AddedToken, Tokenizer

THINK, UNTHINK = END + 1, END + 2
# What the thinking model says after any prompt. Its tokens from 0 are the characters from "!".
THOUGHT = [THINK, *(ord(c) - ord("!") for c in "hm"), UNTHINK, *(ord(c) - ord("!") for c in "OK")]


def set_template(folder, template):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def add_tokens(folder, *, special=(), plain=()):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.save(str(folder / "tokenizer.json"))


def byte_tokenizer(folder, *, special=(), plain=()):
    """The path of a tokenizer whose tokens are the bytes, <end> and these."""
    write_tokenizer(folder)
    add_tokens(folder, special=special, plain=plain)
    return folder / "tokenizer.json"


def _say_the_thought(tensors):
    """With layers that add nothing, each token's embedding chooses the next token."""
    for name, values in tensors.items():
        values[:] = "norm" in name
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0] = 1
    for step, token in enumerate([*THOUGHT, END]):
        head[token, step] = 1
        if token != END:
            embedding[token, step + 1] = 2


def thinking_model(folder, markers=("<think>", "</think>")):
    make_checkpoint(folder, edit=_say_the_thought, num_hidden_layers=1)
    add_tokens(folder, special=markers)
    return folder
