"""Models by name, from a mock of the hub and from other programs' caches."""

import json
import pickle
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from gguf_files import convert
from mock_hub import MockHub, blob_name
from support import cli, cli_json, make_checkpoint, refusal, started, wait_until

from pinfer_tune.hooks import registry

NAME, FILE = "Owner/Tiny-GGUF", "Tiny-Q4_K_M.gguf"
SIZES = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "tie_word_embeddings": False}
PROMPT = ("Hello there", "--max-tokens", 24, "--context", 64, "--temperature", 1, "--seed", 1)
SIDE_FILES = dict.fromkeys(["mmproj-Q4_K_M.gguf", "imatrix.gguf", "mtp-Tiny-Q4_K_M.gguf"], b"no")
TOKEN = "hf_Secret0Token"


@dataclass(frozen=True)
class Model:
    folder: Path
    parts: list[Path]
    tokens: list[int]  # what it generates when it is given by its path

    @property
    def content(self):
        return self.parts[0].read_bytes()

    def named(self, stem):
        return {part.name.replace("model", stem): part for part in self.parts}


def make_model(folder, seed, **options):
    tokens = cli_json(
        "generate", convert(make_checkpoint(folder, seed=seed, **SIZES), **options), *PROMPT
    )["tokens"]
    return Model(folder, sorted(folder.glob("*.gguf")), tokens)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("whole"), 1)


@pytest.fixture(scope="module")
def split(tmp_path_factory, whole):
    model = make_model(tmp_path_factory.mktemp("split"), 2, split_max_tensors=12)
    assert len(model.parts) > 1
    assert model.tokens != whole.tokens
    return model


@pytest.fixture
def hub(tmp_path, whole, split):
    """Each test has a name's past to itself, since that is remembered in XDG_CACHE_HOME."""
    with MockHub(tmp_path) as hub:
        hub.files = {
            FILE: whole.parts[0],
            **split.named("UD-Q2_K_XL/Tiny-UD-Q2_K_XL"),
            **SIDE_FILES,
        }
        hub.commit = hub.publish(NAME, hub.files)
        own = {"XDG_CACHE_HOME": tmp_path / "cache", "OLLAMA_MODELS": tmp_path / "ollama"}
        hub.options = lambda **more: {"env": hub.env(**own | more), "cwd": tmp_path}
        yield hub


def generate(hub, name, **env):
    result = cli("generate", name, *PROMPT, "--json", **hub.options(**env))
    return json.loads(result.stdout)["tokens"], result.stderr


def plan(hub, name, **env):
    return cli_json("run", name, "--dry-run", "--context", 64, **hub.options(**env))


def failure(hub, name, options=None, **env):
    """The last line, since notes may come before it."""
    result = cli("generate", name, *PROMPT, check=False, **hub.options(**env), **options or {})
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert "Signature" not in result.stderr
    return result.stderr.splitlines()[-1]


def resolved(hub, *names, **env):
    """What each name stands for, in one process, which is quicker than a command for each."""
    return json.loads(run_python(hub, RESOLVE, *names, **env))


def run_python(hub, source, *arguments, **env):
    command = [sys.executable, "-P", "-c", source, *map(str, arguments)]
    return subprocess.check_output(command, text=True, **hub.options(**env))


RESOLVE = """
import json, sys
from pinfer_tune.hooks.registry import resolve
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

def answer(name):
    try:
        return resolve(name, Reporter())
    except InputError as error:
        return str(error)

print(json.dumps([answer(name) for name in sys.argv[1:]]))
"""


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_a_tag_fetches_only_its_parts_and_then_needs_neither_the_hub_nor_its_client(hub, split):
    tokens, notes = generate(hub, "owner/tiny-gguf:ud-q2_k_xl")
    assert tokens == split.tokens
    assert set(hub.sent_bytes()) == {name for name in hub.files if name.startswith("UD-")}
    assert re.search(r"Using UD-Q2_K_XL/Tiny-UD-Q2_K_XL-00001-of.* to download", notes)
    assert (hub.cache / "models--Owner--Tiny-GGUF/refs/main").read_text() == hub.commit

    hub.requests.clear()
    tokens, imports = generate(hub, f"hf.co/{NAME}:Q2_K_XL", PYTHONPROFILEIMPORTTIME="1")
    assert (tokens, hub.requests) == (split.tokens, [])
    assert "pinfer_tune.plugins.gguf.names" in imports
    assert "huggingface_hub" not in imports


def test_without_a_tag_it_says_which_file_and_honours_the_config_beside_it(hub, whole, tmp_path):
    config = {"hidden_act": "relu"}
    hub.publish(NAME, hub.files | {"config.json": put(tmp_path / "relu/config.json", config)})
    relu = cli_json("generate", put(tmp_path / "relu/a.gguf", whole.content), *PROMPT)["tokens"]
    tokens, notes = generate(hub, NAME)
    assert tokens == relu != whole.tokens
    assert f"Using {FILE} of {NAME}" in notes
    hub.requests.clear()
    assert resolved(hub, NAME)[0].endswith(f":{FILE}")
    assert not hub.requests


def fetched_by_another_program(root, commit, files):
    folder = root / "models--Owner--Tiny-GGUF"
    put(folder / "refs/main", commit.encode())
    for name, content in files.items():
        put(folder / "snapshots" / commit / name, content)


@pytest.mark.parametrize("program", ["hf", "llama.cpp", "ollama"])
def test_the_config_counts_whoever_downloaded_the_file(hub, whole, tmp_path, program):
    config = put(tmp_path / "relu/config.json", {"hidden_act": "relu"})
    commit = hub.publish(NAME, hub.files | {"config.json": config})
    relu = cli_json("generate", put(tmp_path / "relu/a.gguf", whole.content), *PROMPT)["tokens"]
    env = {"LLAMA_CACHE": str(tmp_path / "llama")}
    if program == "ollama":
        pull(tmp_path, "registry.ollama.ai/library/tiny/1b", whole.content)
    else:
        root = hub.cache if program == "hf" else tmp_path / "llama"
        fetched_by_another_program(root, commit, {FILE: whole.content})
        offline = generate(hub, f"{NAME}:Q4_K_M", HF_HUB_OFFLINE="1", **env)[1]
        assert "Warning: going without any config.json" in offline
    assert generate(hub, f"{NAME}:Q4_K_M", **env)[0] == relu != whole.tokens
    assert set(hub.sent_bytes()) == {"config.json"}


def test_a_file_that_is_here_does_not_stand_in_for_one_that_fits_the_tag_better(hub, whole):
    other = {"Tiny-UD-Q4_K_M.gguf": whole.content + b"other"}
    commit = hub.publish(NAME, hub.files | other)
    fetched_by_another_program(hub.cache, commit, other)
    assert resolved(hub, f"{NAME}:Q4_K_M") == [f"{NAME}@{commit}:{FILE}"]


def test_an_ending_in_capitals_runs_and_its_store_is_deleted_by_its_tag(hub, whole):
    hub.publish(NAME, {"TINY-Q5_0.GGUF": whole.parts[0]})
    assert generate(hub, f"{NAME}:q5_0")[0] == whole.tokens
    assert len(cli_json("cache", "--delete", f"{NAME}:q5_0", **hub.options())["deleted"]) == 1


def test_spellings_revisions_and_mistakes(hub, whole):
    other = hub.publish(NAME, {"a-Q8_0.gguf": b"a", "b-Q8_0.gguf": b"b", FILE: b"c"}, ref="dev")
    hub.publish(both := "Owner/Both", {"model.safetensors": b"a", "config.json": b"{}", FILE: b"b"})
    hub.publish("Owner/Plain", {"model.safetensors": b"a"})
    main, dev = (f"{NAME}@{commit}:{FILE}" for commit in (hub.commit, other))
    expected = {
        f"{NAME}:latest": main,
        f"{NAME}:{FILE.lower()}": main,
        f"https://huggingface.co/{NAME}": main,
        f"https://huggingface.co/{NAME}/resolve/dev/{FILE}?download=true": dev,
        f"{NAME}@dev": dev,
        f"{NAME}:q4_k_m@{other[:8]}": dev,
        both: both,
        f"{both}:Q4_K_M": f"{both}@{hub.repositories['owner/both'].refs['main']}:{FILE}",
        f"{NAME}:Q9": f"{NAME} has no tag 'Q9'; it has Q4_K_M, UD-Q2_K_XL",
        f"{NAME}@dev:Q8_0": f"{NAME}:Q8_0 may be any of 2 files; give one of these as the tag: "
        "a-Q8_0.gguf, b-Q8_0.gguf",
        f"{NAME}@gone:Q8_0": f"{NAME} has no branch, tag or commit 'gone'",
        "Owner/Plain:Q8_0": "Owner/Plain has no GGUF model; for a checkpoint, leave the tag out",
        "no/body:Q8_0": "Hugging Face has no repository no/body; check the name, or if it is "
        "private, run `hf auth login`",
        "models/missing.gguf": "models/missing.gguf",
    }
    assert dict(zip(expected, resolved(hub, *expected), strict=True)) == expected
    assert not hub.sent_bytes()


def test_a_dry_run_and_a_budget_that_is_too_small_read_only_the_headers(hub, split):
    remote = plan(hub, f"{NAME}:Q2_K_XL")
    local = plan(hub, split.parts[0])
    assert remote["model"].startswith(f"{NAME}@{hub.commit}:UD-Q2_K_XL/")
    assert (remote["store_bytes"], remote["quant"]) == (local["store_bytes"], local["quant"])
    small = cli("generate", NAME, "Hi", "--memory", "9MiB", check=False, **hub.options())
    assert small.returncode == 2
    assert "memory" in small.stderr
    assert set(hub.sent_bytes().values()) == {32 * 1024}
    assert min(part.stat().st_size for part in split.parts) > 2 * 32 * 1024


DESCRIBE = """
import pickle, sys
from pinfer_tune.hooks.registry import reader
print(pickle.dumps(reader(sys.argv[1]).describe(sys.argv[1])).hex())
"""


@pytest.mark.parametrize("ranges", [True, False])
def test_a_long_header_and_ropes_factors_are_described_as_they_are_here(hub, tmp_path, ranges):
    def edit(writer):
        writer.add_description("long " * 50_000)
        writer.add_tensor("rope_freqs.weight", np.linspace(1, 8, 16, dtype=np.float32))

    file = convert(make_checkpoint(tmp_path / "model", **SIZES), edit=edit)
    pinned, hub.honours_ranges = f"{NAME}@{hub.publish(NAME, {FILE: file})}:{FILE}", ranges
    hub.cut(FILE, 100_000)
    remote = pickle.loads(bytes.fromhex(run_python(hub, DESCRIBE, pinned)))
    local = registry.reader(str(file)).describe(str(file))
    assert remote.tokenizer.read_bytes() == local.tokenizer.read_bytes()
    assert remote == replace(local, name=pinned, tokenizer=remote.tokenizer)


def test_a_download_resumes_after_a_kill_and_after_a_cut(hub, whole):
    size = len(whole.content)
    hub.stall(FILE, size // 2)
    process = started("generate", NAME, *PROMPT, **hub.options())
    try:
        partial = wait_until(lambda: next(hub.cache.glob("*/blobs/*.incomplete"), None), 120)
        wait_until(lambda: partial.stat().st_size == size // 2, 120)
    finally:
        for one in (*psutil.Process(process.pid).children(), process):
            one.kill()
        process.communicate()
    hub.requests.clear()
    hub.cut(FILE, size - 1000)
    assert generate(hub, NAME)[0] == whole.tokens
    ranges = [one.range for one in hub.requests if one.file and not one.range.startswith("bytes=0")]
    assert ranges == [f"bytes={start}-{size - 1}" for start in (size // 2, size - 1000)]
    assert not partial.exists()


def test_a_damaged_download_is_refused_and_not_kept(hub, whole):
    hub.corrupt(FILE, len(whole.content) - 9)
    assert "wrong checksum" in failure(hub, NAME)
    assert not list(hub.cache.glob("*/blobs/*"))


def test_a_disk_without_room_is_refused_before_the_download(hub, tmp_path):
    hub.claimed_bytes[FILE] = 2 * shutil.disk_usage(tmp_path).total
    assert re.search(r"needs .* free; make room, or set HF_HUB_CACHE", failure(hub, NAME))
    assert all(one.sent_bytes <= 32 * 1024 for one in hub.requests)


def test_a_write_that_fails_is_explained_and_what_arrived_is_kept(hub, whole):
    most = len(whole.content) // 2
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))}
    assert "File too large; make room" in failure(hub, NAME, limit, PYTHONDONTWRITEBYTECODE="1")
    assert [path.stat().st_size for path in hub.cache.glob("*/blobs/*")] == [most]


def test_a_token_opens_a_gated_model_and_goes_only_to_the_hub(hub, whole, tmp_path):
    hub.publish(NAME, hub.files, token=TOKEN)
    assert f"{NAME} is gated" in failure(hub, NAME)
    tokens, notes = generate(hub, NAME, HF_TOKEN=TOKEN, HF_HUB_VERBOSITY="debug")
    assert tokens == whole.tokens
    assert {one.authorization for one in hub.requests if one.server == "storage"} == {None}
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in text for text in [notes.encode(), *written])


def test_offline_a_missing_model_is_refused(hub):
    message = refusal("run", f"{NAME}:Q4_K_M", **hub.options(HF_HUB_OFFLINE="1"))
    assert "cannot be fetched, since HF_HUB_OFFLINE is set" in message
    hub.is_down = True
    assert "(HTTP 503); check the connection" in resolved(hub, f"{NAME}:Q4_K_M")[0]


def test_a_tuned_config_keeps_its_file_after_main_has_moved(hub, whole, split, tmp_path):
    setup = ["--trials", 1, "--time", "1s", "--context", 64, "--set", "threads=1"]
    tuned = cli_json("run", f"{NAME}:q4_k_m", *setup, **hub.options())
    assert tuned["model"] == f"{NAME}@{hub.commit}:{FILE}"
    moved = hub.publish(NAME, split.named("Tiny-Q4_K_M"))
    put(hub.cache / "models--Owner--Tiny-GGUF/refs/main", moved.encode())  # as llama.cpp would
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    assert (generate(hub, "tuned")[0], hub.requests) == (whole.tokens, [])
    for folder in (tmp_path / "cache", hub.cache):
        shutil.rmtree(folder)
    assert generate(hub, "tuned")[0] == whole.tokens


def test_a_checkpoint_at_a_revision_resumes_and_then_runs_offline(hub, whole, split):
    def checkpoint(model):
        return {path.name: path for path in model.folder.iterdir() if path.suffix != ".gguf"}

    hub.publish("Owner/Tiny", checkpoint(whole))
    commit = hub.publish("Owner/Tiny", checkpoint(split), ref="v2")
    hub.cut("model.safetensors", 100_000)
    arguments = [*PROMPT, "--quant", "f16"]
    for name, env in (("Owner/Tiny@v2", {}), (f"Owner/Tiny@{commit}", {"HF_HUB_OFFLINE": "1"})):
        assert (
            cli_json("generate", name, *arguments, **hub.options(**env))["tokens"] == split.tokens
        )
    size = (split.folder / "model.safetensors").stat().st_size
    assert hub.sent_bytes()["model.safetensors"] == size
    assert plan(hub, "Owner/Tiny@v2")["model"] == f"Owner/Tiny@{commit}"


def pull(tmp_path, name, content):
    digest = blob_name(FILE, content)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    put(tmp_path / "ollama/manifests" / name, {"schemaVersion": 2, "layers": [layer]})
    return str(put(tmp_path / "ollama/blobs" / f"sha256-{digest}", content))


def test_ollamas_models_are_used_where_they_lie(hub, whole, tmp_path):
    blob = pull(tmp_path, "registry.ollama.ai/library/tiny/1b", whole.content)
    tokens, notes = generate(hub, "tiny:1b")
    assert (tokens, f"Using {blob}" in notes) == (whole.tokens, True)
    of_user = pull(tmp_path, "registry.ollama.ai/someone/tiny/latest", b"a")
    of_hub = pull(tmp_path, f"hf.co/{NAME}/Q8_0", b"b")
    names = ["someone/tiny", f"hf.co/{NAME}:q8_0", f"{NAME}:Q8_0"]
    assert (resolved(hub, *names), hub.requests) == ([of_user, of_hub, of_hub], [])
    assert resolved(hub, f"{NAME}:Q4_K_M") == [blob]  # the hub lists the same digest


def test_llama_cpps_cache_is_used_where_it_lies(hub, split, tmp_path):
    folder = tmp_path / "llama/models--Owner--Tiny-GGUF"
    put(folder / "refs/main", hub.commit.encode())
    (snapshot := folder / "snapshots" / hub.commit).mkdir(parents=True)
    for name, part in split.named("Tiny-Q6_K").items():
        blob = put(folder / "blobs" / blob_name(name, part.read_bytes()), part.read_bytes())
        (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
    env = {"LLAMA_CACHE": str(folder.parent)}
    assert generate(hub, f"{NAME.lower()}:q6_k", **env)[0] == split.tokens
    assert not hub.sent_bytes()
    hub.requests.clear()  # it has asked whether the file has a config
    assert "Tiny-Q6_K-00001" in resolved(hub, NAME, HF_HUB_CACHE=folder.parent)[0]
    assert not hub.requests

    put(folder / "refs/main", b"f" * 40)  # it has since fetched something else
    assert hub.commit in resolved(hub, f"{NAME}:Q6_K", HF_HUB_OFFLINE="1", **env)[0]
    blob.unlink()
    assert "cannot be fetched" in resolved(hub, f"{NAME}:Q6_K", HF_HUB_OFFLINE="1", **env)[0]


def test_an_older_llama_cpps_cache_is_used_where_it_lies(hub, whole, split, tmp_path):
    folder, named = tmp_path / "cache/llama.cpp", split.named("Q6_K/Tiny-Q6_K")
    parts = [
        put(folder / f"{NAME}/{name}".replace("/", "_"), part.read_bytes())
        for name, part in named.items()
    ]
    put(folder / "manifest=Owner=Tiny-GGUF=latest.json", {"ggufFile": {"rfilename": min(named)}})
    assert generate(hub, NAME)[0] == split.tokens
    assert (resolved(hub, f"{NAME}:q6_k"), hub.requests) == ([str(parts[0])], [])

    file = put(folder / f"Owner_Tiny-GGUF_{FILE}", whole.content)  # as -hff leaves it
    assert resolved(hub, f"{NAME}:Q4_K_M", HF_HUB_OFFLINE="1") == [str(file)]
    assert resolved(hub, f"{NAME}:Q4_K_M") == [str(file)]
    put(file, whole.content[:-1])
    assert resolved(hub, f"{NAME}:Q4_K_M") == [f"{NAME}@{hub.commit}:{FILE}"]

    put(folder / "Owner_Tiny-GGUF_v2_Tiny-Q8_0.gguf", whole.content)
    put(folder / "manifest=Owner=Tiny-GGUF_v2=latest.json", {})
    assert "cannot be fetched" in resolved(hub, f"{NAME}:Q8_0", HF_HUB_OFFLINE="1")[0]
