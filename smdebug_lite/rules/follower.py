"""The far side of `live`: following a run, and telling of each finding."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable

from smdebug_lite.detectors.engine import Engine, error_finding
from smdebug_lite.detectors.findings import Finding
from smdebug_lite.detectors.source import Source
from smdebug_lite.rules.catalog import RuleSpec, build

_NICENESS = 10
_SIGN_OF_LIFE_SECONDS = 1.0


def follow(
    specs: list[RuleSpec],
    run: str,
    profiler_dir: str,
    job_is_gone: threading.Event,
    tell: Callable[[Finding | None], None],
) -> None:
    """Run rules until the job is gone. `tell` gets each finding, and None as a sign of life."""
    detectors = [detector for spec in specs for detector in build(spec)]
    told = time.monotonic()

    def on_progress(done: int, total: int) -> None:
        nonlocal told
        if time.monotonic() - told > _SIGN_OF_LIFE_SECONDS:
            told = time.monotonic()
            tell(None)

    try:
        source = Source(run, profiler_dir, supervised=True)
        engine = Engine(source, detectors, lambda _, finding: tell(finding), on_progress)
        engine.follow(job_is_gone)
        engine.finish()
    except Exception as error:  # The run itself cannot be read.
        for detector in detectors:
            if detector.finding is None:
                tell(error_finding(detector, error))


def main() -> None:
    """Take an order from standard input, and then a second line once the job is gone."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a user's rule prints must not pass for a finding.
    with contextlib.suppress(AttributeError, OSError):
        os.nice(_NICENESS)
    orders = os.fdopen(os.dup(0))
    order, job_is_gone = json.loads(orders.readline()), threading.Event()

    def listen() -> None:
        for _ in orders:
            job_is_gone.set()
        os._exit(1)  # Whoever wanted the findings is gone.

    def tell(finding: Finding | None) -> None:
        print(json.dumps(finding and finding.to_dict()), file=answers, flush=True)

    threading.Thread(target=listen, daemon=True).start()
    specs = [RuleSpec(**spec) for spec in order["rules"]]
    follow(specs, order["run"], order["profiler_dir"], job_is_gone, tell)
    sys.stdout.flush()
    os._exit(0)  # A thread that a user's rule left running must not keep the process alive.
