"""Reading a run, finished or still growing. Needs no framework. docs/reading.md is the manual."""

from smdebug_lite.trials.opening import create_trial, no_refresh, refresh
from smdebug_lite.trials.saved_steps import StepState
from smdebug_lite.trials.tensor import Tensor
from smdebug_lite.trials.trial import LocalTrial, S3Trial, Trial

__all__ = [
    "LocalTrial",
    "S3Trial",
    "StepState",
    "Tensor",
    "Trial",
    "create_trial",
    "no_refresh",
    "refresh",
]
