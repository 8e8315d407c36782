"""Small models and tokenizers for the tests of chats."""

import json
from functools import partial
from itertools import accumulate, pairwise

from support import END, make_checkpoint, write_tokenizer
from tokenizers import AddedToken, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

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


def _say(script, tensors):
    """With layers that add nothing, each token's embedding chooses the next token."""
    for name, values in tensors.items():
        values[:] = "norm" in name
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0] = 1
    for step, token in enumerate([*script, END]):
        head[token, step] = 1
        if token != END:
            embedding[token, step + 1] = 2


def thinking_model(folder, markers=("<think>", "</think>")):
    make_checkpoint(folder, edit=partial(_say, THOUGHT), num_hidden_layers=1)
    add_tokens(folder, special=markers)
    return folder


def scripted_model(folder, text, template, control=()):
    """After any prompt it says this text, in tokens that are cut without regard to its markers."""
    rest, pieces = text.encode(), []
    while rest:
        sizes = range(3 + len(pieces) % 5, len(rest) - 1)  # a single byte is a token already
        pieces.append(next((rest[:n] for n in sizes if rest[:n] not in pieces), rest))
        rest = rest[len(pieces[-1]) :]
    first = END + 1
    sizes = {"vocab_size": first + len(pieces) + len(control), "hidden_size": len(pieces) + 8}
    script = range(first, first + len(pieces))
    make_checkpoint(folder, edit=partial(_say, script), num_hidden_layers=1, **sizes)
    content = json.loads((path := folder / "tokenizer.json").read_text())
    spelt = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
    ends = [0, *accumulate(map(len, pieces))]
    added = {
        spelt[start:end]: token for (start, end), token in zip(pairwise(ends), script, strict=True)
    }
    content["model"]["vocab"] |= {"<end>": END} | added
    path.write_text(json.dumps(content))
    add_tokens(folder, special=control)
    return set_template(folder, template)
