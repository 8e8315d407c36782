"""The `export` command, with throw-away exporters."""

import json
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from support import cli, cli_json, install_plugin, make_checkpoint, refusal

PLUGIN = """
import io, sys

import numpy as np
from pinfer_tune.plugin import Export, InputError, hookimpl

def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()

class Toy:
    name = "toy"
    def export(self, job):
        {}

@hookimpl
def pinfer_tune_exporters():
    return [Toy()]
"""
HOT_SET = "return Export({'hot.npy': saved(job.hot_set())})"
SHARE, CLUSTER_SIZE = 0.4, 32


def tune(model, out, *knobs):
    knobs = (f"hot_neuron_threshold={SHARE}", f"cluster_size={CLUSTER_SIZE}", *knobs)
    settings = [part for knob in knobs for part in ("--set", knob)]
    cli("run", model, "--max-kl", 0, "--time", "1s", "--out", out, *settings)
    return out


@pytest.fixture(scope="module")
def tuned_once(llama, tmp_path_factory):
    return tune(llama, tmp_path_factory.mktemp("export") / "tuned")


@pytest.fixture
def tuned(tuned_once, tmp_path):
    return shutil.copytree(tuned_once, tmp_path / "tuned")


@pytest.fixture
def toy(tmp_path_factory):
    """Gives the environment in which the exporter `toy` has this body."""
    return lambda body: install_plugin(tmp_path_factory.mktemp("toy"), "toy", PLUGIN.format(body))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def failure(tuned, env, *options):
    """The one line of an export that fails, and changes nothing."""
    before = contents(tuned.parent)
    result = cli("export", tuned, "--to", "toy", *options, env=env, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result
    assert contents(tuned.parent) == before
    return result.stderr


def test_an_unknown_exporter_gets_a_suggestion(tuned, toy):
    message = refusal("export", tuned, "--to", "tyo", env=toy("pass"))
    assert "unknown exporter 'tyo'; did you mean toy?" in message


def test_a_model_is_not_a_tuned_config(llama, toy):
    assert "is not a tuned.json" in refusal("export", llama, "--to", "toy", env=toy("pass"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise KeyError('gone')", "KeyError: 'gone'"),
        ("sys.exit(0)", "SystemExit: 0"),
        ("return None", "NoneType, not an Export"),
        ("return Export({'a': b'', 'b': 'text'})", "strings to bytes"),
        ("return Export({'a': b''}, ['run', 4])", "sequences of strings"),
        ("return Export({'a': b''}, 'run it')", "sequences of strings"),
        ("return Export({}, measured={'kl': float('nan')})", "finite numbers"),
        ("return Export({'a': b'', 'b/c': iter([b'', 'text'])})", "str as a piece"),
        ("return Export({'a': b'', 'b/c': (bytes(1 // n) for n in (1, 0))})", "ZeroDivisionError"),
    ],
)
def test_a_faulty_exporter_is_named_and_nothing_is_written(tuned, toy, body, cause):
    message = failure(tuned, toy(body))
    assert "the exporter toy " in message
    assert cause in message


def test_an_exporter_can_refuse_a_config(tuned, toy):
    env = toy("raise InputError('toy needs a GPU')")
    assert refusal("export", tuned, "--to", "toy", env=env).endswith("error: toy needs a GPU\n")
    assert not (tuned / "toy").exists()


@pytest.mark.parametrize(
    "name",
    ["'../up'", "'a/../../up'", "str(job.out.parent / 'up')", "''", "'.'", r"'a\0'", "'first/a'"],
)
def test_a_name_that_is_no_file_in_the_folder_is_refused(tuned, toy, name):
    env = toy(f"return Export({{'first': b'', {name}: b''}})")
    assert "the exporter toy made a file named" in failure(tuned, env)


@pytest.mark.parametrize("name", ["'tuned.json'", "'./tuned.json'", "job.tuned.profile"])
def test_the_tuned_config_is_never_overwritten(tuned, toy, name):
    env = toy(f"return Export({{{name}: b''}})")
    assert "the exporter toy made a file named" in failure(tuned, env, "--out", tuned)


def test_out_must_be_a_folder(tuned, toy):
    env, file = toy("return Export({'a': b''})"), tuned / "tuned.json"
    assert "needs a folder" in refusal("export", tuned, "--to", "toy", "--out", file, env=env)


def test_any_folder_takes_nested_files_and_the_command_is_quoted(tuned, toy, tmp_path):
    env = toy(
        "return Export({'a.bin': bytes(range(256)), '配置/b c.txt': b'b'},"
        " ['run', str(job.out / 'a.bin'), '$HOME; *', ''], ['threads'], {'io_depth': 'no reads'})"
    )
    out = tmp_path / "导出 it's here"
    printed = cli("export", "tuned", "--to", "toy", "--out", out.name, env=env, cwd=tmp_path)
    assert contents(out) == {
        out / "a.bin": bytes(range(256)),
        out / "配置": False,
        out / "配置/b c.txt": b"b",
    }
    *lines, others, launch = printed.stdout.splitlines()
    assert lines == [
        f"Wrote {out}/a.bin.",
        f"Wrote {out}/配置/b c.txt.",
        "Carried: threads.",
        "Not carried: io_depth (no reads).",
    ]
    assert others.startswith("Not carried: cluster_size, cache_size, ")
    command = shlex.split(launch.removeprefix("Launch it with: "))
    assert command == ["run", str(out / "a.bin"), "$HOME; *", ""]


def test_a_file_can_come_in_pieces(tuned, toy):
    env = toy("return Export({'a': (print(n) or bytes([n]) for n in range(3))})")
    cli_json("export", tuned, "--to", "toy", env=env)
    assert (tuned / "toy/a").read_bytes() == bytes([0, 1, 2])


def test_a_shell_reads_back_arguments_that_cannot_be_printed(tuned, toy):
    arguments = ["two\nlines' \\n!", "全角\u3000空格", "\t7", ""]
    env = toy(f"return Export({{}}, ['printf', r'%s\\0', *{arguments!a}])")
    launch = cli("export", tuned, "--to", "toy", env=env).stdout.splitlines()[-1]
    printed = subprocess.check_output(["bash", "-c", launch.removeprefix("Launch it with: ")])
    assert printed.decode().split("\0")[:-1] == arguments


def test_json_accounts_for_every_knob_whatever_the_exporter_prints(tuned, toy):
    env = toy(
        "print('working'); return Export({'a': b''}, ['run', str(job.vram_bytes)], ['threads'],"
        " {'io_depth': 'no reads'}, ['It is a toy.'], {'kl': 0.5})"
    )
    knobs = json.loads((tuned / "tuned.json").read_text())["params"].keys()
    assert cli_json("export", tuned / "tuned.json", "--to", "toy", "--vram", "2 GiB", env=env) == {
        "schema_version": 1,
        "files": [str(tuned / "toy/a")],
        "command": ["run", str(2 << 30)],
        "carried": ["threads"],
        "dropped": dict.fromkeys(knobs - {"threads"}, "") | {"io_depth": "no reads"},
        "notes": ["It is a toy."],
        "measured": {"kl": 0.5},
    }


def test_only_the_hot_set_needs_the_profile(tuned, toy):
    (profile,) = tuned.glob("profile-*.npz")
    profile.unlink()
    assert profile.name in refusal("export", tuned, "--to", "toy", env=toy(HOT_SET))
    cli("export", tuned, "--to", "toy", env=toy("return Export({})"))


def check_hot_set(tuned, env, *, by_frequency):
    """Against the profile, which lists neurons by their original ids."""
    with np.load(next(tuned.glob("profile-*.npz"))) as profile:
        counts = profile["counts"].astype(np.int64)
    clusters, expected = [], np.zeros(counts.shape, bool)
    for layer, expert in np.ndindex(counts.shape[:2]):
        fired = counts[layer, expert]
        ids = sorted(range(len(fired)), key=lambda n: -fired[n] if by_frequency else n)
        starts = range(0, len(ids), CLUSTER_SIZE)
        clusters += [(layer, expert, ids[start : start + CLUSTER_SIZE]) for start in starts]
    for cluster in sorted(clusters, key=lambda cluster: -counts[cluster].sum()):
        if counts[expected].sum() < SHARE * counts.sum():
            expected[cluster] = True
    assert 0 < expected.sum() < expected.size

    cli("export", tuned, "--to", "toy", env=env)
    np.testing.assert_array_equal(np.load(tuned / "toy/hot.npy"), expected, strict=True)


def test_the_hot_set_leaves_out_the_padding_of_tiles(tuned, toy):
    check_hot_set(tuned, toy(HOT_SET), by_frequency=False)


def test_the_hot_set_of_a_reordered_store_is_by_original_ids(toy, tmp_path):
    model = make_checkpoint(tmp_path / "model", "mixtral")
    tuned = tune(model, tmp_path / "tuned", "order=frequency")
    assert json.loads((tuned / "tuned.json").read_text())["store"]["order"] == "frequency"
    check_hot_set(tuned, toy(HOT_SET), by_frequency=True)


def test_an_export_replaces_its_own_files_and_no_others(tuned, toy, tmp_path):
    def writing(content):
        return toy(f"return Export({{'first': b'1', 'a': {content}}})")

    def refused(config, env):
        before = contents(out)
        message = refusal("export", config, "--to", "toy", "--out", out, env=env)
        assert contents(out) == before
        return f"{out / 'a'} was edited" in message and "another --out" in message

    (out := tmp_path / "out").mkdir()
    (out / "a").write_text("mine")
    assert refused(tuned, writing("iter([b'mi'])"))
    for content in (b"mine", b"new"):  # with the same bytes, nothing is lost
        cli("export", tuned, "--to", "toy", "--out", out, env=writing(content))
    assert (out / "a").read_text() == "new"

    config = json.loads((tuned / "tuned.json").read_text())
    (tuned / "other.json").write_text(json.dumps(config | {"model": "another/model"}))
    assert refused(tuned / "other.json", writing(b"other"))
    (out / "a").write_text("new, and edited")
    assert refused(tuned, writing(b"new"))


def test_a_file_that_appears_during_an_export_stays(tuned, toy):
    env = toy(
        "return Export({'a': b'1', 'b': (b'%d' % (job.out / n).write_text('x') for n in 'a')})"
    )
    assert "toy/a was edited" in refusal("export", tuned, "--to", "toy", env=env)
    assert contents(tuned / "toy") == {tuned / "toy/a": b"x"}


def test_a_slow_export_is_refused_before_its_work(tuned):
    (tuned / "powerinfer").mkdir()
    (tuned / "powerinfer/model.powerinfer.gguf").write_text("mine")
    assert "model.powerinfer.gguf was edited" in refusal("export", tuned, "--to", "powerinfer")
