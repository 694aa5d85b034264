"""Counting faults, the package's messages, and its errors."""

import inspect
import pickle

import pytest

from smdebug_lite import exceptions, modes
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.log import logger


def test_each_kind_warns_once_and_is_counted(warned):
    faults = Faults()
    assert faults.summary() == ""
    faults.report("steps lost", "Disk full", OSError("no space"))
    faults.report("steps lost", "Disk full again", count=2)
    faults.report("spans dropped", "Too many")
    faults.raise_if_strict()
    assert warned == [
        "Disk full (OSError: no space). Training goes on.",
        "Too many. Training goes on.",
    ]
    assert faults.summary() == "1 spans dropped, 3 steps lost"


def test_strict_raises_the_first_fault_once():
    faults, cause = Faults(strict=True), OSError("first")
    faults.report("a", "One", cause)
    faults.report("b", "Two")
    with pytest.raises(exceptions.SMDebugRuntimeError, match="One") as caught:
        faults.raise_if_strict()
    assert caught.value.__cause__ is cause
    faults.raise_if_strict()


def test_messages_go_to_standard_error_or_to_a_file(capsys, monkeypatch, tmp_path):
    logger.warning("one")
    monkeypatch.setenv("SMDEBUG_LOG_PATH", str(tmp_path / "log"))
    logger.warning("two")
    monkeypatch.setenv("SMDEBUG_LOG_PATH", str(tmp_path / "missing" / "log"))
    logger.warning("three")
    assert capsys.readouterr() == ("", "[smdebug_lite] warning: one\n")
    assert (tmp_path / "log").read_text() == "[smdebug_lite] warning: two\n"


def test_every_error_has_the_root_and_crosses_processes():
    samples = {"step": 3, "last_step": 2, "mode": modes.EVAL}
    kinds = [
        k for k in vars(exceptions).values() if isinstance(k, type) and issubclass(k, Exception)
    ]
    assert len(kinds) > 10
    for kind in kinds:
        own = inspect.isfunction(kind.__init__)
        names = list(inspect.signature(kind.__init__).parameters)[1:] if own else ["message"]
        error = kind(*(samples.get(name, name) for name in names))
        again = pickle.loads(pickle.dumps(error))
        assert isinstance(again, exceptions.SMDebugError)
        assert (type(again), str(again), vars(again)) == (kind, str(error), vars(error))
