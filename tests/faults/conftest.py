"""The suite's size, its processes and its counts. `scripts/faults` runs the long form."""

import os
import sys
from collections import Counter

import pytest

from tests.faults.forks import Parent, build_shim

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]
_counts = Counter()


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture(scope="session")
def torch_jobs(shim):
    parent = Parent("jobs", shim)
    yield parent
    parent.close()


@pytest.fixture(scope="session")
def keras_jobs():
    parent = Parent("keras_jobs")
    yield parent
    parent.close()


@pytest.fixture
def count():
    """Adds to the table that the long form prints."""

    def add(fault, **numbers):
        _counts.update({(fault, what.replace("_", " ")): n for what, n in numbers.items()})

    return add


def pytest_terminal_summary(terminalreporter):
    if os.environ.get("FAULTS_LONG"):
        for fault in dict.fromkeys(fault for fault, _ in _counts):
            counts = (f"{n:,} {what}" for (own, what), n in _counts.items() if own == fault)
            terminalreporter.write_line(f"| {fault} | {', '.join(counts)} |")
