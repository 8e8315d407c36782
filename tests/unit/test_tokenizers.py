"""A checkpoint's tokenizer, stop tokens and chat template, from each file that has a say."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pinfer_tune.plugins.powerinfer.vocabulary import vocabulary
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support import END, cli_json, edit_config, make_checkpoint, pack, refusal
from tokenizer_files import LINES, PIECES, add_tokens, read, with_sentence_piece, write_json

from pinfer_tune.hooks import registry
from pinfer_tune.system.errors import InputError


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    root = tmp_path_factory.mktemp("sentencepiece")
    theirs = with_sentence_piece(root / "model")
    return pack(root / "model", root).load_tokenizer(), theirs


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path / "model")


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


@pytest.mark.parametrize(
    "options",
    [
        {"user_defined_symbols": "<sep>,<sep><sep>,\n,a+b (c)"},
        {"bos_piece": "[BOS]", "eos_piece": "[END]", "bos_id": 2, "eos_id": 1},
        {"add_dummy_prefix": False, "byte_fallback": False},
    ],
    ids=["user-defined pieces", "other markers", "no prefix or bytes"],
)
def test_sentence_pieces_settings_give_its_own_librarys_ids(tmp_path, options):
    theirs = with_sentence_piece(tmp_path, **options)
    edit_config(tmp_path, eos_token_id=None)
    ours, text = read(tmp_path)
    for line in ["<sep>the<sep><sep> cat <sep>sat\non a+b (c)", "  世界 is", *LINES[:20]]:
        assert ours.encode(line).ids == theirs.encode(line, add_bos=True)
    assert text.stop_tokens == (theirs.eos_id(),)


@pytest.mark.parametrize(
    ("setting", "change"),
    [
        ("escape_whitespaces", lambda m: setattr(m.normalizer_spec, "escape_whitespaces", False)),
        ("as_suffix", lambda m: setattr(m.trainer_spec, "treat_whitespace_as_suffix", True)),
        ("denormalizer_spec", lambda m: setattr(m.denormalizer_spec, "precompiled_charsmap", b"1")),
        ("UNUSED", lambda m: setattr(m.pieces[260], "type", ModelProto.SentencePiece.UNUSED)),
    ],
)
def test_a_sentence_piece_setting_that_we_lack_is_refused_by_name(tmp_path, setting, change):
    proto = ModelProto.FromString(with_sentence_piece(tmp_path).serialized_model_proto())
    change(proto)
    (tmp_path / "tokenizer.model").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match=setting):
        read(tmp_path)


def test_added_tokens_decoder_renames_a_spare_piece_and_adds_one(tmp_path):
    theirs = with_sentence_piece(tmp_path, control_symbols="<spare>")
    added = {
        3: {"content": "<|im_end|>", "special": True, "lstrip": True},
        PIECES: {"content": "<tool>", "rstrip": True, "normalized": True},
    }
    write_json(tmp_path, tokenizer_config={"added_tokens_decoder": added, "add_eos_token": True})
    ours, text = read(tmp_path)
    the = theirs.encode("the")
    assert ours.encode("the<tool>  the  <|im_end|>").ids == [1, *the, PIECES, *the, 3, 2]
    assert text.stop_tokens == (2, 3)


def test_an_added_token_that_cannot_have_its_id_is_refused(tmp_path):
    with_sentence_piece(tmp_path)
    write_json(tmp_path, added_tokens={"<far>": PIECES + 2})
    with pytest.raises(InputError, match=f"adds the token '<far>' as {PIECES + 2}"):
        read(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {257: {"content": "<new>"}}}},
        {"added_tokens": {"<new>": 257}},
        {"special_tokens_map": {"additional_special_tokens": ["<new>"]}},
        {"special_tokens_map": {"pad_token": {"content": "<new>"}}},
        {"tokenizer_config": {"extra_special_tokens": {"tool_token": "<new>"}}},
    ],
    ids=str,
)
def test_other_files_add_tokens_to_a_tokenizer_json(model, files):
    assert read(write_json(model, **files))[0].encode("<new><end>").ids == [257, END]


def test_a_special_token_that_the_model_has_no_row_for_stays_text(tmp_path):
    model = make_checkpoint(tmp_path, vocab_size=257)
    write_json(model, tokenizer_config={"pad_token": "[PAD]"})
    assert len(read(model)[0].encode("[PAD]").ids) == 5


def test_a_tokenizer_json_that_nothing_changes_is_used_as_it_is(model):
    described = registry.reader(str(model)).describe(str(model))
    assert described.tokenizer == model / "tokenizer.json"


def test_a_turn_ends_at_the_tokenizers_own_eos_token(model):
    args = ("generate", model, "Hi", "--max-tokens", 8)
    tokens = cli_json(*args)["tokens"]
    write_json(model, special_tokens_map={"eos_token": read(model)[0].id_to_token(tokens[2])})
    assert len(tokens) == 8
    assert cli_json(*args)["tokens"] == tokens[: tokens.index(tokens[2]) + 1]


@pytest.mark.parametrize(
    ("config", "files", "stops"),
    [
        (END, {"tokenizer_config": {"eos_token": "<turn>"}}, {END, 257}),
        (END, {"special_tokens_map": {"eos_token": {"content": "<turn>"}}}, {END, 257}),
        (None, {}, {END}),
        (257, {"generation_config": {"eos_token_id": None}}, {END, 257}),
        (2, {"generation_config": {"eos_token_id": [257]}}, {END, 257}),  # 2 is the text "#"
        (END, {"generation_config": {"stop_strings": ["<turn>"]}}, {END, 257}),
    ],
    ids=str,
)
def test_each_file_that_names_a_stop_token_is_heard(model, config, files, stops):
    add_tokens(model, "<turn>")
    edit_config(model, eos_token_id=config)
    assert set(read(write_json(model, **files))[1].stop_tokens) == stops


@pytest.mark.parametrize("special", [True, False])
def test_a_known_end_of_turn_stops_a_checkpoint_and_is_no_part_of_the_answer(model, special):
    add_tokens(model, "<|eot_id|>", "<think>", special=special)
    ours, text = read(model)
    assert (text.stop_tokens, ours.decode([257])) == ((END, 257), "")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("generation_config", "suppress_tokens", [5]),
        ("generation_config", "bad_words_ids", [[5, 6]]),
        ("generation_config", "forced_bos_token_id", 0),
        ("generation_config", "min_new_tokens", 4),
        ("generation_config", "stop_strings", "\nUser:"),
        ("tokenizer_config", "split_special_tokens", True),
        ("tokenizer_config", "fast_tokenizer_files", ["tokenizer.4.0.0.json"]),
        ("tokenizer_config", "added_tokens_decoder", ["<new>"]),
        ("special_tokens_map", "eos_token", 5),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(model, file, key, value):
    with pytest.raises(InputError, match=key):
        read(write_json(model, **{file: {key: value}}))


@pytest.mark.parametrize("rule", [{"suppress_tokens": [5]}, {"min_new_tokens": 4}])
def test_without_a_generation_config_the_rules_in_config_json_count(tmp_path, rule):
    usual = {"min_length": 0, "max_length": 20, "bad_words_ids": None, "forced_eos_token_id": None}
    assert read(make_checkpoint(tmp_path / "usual", **usual))[1].stop_tokens == (END,)
    model = make_checkpoint(tmp_path / "model", **rule)
    with pytest.raises(InputError, match=f"{min(rule)} in config.json"):
        read(model)
    assert read(write_json(model, generation_config={}))[1].stop_tokens == (END,)


def test_settings_at_their_defaults_are_accepted(model):
    usual = {"min_length": 0, "bad_words_ids": None, "suppress_tokens": [], "temperature": 0.6}
    assert read(write_json(model, generation_config=usual))[1].stop_tokens == (END,)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "{{ found }}"),
        ("additional_chat_templates/default.jinja", "{{ found }}"),
        ("chat_template.json", json.dumps({"chat_template": "{{ found }}"})),
        ("tokenizer_config.json", json.dumps({"chat_template": {"default": "{{ found }}"}})),
    ],
)
def test_a_chat_template_is_found_in_each_of_its_places(model, name, content):
    write_json(model, tokenizer_config={})
    (model / name).parent.mkdir(exist_ok=True)
    (model / name).write_text(content)
    assert read(model)[1].chat_template == "{{ found }}"


def test_a_template_gets_every_named_special_token(model):
    names = {"sep_token": "a", "tool_token": "b", "extra_special_tokens": {"image_token": "c"}}
    write_json(model, tokenizer_config=names, special_tokens_map={"bos_token": "<end>"})
    assert read(model)[1].special_tokens == {
        "sep_token": "a",
        "tool_token": "b",
        "image_token": "c",
        "bos_token": "<end>",
    }


def test_powerinfer_stops_at_a_fine_tunes_own_eos_token(model, tmp_path):
    add_tokens(model, "<turn>")
    write_json(model, tokenizer_config={"eos_token": "<turn>"})
    assert vocabulary(pack(model, tmp_path)).values["tokenizer.ggml.eos_token_id"] == 257


def test_powerinfer_is_refused_a_tokenizer_that_ends_each_text(tmp_path):
    with_sentence_piece(model := tmp_path / "model")
    write_json(model, tokenizer_config={"add_eos_token": True, "add_bos_token": False})
    with pytest.raises(InputError, match="no token after a text"):
        vocabulary(pack(model, tmp_path))


def test_an_omitted_eos_token_id_is_the_familys_usual_one(tmp_path):
    with_sentence_piece(tmp_path, eos_piece="[END]")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["eos_token_id"]
    write_json(tmp_path, config=config, tokenizer_config={"eos_token": None})
    assert read(tmp_path)[1].stop_tokens == (2,)


@pytest.mark.parametrize(("outer", "expected"), [(None, (5, END)), ([6, 7], (6, 7, END))])
def test_a_multimodal_config_gives_its_own_stop_tokens_or_its_text_models(model, outer, expected):
    edit_config(model, eos_token_id=outer, text_config={"eos_token_id": 5})
    assert read(model)[1].stop_tokens == expected


@pytest.mark.parametrize(("name", "first"), [("GemmaTokenizer", [END + 1]), ("Other", [])])
def test_gemmas_text_begins_with_bos_even_if_its_tokenizer_json_adds_none(model, name, first):
    add_tokens(model, "<bos>")
    write_json(model, tokenizer_config={"tokenizer_class": name})
    assert read(model)[0].encode("").ids == first
