"""Every error that this package raises on purpose. All derive from `SMDebugError`."""

from __future__ import annotations

from enum import Enum
from typing import Any


class SMDebugError(Exception):
    """The root of this package's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take fields and build their message, so the default, which calls the class
        # with the message, would fail when an error crosses a process boundary.
        return (_rebuild, (type(self), self.args), self.__dict__)


def _rebuild(kind: type[SMDebugError], args: tuple[Any, ...]) -> SMDebugError:
    error = kind.__new__(kind)
    error.args = args
    return error


def _describe(step: int, mode: Enum | None) -> str:
    return f"step {step}" if mode is None or mode.name == "GLOBAL" else f"{mode.name} step {step}"


class SMDebugValueError(SMDebugError, ValueError):
    """An argument or a config value is wrong."""


class SMDebugTypeError(SMDebugError, TypeError):
    """An argument has the wrong type."""


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    """The request cannot be met in the present state."""


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    """The request is understood but not supported."""


class SMDebugFileNotFoundError(SMDebugError, FileNotFoundError):
    """A config file or a run is not where it was said to be."""


class InvalidCollectionConfiguration(SMDebugError):
    """A collection is switched on but can match no tensor."""

    def __init__(self, c_name: str, hint: str = "") -> None:
        self.c_name = c_name
        super().__init__(
            f"Collection {c_name!r} has no include_regex and no tensor names, so it would save "
            f"nothing.{hint} Give it an include_regex, or call "
            f"hook.get_collection({c_name!r}).include(...) before the first step."
        )


class MissingCollectionFiles(SMDebugError):
    """A finished run lacks the file that describes its collections."""


class DamagedRecord(SMDebugError):
    """Stored bytes are cut off, fail their checksum or cannot be parsed."""


class TensorUnavailable(SMDebugError):
    """The run holds no tensor of this name."""

    def __init__(self, tname: str, hint: str = "") -> None:
        self.tname = tname
        super().__init__(f"No tensor {tname!r}{hint or '.'}")


class TensorUnavailableForStep(SMDebugError):
    """The step was saved, but not this tensor's value."""

    _what = "value"

    def __init__(self, tname: str, step: int, mode: Enum | None = None, hint: str = "") -> None:
        self.tname, self.step, self.mode = tname, step, mode
        super().__init__(f"No {self._what} of {tname!r} at {_describe(step, mode)}.{hint}")


class ShapeUnavailableForStep(TensorUnavailableForStep):
    """The step was saved, but neither this tensor's shape nor its value."""

    _what = "shape"


class StepUnavailable(SMDebugError):
    """The run has passed this step without saving it."""

    def __init__(self, step: int, mode: Enum | None = None, hint: str = "") -> None:
        self.step, self.mode = step, mode
        super().__init__(f"The run did not save {_describe(step, mode)}.{hint}")


class StepNotYetAvailable(SMDebugError):
    """The run is still going and has not reached this step."""

    def __init__(self, step: int, mode: Enum | None = None) -> None:
        self.step, self.mode = step, mode
        super().__init__(
            f"The run has not written {_describe(step, mode)} yet. "
            "trial.wait_for_steps() waits for it."
        )


class NoMoreData(SMDebugError):
    """The run ended before this step."""

    def __init__(self, step: int, mode: Enum | None, last_step: int) -> None:
        self.step, self.mode, self.last_step = step, mode, last_step
        super().__init__(
            f"The run ended before {_describe(step, mode)}; its last saved step is {last_step}."
        )


class NoMoreProfilerData(SMDebugError):
    """The run ended before this time."""

    def __init__(self, timestamp: float) -> None:
        self.timestamp = timestamp
        super().__init__(f"The run ended before timestamp {timestamp}.")


class InvalidWorker(SMDebugError):
    """The run has no worker of this name."""

    def __init__(self, worker: str, hint: str = "") -> None:
        self.worker = worker
        super().__init__(f"No worker {worker!r} in this run.{hint}")


class RuleEvaluationConditionMet(SMDebugError):
    """A rule found what it looks for."""

    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule
        super().__init__(f"Rule {rule_name} met its condition at step {step}.")


class InsufficientInformationForRuleInvocation(SMDebugError):
    """A rule lacks the data that it needs."""

    def __init__(self, rule_name: str, message: str) -> None:
        self.rule_name, self.message = rule_name, message
        super().__init__(f"Rule {rule_name} cannot run: {message}")
