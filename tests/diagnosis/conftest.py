import pytest

from tests.diagnosis.runs import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")
