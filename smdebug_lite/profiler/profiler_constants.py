"""Names and defaults that scripts written for smdebug import."""

from smdebug_lite.storage import trace_layout

PYTHONTIMELINE_SUFFIX = trace_layout.TIMELINE_SUFFIX
TENSORBOARDTIMELINE_SUFFIX = trace_layout.DETAILED_SUFFIX
CONVERT_TO_MICROSECS = 1_000_000
