"""Recording each script as `smdebug-lite run` would, and comparing its diagnosis with its label."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from smdebug_lite.rules import Finding, Status, check

SCRIPTS = Path(__file__).parent / "scripts"
HEALTHY = "healthy"
RECIPES = Path(__file__).parent / HEALTHY

_PATIENCE_SECONDS = 300
_IMPORTS = {
    "torch": (
        "torch",
        "torch._dynamo",
        "smdebug_lite.pytorch.hook",
        "smdebug_lite.pytorch.watching.update_steps",
    ),
    "keras": ("keras", "smdebug_lite.tensorflow.watching.watched_fit"),
}


@dataclass(frozen=True)
class Case:
    """A script whose first line is `# expect: healthy` or `# expect: RULE where=NAME step=A-B`."""

    path: Path
    rule: str
    where: str | None
    steps: range | None

    @classmethod
    def read(cls, path: Path) -> Case:
        """From a script's first line."""
        rule, *rest = path.read_text().partition("\n")[0].removeprefix("# expect:").split()
        given = dict(piece.split("=") for piece in rest)
        ends = [int(end) for end in given["step"].split("-")] if "step" in given else None
        return cls(path, rule, given.get("where"), range(ends[0], ends[-1] + 1) if ends else None)

    def is_met_by(self, findings: list[Finding]) -> bool:
        """Whether the first finding has the cause and the place; or says, rightly, all is well."""
        first = findings[0]
        if self.rule == HEALTHY:
            return first.status is Status.NO_ISSUES_FOUND
        placed = self.where in (None, (first.where or "").replace(" ", "_"))
        return first.rule == self.rule and placed and (not self.steps or first.step in self.steps)


def cases(patterns: list[str], folder: Path = SCRIPTS) -> list[Case]:
    """The scripts whose names hold one of the patterns; with none, all."""
    paths = sorted(folder.glob("*.py"))
    return [Case.read(p) for p in paths if any(part in p.stem for part in patterns or [""])]


def record(case: Case, run: Path) -> None:
    """Run a script in a fork of this process, which so imports each framework only once."""
    for name in (*_IMPORTS[case.path.stem.partition("_")[0]], "sklearn.datasets"):
        importlib.import_module(name)
    child = multiprocessing.get_context("fork").Process(target=_watch, args=(case.path, run))
    child.start()
    child.join(_PATIENCE_SECONDS)
    child.kill()
    child.join()


def diagnosis_of(run: Path) -> list[Finding]:
    """What a bare `check` says, or an error if the script left no run."""
    if not run.is_dir():
        return [Finding("Diagnosis", Status.ERROR, f"Nothing was recorded. See {run}.log.")]
    return check(run)


def _watch(script: Path, run: Path) -> None:
    from smdebug_lite.auto.automatic import watch_script

    with open(f"{run}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    watching = watch_script(run)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        sys.last_value = error  # As Python leaves it when a script dies.
        raise
    finally:
        watching.close()
