"""A checkpoint's ids and template variables, against transformers' AutoTokenizer."""

import pytest
import transformers
from support import END, edit_config, make_checkpoint
from tokenizer_files import PIECES, read, with_sentence_piece, write_json

TEXTS = [
    "The cat sat.",
    " a leading space, 12 digits and 世界\n",
    "<s>[INST] hi [/INST] there</s> [INST]again</s><s>",
    "a <end> b<end>c <new> d<new>e, <other>  f <NEW>",
]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
SPACING = [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}]


def assert_same(model):
    (ours, text), theirs = read(model), transformers.AutoTokenizer.from_pretrained(model)
    assert [ours.encode(one).ids for one in TEXTS] == [theirs.encode(one) for one in TEXTS]
    assert text.special_tokens == theirs.special_tokens_map
    assert theirs.eos_token_id in (None, *text.stop_tokens)


def numbered(first, **matching):
    return {"added_tokens_decoder": {first: {"content": "<new>", **matching}}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": numbered(257, lstrip=True)},
        {"tokenizer_config": numbered(257, rstrip=True, special=True)},
        {"tokenizer_config": numbered(257, single_word=True)},
        {"tokenizer_config": {"added_tokens_decoder": {END: {"content": "<end>", "rstrip": True}}}},
        {"tokenizer_config": numbered(257), "special_tokens_map": {"eos_token": "<other>"}},
        {"special_tokens_map": {"eos_token": {"content": "<new>", "lstrip": True}}},
        {"added_tokens": {"<new>": 257}, "special_tokens_map": {"pad_token": "<other>"}},
        {"special_tokens_map": {"additional_special_tokens": ["<other>", "<new>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"tool_token": "<new>"}, "a_token": "<end>"}},
        {"tokenizer_config": {"bos_token": "<end>", "add_bos_token": True}},
        {"tokenizer_config": {"add_prefix_space": True}},
        {
            "tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}
            | {"bos_token": None, "eos_token": "<end>", "unk_token": "<end>"}
        },
        {"tokenizer_config": LLAMA | {"eos_token": "<end>"}},
        {
            "tokenizer_config": {"tokenizer_class": "Qwen3_5Tokenizer"},
            "added_tokens": {"<|endoftext|>": 257},
        },
    ],
    ids=str,
)
def test_the_files_beside_a_byte_level_tokenizer_json(tmp_path, files):
    model = make_checkpoint(tmp_path, num_attention_heads=2, num_key_value_heads=2)
    assert_same(write_json(model, **{"tokenizer_config": {}} | files))


def small_sentence_piece(folder, family):
    with_sentence_piece(folder)
    edit_config(folder, model_type=family, num_attention_heads=2, num_key_value_heads=2)
    return folder


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [*SPACING, {"add_eos_token": True}, numbered(PIECES, lstrip=True, normalized=True)],
    ids=str,
)
def test_the_settings_beside_a_sentence_piece_model(tmp_path, family, settings):
    model = small_sentence_piece(tmp_path, family)
    assert_same(write_json(model, tokenizer_config=LLAMA | {"add_bos_token": True} | settings))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", SPACING, ids=str)
def test_the_settings_beside_a_llamas_tokenizer_json(tmp_path, family, settings):
    model = small_sentence_piece(tmp_path, family)
    read(model)[0].save(str(model / "tokenizer.json"))
    assert_same(write_json(model, tokenizer_config=LLAMA | settings))
