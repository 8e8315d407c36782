"""Which parts of a command count as secrets. Every secret here is made up."""

import pytest

from pinfer_tune.system.passwords import masked_command, masked_output, secrets_of


@pytest.mark.parametrize(
    "line",
    [
        "bench --api-key @ -t 4",
        "bench --hf-token=@ --max-tokens 64",
        "bench -hft @ --authToken '@' --client_secret \"@\"",
        "bench --api-key \\\n  @",
        "TOKEN=@ REGION=@ bench",
        "cd x && region=@ zone=@ bench; export OTHER='@'",
        "docker run -e NAME=@ image",
        "sh -c 'bench --password @'",
        "curl -H 'Authorization: Bearer @' -H \"X-Api-Key: @\" -u me:@ example.invalid",
        "bench 'https://example.invalid/v1?n=1&api_key=@&m=2'",
        """bench --options '{"n": 1, "api_key": "@"}'""",
        "curl -H 'Cookie: @' -H X-Token:@ --auth-header @ example.invalid",
        "bench client.token=@ n=1",
    ],
)
def test_a_literal_secret_is_masked_and_the_rest_stays(line):
    assert masked_command(line.replace("@", "made-up/S3cret+1")) == line.replace("@", "***")


def test_a_headers_value_is_masked_to_its_end():
    assert masked_command("curl -H 'Cookie: a=1; b=2' -v") == "curl -H 'Cookie: ***' -v"


def test_many_substitutions_take_no_time_to_read():
    line = "a=$(x)" * 200
    assert masked_command(line) == line


def test_a_secret_is_known_by_its_place_in_a_url_or_by_its_shape():
    line = "x https://me:p@ss@a.invalid/m https://t0ken@b.invalid hf_madeUpMadeUpMadeUp1"
    assert masked_command(line) == "x https://me:***@a.invalid/m https://***@b.invalid ***"


@pytest.mark.parametrize(
    "line",
    [
        "bench --max-tokens 64 --eos-token 2 --tokenizer t.json --key-length 8 threads=4",
        'TOKEN=$TOKEN bench --api-key "${KEY}" --password $(cat p) --api-key-file key.txt',
        "bench --no-auth model.gguf --auth --fast http://localhost:8000/v1",
        "echo ms per token: 20",
    ],
)
def test_ordinary_settings_and_references_stay(line):
    assert masked_command(line) == line


@pytest.mark.parametrize(
    "arguments",
    [
        ["env", "-i", "region=@", "zone=@", "bench", "threads=4"],
        ["docker", "run", "-e", "my_name=@", "image", "threads=4"],
        ["curl", "-H", "token: @", "-H", "Accept: text/plain"],
        ["bench", "--api-keys", "@", "@", "--threads", "4"],
    ],
)
def test_each_secret_among_separate_arguments_is_found(arguments):
    command = [argument.replace("@", "made-up") for argument in arguments]
    assert secrets_of(command, {}) == ["made-up"] * "".join(arguments).count("@")


def test_output_loses_a_secret_that_is_cut_short_or_escaped():
    environment = {"MY_TOKEN": 'tok"en/one', "PWD": "/home/me", "DB": "db://me:hunter2@host"}
    values = secrets_of(["bench", "--key", "0123456789abcdef"], environment)
    printed = r'0123456789... tok%22en%2Fone "tok\"en/one" hunter2 in /home/me'
    assert masked_output(printed, values) == '***... *** "***" *** in /home/me'
