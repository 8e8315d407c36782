import importlib
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import make_checkpoint, streaming_setup
from threadpoolctl import threadpool_limits

from pinfer_tune.cli.main import cli
from pinfer_tune.hooks import registry
from pinfer_tune.system import native, worker

settings.register_profile(
    "project",
    deadline=None,
    derandomize=bool(os.environ.get("CI")),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("project")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps stores out of the user's cache folder, and tests out of their runs' queue."""
    users_cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(users_cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PINFER_TUNE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would every command that a test starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session", autouse=True)
def cached_byte_code():
    """In a new environment, compiling these modules would add to the first process's memory."""
    list(cli.commands.values())
    registry.plugins()
    importlib.import_module("jinja2.sandbox")


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """While another test has the other core, NumPy's threads would mostly wait for each other.

    The commands that a test starts keep the default, as a user's do.
    """
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(params=native.isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("PINFER_TUNE_ISA", request.param)
    return request.param


@pytest.fixture
def in_process(monkeypatch):
    """A worker for each repair of a store would take most of a test's time."""
    monkeypatch.setattr(worker, "call", lambda job: job())


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def streaming(tmp_path_factory):
    """The arguments for a mixture of 18 MiB, in a budget that holds a third of it."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_local_experts": 16}
    return streaming_setup(make_checkpoint(tmp_path_factory.mktemp("moe"), "mixtral", **sizes), 6)
