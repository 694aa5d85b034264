import pytest
import torch

from harm.stand_in import StandIn
from smdebug_lite.pytorch import Hook, SaveConfig, create_trial


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hooked(tmp_path):
    """Makes a strict hook on these models that, unless told otherwise, saves all of every step."""

    def make(*models, every=1, **options):
        if not options.keys() & {"include_collections", "include_regex"}:
            options.setdefault("save_all", True)
        options.setdefault("save_config", SaveConfig(save_interval=every))
        options.setdefault("strict", True)
        hook = Hook(options.pop("out_dir", tmp_path / "run"), **options)
        for model in models:
            hook.register_module(model)
        return hook

    return make


@pytest.fixture
def finish():
    """Closes a hook and opens its run."""

    def close_and_open(hook):
        hook.close()
        return create_trial(hook.out_dir)

    return close_and_open


@pytest.fixture
def stand_in():
    """CPU tensors pass for a GPU's. The test fails if a real one would have objected."""
    installed = StandIn().install()
    yield installed
    installed.remove()
    assert installed.violations == []


@pytest.fixture
def gpu(request):
    """The device to train on: a GPU, or else the CPU with the stand-in."""
    if torch.cuda.is_available():
        return "cuda"
    request.getfixturevalue("stand_in")
    return "cpu"
