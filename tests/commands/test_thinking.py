"""A model's thinking markers show in its answer."""

import gguf_files
from chat_models import THINK, THOUGHT, UNTHINK, thinking_model
from support import END, cli_json

import pinfer_tune


def test_a_checkpoints_thinking_is_set_off_from_its_answer(tmp_path):
    answer = cli_json("generate", thinking_model(tmp_path), "Hi", "--chat")
    assert (answer["text"], answer["tokens"]) == ("<think>hm</think>OK", [*THOUGHT, END])


def test_a_ggufs_thinking_is_set_off_from_its_answer(tmp_path):
    def name_the_markers(writer):
        keys = writer.kv_data[0]
        for token, text in ((THINK, "[THINK]"), (UNTHINK, "[/THINK]")):
            keys["tokenizer.ggml.tokens"].value[token] = text
            keys["tokenizer.ggml.token_type"].value[token] = 3  # a control token

    model = pinfer_tune.load(gguf_files.convert(thinking_model(tmp_path), edit=name_the_markers))
    assert "".join(token.text for token in model.generate("Hi")) == "[THINK]hm[/THINK]OK"
