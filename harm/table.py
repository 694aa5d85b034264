"""The contract, measured: each kind of job bare and under `run`, as a table."""

from __future__ import annotations

import ast
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harm import harness
from harm.harness import Outcome

HEADER = (
    "| Job | Size | Seconds: bare, added (allowed) | Peak MiB: bare, added | On the device | "
    "Exit, s later | Our helpers: MiB, CPU s | Contract |\n" + "|---" * 8 + "|"
)
_ENVIRONMENTS = {"half_weights": {"KERAS_BACKEND": "torch"}}
_MIB = 1 << 20


@dataclass
class Row:
    """One job, run both ways. `step_seconds` are of jobs that time their steps."""

    kind: str
    size: float
    bare: Outcome
    ours: Outcome
    step_seconds: list[float]

    @property
    def steps(self) -> int:
        """As the job has counted them."""
        counted = re.search(r"^steps (\d+)$", self.bare.stdout, re.MULTILINE)
        return int(counted[1]) if counted else 1

    def breaches(self) -> list[str]:
        """Of the contract. A job that fails by itself, or goes unrecorded, proves nothing."""
        if self.bare.status:
            return [f"the bare job failed: {self.bare.stderr[-500:]!r}"]
        found = harness.differences(self.bare, self.ours)
        found += harness.excesses(self.bare, self.ours, self.steps)
        return found + harness.own_failures(self.ours)

    def __str__(self) -> str:
        bare, ours, allowed = self.bare, self.ours, harness.allowed_seconds(self.bare, self.steps)
        cells = [
            self.kind.replace("_", " "),
            f"{self.size:g}",
            f"{bare.seconds:.1f}, {ours.seconds - bare.seconds:+.1f} ({allowed:.1f})",
            _added(bare.peak_bytes, ours.peak_bytes),
            _added(bare.device_peak_bytes, ours.device_peak_bytes)
            if bare.device_peak_bytes
            else "",
            f"{ours.exit_seconds - bare.exit_seconds:+.1f}",
            f"{ours.helpers_peak_bytes / _MIB:.0f}, {ours.helpers_cpu_seconds:.1f}",
            ", ".join(breach.partition(":")[0] for breach in self.breaches()) or "kept",
        ]
        return f"| {' | '.join(cells)} |"


def kinds_in(script: str) -> list[str]:
    """The names in a script's JOBS, without importing its framework."""
    body = ast.parse((harness.JOBS / script).read_text()).body
    functions = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    (table,) = (n for n in body if isinstance(n, ast.Assign) and ast.unparse(n).startswith("JOBS"))
    names = (node for node in ast.walk(table) if isinstance(node, ast.Name))
    return [node.id for node in sorted(names, key=_position) if node.id in functions]


def measure(script: str, kinds: Iterable[str], size: float, how: str) -> Iterator[Row]:
    """A row for each kind."""
    for kind in kinds:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {way: Path(scratch, way) for way in (harness.BARE, how)}
            env = {"TF_CPP_MIN_LOG_LEVEL": "2", **_ENVIRONMENTS.get(kind, {})}
            bare, ours = (
                harness.run(script, size, kind, how=way, folder=folder, env=env)
                for way, folder in folders.items()
            )
            notes = (folder / "step_seconds" for folder in folders.values())
            yield Row(kind, size, bare, ours, [float(n.read_text()) for n in notes if n.exists()])


def _added(bare: float, ours: float) -> str:
    return f"{bare / _MIB:,.0f}, {(ours - bare) / _MIB:+,.0f}"


def _position(node: ast.Name) -> tuple[int, int]:
    return node.lineno, node.col_offset
