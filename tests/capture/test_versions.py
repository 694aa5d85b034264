"""A framework that is older than any that was tested gets a warning."""

import re

import pytest

from smdebug_lite.core.version import OLDEST
from tests.capture.toy_hook import ToyHook
from tests.scripts import ROOT


@pytest.mark.parametrize(
    ("version", "warns"),
    [("2.7.1+cu128", True), ("2.8.0a0", False), ("2.10.0", False), ("", False)],
)
def test_only_an_older_one_is_warned_of(tmp_path, warned, version, warns):
    class Hook(ToyHook):
        def _framework(self):
            return super()._framework()._replace(versions={"torch": version})

    Hook(tmp_path)
    assert [f"torch {version} (it needs 2.8)" in message for message in warned] == [True] * warns


def test_the_extras_claim_the_same():
    claims = re.findall(r'"(\w+)>=(\d+)\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    assert OLDEST.items() <= {(name, (int(a), int(b))) for name, a, b in claims}
