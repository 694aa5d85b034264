"""How a rule writes the report into its run: from time to time during the job, and at its end."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Mapping
from typing import Any

from smdebug_lite.core.log import logger
from smdebug_lite.detectors.builtin import PROFILER_REPORT
from smdebug_lite.detectors.builtin.boosting import HYPERPARAMETER, IMPORTANCE, BoostingRule
from smdebug_lite.detectors.builtin.system import TO_PROFILE
from smdebug_lite.detectors.detector import Detector
from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.detectors.following import Pace
from smdebug_lite.detectors.source import Saved, Source
from smdebug_lite.exceptions import SMDebugError
from smdebug_lite.storage.system_file import list_system_files
from smdebug_lite.storage.trace_reader import list_trace_files

RULE_OUTPUT = "rule-output"
TO_OTHER_FILE = "`smdebug-lite report RUN -o FILE` writes the same page wherever you choose."

# A page reads the whole run, so it is written at most this often, and in a twentieth of the time.
REFRESH_SECONDS = 10.0
_REST_FACTOR = 20
_TOP_FEATURES = 5


class PageWriter:
    """Keeps a page current from a thread, so that no other rule waits for it.

    `parameters` are those of a ProfilerReport, if the page is one.
    """

    def __init__(self, parameters: Mapping[str, Any] | None = None) -> None:
        self.findings: list[Finding] = []  # Of the profiler rules, as the latest page shows them.
        self._parameters = parameters
        self._pace = Pace(_REST_FACTOR, REFRESH_SECONDS, REFRESH_SECONDS)
        self._thread: threading.Thread | None = None

    def is_due(self, source: Source) -> bool:
        """Whether to call `refresh` now."""
        busy = self._thread is not None and self._thread.is_alive()
        return self._pace.is_due() and not (busy or source.ended) and source.has_begun()

    def refresh(self, source: Source, key: str) -> None:
        """Begin to write the page of a running job. A failure is left for `finish` to tell."""

        def work() -> None:
            try:
                with self._pace.working():
                    self._write(source, key, live=True)
            except Exception:
                logger.debug("The report was not refreshed.", exc_info=True)

        self._thread = threading.Thread(target=work, name="smdebug_lite report", daemon=True)
        self._thread.start()

    def finish(self, source: Source, key: str) -> str | None:
        """Write the last page. Gives the reason if that cannot be done."""
        if self._thread is not None:
            self._thread.join()
        if not source.has_begun():
            return "No report was written, since nothing was recorded."
        try:
            self._write(source, key, live=False)
        except (SMDebugError, OSError) as error:
            problem = f"No report was written. {str(error).rstrip('.')}."
            logger.warning("%s", problem)
            return problem
        return None

    def _write(self, source: Source, key: str, live: bool) -> None:
        from smdebug_lite.report.report import page_of_rule  # Most checks never need it.

        html, self.findings = page_of_rule(source, self._parameters, live)
        source.store.put(key, html.encode())
        for finding in self.findings if self._parameters is not None else ():
            content = json.dumps(_as_aws_does(finding, self._parameters or {}), indent=1)
            folder = key.rpartition("/")[0]
            source.store.put(f"{folder}/profiler-reports/{finding.rule}.json", content.encode())


class ReportPage(Detector):
    """Never fires: writes a ProfilerReport's page. `parameters` are those of the whole set."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__()
        self._writer = PageWriter(parameters)
        self._folder: str | None = None

    def caught_up(self) -> None:
        if self._writer.is_due(self.source):
            self._writer.refresh(self.source, self._key())

    def conclude(self) -> Finding:
        key = self._key()
        if problem := self._writer.finish(self.source, key):
            return self.lacks(problem, TO_OTHER_FILE if self.source.has_begun() else TO_PROFILE)
        path = self.source.store.path(key)
        message = f"The report is in {path}."
        if all(finding.status is Status.NOT_ENOUGH_DATA for finding in self._writer.findings):
            return self.answer(Status.NOT_ENOUGH_DATA, message, TO_PROFILE, report=path)
        return self.passes(message, report=path)

    def _key(self) -> str:
        if self._folder is None:
            name = self.part_of or PROFILER_REPORT
            # Dated by the job, so that checking it again replaces the page.
            dated = f"{name}-{_start_us(self.source) // 10**6}"
            self._folder = _folder_of(dated if name == PROFILER_REPORT else name)
        return f"{self._folder}/profiler-output/profiler-report.html"


class CreateXgboostReport(BoostingRule):
    """Never fires: writes the report, with the metrics, top features and hyperparameters."""

    subject = "metric, feature importance or hyperparameter"
    to_save = (
        "Record with XGBoost's hook and include_collections=['metrics', 'feature_importance', "
        "'hyperparameters']."
    )

    def set_up(self) -> None:
        super().set_up()
        self._latest: dict[str, dict[str, object]] = {"metrics": {}, "hyperparameters": {}}
        self._importances: dict[str, float] = {}
        self._round = -1
        self._writer = PageWriter()

    def selection(self) -> tuple[list[str], list[str]]:
        return ["metrics"], [f"^{IMPORTANCE}", f"^{HYPERPARAMETER}"]

    def look(self, tensor: Saved) -> None:
        if (value := tensor.value) is None or value.size != 1:
            return
        self._round, item = tensor.at.step, value.item()
        if tensor.name.startswith(IMPORTANCE):
            self._importances[tensor.name.removeprefix(IMPORTANCE)] = item
        elif tensor.name.startswith(HYPERPARAMETER):
            self._latest["hyperparameters"][tensor.name.removeprefix(HYPERPARAMETER)] = item
        elif not isinstance(item, str | bytes):
            self._latest["metrics"][tensor.name] = item

    def caught_up(self) -> None:
        if self._round >= 0 and self._writer.is_due(self.source):
            self._writer.refresh(self.source, self._key())

    def conclude(self) -> Finding:
        if self._round < 0:
            return self.lacks(f"The run has no {self.subject}.", self.to_save)
        top = dict(sorted(self._importances.items(), key=lambda item: -item[1])[:_TOP_FEATURES])
        message = f"The last saved round is {self._round}."
        for title, values in (("Metrics", self._latest["metrics"]), ("Top features", top)):
            if values:
                message += f" {title}: {', '.join(f'{k} {v:.4g}' for k, v in values.items())}."
        if problem := self._writer.finish(self.source, self._key()):
            return self.lacks(f"{problem} {message}", TO_OTHER_FILE)
        path = self.source.store.path(self._key())
        evidence = {"last_round": self._round, "top_features": top, "report": path}
        return self.passes(f"{message} The report is in {path}.", **evidence, **self._latest)

    def _key(self) -> str:
        return f"{_folder_of(self.name)}/xgboost_report.html"


def _folder_of(rule_name: str) -> str:
    """Where a rule's output lies in the run."""
    return f"{RULE_OUTPUT}/{re.sub(r'[^A-Za-z0-9_-]', '_', rule_name)}"


def _start_us(source: Source) -> int:
    if started := source.started_us():
        return started
    starts = [float(file.start_us) for file in list_system_files(source.profiler_dir)]
    starts = starts or [file.end_us for file in list_trace_files(source.profiler_dir)]
    return int(min([*starts, source.now_us()]))


def _as_aws_does(finding: Finding, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A finding under the keys of smdebug's `Rule.report`."""
    fired, evidence = int(finding.status is Status.ISSUES_FOUND), finding.evidence
    own = f"{finding.rule.lower()}_"
    given = (f"{k[len(own) :]}:{v}" for k, v in parameters.items() if k.lower().startswith(own))
    return {
        "RuleTriggered": fired,
        "Violations": fired,
        "Details": finding.to_dict(),
        "Datapoints": evidence.get("samples", evidence.get("steps", 0)),
        "RuleParameters": "\n".join(given),
    }
