"""`pinfer-tune chat`, through a pipe and on a terminal."""

import os
import pty
import re
import signal
import subprocess

from chat_models import set_template, thinking_model
from support import COMMAND, cli, make_checkpoint, refusal

import pinfer_tune
from pinfer_tune import Setup

GREEDY = ["--temperature", 0, "--max-tokens", 6]


def printable_only(tensors):
    tensors["lm_head.weight"][94:] = 0


def test_each_answer_follows_the_whole_conversation(tmp_path):
    folder = make_checkpoint(tmp_path, edit=printable_only)
    typed = 'One\n\n"""Two\nlines"""\n/clear\nThree\n/exit\nFour\n'
    result = cli("chat", folder, "--system", "Be", "--context", 256, *GREEDY, input=typed)
    model, expected = pinfer_tune.load(folder, Setup(context=256)), []
    for questions in (["One", "Two\nlines"], ["Three"]):
        turns = [{"role": "system", "content": "Be"}]
        for question in questions:
            turns.append({"role": "user", "content": question})
            expected.append("".join(token.text for token in model.generate(turns, max_tokens=6)))
            turns.append({"role": "assistant", "content": expected[-1]})
    assert result.stdout.splitlines() == expected
    saved = "\ufeff" + typed.replace("\n", "\r\n")
    again = cli("chat", folder, "--system", "Be", "--context", 256, *GREEDY, input=saved)
    assert again.stdout == result.stdout
    assert (
        len(re.findall(r"\[6 tokens, the first after .* tokens/s, cut off; c", result.stderr)) == 3
    )


def test_thinking_is_set_apart(tmp_path):
    assert (
        cli("chat", thinking_model(tmp_path), "--temperature", 0, input="Hi").stdout == "hm\n\nOK\n"
    )


def test_old_turns_make_way_and_a_message_that_cannot_fit_is_refused(tmp_path):
    options = ["chat", make_checkpoint(tmp_path, edit=printable_only), "--context", 128, *GREEDY]
    result = cli(*options, input="Hello\n" * 8)
    assert (len(result.stdout.splitlines()), "messages are left out" in result.stderr) == (8, True)
    assert "more than the context of 128" in refusal(*options, input="x" * 200)


def test_a_model_without_a_template_is_refused_at_once(tmp_path):
    assert "no chat template" in refusal(
        "chat", set_template(make_checkpoint(tmp_path), None), input=""
    )


def test_ctrl_c_stops_the_answer_and_not_the_chat(tmp_path):
    folder = make_checkpoint(tmp_path, edit=printable_only, max_position_embeddings=1 << 15)
    ours, theirs = pty.openpty()
    command = [*COMMAND, "chat", str(folder), "--temperature", "0", "--context", "32768"]

    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen):
            seen += os.read(ours, 4096)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as chat:
        os.close(theirs)
        try:
            for _ in range(2):
                read_until(rb">>> ")
                os.write(ours, b"Hi\n")
                read_until(rb"\S{40}")
                chat.send_signal(signal.SIGINT)
                read_until(rb"stopped; context")
                os.write(ours, b"\n")
            os.write(ours, b"/exit\n")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
