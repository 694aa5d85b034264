"""Ordinary jobs, each of a kind that a recorder can harm. Each prints its results.

    python harm/jobs/on_host.py SIZE KIND...

A size of 1 is the usual. The last line gives the number of steps.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Model = TypeVar("Model")


def scaled(usual: int) -> int:
    """A count, at this job's size."""
    return max(1, round(usual * float(sys.argv[1])))


def watched(model: Model) -> Model:
    """Call `watch`, if that is what the harness tries."""
    if os.environ.get("HARM_HOW") == "watch":
        import smdebug_lite

        smdebug_lite.watch(model)
    return model


def print_digest(arrays: Iterable[Any]) -> None:
    """Print a checksum of contiguous NumPy arrays, without a copy of any."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array)
    print("results", digest.hexdigest()[:16])


def main(jobs: dict[str, Callable[[], int]]) -> None:
    """Run the kinds that the command names. Each returns its number of steps."""
    began = time.time()
    print("steps", sum(jobs[kind]() for kind in sys.argv[2:]))
    if notes := os.environ.get("HARM_NOTES"):
        with open(os.path.join(notes, f"{os.getpid()}.jsonl"), "a") as file:
            print(json.dumps({"training_seconds": time.time() - began}), file=file)
