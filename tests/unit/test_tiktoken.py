"""Kimi's tiktoken.model. The expected ids follow tiktoken's rule, which is written out here."""

from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_checkpoint
from tokenizer_files import read, write_json

from pinfer_tune.system.errors import InputError

WORDS = ["bc", "ab", "abc", "ca", "cab", "bb", "aab", "cccc", "aB", "a世"]
TOKENS = [*(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS)]
BOS, EOS, RESERVED, TURN_END = range(len(TOKENS), len(TOKENS) + 4)
LINES = [f"{b64encode(token).decode()} {index}" for index, token in enumerate(TOKENS)]


def kimi(folder, lines=LINES, tokenizer_class="TikTokenTokenizer"):
    make_checkpoint(folder, vocab_size=TURN_END + 3, eos_token_id=EOS)
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_text("\n".join(lines))
    named = {BOS: "[BOS]", EOS: "[EOS]", TURN_END: "<|im_end|>"}
    added = {index: {"content": text, "special": True} for index, text in named.items()}
    settings = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": added}
    return write_json(folder, tokenizer_config=settings)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return read(kimi(tmp_path_factory.mktemp("kimi")))


def by_rank(word):
    pieces = [word] if word in TOKENS else [bytes([byte]) for byte in word]
    while joined := [
        (TOKENS.index(pair), at)
        for at in range(len(pieces) - 1)
        if (pair := pieces[at] + pieces[at + 1]) in TOKENS
    ]:
        rank, at = min(joined)
        pieces[at : at + 2] = [TOKENS[rank]]
    return [TOKENS.index(piece) for piece in pieces]


@given(st.text("abc", min_size=1))
def test_the_pair_with_the_lowest_id_is_joined_first(parts, word):
    assert parts[0].encode(word).ids == by_rank(word.encode())


@given(st.text())
def test_any_text_comes_back_as_it_was(parts, text):
    assert parts[0].decode(parts[0].encode(text).ids, skip_special_tokens=False) == text


@pytest.mark.parametrize("text", ["aB", "a世", "\0\xad\n"])
def test_words_are_cut_at_a_capital_and_at_chinese(parts, text):
    assert parts[0].encode(text).ids == list(text.encode())


def test_special_tokens_keep_their_ids_across_the_gaps(parts):
    ours, text = parts
    assert ours.encode(f"<|im_end|><|reserved_token_{RESERVED}|>").ids == [TURN_END, RESERVED]
    assert ours.get_vocab_size() == TURN_END + 3
    assert text.stop_tokens == (EOS, TURN_END)
    assert text.special_tokens == {"bos_token": "[BOS]", "eos_token": "[EOS]"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lines": [*LINES[:2], "<html> 2"]}, "line 3 is not a token in base64"),
        ({"lines": LINES[1:]}, "does not number its tokens from 0"),
        ({"lines": LINES[:100]}, "does not have a token for every byte"),
        ({"tokenizer_class": "OtherTokenizer"}, "does not say how words are split"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read(kimi(tmp_path, **changes))
