import pytest
import torch

from smdebug_lite.pytorch.watching import Watcher
from smdebug_lite.trials import create_trial


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["at once", "late"])
def reads(request, monkeypatch):
    """Runs a test twice: the second time, values arrive two steps late, as from a GPU."""
    if request.param == "late":
        monkeypatch.setenv("SMDEBUG_LATE_READS", "1")
    return request.param


@pytest.fixture
def watched(tmp_path):
    """Runs `job(hook)` with these models watched, and opens the run."""

    def run(job, *models, **options):
        with Watcher(tmp_path / "run", **{"strict": True, **options}) as hook:
            for model in models:
                hook.register_module(model)
            job(hook)
        return create_trial(hook.out_dir)

    return run
