"""Tokens that end a turn by their text alone. The names are llama.cpp's, and GLM's.

A model's files often name one stop token, and its chat template ends each turn with another.
"""

from collections.abc import Container

_ENDS = (
    "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's
    "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>",
    "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~[", "<|end|>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>",
)  # fmt: skip

# A model that fills in code has finished when it pads, or begins another repository or file.
CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


def ends_only_a_message(tokens: Container[str]) -> bool:
    """Whether `<|end|>` separates the messages of one turn, as in gpt-oss's format."""
    has_calls = "<|call|>" in tokens or "<|calls|>" in tokens
    return has_calls and ("<|return|>" in tokens or "<|flush|>" in tokens)


def stops_by_name(tokens: Container[str], *, except_roles: Container[str] = ()) -> list[str]:
    """Those of `tokens` that end a turn. `except_roles` are keys of CODE_ENDS to leave out."""
    names = list(_ENDS)
    if ends_only_a_message(tokens):
        names.remove("<|end|>")
    if "<|tool_response>" in tokens:  # in Gemma 4's vocabulary, it is only HTML's closing tag
        names.remove("</s>")
    if "[gMASK]" in tokens and "<|observation|>" in tokens:  # GLM stops by opening the next turn
        names += ["<|user|>", "<|observation|>"]
    for role, spellings in CODE_ENDS.items():
        if role not in except_roles:
            names += spellings
    return [name for name in names if name in tokens]
