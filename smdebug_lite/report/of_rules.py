"""The page as the rules ProfilerReport and CreateXgboostReport ask for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from smdebug_lite.report.building import build_page
from smdebug_lite.report.reading import Reading
from smdebug_lite.report.rendering import render, require_extra
from smdebug_lite.report.report import RELOAD_SECONDS
from smdebug_lite.rules.findings import Finding
from smdebug_lite.rules.source import Source


def page_of_rule(
    source: Source, parameters: Mapping[str, Any] | None, live: bool
) -> tuple[str, list[Finding]]:
    """The page, and the profiler rules' findings. The run is opened anew, so any thread may ask."""
    require_extra()
    reading = Reading(Source(source.trial, source.profiler_path), parameters, source.ended)
    return render(build_page(reading), RELOAD_SECONDS if live else 0), reading.profiler_findings
