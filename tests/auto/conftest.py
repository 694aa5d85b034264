import pytest

from smdebug_lite.auto import live_output


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """The default folder lands in the test's own, and a busy machine gets its time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(live_output, "PATIENCE_SECONDS", 180.0)
