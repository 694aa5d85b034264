import os

import pytest

# All of the suite shares one parent process.
MARK = pytest.mark.xdist_group("faults")
LONG = bool(os.environ.get("FAULTS_LONG"))
FIRST_SEED = int(os.environ.get("FAULTS_SEED", 0))
long_form_only = pytest.mark.skipif(not LONG, reason="scripts/faults runs it")


def seeds(short, long):
    return range(FIRST_SEED, FIRST_SEED + (long if LONG else short))
