import json
import tempfile

import pytest

from smdebug_lite.core import threads
from smdebug_lite.core.faults import Faults
from smdebug_lite.profiler.config import ProfilerConfig
from smdebug_lite.profiler.session import Profiler


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Writes the config file that the environment names: as given, or from its parameters."""
    path = tmp_path / "profiler.json"
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(path))
    monkeypatch.setattr(ProfilerConfig, "latest_run_dir", None)

    def write(document=None, **parameters):
        if document is None:
            document = {"ProfilingIntervalInMilliseconds": 100, "ProfilingParameters": parameters}
        draft = path.with_suffix(".draft")
        draft.write_text(document if isinstance(document, str) else json.dumps(document))
        return draft.replace(path)

    return write


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def start(run, faults):
    """Makes profilers that write to `run`, and closes them after the test."""
    made = []

    def make(**options):
        made.append(Profiler(str(run), faults, **options))
        return made[-1]

    yield make
    for profiler in made:
        profiler.close()


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert not list(scratch.glob("smdebug-lite-*"))
    names = {thread.name for thread in threads.running()}
    assert not names & {"profiler", "sampler"}
