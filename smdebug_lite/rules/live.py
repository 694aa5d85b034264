"""Rules that follow a job from other processes, so that they cost its Python nothing.

The built-in rules share one process, and so one pass. Each rule from a file gets its own, because
it may crash or hang that process. Actions run here, in the process that gave them.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any

from smdebug_lite.detectors.findings import Finding, Status, by_weight, plain
from smdebug_lite.rules.actions import Dispatcher
from smdebug_lite.rules.catalog import RuleSpec, actions_of, build
from smdebug_lite.rules.follower import follow
from smdebug_lite.storage.children import start_python

# After the job's end, a rule is given up once it has gone this long without finishing a step.
PATIENCE_SECONDS = 600.0


class _Follower:
    """One process with its rules; for rules given as classes, a thread of this one."""

    def __init__(
        self, specs: list[RuleSpec], run: str, profiler_dir: str, deliver: Callable[[Finding], None]
    ) -> None:
        self._deliver = deliver
        self._open = {(d.name, d.part_of) for spec in specs for d in build(spec)}
        self._heard = time.monotonic()
        self._job_is_gone = threading.Event()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        if all(isinstance(spec.rule, str) for spec in specs):
            order = {"run": run, "profiler_dir": profiler_dir, "rules": list(map(_as_data, specs))}
            self._thread = threading.Thread(target=self._listen, args=(order,))
        else:
            arguments = (specs, run, profiler_dir, self._job_is_gone, self._hear)
            self._thread = threading.Thread(target=follow, args=arguments)
        self._thread.name, self._thread.daemon = "smdebug_lite rules", True
        self._thread.start()

    def tell_job_is_gone(self) -> None:
        with self._lock:
            self._heard = time.monotonic()
            self._job_is_gone.set()
            self._send("end")

    def join(self) -> None:
        while self._thread.is_alive() and time.monotonic() - self._heard < PATIENCE_SECONDS:
            self._thread.join(0.2)
        self._fail_the_rest(
            f"The rule got no further for {PATIENCE_SECONDS:g} s after the job's end."
        )
        if self._process and self._thread.is_alive():
            self._process.kill()
            self._thread.join(5)

    def _listen(self, order: dict[str, Any]) -> None:
        try:
            with self._lock:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
                self._process = process = start_python(follow.__module__, text=True, **pipes)
                self._send(order)
                if self._job_is_gone.is_set():
                    self._send("end")
        except OSError as error:
            return self._fail_the_rest(f"The rule's process did not start: {error}.")
        with contextlib.suppress(OSError), process:
            for line in process.stdout or ():
                with contextlib.suppress(ValueError):  # A line that a crash cut off.
                    content = json.loads(line)
                    self._hear(content and Finding.from_dict(content))
        status = process.wait()
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        self._fail_the_rest(f"The rule's process ended with {cause}.")

    def _send(self, message: object) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError, ValueError):  # It has ended, and `_listen` says why.
                print(json.dumps(message), file=self._process.stdin, flush=True)

    def _hear(self, finding: Finding | None) -> None:
        self._heard = time.monotonic()
        with self._lock:
            if finding is None or (finding.rule, finding.part_of) not in self._open:
                return
            self._open.remove((finding.rule, finding.part_of))
            self._deliver(finding)

    def _fail_the_rest(self, message: str) -> None:
        for name, part_of in self._open.copy():
            advice = "Run it alone with `smdebug-lite check` to see why."
            self._hear(Finding(name, Status.ERROR, message, advice, part_of=part_of))


class LiveRules:
    """Follows a run until `finish` is called. `on_finding` is called from other threads."""

    def __init__(
        self,
        run: str,
        profiler_dir: str,
        dispatcher: Dispatcher,
        on_finding: Callable[[Finding], None],
    ) -> None:
        self._run, self._profiler_dir = run, profiler_dir
        self._dispatcher, self._on_finding = dispatcher, on_finding
        self._findings: dict[tuple[str, str | None], Finding] = {}
        self._actions: dict[tuple[str, str | None], Any] = {}
        self._followers: list[_Follower] = []

    def add(self, specs: list[RuleSpec], actions: Any = None) -> None:
        """Start these rules, from the beginning of the run. `actions` are for all of them."""
        for spec in specs:
            for detector in build(spec):
                key = detector.name, detector.part_of
                self._actions[key] = actions_of(spec, detector, actions)
                self._findings[key] = detector.answer(Status.IN_PROGRESS, "")
        built_in = [spec for spec in specs if isinstance(spec.rule, str) and not spec.source]
        for group in filter(None, [built_in, *([spec] for spec in specs if spec not in built_in)]):
            self._followers.append(_Follower(group, self._run, self._profiler_dir, self._deliver))

    def findings(self) -> list[Finding]:
        """Each rule's finding so far; one that has none yet is InProgress."""
        return by_weight(list(self._findings.values()))

    def finish(self) -> None:
        """The job is gone. Wait for the rules to read the rest, and for their actions."""
        for follower in self._followers:
            follower.tell_job_is_gone()
        for follower in self._followers:
            follower.join()
        done = self._dispatcher.finish(self._findings.values())
        self._findings = dict(zip(self._findings, done, strict=True))

    def _deliver(self, finding: Finding) -> None:
        key = finding.rule, finding.part_of
        self._findings[key] = finding
        self._dispatcher.start(finding, self._actions[key])
        self._on_finding(finding)


def _as_data(spec: RuleSpec) -> dict[str, Any]:
    source = spec.source and os.path.abspath(os.path.expanduser(spec.source))
    parameters = {k: getattr(value, "pattern", value) for k, value in spec.parameters.items()}
    return plain({**vars(spec), "parameters": parameters, "source": source, "actions": ()})
