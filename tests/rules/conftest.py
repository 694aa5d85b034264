import pytest

from tests.rules import jobs


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    """48 steps of a model that learns, with every tensor, and an evaluation after every fourth."""
    folder = tmp_path_factory.mktemp("healthy") / "run"
    batches = [jobs.data(1000, 256), jobs.data(1001, 256)]
    return jobs.train(folder, 48, batch=lambda k: jobs.data(k, 256), validate=(4, batches), lr=0.2)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
