"""Ordinary jobs, each of a kind that a recorder can harm. Each prints its results.

A job's first argument is its size, where 1 is the usual.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable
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
