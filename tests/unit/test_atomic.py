"""Writers that are interrupted, killed, or run side by side."""

import os
import signal
import subprocess
import sys

import pytest
from support import cli_json, pack

from pinfer_tune.system.atomic import atomic_file, atomic_folder

# Each has a script, and a function whose first call kills it.
WRITERS = {
    "a file whose name differs each time": (
        """
from pinfer_tune.system.atomic import atomic_file
with atomic_file(folder / f"profile-{os.getpid()}.npz") as file:
    file.write(b"whole")
""",
        "os.fsync",
    ),
    "the check that a folder is writable": (
        """
from pinfer_tune.results.out_folder import check_writable
check_writable(folder)
""",
        "os.fsync",
    ),
    "the storage probe": (
        """
from pinfer_tune.measure import bandwidth
bandwidth._FILE_BYTES = 1 << 20
with bandwidth.scratch_file(folder):
    pass
""",
        "os.unlink",
    ),
    "a replay": (
        """
from pinfer_tune.model.replay import ReplayInfo, new_replay
with new_replay(folder / "replay", ReplayInfo.model_construct()) as partial:
    (partial / "tensors").write_text("whole")
""",
        "os.fsync",
    ),
}


def run_in(folder, script, killed_at=None):
    start = "import os, pathlib, sys\nfolder = pathlib.Path(sys.argv[1])\n"
    if killed_at:
        start += f"{killed_at} = lambda *_, **__: os.kill(os.getpid(), 9)\n"
    status = subprocess.run([sys.executable, "-c", start + script, folder], check=False).returncode
    assert status == (-signal.SIGKILL if killed_at else 0)


def hidden_in(folder):
    return list(folder.glob(".*"))


@pytest.mark.parametrize(("script", "killed_at"), WRITERS.values(), ids=WRITERS)
def test_the_next_run_clears_what_a_killed_one_left(tmp_path, script, killed_at):
    run_in(tmp_path, script, killed_at)
    assert hidden_in(tmp_path)
    run_in(tmp_path, script)
    assert not hidden_in(tmp_path)


@pytest.mark.parametrize("command", ["cache", "pack"])
def test_a_killed_deletion_of_a_store_is_finished(tmp_path, llama, command):
    name = pack(llama, tmp_path).folder.name
    script = f"from pinfer_tune.store import catalog\ncatalog.delete(folder, {name!r})"
    run_in(tmp_path, script, killed_at="os.unlink")
    assert hidden_in(tmp_path)
    if command == "cache":
        assert cli_json("cache", "--store-dir", tmp_path)["stores"] == []
    else:
        pack(llama, tmp_path, "q8_0")
    assert not hidden_in(tmp_path)


def test_an_empty_partial_file_is_cleared_only_once_it_is_old(tmp_path):
    """Its writer may have created it, and not yet locked it."""
    script, _ = WRITERS["a file whose name differs each time"]
    run_in(tmp_path, script, killed_at="import fcntl; fcntl.flock")
    run_in(tmp_path, script)
    (empty,) = hidden_in(tmp_path)
    os.utime(empty, (0, 0))
    run_in(tmp_path, script)
    assert not hidden_in(tmp_path)


def test_running_writers_and_the_users_files_are_left_alone(tmp_path):
    theirs = [tmp_path / name for name in (".notes.123.partial", ".pinfer-tune-notes.partial")]
    for path in theirs:
        path.write_text("theirs")

    def fail_to_write_the_same_folder():
        with atomic_folder(tmp_path / "folder"):
            raise KeyboardInterrupt

    with atomic_file(tmp_path / "file") as file, atomic_folder(tmp_path / "folder") as folder:
        os.write(file.fileno(), b"ours")
        (folder / "file").write_text("ours")
        with atomic_file(tmp_path / "other"), pytest.raises(KeyboardInterrupt):
            fail_to_write_the_same_folder()
    assert [path.read_text() for path in tmp_path.glob("**/file")] == ["ours", "ours"]
    assert set(hidden_in(tmp_path)) == set(theirs)


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    def interrupted():
        with atomic_file(tmp_path / "file") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
