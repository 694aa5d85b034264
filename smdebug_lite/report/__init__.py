"""One page that explains a run. docs/report.md is the manual."""

from smdebug_lite.report.report import Report, follow

__all__ = ["Report", "follow"]
