"""The protobuf messages of TensorFlow's profilers, as far as we use them."""

from __future__ import annotations

from functools import cache
from typing import Any

from smdebug_lite.storage.proto import message_classes

# Text is kept as bytes: a thread's name may be cut in the middle of a character. A map is spelt as
# its list of entries.
_SCHEMA = {
    "XSpace": ("planes 1 *XPlane", "hostnames 4 *bytes"),
    "XPlane": (
        "id 1 int64",
        "name 2 bytes",
        "lines 3 *XLine",
        "event_metadata 4 *XEntry",
        "stat_metadata 5 *XEntry",
        "stats 6 *XStat",
    ),
    "XLine": (
        "id 1 int64",
        "name 2 bytes",
        "timestamp_ns 3 int64",
        "events 4 *XEvent",
        "display_id 10 int64",
    ),
    "XEvent": ("metadata_id 1 int64", "offset_ps 2 int64", "duration_ps 3 int64", "stats 4 *XStat"),
    "XStat": (
        "metadata_id 1 int64",
        "double_value 2 double",
        "uint64_value 3 uint64",
        "int64_value 4 int64",
        "str_value 5 bytes",
        "ref_value 7 uint64",
    ),
    "XEntry": ("key 1 int64", "value 2 XMetadata"),
    "XMetadata": ("id 1 int64", "name 2 bytes", "display_name 4 bytes"),
    "StepStats": ("dev_stats 1 *DeviceStepStats",),
    "DeviceStepStats": ("device 1 bytes", "node_stats 2 *NodeExecStats"),
    "NodeExecStats": (
        "node_name 1 bytes",
        "all_start_micros 2 int64",
        "all_end_rel_micros 5 int64",
        "timeline_label 8 bytes",
        "thread_id 10 uint32",
    ),
}


def trace_message(name: str) -> Any:
    """The class "XSpace" or "StepStats"."""
    return _classes()[name]


@cache
def _classes() -> dict[str, Any]:
    return message_classes(_SCHEMA)
