"""A checkpoint on a mock of the hub, and a disk that cannot hold both it and its store.

The disk is emulated: a plugin takes what the test's files occupy away from a made-up capacity.
"""

import inspect
import json
import os
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from mock_hub import MockHub
from support import (
    cli,
    cli_json,
    edit_config,
    install_plugin,
    is_running,
    make_checkpoint,
    need,
    pack,
    refusal,
    started,
    wait_until,
)

NAME = "owner/model"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 12}
GENERATE = ("Hi", "--max-tokens", 3, "--context", 128)


def used_bytes(folder, processes):
    """What the files in a folder occupy, with those that are open but have no name."""
    states = []
    for process in processes:
        with suppress(OSError):
            for link in list(Path(f"/proc/{process}/fd").iterdir()):
                with suppress(OSError):
                    if str(link.readlink()).startswith(f"{folder}/"):
                        states.append(link.stat())
    with suppress(OSError):
        for path in Path(folder).rglob("*"):
            with suppress(OSError):
                states.append(path.lstat())
    return 512 * sum({state.st_ino: state.st_blocks for state in states}.values())


SMALL_DISK = f"""
import os, shutil
from contextlib import suppress
from pathlib import Path

{inspect.getsource(used_bytes)}

def disk_usage(path, real=shutil.disk_usage):
    total, used = int(os.environ["DISK_BYTES"]), used_bytes(os.environ["DISK"], ["self"])
    return real(path)._replace(total=total, used=used, free=total - used)

shutil.disk_usage = disk_usage
"""


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


class Machine:
    """`expected` is the store that the model's own folder gives."""

    def __init__(self, hub, root, model, expected, share=0.25):
        self.hub, self.model, self.expected = hub, model, expected
        self.disk, self.stores = root / "disk", root / "disk" / "stores"
        self.weight_bytes = size_of(model.glob("*.safetensors"))
        self.capacity = size_of(expected.iterdir()) + int(share * self.weight_bytes)
        self.commit = hub.publish(NAME, model)
        plugins = install_plugin(root, "small_disk", SMALL_DISK)["PYTHONPATH"]
        self._env = hub.env(
            PYTHONPATH=plugins, DISK=str(self.disk), XDG_CACHE_HOME=str(root / "xdg")
        )

    def env(self, **more):
        return self._env | {"DISK_BYTES": str(self.capacity)} | more

    def args(self, command="generate", model=NAME):
        rest = GENERATE if command == "generate" else ("--context", 128)
        return command, model, *rest, "--store-dir", self.stores

    def generate(self, **env):
        return cli(*self.args(), env=self.env(**env))

    def fetched_bytes(self):
        """Of the weights, since it was last asked."""
        sent = self.hub.sent_bytes()
        self.hub.requests.clear()
        return sum(size for name, size in sent.items() if name.endswith(".safetensors"))

    def assert_has_the_expected_store(self):
        assert [path.name for path in self.stores.iterdir()] == [self.expected.name]
        for name in ("records.bin", "tensors.bin", "checksums.bin"):
            found = self.stores / self.expected.name / name
            assert found.read_bytes() == (self.expected / name).read_bytes()

    @contextmanager
    def peak_use(self):
        samples, done = [], threading.Event()

        def watch():
            while not done.wait(0.01):
                children = psutil.Process().children(recursive=True)
                samples.append(used_bytes(self.disk, [child.pid for child in children]))

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield samples
        finally:
            done.set()
            watcher.join()


@pytest.fixture
def hub(tmp_path):
    need(sys.platform == "linux", "reads /proc")
    with MockHub(tmp_path / "disk") as hub:
        yield hub


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Each expert's matrices are spread over all three shards."""
    model = make_checkpoint(tmp_path_factory.mktemp("model"), "mixtral", shards=3, **SIZES)
    return model, pack(model, tmp_path_factory.mktemp("stores"), "q8_0").folder


@pytest.fixture
def machine(hub, tmp_path, mixture):
    return Machine(hub, tmp_path, *mixture)


def test_it_is_packed_within_the_disk_and_then_used_and_repaired_without_its_files(
    machine, tmp_path
):
    hub, offline = machine.hub, machine.env(HF_HUB_OFFLINE="1")
    hub.repositories[NAME].token = "hf_secret"
    hub.cut("model-1.safetensors", 1_000_000)
    with machine.peak_use() as samples:
        first = machine.generate(HF_TOKEN="hf_secret")
    assert "is packed as it downloads" in first.stderr
    machine.assert_has_the_expected_store()
    assert size_of(machine.expected.iterdir()) <= max(samples) <= machine.capacity
    assert not list(hub.cache.rglob("*.safetensors"))
    assert not any(one.authorization for one in hub.requests if one.server == "storage")
    assert sum(one.server == "hub" and one.range is not None for one in hub.requests) == 3
    assert machine.weight_bytes <= machine.fetched_bytes() < 1.05 * machine.weight_bytes

    machine.capacity *= 10  # room for a download is no reason for one
    assert machine.generate().stdout == first.stdout
    assert hub.requests == []
    out = tmp_path / "tuned"
    tuning = cli(*machine.args("run"), "--max-kl", 0, "--time", 1, "--out", out, env=offline)
    assert "loss against the model's file is not measured" in tuning.stderr
    assert json.loads((out / "tuned.json").read_text())["measured"]["source_kl"] is None

    records = machine.stores / machine.expected.name / "records.bin"
    os.truncate(records, records.stat().st_size - 1)
    failed = cli(*machine.args(model=out), env=offline, check=False)
    assert failed.returncode == 2
    assert f"cannot be repaired: {NAME} cannot be fetched" in failed.stderr
    repaired = cli(*machine.args(model=out), env=machine.env(HF_TOKEN="hf_secret"))
    assert "fetched again where they are needed" in repaired.stderr
    assert repaired.stdout == first.stdout
    machine.assert_has_the_expected_store()
    assert 0 < machine.fetched_bytes() < 0.4 * machine.weight_bytes


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_download_goes_on_where_it_was(machine, stop):
    shard = machine.model / "model-0.safetensors"
    machine.hub.stall(shard.name, shard.stat().st_size * 9 // 10)
    process = started(*machine.args(), env=machine.env(HF_HUB_DOWNLOAD_TIMEOUT="600"))
    wait_until(lambda: machine.hub.stalled.is_set() or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    for one in (process, *children) if stop == signal.SIGKILL else (process,):
        one.send_signal(stop)
    process.communicate()
    wait_until(lambda: not any(is_running(child.pid) for child in children), 20)
    (unfinished,) = cli_json("cache", "--store-dir", machine.stores)["unfinished"]
    assert unfinished["model"] == NAME
    assert unfinished["share_done"] > 0.3

    machine.fetched_bytes()
    assert "Resuming packing" in machine.generate().stderr
    machine.assert_has_the_expected_store()
    assert machine.fetched_bytes() < (1.1 - unfinished["share_done"]) * machine.weight_bytes


def test_a_shard_that_the_user_has_is_read_and_kept(machine):
    snapshot = machine.hub.cache / "models--owner--model" / "snapshots" / machine.commit
    snapshot.mkdir(parents=True)
    content = (machine.model / "model-1.safetensors").read_bytes()
    (snapshot / "model-1.safetensors").write_bytes(content)
    machine.capacity += len(content)
    machine.generate()
    machine.assert_has_the_expected_store()
    assert [path.read_bytes() for path in snapshot.glob("*.safetensors")] == [content]
    assert "model-1.safetensors" not in machine.hub.sent_bytes()


def test_with_room_for_both_it_is_downloaded_whole(machine):
    machine.capacity += machine.weight_bytes
    assert "as it downloads" not in machine.generate().stderr
    machine.assert_has_the_expected_store()
    assert size_of(machine.hub.cache.rglob("*.safetensors")) == machine.weight_bytes


def test_what_cannot_work_is_refused_before_any_weights_are_fetched(machine):
    machine.capacity //= 2
    result = cli(*machine.args(), env=machine.env(), check=False)
    assert result.returncode == 2
    assert "not enough disk space" in result.stderr
    assert machine.fetched_bytes() < 0.01 * machine.weight_bytes
    machine.hub.honours_ranges = False
    assert "does not send parts of model-" in refusal(*machine.args(), env=machine.env())


def test_a_dense_model_in_one_file_keeps_a_head_that_its_config_calls_tied(hub, tmp_path):
    sizes = {"hidden_size": 150, "intermediate_size": 2000, "num_hidden_layers": 5}
    edit_config(model := make_checkpoint(tmp_path / "model", **sizes), tie_word_embeddings=True)
    expected = pack(model, tmp_path / "expected", "q8_0")
    assert not expected.architecture.transformer.tied_head
    machine = Machine(hub, tmp_path, model, expected.folder, share=0.4)
    first = machine.generate()
    machine.assert_has_the_expected_store()
    assert machine.fetched_bytes() < 1.4 * machine.weight_bytes  # its gates are packed twice
    assert machine.generate(HF_HUB_OFFLINE="1").stdout == first.stdout
