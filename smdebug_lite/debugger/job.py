"""A training script that `launch` has started, with the rules that follow it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import Any

import psutil

from smdebug_lite.core.log import logger
from smdebug_lite.debugger import job_files
from smdebug_lite.debugger.profiler_config import FrameworkProfile, ProfilerConfig
from smdebug_lite.detectors.findings import Finding, Status, statuses
from smdebug_lite.exceptions import SMDebugRuntimeError, SMDebugValueError
from smdebug_lite.rules.actions import STOP_REQUESTED, Dispatcher, why_not_to_stop
from smdebug_lite.rules.catalog import RuleSpec, as_specs, build
from smdebug_lite.rules.live import LiveRules
from smdebug_lite.storage import layout
from smdebug_lite.storage.places import Places
from smdebug_lite.storage.stop_request import request_stop
from smdebug_lite.storage.store import LocalStore, is_remote
from smdebug_lite.trials import Trial, create_trial
from smdebug_lite.trials.run import REMOTE_LOOK_SECONDS

_POLL_SECONDS = 0.1
_REPEAT_REQUEST_SECONDS = 1.0
# How long an interrupted job gets to close its run before it is killed.
KILL_AFTER_SECONDS = 30.0


class LocalJob:
    """What `launch` returns. Python does not exit before the job and its rules have ended.

    `out_dir` is the run's folder, and `profiler_dir` that of the profiler's output.
    """

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        places: Places,
        store: LocalStore,
        profiler_document: dict[str, Any],
        specs: list[RuleSpec],
        actions: Any,
        stop_grace_seconds: float,
    ) -> None:
        self.out_dir = out_dir = store.name
        self.profiler_dir: str = profiler_document["ProfilingParameters"]["LocalPath"]
        self._process, self._places, self._store = process, places, store
        self._profiler_document = profiler_document
        self._specs, self._actions, self._grace = specs, actions, stop_grace_seconds
        # When it was asked for, why, and whether that is a fault.
        self._stop: tuple[float, str, bool] | None = None
        self._trial: Trial | None = None
        self._done = threading.Event()
        self._adding = threading.Lock()
        self._rules = LiveRules(
            out_dir, self.profiler_dir, Dispatcher(out_dir, self._stop_for), _tell
        )
        self._rules.add(specs, actions)
        threading.Thread(target=self._watch, name="smdebug_lite job", daemon=False).start()

    def __repr__(self) -> str:
        return f"<LocalJob {self.out_dir}: {self.status}>"

    @property
    def pid(self) -> int:
        """The id of the command's process."""
        return self._process.pid

    @property
    def returncode(self) -> int | None:
        """The command's exit status; None while it runs."""
        return self._process.poll()

    @property
    def status(self) -> str:
        """As SageMaker words it: InProgress, Completed, Failed, Stopping or Stopped."""
        if (code := self.returncode) is None:
            return "Stopping" if self._stop else "InProgress"
        return "Stopped" if self._stop else "Failed" if code else "Completed"

    @property
    def findings(self) -> list[Finding]:
        """Each rule's finding so far, issues first. After `wait`, all are final."""
        return self._rules.findings()

    @property
    def rule_statuses(self) -> dict[str, Status]:
        """Each rule's status so far, by the rule's name."""
        found = statuses(self.findings)
        return {spec.name: found[spec.name] for spec in self._specs if spec.name in found}

    @property
    def trial(self) -> Trial:
        """The run, which follows the job. This waits for the script to make its hook."""
        while self._trial is None:
            remote = is_remote(self.out_dir)
            # The upload of a job that was killed goes on after it.
            running = not self._done.is_set() if remote else self.returncode is None
            try:
                self._trial = create_trial(self.out_dir)
            except FileNotFoundError:
                if not running:
                    raise SMDebugRuntimeError(self._nothing_recorded()) from None
                time.sleep(REMOTE_LOOK_SECONDS if remote else _POLL_SECONDS)
        return self._trial

    def rule_job_summary(self) -> list[dict[str, str]]:
        """The statuses as an Estimator's `latest_training_job` lists them."""
        findings = self.findings
        return [
            {
                "RuleConfigurationName": name,
                "RuleEvaluationStatus": status.value,
                "StatusDetails": " ".join(
                    str(f) for f in findings if name == (f.part_of or f.rule) and f.status is status
                ),
            }
            for name, status in self.rule_statuses.items()
        ]

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the job, its rules and their actions, and return the command's exit status.

        After `timeout` seconds it raises TimeoutError, and the job goes on.
        """
        if not self._done.wait(timeout):
            raise TimeoutError(f"The job in {self.out_dir} has not ended after {timeout:g} s.")
        return self._process.wait()

    def stop(self, reason: str = "job.stop() was called.") -> None:
        """Have the job close its run and exit before its next step. Returns at once.

        A job that reaches no step within `stop_grace_seconds` is interrupted, and then killed.
        """
        self._ask_to_stop(reason, fault=False)

    def update_profiler(
        self,
        rules: Any = None,
        system_monitor_interval_millis: int | None = None,
        s3_output_path: str | None = None,
        framework_profile_params: FrameworkProfile | None = None,
        disable_framework_metrics: bool = False,
    ) -> None:
        """Switch profiling on, change what is given and keep the rest, and add `rules`.

        The job notices within a second. Its output stays in `profiler_dir`.
        """
        if disable_framework_metrics and framework_profile_params:
            raise SMDebugValueError("Give framework_profile_params or disable_framework_metrics.")
        interval = system_monitor_interval_millis
        interval = self._profiler_document[job_files.INTERVAL] if interval is None else interval
        config = ProfilerConfig(s3_output_path, interval, framework_profile_params)
        added = as_specs([*self._specs, *as_specs(rules or [])])[len(self._specs) :]
        detectors = [detector for spec in added for detector in build(spec)]
        document = job_files.profiler_document(config, self.profiler_dir, detectors)
        if not (framework_profile_params or disable_framework_metrics):
            document["ProfilingParameters"] |= self._profiler_document["ProfilingParameters"]
        if s3_output_path:
            logger.warning("The profiler's output stays in %s.", self.profiler_dir)
        with self._adding:
            self._set_profiler(document)
            self._specs = [*self._specs, *added]
            self._rules.add(added, self._actions)

    def disable_profiling(self) -> None:
        """Stop sampling and tracing. `update_profiler()` starts them again as they were."""
        self._set_profiler({**self._profiler_document, "DisableProfiler": True})

    def enable_default_profiling(self) -> None:
        """Sample the system every 500 ms and time the steps, and nothing more."""
        self._set_profiler(job_files.profiler_document(ProfilerConfig(), self.profiler_dir))

    def _set_profiler(self, document: dict[str, Any]) -> None:
        if self.returncode is not None:
            raise SMDebugRuntimeError("The job has ended, so its profiling cannot be changed.")
        job_files.write(self._store, job_files.PROFILER_FILE, document)
        self._profiler_document = document

    def _ask_to_stop(self, reason: str, fault: bool) -> None:
        if self._stop is None and self.returncode is None:
            self._stop = time.monotonic(), reason, fault

    def _stop_for(self, finding: Finding) -> str:
        if self.returncode is not None:
            return "The job had ended already."
        if reason := why_not_to_stop(self._store, finding):
            return reason
        self._ask_to_stop(finding.headline(), fault=True)
        return STOP_REQUESTED

    def _watch(self) -> None:
        try:
            self._wait_for_process()
            if not self._store.exists(layout.COLLECTIONS) and self._specs:
                logger.warning(self._nothing_recorded())
            self._places.release()  # The rules read what has been uploaded.
            with self._adding:
                self._rules.finish()
            if found := self.rule_statuses:
                verdict = ", ".join(f"{name} {status}" for name, status in found.items())
                logger.info("Job %s. Rules: %s.", self.status.lower(), verdict)
        finally:
            self._done.set()

    def _wait_for_process(self) -> None:
        asked, interrupted = -_REPEAT_REQUEST_SECONDS, False
        while self.returncode is None:
            time.sleep(_POLL_SECONDS)
            if self._stop is None:
                continue
            waited = time.monotonic() - self._stop[0]
            # Asked again and again, because a hook ignores a request that is older than itself.
            if waited - asked >= _REPEAT_REQUEST_SECONDS:
                asked = waited
                with contextlib.suppress(OSError):
                    request_stop(self._store, *self._stop[1:])
            if self._store.exists(layout.END_MARKER):
                continue  # It has stopped training, and may take its time over a checkpoint.
            if waited > self._grace + KILL_AFTER_SECONDS:
                self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            elif waited > self._grace and not interrupted:
                logger.warning(
                    "The job reached no step in %g s, so it is interrupted.", self._grace
                )
                self._signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
                interrupted = True

    def _signal(self, number: signal.Signals) -> None:
        """To the command, and to what it has started: it may be a shell or a launcher."""
        children = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True)
        self._process.send_signal(number)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.send_signal(number)

    def _nothing_recorded(self) -> str:
        return (
            f"The job ended with status {self.returncode}, and recorded nothing in {self.out_dir}. "
            "Its script must take its hook from the config: get_hook(create_if_not_exists=True)."
        )


def _tell(finding: Finding) -> None:
    if finding.status in (Status.ISSUES_FOUND, Status.ERROR):
        logger.warning("%s", "".join(filter(str.isprintable, str(finding))))
