"""Checkpoints without a tokenizer.json, against the libraries that their files came from."""

import io

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from support import make_checkpoint, pack, refusal

from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.tuning.texts import builtin_texts

LINES = builtin_texts().calibration.splitlines()
AS_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


def with_sentence_piece(folder, **options):
    (make_checkpoint(folder, vocab_size=900) / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        vocab_size=900,
        minloglevel=2,
        **AS_LLAMA | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    root = tmp_path_factory.mktemp("sentencepiece")
    theirs = with_sentence_piece(root / "model")
    return Tokenizer.of(pack(root / "model", root)), theirs


@given(st.lists(st.sampled_from([*LINES, " ", "    ", "\n"]) | st.text(max_size=5), min_size=1))
def test_a_sentence_piece_model_gives_its_own_librarys_ids_and_text(both, parts):
    (ours, theirs), text = both, "A" + "".join(parts)
    ids = ours.encode(text)
    assert ids == theirs.encode(text, add_bos=True)
    assert (
        "".join(map(ours.streamer([]), [*ids, theirs.piece_to_id(".")])) == theirs.decode(ids) + "."
    )


def test_a_sentence_piece_model_of_another_kind_is_refused(tmp_path):
    with_sentence_piece(tmp_path, normalization_rule_name="nmt_nfkc")
    assert "normalises text by nmt_nfkc" in refusal("generate", tmp_path, "Hi")
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert "is not a SentencePiece model" in refusal("generate", tmp_path, "Hi")
