"""Where things lie in a run. Paths are relative to the run, with forward slashes."""

from __future__ import annotations

import re
from collections.abc import Iterable

from smdebug_lite.core.collection_manager import COLLECTIONS_FOLDER

RUN_FILE = "run.json"
END_MARKER = "training_job_end.ts"
CLAIM = "claim.smd"
COLLECTIONS = COLLECTIONS_FOLDER
EVENTS = "events"
INDEX = "index"
SERIES = "series"
SUMMARY = "summary"
ATTEMPTS = "attempts"
TENSORBOARD = "tensorboard"

# The suffix of a file that is still being written.
GROWING = ".tmp"

_INDEX_NAME = re.compile(r"(\d{12,18})_(.+)\.json")
_COLLECTIONS_NAME = re.compile(r"([^.].*)_collections\.json")
_ATTEMPT_NAME = re.compile(r"(\d{6})_(.+)\.json")
_SUMMARY_NAME = re.compile(r"(\d{6})_(.+)\.summary")
_SERIES_NAME = re.compile(r"(\d{6})_\d{6}_(.+)\.series")


def event_file(step: int, worker: str) -> str:
    """The file with one worker's tensors of a step."""
    return f"{EVENTS}/{step:012}/{step:012}_{worker}.tfevents"


def index_file(step: int, worker: str) -> str:
    """The file that says where each of those tensors lies."""
    return f"{INDEX}/{step // 1000:09}/{step:012}_{worker}.json"


def collections_file(worker: str) -> str:
    """The file with one worker's collections."""
    return f"{COLLECTIONS}/{worker}_collections.json"


def attempt_file(attempt: int, worker: str) -> str:
    """The file that describes one worker's part in one start of the job."""
    return f"{ATTEMPTS}/{attempt:06}_{worker}.json"


def summary_file(attempt: int, worker: str) -> str:
    """The file that sums up one worker's index files of one start of the job."""
    return f"{SUMMARY}/{attempt:06}_{worker}.summary"


def series_file(attempt: int, segment: int, worker: str) -> str:
    """A segment of one worker's scalars. Names sort in the order of writing."""
    return f"{SERIES}/{attempt:06}_{segment:06}_{worker}.series"


def parse_index_name(name: str) -> tuple[int, str] | None:
    """The step and worker in an index file's name; None for any other file."""
    return _numbered(_INDEX_NAME, name)


def steps_among(keys: Iterable[str]) -> list[tuple[int, str]]:
    """The step and worker of each of these keys that names an index file, in order."""
    return sorted(filter(None, (parse_index_name(key.rpartition("/")[2]) for key in keys)))


def parse_attempt_name(name: str) -> tuple[int, str] | None:
    """The attempt and worker in an attempt file's name; None for any other file."""
    return _numbered(_ATTEMPT_NAME, name)


def parse_summary_name(name: str) -> tuple[int, str] | None:
    """The attempt and worker in a summary's name; None for any other file."""
    return _numbered(_SUMMARY_NAME, name)


def parse_series_name(name: str) -> tuple[int, str] | None:
    """The attempt and worker in a segment's name; None for any other file."""
    return _numbered(_SERIES_NAME, name)


def parse_collections_name(name: str) -> str | None:
    """The worker in a collections file's name; None for any other file."""
    match = _COLLECTIONS_NAME.fullmatch(name)
    return match[1] if match else None


def _numbered(pattern: re.Pattern[str], name: str) -> tuple[int, str] | None:
    match = pattern.fullmatch(name)
    return (int(match[1]), match[2]) if match else None
