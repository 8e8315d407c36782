"""`bench --against`, with a program whose speed is known."""

import json
import sys

import pytest
from support import cli, cli_json, refusal

OPTIONS = ["--context", 128, "--against-time", "1s"]


@pytest.fixture
def rival(tmp_path):
    def described(speed, first="pass"):
        command = json.dumps([sys.executable, "-c", f"{first}; print({speed}, 'tok/s')", "{size}"])
        lines = [f"command = {command}", "speed = { pattern = '([\\d.]+) tok/s' }"]
        lines += ["knobs.size = { default = 7, values = [7, 8] }"]
        (path := tmp_path / "rival.toml").write_text("\n".join(lines))
        return path

    return described


def test_the_ratio_is_ours_over_the_others(llama, rival):
    found = cli_json("bench", llama, "--against", rival(0.5), *OPTIONS, "--tokens", 20)
    against = found["against"]
    assert (against["runtime"], against["pairs"], found["tokens"]) == ("rival", 3, 19)
    assert against["tokens_per_s"] == pytest.approx(0.5)
    assert against["ratio"] == pytest.approx(found["tokens_per_s"] / 0.5)
    assert against["low"] <= against["ratio"] <= against["high"]
    assert (against["first_token"], against["is_within_budget"]) == (None, True)


def test_it_says_when_the_other_is_faster_or_takes_more_memory(llama, rival):
    hungry = rival(1e12, "held = b'x' * 300_000_000")
    printed = cli("bench", llama, "--against", hungry, *OPTIONS, "--memory", "200M").stdout
    assert "rival is faster here, at: decoding." in printed
    assert "so this is not the same memory" in printed
    assert printed.splitlines()[-1].startswith(f"Run it with: {sys.executable} -c")
    assert printed.endswith(" 7\n")


def test_what_cannot_be_raced_is_refused(llama, rival):
    def message(*options):
        result = cli("bench", llama, "--against", rival(1), *OPTIONS, *options, check=False)
        assert result.returncode == 2
        return result.stderr

    assert "need --context 248" in message("--tokens", 200)
    assert "only a server can be sent a workload" in message("--workload", "chat")
    assert "must be more than 0 s" in message("--against-time", "0s")
    assert "--runtime-path needs --against" in refusal("bench", llama, "--runtime-path", llama)
