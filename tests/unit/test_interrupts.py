"""Ctrl-C in the middle of a use of the study's database."""

import signal

import pytest
from sqlalchemy import event

from pinfer_tune.engine.knobs import Params
from pinfer_tune.search.storage import Database
from pinfer_tune.search.study import Study
from pinfer_tune.system.interrupts import holding_interrupts


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM])
def ctrl_c(request):
    before = signal.signal(request.param, signal.default_int_handler)
    yield lambda *_: signal.raise_signal(request.param)
    assert signal.signal(request.param, before) is signal.default_int_handler


def test_a_write_to_the_study_ends_before_ctrl_c_is_raised(tmp_path, ctrl_c):
    with Database.of(None, tmp_path).open() as storage:
        study = Study.open(storage, "identity", {}, Params)
        event.listen(storage.engine, "after_cursor_execute", ctrl_c, once=True)
        with pytest.raises(KeyboardInterrupt):
            study.keep("screening", 7)
        assert study.recall("screening") == 7


def test_a_second_ctrl_c_does_not_wait(ctrl_c):
    reached = []

    @holding_interrupts()
    def stuck():
        for count in (1, 2):
            ctrl_c()
            reached.append(count)

    with pytest.raises(KeyboardInterrupt):
        stuck()
    assert reached == [1]
