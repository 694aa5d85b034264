import contextlib
import gc

import pytest

from smdebug_lite.auto.automatic import watch_script
from smdebug_lite.trials import create_trial


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Runs a function as `run` runs a script. Gives what it returns, and the run."""
    monkeypatch.chdir(tmp_path)
    gc.collect()

    def run(script, *args, folder="run", **options):
        with contextlib.closing(watch_script(folder, **options)):
            result = script(*args)
        trial = create_trial(folder)
        assert not trial.faults()
        return result, trial

    return run
