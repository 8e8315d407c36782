"""Runs the command in the test's own process, which saves a second of imports each time."""

import signal
import sys

import pytest

from pinfer_tune.cli.main import main


@pytest.fixture
def refused(capfd, monkeypatch, tmp_path):
    """Like `support.refusal`, in tmp_path. It also sees what the command's workers print."""

    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["pinfer-tune", *map(str, args)])
        handler = signal.getsignal(signal.SIGTERM)
        capfd.readouterr()
        try:
            with pytest.raises(SystemExit) as ended:
                main()
        finally:
            signal.signal(signal.SIGTERM, handler)
        printed, message = capfd.readouterr()
        assert (ended.value.code, printed, message.count("\n")) == (2, "", 1), message
        return message

    return run
