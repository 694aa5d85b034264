"""A rule of your own. Run it on a run that has gradients:

smdebug-lite check RUN --rule examples/rules_custom.py:LargeGradient:threshold=20
"""

from __future__ import annotations

from typing import Any

from smdebug_lite.rules import Rule
from smdebug_lite.trials import Trial


class LargeGradient(Rule):
    """The L2 norm of a gradient exceeds `threshold`."""

    def __init__(self, base_trial: Trial, threshold: float | str = 10) -> None:
        super().__init__(base_trial)
        self.threshold = float(threshold)  # From a command line or a config, it arrives as text.

    def invoke_at_step(self, step: int) -> dict[str, Any] | None:
        for name in self.base_trial.tensor_names(step=step, collection="gradients"):
            norm = self.base_trial.tensor(name).reduction_value(step, "l2")
            if norm > self.threshold:
                return {
                    "where": name,
                    "message": f"Its norm is {norm:.3g}, above {self.threshold:g}.",
                    "advice": "Clip the gradients, or lower the learning rate.",
                    "norm": norm,
                }
        return None
