"""Where two runs part, and why. docs/diff.md is the manual."""

from smdebug_lite.diff.comparing import diff
from smdebug_lite.diff.results import Comparison, Difference, NothingToCompare

__all__ = ["Comparison", "Difference", "NothingToCompare", "diff"]
