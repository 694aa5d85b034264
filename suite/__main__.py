"""`python -m suite`: score the diagnosis. The exit status is 1 if it misses its target."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from suite.scoring import HEALTHY, RECIPES, SCRIPTS, cases, diagnosis_of, record

_TARGET = 0.95
_LATE_READS = "SMDEBUG_LATE_READS"


def score(patterns: list[str], folder: Path, scripts: Path = SCRIPTS) -> bool:
    """Print a line for each script and the score, and say whether that meets the target."""
    folder.mkdir(parents=True, exist_ok=True)
    faulty: list[bool] = []
    healthy: list[bool] = []
    for case in cases(patterns, scripts):
        run = folder / case.path.stem
        if not run.exists():
            record(case, run)
        findings = diagnosis_of(run)
        right = case.is_met_by(findings)
        (healthy if case.rule == HEALTHY else faulty).append(right)
        said = "; ".join(finding.headline() for finding in findings)
        print(f"{'ok   ' if right else 'WRONG'} {case.path.stem:28} {said}", flush=True)
    print(
        f"{folder.name}: cause and place right for {sum(faulty)} of {len(faulty)} faults; "
        f"no finding on {sum(healthy)} of {len(healthy)} healthy runs.\n"
    )
    return bool(faulty or healthy) and sum(faulty) >= _TARGET * len(faulty) and all(healthy)


def main() -> int:
    """Score with each kind of reads that was asked for."""
    parser = argparse.ArgumentParser(prog="python -m suite", description=__doc__)
    parser.add_argument("names", nargs="*", help="Only scripts whose name holds one of these.")
    parser.add_argument("--reads", choices=["prompt", "late"], help="By default, both in turn.")
    parser.add_argument("--keep", type=Path, help="Keep runs here, and reuse those that are here.")
    parser.add_argument("--healthy", action="store_true", help="The recipes, with three seeds.")
    arguments = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    met = True
    with tempfile.TemporaryDirectory() as scratch:
        kept, usual = arguments.keep or Path(scratch), ["prompt", "late"][: 2 - arguments.healthy]
        for reads in [arguments.reads] if arguments.reads else usual:
            os.environ.pop(_LATE_READS, None)
            if reads == "late":
                os.environ[_LATE_READS] = "1"
            for seed in "012" if arguments.healthy else "":
                os.environ["SEED"] = seed
                met &= score(arguments.names, kept / f"{reads}-seed-{seed}", RECIPES)
            met &= arguments.healthy or score(arguments.names, kept / reads)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
