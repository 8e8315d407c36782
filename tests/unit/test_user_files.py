"""Options, descriptions, tuned configs and texts, as people save and mistype them."""

import json
import math
import re
from pathlib import Path

import click
import pytest

from pinfer_tune import InputError
from pinfer_tune.cli.main import cli
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.results.tuned import find_any_tuned
from pinfer_tune.system.files import read_json, read_json_value
from pinfer_tune.system.units import MIB
from pinfer_tune.targets.external.description import read_description
from pinfer_tune.targets.external.knobs import Knob

FORMATS = Path(__file__).parents[1] / "formats" / "1"
OPTIONS = 'schema_version = 1\nmemory = "512 MiB"\nmax_kl = 0.02\n\n[set]\nthreads = 2\n'


def read_options(path):
    arguments = ["--config", str(path)]
    return cli.commands["run"].make_context("run", arguments, parent=click.Context(cli)).params


def read_tuned(path):
    return find_any_tuned(str(path))[0]


KINDS = {
    "options": (read_options, "options.toml", OPTIONS),
    "description": (read_description, "a.toml", (FORMATS / "runtime/example.toml").read_text()),
    "tuned": (read_tuned, "tuned.json", (FORMATS / "predictor/tuned.json").read_text()),
    "runtime": (read_tuned, "tuned.json", (FORMATS / "runtime/tuned.json").read_text()),
}


@pytest.fixture
def read(tmp_path):
    def edited(kind, old="", new="", encoding="utf-8", newline="\n"):
        reader, name, text = KINDS[kind]
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new, 1), encoding, newline=newline)
        return reader(tmp_path / name)

    return edited


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_read_the_same_however_they_were_saved(read, encoding, newline):
    found = {kind: read(kind, encoding=encoding, newline=newline) for kind in KINDS}
    options = [found["options"][name] for name in ("memory_bytes", "max_kl", "knobs")]
    assert options == [512 * MIB, 0.02, {"threads": "2"}]
    assert found["description"].knobs["rate"].choices() == (10, 20, 30)
    for kind in ("tuned", "runtime"):
        params = found[kind].params.model_dump(mode="json", exclude_unset=True)
        assert params == json.loads(KINDS[kind][2])["params"]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_long_text_is_cut_at_the_same_place_however_it_was_saved(tmp_path, encoding, newline):
    text = "".join(f"Line {i}: 世界 has {i * i} cafés.\n" for i in range(40_000))
    assert len(text.encode()) > MIB
    (tmp_path / "long").write_text(text, encoding, newline=newline)
    (tmp_path / "cut").write_text(text.encode()[:MIB].decode(errors="ignore"), "utf-8")
    assert read_texts(tmp_path / "long") == read_texts(tmp_path / "cut")


def test_a_bad_value_names_its_file_and_its_key(read):
    with pytest.raises(InputError, match=r"options\.toml: memory: .*512 MiG"):
        read("options", "512 MiB", "512 MiG")


def test_a_bad_byte_far_into_a_text_is_located(tmp_path):
    (tmp_path / "text").write_bytes(b"a" + "é".encode() * 50_000 + b"\xe9 ")
    with pytest.raises(InputError, match="see byte 100001"):
        read_texts(tmp_path / "text")


@pytest.mark.parametrize(
    ("kind", "place", "key", "typed"),
    [
        ("options", "options.toml", "memory", "memroy"),
        ("options", "options.toml", "schema_version", "shema_version"),
        ("description", "a.toml", "command", "comand"),
        ("description", "a.toml", "schema_version", "schema-version"),
        ("description", "speed", "pattern", "patern"),
        ("description", "knobs.rate", "high", "HIGH"),
        ("description", "limits.loss", "max", "maxi"),
        ("tuned", "tuned.json", "schema_version", "schemaVersion"),
        ("tuned", "tuned.json", "store", "stor"),
        ("tuned", "params", "threads", "treads"),
        ("tuned", "device", "cores", "core"),
        ("tuned", "store.conversion", "share", "shares"),
        ("tuned", "selector_layers.0", "recall", "recal"),
        ("runtime", "tuned.json", "runtime", "runtme"),
        ("runtime", "runtime.launch", "environment", "enviroment"),
    ],
)
def test_a_misspelt_key_gets_a_suggestion(read, kind, place, key, typed):
    form = '"{}":' if kind in ("tuned", "runtime") else "{} ="
    message = rf"{place}: unknown \w+ '{typed}'; did you mean {key}\?$"
    with pytest.raises(InputError, match=message):
        read(kind, form.format(key), form.format(typed))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("version", "cause"),
    [("3", "schema_version 3, and this release reads up to [12]"), ('"1"', "no quotes")],
)
def test_another_version_is_refused_before_its_keys_are(read, kind, version, cause):
    old, new = "schema_version = 1", f"novelty = 1\nschema_version = {version}"
    if kind in ("tuned", "runtime"):
        old, new = '"schema_version": 1', f'"novelty": 1, "schema_version": {version}'
    with pytest.raises(InputError, match=cause):
        read(kind, old, new)


@pytest.mark.parametrize("kind", KINDS)
def test_settings_may_fill_their_limit_but_not_pass_it(read, kind):
    room = MIB - len(KINDS[kind][2].encode())
    assert read(kind, new=" " * room) == read(kind)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(kind, new=" " * (room + 1))


REFUSALS = {
    "key 'threads' more than once": ("tuned", '"threads"', '"threads": 9, "threads"'),
    "speedup.ratio: NaN is not a finite": ("tuned", '"ratio":', '"ratio": NaN, "x":'),
    "budget.max_kl: Infinity is not": ("runtime", '"max_kl":', '"max_kl": 1e999, "x":'),
    "tuned.json is not valid JSON: it is empty": ("tuned", KINDS["tuned"][2], "\n"),
    "tuned.json is nested too deeply": ("tuned", "{", "[" * 200_000),
    "options.toml is nested too deeply": ("options", "0.02", "[" * 200_000),
    "the limit is 32 levels": ("description", "timeout", "timeout" + ".a" * 500),
    "(left double quotation mark)": ("options", '"512 MiB"', "“512 MiB”"),
    "(no-break space)": ("description", "name = ", "name =\xa0"),
    "found '`'": ("options", "", "```toml\n"),
    "max-kl is given twice": ("options", "", "max-kl = 0\n"),
    "out takes one value": ("options", "", 'out = ["a", "b"]\n'),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_settings_that_cannot_be_used_say_why(read, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read(*REFUSALS[cause])


@pytest.mark.parametrize("name", ["mine.toml", "MINE.TOML", "runtimes/mine"])
def test_a_description_is_found_from_the_folder_of_the_options(read, tmp_path, name):
    assert read("options", new=f'runtime = "{name}"\n')["runtime"] == str(tmp_path / name)


def test_a_list_sets_a_knob_of_the_engine_or_of_a_runtime(read):
    knobs = read("options", "threads = 2", "cpu_layers = [0, 1]\nbatch = [8, 16]")["knobs"]
    assert Knob("batch", "", (4, 8, 16)).narrowed(knobs.pop("batch")).choices == (8, 16)
    assert RequestedKnobs.parse(knobs).fixed == {"cpu_layers": (0, 1)}


def test_a_json_value_may_be_a_list_with_nan(tmp_path):
    (tmp_path / "saved.json").write_text("[1, NaN]")
    assert read_json_value(tmp_path / "saved.json") == pytest.approx([1, math.nan], nan_ok=True)


def test_a_checkpoints_json_may_repeat_a_key(tmp_path):
    (tmp_path / "config.json").write_text('{"a": 1, "a": 2}')
    assert read_json(tmp_path / "config.json") == {"a": 2}
