"""The two small files by which another process has a job stop. They hold no code and no command."""

from __future__ import annotations

import json
import os
from typing import Any

from smdebug_lite.storage.store import LocalStore

# Says that the job should stop, and why.
REQUEST = "stop_request.json"
# The first worker's answer, where there are several: the step before which all of them stop.
AGREEMENT = "stop_step.json"

_MAX_BYTES = 4096


def request_stop(store: LocalStore, reason: str) -> None:
    """Ask the job that is writing this run to stop. A job that starts later is not affected."""
    content = {"reason": reason[:500], "id": os.urandom(8).hex()}
    store.put(REQUEST, json.dumps(content).encode())


def read_note(store: LocalStore, key: str) -> dict[str, Any]:
    """The JSON object in a small file; nothing if that is missing or unreadable."""
    try:
        content = json.loads(store.read_range(key, 0, _MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
